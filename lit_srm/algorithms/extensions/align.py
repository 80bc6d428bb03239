"""`align`: trains the policy's aligner on training frames that are rotated and shifted by known poses."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_srm.algorithms.extension import Extension, ExtensionSettings
from lit_srm.algorithms.extensions.color_key import compute_foreground_masks, describe_key_conflict
from lit_srm.algorithms.extensions.composite import BackgroundCompositor, CompositeSettings
from lit_srm.algorithms.phases import GradientPhase, Phase, TargetUpdatePhase, Views, collect_parameters
from lit_srm.augment.overlay import Overlay
from lit_srm.envs.dmc.mode_names import list_changes
from lit_srm.envs.settings import EnvSettings
from lit_srm.errors import require, require_at_least, require_fraction
from lit_srm.nets.aligner import Aligner
from lit_srm.nets.poses import build_poses, compose_poses, invert_poses, warp_by_poses
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.resampling import CropWindow, center_crop

_EXTRA_NAME = "unshifted"
# The Polyak coefficient of the policy's aligner, which averages out the noise of Adam's steps.
_AVERAGE_RATE = 0.01
# Cumulative probabilities: an image replaces the whole background, or its top; then no image; then no recoloring.
_FULL_IMAGE, _TOP_IMAGE, _RECOLORED = 0.2, 0.45, 0.75
# Cumulative probabilities: the identity, then a small pose; the others have the whole range.
_IDENTITY_POSE, _SMALL_POSE = 0.2, 0.5
_SMALL_POSE_SCALE = 0.1
_DECOY_PROBABILITY = 0.5


@dataclass(frozen=True)
class AlignSettings(ExtensionSettings):
    """Camera alignment.

    Args:
        max_roll: the largest rotation that the aligner learns to invert, in degrees.
        max_shift: the largest shift along each axis, as a fraction of the frame's width.
        aux_rate: Adam's learning rate for the aligner.
        aux_period: updates between its steps.
        aux_batch: the frames of each step, on each rank.
    """

    max_roll: float = 180.0
    max_shift: float = 0.275
    aux_rate: float = 2e-3
    aux_period: int = 4
    aux_batch: int = 32

    def validate(self, section: str) -> None:
        require(0 <= self.max_roll <= 180, f"{section}.max_roll must be from 0 to 180 degrees, not {self.max_roll}")
        require_fraction(f"{section}.max_shift", self.max_shift)
        require_at_least(0, section, self, "aux_rate")
        require_at_least(1, section, self, "aux_period", "aux_batch")


class Align(Extension):
    settings_class = AlignSettings
    uses_aligner = True
    settings: AlignSettings

    @classmethod
    def describe_env_conflict(cls, settings: AlignSettings, env: EnvSettings, section: str) -> str | None:
        if list_changes(env.mode) & {"roll", "shift", "orbit"}:
            return f"align needs one training camera to align to, but env.mode={env.mode} moves the camera"
        cause = describe_key_conflict(env, "align")
        return cause and f"{cause}; align cannot use the simulator's masks instead, so remove it from extensions"

    def setup(self) -> None:
        aligner = self.learner.policy.aligner
        assert isinstance(aligner, Aligner)
        self.online_aligner = copy.deepcopy(aligner)
        aligner.requires_grad_(False)
        self.compositor = BackgroundCompositor(Overlay(pool_size=256, side=64), CompositeSettings(recolour=0.4))

    def sample_extras(self, replay: ReplayBuffer, indices: Tensor, update_index: int) -> dict[str, Tensor]:
        if update_index % self.settings.aux_period:
            return {}
        # The weak view's random shift would be an unknown error in the labels.
        window = CropWindow(margin=self.learner.window.margin)
        stacks = replay.gather_observations(replay.sample_indices(self.settings.aux_batch), window)
        return {_EXTRA_NAME: stacks[:, -self.learner.spaces.frame_channels :]}

    def describe_loss_inputs(self, loss_inputs: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return loss_inputs | {self.phase_name: ("rotated and shifted composite images",)}

    def build_preview_images(self, frames: Tensor) -> dict[str, Tensor]:
        images, poses = self.build_examples(self.learner.spaces.select_rgb(frames))
        return {"aligner's input": images, "ideally aligned": warp_by_poses(images, poses, "bicubic")}

    def extend_phases(self, phases: list[Phase]) -> list[Phase]:
        settings, parameters = self.settings, collect_parameters(self.online_aligner)
        return [
            *phases,
            GradientPhase(self.phase_name, self.compute_pose_loss, parameters, settings.aux_rate, settings.aux_period),
            TargetUpdatePhase.from_modules(
                [self.learner.policy.aligner], [self.online_aligner], _AVERAGE_RATE, settings.aux_period
            ),
        ]

    def compute_pose_loss(self, views: Views) -> Tensor:
        frames = center_crop(views.sampled.extras[_EXTRA_NAME], self.learner.input_size)
        return self.compute_pose_error(*self.build_examples(frames))

    def compute_pose_error(self, images: Tensor, poses: Tensor) -> Tensor:
        """Return the mean distance, unsquared so that an ambiguous frame gets the most probable pose, the identity."""
        first_errors, refinement_errors = (self.online_aligner.regress_poses(images) - poses[:, None]).norm(dim=2).T
        has_moved = (poses[:, 1:] != 0).any(1)
        return (first_errors + has_moved * refinement_errors).mean()

    @torch.no_grad()
    def build_examples(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return a randomly transformed image of each frame, and the pose that aligns it again."""
        background_sample, height_sample, pose_sample, decoy_sample = torch.rand(4, len(frames), device=frames.device)
        has_full_image = background_sample < _FULL_IMAGE
        image_heights = torch.where(has_full_image, 1, 0.8 * height_sample * (background_sample < _TOP_IMAGE))
        composites = self.compositor(frames, compute_foreground_masks(frames), image_heights)
        images = torch.where(background_sample[:, None, None, None] < _RECOLORED, composites, frames)

        # Without a floor, a fallen body looks like a rolled camera.
        pose_sample = torch.where(has_full_image, pose_sample * _SMALL_POSE, pose_sample)
        poses = self._sample_poses(
            torch.where(pose_sample < _SMALL_POSE, _SMALL_POSE_SCALE * (pose_sample >= _IDENTITY_POSE), 1)
        )
        # A moved camera shows more of the scene where a warp shows padding. With a decoy as the intermediate pose,
        # the padding does not reveal the label. Interpolation would, by its blur.
        decoys = self._sample_poses((decoy_sample < _DECOY_PROBABILITY).float())
        images = warp_by_poses(images, decoys, "nearest")
        return warp_by_poses(images, invert_poses(compose_poses(poses, decoys)), "nearest"), poses

    def _sample_poses(self, scales: Tensor) -> Tensor:
        """Sample uniformly within each of `scales` times `max_roll` and `max_shift`."""
        angle, x, y = (2 * torch.rand(3, len(scales), device=scales.device) - 1) * scales
        max_offset = 2 * self.settings.max_shift
        return build_poses(math.radians(self.settings.max_roll) * angle, max_offset * x, max_offset * y)
