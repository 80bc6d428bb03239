"""SADA: photometric and geometric augmentation of the inputs of both the critic and the actor."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_srm.algorithms.extension import Extension, ExtensionSettings
from lit_srm.algorithms.views import BOTH, LossViews
from lit_srm.augment.compose import Chain
from lit_srm.augment.overlay import split_overlay
from lit_srm.augment.photometric import RandomConvolution
from lit_srm.errors import require, require_at_least
from lit_srm.resampling import rotate_coordinates, warp_images


@dataclass(frozen=True)
class SADASettings(ExtensionSettings):
    """SADA.

    Args:
        strong_shift: the maximum shift of the strong view, in pixels.
    """

    strong_shift: int = 16

    def validate(self, section: str) -> None:
        require_at_least(0, section, self, "strong_shift")


class SADAAugmentation(nn.Module):
    """Applies one of six operations per sample: conv, conv+overlay, overlay, rotation, rotation+shift, or shift.

    Each operation runs once on the whole batch, where a `RandomChoice` of the six would run each twice.
    """

    def __init__(self, overlay: nn.Module, max_shift: int) -> None:
        super().__init__()
        self.convolution, self.overlay, self.max_shift = RandomConvolution(), overlay, max_shift

    def forward(self, observations: Tensor) -> Tensor:
        shape, device = (len(observations), 1, 1), observations.device
        operation_index = torch.randint(6, shape, device=device)
        use_convolution, use_overlay, use_rotation, use_shift = (
            (operation_index >= start) & (operation_index <= start + 1) for start in (0, 1, 3, 4)
        )
        angle = torch.where(use_rotation, math.tau * (torch.rand(shape, device=device) - 0.5), 0)
        offsets = torch.randint(-self.max_shift, self.max_shift + 1, (2, *shape), device=device)
        offset_x, offset_y = torch.where(use_shift, offsets, 0)
        observations = warp_images(observations, lambda x, y: rotate_coordinates(x + offset_x, y + offset_y, angle))
        observations = torch.where(use_convolution[:, None], self.convolution(observations), observations)
        return torch.where(use_overlay[:, None], self.overlay(observations), observations)


class SADA(Extension):
    settings_class = SADASettings
    requires_rgb_input = True
    replaces_overlay = True
    settings: SADASettings

    def select_augmentation(self, augmentation: nn.Module | None) -> nn.Module:
        overlay, later_members = split_overlay(augmentation, "SADA's augmentation includes overlay")
        return Chain(SADAAugmentation(overlay, self.settings.strong_shift), *later_members)

    def setup(self) -> None:
        recipe = self.learner.settings.recipe
        require(recipe == "svea", f"SADA uses SVEA's critic loss, so model.recipe must be svea, not {recipe}")

    def select_loss_views(self, loss_views: LossViews) -> LossViews:
        return loss_views._replace(actor=BOTH)

    def describe_loss_inputs(self, loss_inputs: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return loss_inputs | dict.fromkeys(
            ("critic", "actor"), ("weak", "{weak}+(a photometric or a geometric transform){aug}")
        )

    def select_q_features(self, features: Tensor) -> Tensor:
        """Return the weak view's features twice, since the critic evaluates both views' actions on them."""
        return features.chunk(2)[0].repeat(2, 1)
