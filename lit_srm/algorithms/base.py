"""The interface between an algorithm and training, evaluation and analysis."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from lit_srm.algorithms.phases import GradientPhase, Phase, Views
from lit_srm.algorithms.views import LOSS_VIEWS, WEAK_ONLY
from lit_srm.augment.compose import augment_batch, collect_hooks, is_built_in
from lit_srm.augment.dropout import split_dropout
from lit_srm.augment.validation import validate_augmentation
from lit_srm.batch import Batch, Spaces
from lit_srm.errors import UserError, require, require_at_least
from lit_srm.host_calls import call_on_host
from lit_srm.nets.encoders.base import Encoder
from lit_srm.nets.encoders.spec import EncoderSpec
from lit_srm.nets.layers import add_dropout
from lit_srm.nets.policy import DEFAULT_ACTOR, Policy, normalize_pixels
from lit_srm.nets.settings import NetSettings
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.resampling import CropWindow, center_crop

# Called once per episode. Its result maps a batch of one observation to an action, and may learn from each call.
type AdapterFactory = Callable[[], Callable[[np.ndarray], np.ndarray]]


def build_encoder_adapter_factory(policy: Policy) -> AdapterFactory | None:
    """Return the factory of a copy of `policy` with its encoder's `enable_adaptation` applied, if it has one."""
    if not collect_hooks("enable_adaptation", policy):
        return None
    adapted_policy = copy.deepcopy(policy)
    for enable_adaptation in collect_hooks("enable_adaptation", adapted_policy):
        enable_adaptation()
    return lambda: adapted_policy.act


@dataclass(frozen=True)
class AlgorithmSettings:
    """The algorithm.

    Args:
        weak: the weak augmentation, which is applied when a batch is sampled from the replay buffer.
        shift: the maximum shift, in pixels.
        crop_margin: pixels that a crop removes from each side, on average.
        recipe: which losses are computed on the augmented view. `plain`: every loss, on that view alone. `averaged`
            (equation 10): the critic's and its target, with the weak view. `svea` (equation 11): the critic's, with
            the weak view.
        max_gradient_norm: clips the L2 norm of the gradient of each optimizer step; null does not clip.
    """

    net: NetSettings = field(default_factory=NetSettings)
    weak: Literal["none", "shift", "crop"] = "none"
    shift: int = 4
    crop_margin: int = 8
    recipe: Literal["plain", "averaged", "svea"] = "plain"
    max_gradient_norm: float | None = None

    def __post_init__(self) -> None:
        require_at_least(0, "model", self, "shift", "crop_margin")
        require(
            self.max_gradient_norm is None or self.max_gradient_norm > 0,
            f"model.max_gradient_norm must be above 0 or null, not {self.max_gradient_norm}",
        )

    @property
    def window(self) -> CropWindow:
        margin = self.crop_margin
        return {"none": CropWindow(), "shift": CropWindow(self.shift), "crop": CropWindow(margin, margin)}[self.weak]


class Algorithm(nn.Module, ABC):
    """Base class of algorithms: has a policy, samples a batch, builds its views, and lists the phases of an update.

    A subclass implements `build_phases`. Any module in it may define `before_update(update_index)`, which runs on the
    host before each update, outside a CUDA graph.

    Attributes:
        settings_class: The dataclass whose fields are the config keys under `model`.
        defaults_name: The file of `conf/algo` whose `model` section gives a user-defined subclass its defaults.
        actor_name: The policy's actor, as a key of `lit_srm.nets.heads.ACTORS`.
        compiles_views: Whether `sample_batch` and `build_views` can be passed through `torch.compile`.
        input_size: The height and width of the encoder's input.
    """

    settings_class: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    defaults_name: ClassVar[str | None] = None
    actor_name: ClassVar[str] = DEFAULT_ACTOR
    compiles_views = True
    critic: nn.Module

    def __init__(
        self,
        spaces: Spaces,
        settings: AlgorithmSettings,
        augmentation: nn.Module | None = None,
        *,
        encoder: EncoderSpec | None = None,
    ) -> None:
        super().__init__()
        self.spaces, self.settings, self.window = spaces, settings, settings.window
        self.augmentation, self.dropout_probability = split_dropout(augmentation)
        self.loss_views = WEAK_ONLY if self.augmentation is None else LOSS_VIEWS[settings.recipe]
        self.input_size = spaces.size - 2 * self.window.margin
        require(
            self.input_size > 0,
            f"model.crop_margin must be less than env.size / 2; got crop_margin={settings.crop_margin}, "
            f"env.size={spaces.size}",
        )
        self._has_user_augmentation = self.augmentation is not None and not is_built_in(self.augmentation)
        if self.augmentation is not None:
            self.input_size = validate_augmentation(self.augmentation, replace(spaces, size=self.input_size))
        margin = (spaces.size - self.input_size) // 2
        self.policy = Policy(spaces, settings.net, margin, encoder or EncoderSpec(), self.actor_name)
        if self.dropout_probability:
            add_dropout(self.actor, self.dropout_probability)

    @property
    def encoder(self) -> Encoder:
        return self.policy.encoder

    @property
    def actor(self) -> nn.Module:
        return self.policy.actor

    @property
    def uses_segmenter(self) -> bool:
        """Whether the encoder's input is the foreground masks that the policy's segmenter predicts."""
        return self.settings.net.segmenter > 0

    @property
    def dtype(self) -> torch.dtype:
        return next(self.actor.parameters()).dtype

    @abstractmethod
    def build_phases(self) -> list[Phase]:
        """Return the phases of an update, in order. Each uses the weights that the previous one updated."""

    def prepare_phases(self) -> list[Phase]:
        """Return the phases to run, without frozen parameters and with `max_gradient_norm` applied."""
        return [self._configure_phase(phase) for phase in self._list_phases()]

    def _list_phases(self) -> list[Phase]:
        return self.build_phases()

    def _configure_phase(self, phase: Phase) -> Phase:
        if not isinstance(phase, GradientPhase):
            return phase
        return replace(
            phase,
            parameters=[parameter for parameter in dict.fromkeys(phase.parameters) if parameter.requires_grad],
            max_gradient_norm=phase.max_gradient_norm or self.settings.max_gradient_norm,
        )

    def sample_batch(self, replay: ReplayBuffer, batch_size: int, update_index: int) -> Batch:
        """Sample transitions in their weak view. Control flow may depend on `update_index` modulo a phase's period."""
        indices = replay.sample_indices(batch_size)
        batch = replay.gather_transitions(indices, self.window)
        batch.extras.update(self.sample_extras(replay, indices, update_index))
        return batch

    def sample_extras(self, replay: ReplayBuffer, indices: Tensor, update_index: int) -> dict[str, Tensor]:
        """Return additional uint8 observations for `Batch.extras`. `indices` are those of the batch's transitions."""
        return {}

    @torch.no_grad()
    def build_views(self, batch: Batch) -> Views:
        """Convert `batch` to floats in [0, 1], and augment it if `loss_views` includes the strong view."""
        dtype = self.dtype
        sampled = replace(
            batch.map_observations(lambda observations: normalize_pixels(observations, dtype)),
            **{name: getattr(batch, name).to(dtype) for name in ("action", "rewards", "steps", "not_terminal")},
        )
        weak = self.crop_to_input_size(sampled)
        if self.augmentation is None or self.loss_views == WEAK_ONLY:
            return Views(sampled, weak, weak)
        source = sampled if "strong" in self.loss_views.target else replace(sampled, next_obs=None)
        return Views(sampled, weak, self.crop_to_input_size(self.augment_transitions(source)))

    def augment_transitions(self, batch: Batch) -> Batch:
        """Return the strong view of `batch`, or `batch` if there is no augmentation."""
        if (augmentation := self.augmentation) is None:
            return batch
        if self._has_user_augmentation:
            return Batch(**call_on_host(lambda: vars(augment_batch(augmentation, batch))))
        return augment_batch(augmentation, batch)

    @torch.no_grad()
    def augment_observations(self, observations: Tensor) -> Tensor:
        """Return the strong view of observations from `Views.sampled`, at the encoder's input size."""
        if (augmentation := self.augmentation) is None:
            return observations
        if self._has_user_augmentation:
            return center_crop(call_on_host(lambda: augmentation(observations)), self.input_size)
        return center_crop(augmentation(observations), self.input_size)

    def crop_to_input_size(self, batch: Batch) -> Batch:
        """Center-crop the observations that a cropping augmentation has not reduced to `input_size`."""
        return batch.map_observations(lambda observations: center_crop(observations, self.input_size))

    def compute_td_errors(self, views: Views) -> Tensor:
        """Return each transition's absolute TD error, shape (batch,), for prioritized replay. The phases have run."""
        raise UserError(
            f"data.priority_exponent must be 0 for {type(self).__name__}, which does not implement compute_td_errors"
        )

    def get_metrics(self) -> dict[str, Tensor]:
        """Return scalar tensors to log with the losses."""
        return {}

    def describe_loss_inputs(self) -> dict[str, tuple[str, ...]]:
        """Return each loss's inputs for the start-up summary: `weak`, `strong`, or a text with {weak} and {aug}."""
        return {}

    def build_preview_images(self, frames: Tensor) -> dict[str, Tensor]:
        """Return additional rows for a preview of `frames`, by their labels."""
        return {}

    def get_adapter_factory(self) -> AdapterFactory | None:
        """Return the adapter factory of an algorithm that adapts during evaluation."""
        return build_encoder_adapter_factory(self.policy)
