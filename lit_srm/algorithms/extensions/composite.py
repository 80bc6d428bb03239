"""`robust`'s composite images, and its ablation `composite`, which trains on them without a segmenter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_srm.algorithms.extension import Extension, ExtensionSettings
from lit_srm.algorithms.extensions.color_key import compute_foreground_masks, describe_key_conflict
from lit_srm.augment.compose import Chain
from lit_srm.augment.overlay import Overlay, split_overlay
from lit_srm.envs.settings import EnvSettings
from lit_srm.errors import require_at_least, require_fraction
from lit_srm.resampling import rotate_coordinates, warp_images


@dataclass(frozen=True)
class CompositeSettings(ExtensionSettings):
    """Composite images.

    Args:
        picture_share: the probability that the background of a composite image is replaced by an image.
        recolour: σ of the logarithm of each color channel's gain.
        stretch: the maximum anisotropic scaling of a background image, which creates limb-like distractors.
    """

    picture_share: float = 0.6
    recolour: float = 0.6
    stretch: float = 6.0

    def validate(self, section: str) -> None:
        require_at_least(0, section, self, "recolour")
        require_at_least(1, section, self, "stretch")
        require_fraction(f"{section}.picture_share", self.picture_share)


class BackgroundCompositor(nn.Module):
    """Composites each frame's foreground onto a recolored or replaced background."""

    def __init__(self, overlay: Overlay, settings: CompositeSettings) -> None:
        super().__init__()
        self.overlay, self.settings = overlay, settings

    def forward(self, frames: Tensor, foreground_masks: Tensor, image_heights: Tensor | None = None) -> Tensor:
        """`image_heights`, (batch,), replaces `picture_share`: an image covers that top fraction of each background."""
        settings, device = self.settings, frames.device
        batch_size, _, height, _ = frames.shape
        gains = (settings.recolour * torch.randn(4, batch_size, 3, 1, 1, device=device)).exp()
        foreground_gain, upper_gain, lower_gain, image_gain = gains
        recolor_sample, image_sample, split_row = torch.rand(3, batch_size, 1, 1, 1, device=device)
        foreground = frames * torch.where(recolor_sample < 0.5, 1, foreground_gain)
        rows = torch.linspace(0, 1, height, device=device)[:, None]
        recolored = frames * torch.where(rows < split_row, upper_gain, lower_gain)
        images = self._sample_backgrounds(batch_size, height) * image_gain.sqrt()
        if image_heights is None:
            is_image = image_sample < settings.picture_share
        else:
            is_image = rows * (1 - 1 / height) < image_heights[:, None, None, None]
        background = torch.where(is_image, images, recolored)
        # Anti-aliased edge pixels already contain some background, so their weight exceeds their mask value.
        return torch.lerp(background, foreground, (1.5 * foreground_masks).clamp_(max=1)).clamp_(0, 1)

    def _sample_backgrounds(self, image_count: int, size: int) -> Tensor:
        images = self.overlay.sample_images(image_count)
        rotation_fraction, zoom, stretch_exponent = torch.rand(3, image_count, 1, 1, device=images.device)
        # At 0.8, nearly all of a rotated frame is still inside the image.
        step_x = self.overlay.side / size * 0.8 * 0.25**zoom
        step_y = step_x / self.settings.stretch**stretch_exponent

        def map_coordinates(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            x, y = rotate_coordinates(x, y, math.tau * rotation_fraction)
            return step_x * x, step_y * y

        return warp_images(images, map_coordinates, "nearest", size=(size, size)).div_(255)


class CompositeAugmentation(nn.Module):
    """Replaces each frame of a stack by its own composite image, with the color key's foreground."""

    def __init__(self, compositor: BackgroundCompositor) -> None:
        super().__init__()
        self.compositor = compositor

    def forward(self, observations: Tensor) -> Tensor:
        frames = observations.reshape(-1, 3, *observations.shape[2:])
        return self.compositor(frames, compute_foreground_masks(frames)).reshape(observations.shape)


class Composite(Extension):
    settings_class = CompositeSettings
    requires_rgb_input = True
    replaces_overlay = True
    settings: CompositeSettings

    @classmethod
    def describe_env_conflict(cls, settings: CompositeSettings, env: EnvSettings, section: str) -> str | None:
        return describe_key_conflict(env, "composite")

    def select_augmentation(self, augmentation: nn.Module | None) -> nn.Module:
        overlay, later_members = split_overlay(augmentation, "composite samples its background images from overlay")
        return Chain(CompositeAugmentation(BackgroundCompositor(overlay, self.settings)), *later_members)

    def describe_loss_inputs(self, loss_inputs: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        label = "composite images of {weak}{aug}"
        return {
            loss: tuple(label if view == "strong" else view for view in views) for loss, views in loss_inputs.items()
        }
