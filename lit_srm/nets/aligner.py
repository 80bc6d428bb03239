"""A small network that estimates a camera's roll and shift from a frame, and inverts them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_srm.errors import require
from lit_srm.nets.layers import to_channels_last
from lit_srm.nets.poses import compose_poses, warp_by_poses
from lit_srm.precision import promote_to_float32

# Frames are pooled by a whole factor, to at least this size.
_POOLED_SIZE = 24
_MIN_SIZE = 4
_HIDDEN_WIDTH = 128
_REFINEMENT_COUNT = 2
# In units of half the frame's width: one pixel of 48. Resampling blurs, so a smaller correction is not applied.
_MIN_DISPLACEMENT = 1 / 24


class Aligner(nn.Module):
    """Resamples each stack of RGB frames to the training camera's view, by the pose of its newest frame."""

    def __init__(self, size: int, filters: int) -> None:
        super().__init__()
        require(size >= _MIN_SIZE, f"model.net.aligner needs frames of at least {_MIN_SIZE} pixels, not {size}")
        self.pool_size = max(1, size // _POOLED_SIZE)
        feature_map_size = (size // self.pool_size // 2 + 1) // 2
        self.layers = nn.Sequential(
            nn.Conv2d(3, filters, 4, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(filters, 2 * filters, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(2 * filters, 2 * filters, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(2 * filters * feature_map_size**2, _HIDDEN_WIDTH),
            nn.LayerNorm(_HIDDEN_WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(_HIDDEN_WIDTH, 8),
        )
        # An untrained aligner predicts the identity.
        output_layer = self.layers[-1]
        output_layer.get_parameter("weight").detach().zero_()
        output_layer.get_parameter("bias").detach().copy_(torch.tensor([1, 0, 0, 0] * 2))
        self.to(memory_format=torch.channels_last)

    def regress_poses(self, frames: Tensor) -> Tensor:
        """Return two estimates of the pose that aligns each frame, (batch, 2, 4), with unnormalized rotations.

        The first is for a camera that may not have moved. The second assumes that it has, and so is not biased
        toward the identity.
        """
        pooled = F.avg_pool2d(frames, self.pool_size)
        centered = pooled - pooled.mean((2, 3), keepdim=True)
        contrast = centered.square().mean((1, 2, 3), keepdim=True).sqrt()
        return promote_to_float32(self.layers(to_channels_last(centered / (contrast + 0.01)))).unflatten(1, (2, 4))

    def estimate_poses(self, frames: Tensor, head_index: int = 0) -> Tensor:
        rotation, translation = self.regress_poses(frames)[:, head_index].chunk(2, 1)
        return torch.cat([F.normalize(rotation), translation], 1)

    def refine_poses(self, frames: Tensor, poses: Tensor) -> Tensor:
        """Return better `poses`, by aligning `frames` with them and estimating the remaining error."""
        for _ in range(_REFINEMENT_COUNT):
            poses = compose_poses(poses, self.estimate_poses(warp_by_poses(frames, poses, "nearest"), head_index=1))
        return poses

    def forward(self, observations: Tensor) -> Tensor:
        newest_frames = observations[:, -3:]
        poses = self.estimate_poses(newest_frames)
        cos, sin, x, y = poses.unbind(1)
        # The rotation's term is how far it moves a point halfway between the center and an edge.
        displacement = ((cos - 1).square() + sin.square()).sqrt() / 2 + (x.square() + y.square()).sqrt()
        has_moved = displacement >= _MIN_DISPLACEMENT
        if observations.is_cpu and not torch.compiler.is_exporting() and not has_moved.any():
            return observations
        aligned = warp_by_poses(observations, self.refine_poses(newest_frames, poses), "bicubic").clamp(0, 1)
        return torch.where(has_moved[:, None, None, None], aligned, observations)
