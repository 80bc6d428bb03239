"""The base class of the built-in learners: a critic, its n-step target, and the calls to extensions."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lit_srm.algorithms.base import AdapterFactory, Algorithm, AlgorithmSettings
from lit_srm.algorithms.extension import Extension, ExtensionSpec, validate_combination
from lit_srm.algorithms.phases import GradientPhase, Phase, Views, collect_parameters
from lit_srm.algorithms.views import concatenate_tensors
from lit_srm.batch import Batch, MaskedSpaces, Spaces
from lit_srm.errors import UserError, require, require_at_least, require_fraction
from lit_srm.nets.encoders.base import Encoder
from lit_srm.nets.encoders.spec import EncoderSpec
from lit_srm.nets.heads import Critic
from lit_srm.nets.layers import to_channels_last
from lit_srm.replay.buffer import ReplayBuffer


@dataclass(frozen=True)
class QLearnerSettings(AlgorithmSettings):
    """The algorithm.

    Args:
        discount: γ per agent step.
        reward_scale: a factor on rewards in the critic's target. Reported returns are never scaled.
        learning_rate: Adam's learning rate for the encoder, the critic and the actor.
        target_period: updates between updates of the target networks.
        target_head_rate: the Polyak coefficient of the target's Q heads.
    """

    discount: float = 0.99
    reward_scale: float = 1.0
    learning_rate: float = 1e-3
    target_period: int = 2
    target_head_rate: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "model", self, "reward_scale", "learning_rate")
        require_at_least(1, "model", self, "target_period")
        require_fraction("model.discount", self.discount)
        require_fraction("model.target_head_rate", self.target_head_rate)


class QLearner(Algorithm):
    """An off-policy learner whose critic loss trains the encoder.

    A subclass implements `build_critic` and `compute_next_value`, and adds its target updates to `build_phases`.

    Attributes:
        has_target_encoder: If false, `target_encoder` is None and the target uses the online encoder's features.
        uses_online_next_features: If false, `compute_next_value` receives the target encoder's features twice.
    """

    settings_class = QLearnerSettings
    has_target_encoder: ClassVar[bool] = True
    uses_online_next_features: ClassVar[bool] = True
    settings: QLearnerSettings
    critic: Critic

    def __init__(
        self,
        spaces: Spaces,
        settings: QLearnerSettings,
        augmentation: nn.Module | None = None,
        *,
        encoder: EncoderSpec | None = None,
        extensions: Sequence[ExtensionSpec] = (),
    ) -> None:
        validate_combination(extensions)
        for name, example in {"segmenter": "robust", "aligner": "align"}.items():
            filter_count = getattr(settings.net, name)
            require(
                bool(filter_count) == any(getattr(spec.cls, f"uses_{name}") for spec in extensions),
                f"model.net.{name} must be positive with an extension that trains the {name}, such as {example}, "
                f"and 0 without one; got {filter_count}",
            )
        instances = {spec.key: spec.cls(self, spec) for spec in extensions}
        for extension in instances.values():
            augmentation = extension.select_augmentation(augmentation)
        super().__init__(spaces, settings, augmentation, encoder=encoder)
        if any(spec.cls.uses_simulator_masks(spec.settings) for spec in extensions):
            self.spaces = MaskedSpaces(*astuple(spaces))
        self.critic = self.build_critic()
        self.target_encoder = self.build_target_encoder()
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.extensions = nn.ModuleDict(instances)
        self.compiles_views = self.compiles_views and all(spec.cls.compiles_views for spec in extensions)
        for extension in instances.values():
            self.loss_views = extension.select_loss_views(self.loss_views)
        for extension in instances.values():
            extension.setup()
        self.register_state_dict_post_hook(_remove_extension_prefixes)
        self.register_load_state_dict_pre_hook(_add_extension_prefixes)

    @abstractmethod
    def build_critic(self) -> Critic: ...

    def build_target_encoder(self) -> Encoder | None:
        return self.encoder.build_target() if self.has_target_encoder else None

    def list_extensions(self) -> list[Extension]:
        return list(self.extensions.values())  # type: ignore[arg-type]

    @abstractmethod
    def compute_next_value(self, online_features: Tensor, target_features: Tensor) -> Tensor:
        """Return V(s′), shape (batch,), from the online and the target encoder's features of s′."""

    def build_phases(self) -> list[Phase]:
        settings, critic_parameters = self.settings, collect_parameters(self.encoder, self.critic)
        branches = {"target": self.compute_td_target, "q": self.compute_q_values}
        if any(getattr(module, "track_running_stats", False) for module in self.encoder.modules()):
            # Both branches update these statistics, so they must not run concurrently.
            branches.clear()
        return [
            GradientPhase(
                "critic", self.compute_critic_loss, critic_parameters, settings.learning_rate, branches=branches
            ),
        ]

    @torch.no_grad()
    def compute_td_target(self, views: Views) -> Tensor:
        """Return the n-step return plus the discounted value after it, averaged over the target's views."""
        batches: list[Batch] = [getattr(views, name) for name in self.loss_views.target]
        inputs, copy_count = self._group_views([batch.next_obs for batch in batches if batch.next_obs is not None])
        feature_pairs = [self.encode_next_observations(next_obs) for next_obs in inputs] * copy_count
        values = self.compute_next_value(
            concatenate_tensors([online for online, _ in feature_pairs]),
            concatenate_tensors([target for _, target in feature_pairs]),
        )
        rewards, discount = views.weak.rewards, self.settings.discount
        if values.shape != (expected_shape := (len(batches) * len(rewards),)):
            raise UserError(
                f"compute_next_value must return shape (batch,) = {expected_shape}, not {tuple(values.shape)}"
            )
        exponents = torch.arange(rewards.shape[1], device=rewards.device).to(rewards)
        reward_discounts = self.settings.reward_scale * discount**exponents
        targets = [
            (batch.rewards * reward_discounts).sum(1) + discount**batch.steps * batch.not_terminal * value
            for batch, value in zip(batches, values.chunk(len(batches)), strict=True)
        ]
        return torch.stack(targets).mean(0)

    def encode_next_observations(self, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the online and the target encoder's features. A module that both share runs once."""
        online, target = self.encoder, self.target_encoder
        if target is None or target is online or not self.uses_online_next_features:
            features = (online if target is None else target)(next_obs)
            return features, features
        masker = online.get_masker()
        if masker is not None and masker is target.get_masker():
            masked = masker(next_obs)
            return online.encode_masked(masked), target.encode_masked(masked)
        next_obs = to_channels_last(next_obs) if next_obs.is_cpu else next_obs
        return online(next_obs), target(next_obs)

    def _group_views(self, observations: list[Tensor]) -> tuple[list[Tensor], int]:
        """Return the encoder's inputs for `observations`, and how many copies of its outputs represent all of them.

        An augmentation that skips a batch returns its input, which a deterministic encoder need not encode twice.
        """
        if len(observations) == 2 and observations[0] is observations[1] and self.encoder.is_deterministic:
            return observations[:1], 2
        return observations if self.encoder.encodes_views_separately else [concatenate_tensors(observations)], 1

    def _encode_views(self, observations: list[Tensor]) -> Tensor:
        inputs, copy_count = self._group_views(observations)
        return concatenate_tensors([self.encoder(obs) for obs in inputs] * copy_count)

    def compute_q_values(self, views: Views) -> Tensor:
        """Return shape (view count × batch, head count) for the critic's views, and cache `critic_features`."""
        batches: list[Batch] = [getattr(views, name) for name in self.loss_views.critic]
        features = views.cache["critic_features"] = self._encode_views([batch.obs for batch in batches])
        return self.apply_critic(features, concatenate_tensors([batch.action for batch in batches]), views)

    def apply_critic(self, features: Tensor, actions: Tensor, views: Views) -> Tensor:
        """Return the Q-values for the critic's loss. An override may store other outputs in `views.cache`."""
        return self.critic(features, actions)

    def adjust_target(self, td_target: Tensor, views: Views) -> Tensor:
        """Return the critic's regression target, shape (batch,). `compute_q_values` has run on `views`."""
        return td_target

    def compute_critic_loss(self, views: Views) -> Tensor:
        if self.encoder.encodes_views_separately:
            views.compute_once("q", self.compute_q_values)
        target, q = views.compute_once("target", self.compute_td_target), views.compute_once("q", self.compute_q_values)
        errors = q.unflatten(0, (len(self.loss_views.critic), -1)) - self.adjust_target(target, views)[:, None]
        views.cache["td_errors"] = errors.detach()
        loss = errors.square().mean((0, 1)).sum()
        for extension in self.list_extensions():
            if (penalty := extension.compute_critic_penalty(views)) is not None:
                loss = loss + penalty
        return loss

    def compute_td_errors(self, views: Views) -> Tensor:
        """Average over the critic's views and heads."""
        if "td_errors" not in views.cache:
            # A subclass has replaced the critic's loss.
            return super().compute_td_errors(views)
        return views.cache["td_errors"].abs().mean((0, 2))

    def encode_actor_views(self, views: Views) -> Tensor:
        """Encode the actor's views with the current weights.

        For an extension that `differentiates_actor_views`, the result has gradients and is computed once per update.
        """
        if any(extension.differentiates_actor_views for extension in self.list_extensions()):
            return views.compute_once("actor_features", self._encode_actor_views)
        with torch.no_grad():
            return self._encode_actor_views(views)

    def _encode_actor_views(self, views: Views) -> Tensor:
        return self._encode_views([getattr(views, name).obs for name in self.loss_views.actor])

    def _list_phases(self) -> list[Phase]:
        phases = self.build_phases()
        for extension in self.list_extensions():
            phases = extension.extend_phases(phases)
        return phases

    def sample_extras(self, replay: ReplayBuffer, indices: Tensor, update_index: int) -> dict[str, Tensor]:
        extras: dict[str, Tensor] = {}
        for extension in self.list_extensions():
            for name, observations in extension.sample_extras(replay, indices, update_index).items():
                require(name not in extras, f"{extension.spec.name} and another extension both sample extras[{name}]")
                extras[name] = observations
        return extras

    @torch.no_grad()
    def build_views(self, batch: Batch) -> Views:
        has_masks = isinstance(self.spaces, MaskedSpaces)
        views = super().build_views(batch.map_observations(self.spaces.select_rgb) if has_masks else batch)
        for extension in self.list_extensions():
            views = extension.transform_views(views, batch)
        return views

    def get_metrics(self) -> dict[str, Tensor]:
        return {name: value for extension in self.list_extensions() for name, value in extension.get_metrics().items()}

    def describe_loss_inputs(self) -> dict[str, tuple[str, ...]]:
        loss_inputs = self.loss_views._asdict()
        for extension in self.list_extensions():
            loss_inputs = extension.describe_loss_inputs(loss_inputs)
        return loss_inputs

    def build_preview_images(self, frames: Tensor) -> dict[str, Tensor]:
        return {
            label: images
            for extension in self.list_extensions()
            for label, images in extension.build_preview_images(frames).items()
        }

    def get_adapter_factory(self) -> AdapterFactory | None:
        factories = (extension.get_adapter_factory() for extension in self.list_extensions())
        return next(filter(None, factories), None) or super().get_adapter_factory()


def _iter_unprefixed_keys(learner: QLearner, prefix: str) -> Iterator[tuple[str, str]]:
    """Yield each weight of an extension with `has_unprefixed_weights` as (module path, stored key)."""
    for extension in learner.list_extensions():
        if extension.has_unprefixed_weights:
            for key in extension.state_dict():
                yield f"{prefix}extensions.{extension.spec.key}.{key}", prefix + key


def _remove_extension_prefixes(learner: QLearner, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for module_path, stored_key in _iter_unprefixed_keys(learner, prefix):
        require(stored_key not in state_dict, f"the learner and its extensions have two weights named {stored_key}")
        state_dict[stored_key] = state_dict.pop(module_path)


def _add_extension_prefixes(learner: QLearner, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for module_path, stored_key in _iter_unprefixed_keys(learner, prefix):
        if stored_key in state_dict:
            state_dict[module_path] = state_dict.pop(stored_key)
