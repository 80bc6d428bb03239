"""Rigid transforms of an image plane.

A pose has shape (..., 4): the cosine and the sine of a rotation about the center, and then a translation in units of
half the image's width.
"""

import torch
from torch import Tensor

from lit_srm.resampling import multiply_complex, warp_images


def build_poses(angle: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return torch.stack([angle.cos(), angle.sin(), x, y], -1)


def _transform_points(poses: Tensor, x: Tensor, y: Tensor, unit: float = 1) -> tuple[Tensor, Tensor]:
    """Apply `poses` to coordinates in which a translation of 1 has the length `unit`."""
    cos, sin, offset_x, offset_y = poses.unbind(-1)
    x, y = multiply_complex(x, y, cos, sin)
    return x + unit * offset_x, y + unit * offset_y


def compose_poses(outer: Tensor, inner: Tensor) -> Tensor:
    """Return the poses that apply `inner` and then `outer` to a point."""
    cos, sin, x, y = inner.unbind(-1)
    return torch.stack([*_transform_points(outer, cos, sin, unit=0), *_transform_points(outer, x, y)], -1)


def invert_poses(poses: Tensor) -> Tensor:
    cos, sin, x, y = poses.unbind(-1)
    return torch.stack([cos, -sin, *multiply_complex(-x, -y, cos, -sin)], -1)


def warp_by_poses(images: Tensor, poses: Tensor, mode: str) -> Tensor:
    """Sample each output pixel of square `images` from the position that its image's pose maps it to."""
    return warp_images(images, lambda x, y: _transform_points(poses[:, None, None], x, y, images.shape[-1] / 2), mode)
