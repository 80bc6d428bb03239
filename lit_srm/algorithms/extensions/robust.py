"""`robust`: RL trains on foreground masks, and a segmenter learns to predict them on any background."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_srm.algorithms.extension import Extension
from lit_srm.algorithms.extensions.color_key import compute_foreground_masks, describe_key_conflict
from lit_srm.algorithms.extensions.composite import BackgroundCompositor, CompositeSettings
from lit_srm.algorithms.phases import GradientPhase, Phase, Views, collect_parameters
from lit_srm.augment.compose import Chain
from lit_srm.augment.overlay import split_overlay
from lit_srm.batch import Batch, MaskedSpaces
from lit_srm.envs.settings import EnvSettings
from lit_srm.errors import require, require_at_least
from lit_srm.nets.policy import normalize_pixels
from lit_srm.nets.segmenter import Segmenter
from lit_srm.precision import promote_to_float32


@dataclass(frozen=True)
class RobustSettings(CompositeSettings):
    """The robust recipe.

    Args:
        mask_source: the source of the foreground masks in training. `key`: a color key on the frame. `simulator`:
            MuJoCo's segmentation, which is privileged information. The policy's input is RGB in both cases.
        aux_rate: Adam's learning rate for the segmenter.
        aux_period: updates between the segmenter's steps.
        aux_share: the fraction of the batch that the segmenter trains on.
        shows_mistakes: for those samples, the critic and the actor receive the predicted masks instead of the targets.
    """

    mask_source: Literal["key", "simulator"] = "key"
    aux_rate: float = 3e-3
    aux_period: int = 2
    aux_share: float = 0.2
    shows_mistakes: bool = True

    def validate(self, section: str) -> None:
        super().validate(section)
        require_at_least(0, section, self, "aux_rate")
        require_at_least(1, section, self, "aux_period")
        require(0 < self.aux_share <= 1, f"{section}.aux_share must be above 0 and at most 1, not {self.aux_share}")


class Robust(Extension):
    settings_class = RobustSettings
    uses_segmenter = True
    settings: RobustSettings

    @classmethod
    def uses_simulator_masks(cls, settings: RobustSettings) -> bool:
        return settings.mask_source == "simulator"

    @classmethod
    def describe_env_conflict(cls, settings: RobustSettings, env: EnvSettings, section: str) -> str | None:
        if settings.mask_source != "key" or not (cause := describe_key_conflict(env, "robust")):
            return None
        return (
            f"{cause}; "
            f"{section}.mask_source=simulator trains on the simulator's masks, which reports mark as privileged"
        )

    def select_augmentation(self, augmentation: nn.Module | None) -> nn.Module | None:
        overlay, later_members = split_overlay(augmentation, "robust samples its background images from overlay")
        self.compositor = BackgroundCompositor(overlay, self.settings)
        return Chain(*later_members) if later_members else None

    @property
    def segmenter(self) -> Segmenter:
        assert isinstance(self.learner.policy.segmenter, Segmenter)
        return self.learner.policy.segmenter

    def describe_loss_inputs(self, loss_inputs: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        labels = {"weak": "foreground masks of {weak}", "strong": "the segmenter's output for {weak}{aug}"}
        descriptions = {loss: tuple(labels.get(view, view) for view in views) for loss, views in loss_inputs.items()}
        for loss in ("critic", "actor"):
            if self.settings.shows_mistakes and "weak" in loss_inputs[loss]:
                descriptions[loss] += ("some of the segmenter's output for composite images",)
        return descriptions | {self.phase_name: ("composite images",)}

    def describe(self) -> dict[str, str]:
        """Return the mask source for the start-up summary and run.json."""
        is_privileged = self.uses_simulator_masks(self.settings)
        return {"masks": "simulator segmentation (privileged)" if is_privileged else "colour key"}

    def build_preview_images(self, frames: Tensor) -> dict[str, Tensor]:
        spaces = self.learner.spaces
        rgb = spaces.select_rgb(frames)
        masks = spaces.select_masks(frames) if isinstance(spaces, MaskedSpaces) else compute_foreground_masks(rgb)
        return {"foreground mask": masks.expand_as(rgb), "composite image": self.compositor(rgb, masks)}

    def transform_views(self, views: Views, batch: Batch) -> Views:
        learner = self.learner
        if isinstance(learner.spaces, MaskedSpaces):
            masks = learner.crop_to_input_size(batch.map_observations(learner.spaces.select_masks))
            masks = masks.map_observations(lambda observations: normalize_pixels(observations, learner.dtype))
            weak = replace(views.weak, obs=masks.obs, next_obs=masks.next_obs, extras=masks.extras)
        else:
            weak = views.weak.map_observations(compute_foreground_masks)
        # The augmentation may change hues, so the segmenter computes the strong view's masks, as in evaluation.
        strong = weak if views.strong is views.weak else views.strong.map_observations(self.segmenter)
        return replace(views, weak=weak, strong=strong, cache={**views.cache, "rgb_frames": views.weak.obs})

    def extend_phases(self, phases: list[Phase]) -> list[Phase]:
        learning_rate, period = self.settings.aux_rate, self.settings.aux_period
        loss_function = self.compute_segmentation_loss
        return [
            GradientPhase(self.phase_name, loss_function, collect_parameters(self.segmenter), learning_rate, period),
            *phases,
        ]

    def compute_segmentation_loss(self, views: Views) -> Tensor:
        """With `shows_mistakes`, this also replaces the first rows of `views.weak.obs` by the predicted masks."""
        weak, size = views.weak, self.learner.input_size
        row_count = math.ceil(self.settings.aux_share * len(weak.obs))
        target_masks = weak.obs[:row_count].reshape(-1, 1, size, size)
        composites = self.compositor(views.cache["rgb_frames"][:row_count].reshape(-1, 3, size, size), target_masks)
        logits = promote_to_float32(self.segmenter.compute_logits(composites))
        if self.settings.shows_mistakes:
            predicted_masks = logits.detach().sigmoid().reshape(row_count, -1, size, size)
            views.weak = replace(weak, obs=torch.cat([predicted_masks, weak.obs[row_count:]]))
        return F.binary_cross_entropy_with_logits(logits, target_masks)
