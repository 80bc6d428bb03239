"""Image resampling: random shifts and crops, which share one implementation, and warps."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from lit_srm.precision import promote_to_float32


@dataclass(frozen=True)
class CropWindow:
    """A crop that excludes `margin` pixels on each side, and is offset from the center by up to `max_offset`.

    Outside the image, edge pixels are replicated. `CropWindow(max_offset=4)` is DrQ's shift, and
    `CropWindow(max_offset=8, margin=8)` crops 84 pixels from 100.
    """

    max_offset: int = 0
    margin: int = 0

    def crop_random(self, images: Tensor) -> Tensor:
        """Crop each image at an independent, uniformly sampled offset."""
        if not self.max_offset:
            return self.crop_center(images)
        offset_y, offset_x = torch.randint(
            -self.max_offset, self.max_offset + 1, (2, len(images), 1, 1), device=images.device
        )
        return self.crop_at(images, offset_y, offset_x)

    def crop_at(self, images: Tensor, offset_y: Tensor, offset_x: Tensor) -> Tensor:
        """Crop at offsets of shape (batch, 1, 1), whose magnitudes must not exceed `max_offset`."""
        batch_size, channels, height, width = images.shape
        device, pad, crop_width = images.device, max(0, self.max_offset - self.margin), width - 2 * self.margin
        padded = F.pad(images, [pad, pad, 0, 0], mode="replicate") if pad else images
        rows = (torch.arange(self.margin, height - self.margin, device=device) + offset_y).clamp_(0, height - 1)
        first_rows = torch.arange(0, batch_size * channels * height, height, device=device)
        rows = rows + first_rows.view(batch_size, channels, 1)
        starts = rows * (width + 2 * pad) + (offset_x + (self.margin + pad))
        # Each row of a crop is contiguous in memory, and copying rows is several times faster than gathering pixels.
        crop_rows = padded.flatten().unfold(0, crop_width, 1).index_select(0, starts.flatten())
        return crop_rows.view(batch_size, channels, -1, crop_width)

    def crop_center(self, images: Tensor) -> Tensor:
        if not self.margin:
            return images
        height, width = images.shape[-2:]
        return images[..., self.margin : height - self.margin, self.margin : width - self.margin]


def center_crop(images: Tensor, width: int) -> Tensor:
    """Remove the same number of pixels from all four sides, so that the result is `width` pixels wide."""
    return CropWindow(margin=(images.shape[-1] - width) // 2).crop_center(images)


def multiply_complex(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary parts of (x + iy)(cos + i sin). ONNX and Inductor lack complex tensors."""
    return cos * x - sin * y, sin * x + cos * y


def rotate_coordinates(x: Tensor, y: Tensor, angle: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate coordinates for `warp_images` about the center by `angle` radians."""
    return multiply_complex(x, y, angle.cos(), angle.sin())


def warp_images(
    images: Tensor,
    coordinate_map: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    mode: str = "bilinear",
    size: tuple[int, int] | None = None,
) -> Tensor:
    """Sample each output pixel (x, y) from the input at `coordinate_map(x, y)`, with edge replication.

    Coordinates are in pixels from the center. They broadcast to (batch, height, width), and stay in float32 under
    autocast, which `affine_grid`'s would not.
    """
    height, width = images.shape[-2:]
    ys, xs = (torch.arange(length, device=images.device) - (length - 1) / 2 for length in size or (height, width))
    x, y = coordinate_map(xs, ys[:, None])
    float32_images = promote_to_float32(images)
    grid = torch.stack(torch.broadcast_tensors(x * (2 / width), y * (2 / height)), -1).to(float32_images.dtype)
    return F.grid_sample(float32_images, grid, mode, padding_mode="border", align_corners=False).to(images.dtype)
