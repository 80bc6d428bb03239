"""DrQ-v2: a deterministic actor with scheduled noise, and no temperature or target encoder."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from lit_srm.algorithms.actor_critic import ActorCritic, ActorCriticSettings
from lit_srm.algorithms.phases import Phase, TargetUpdatePhase, Views
from lit_srm.errors import require, require_at_least
from lit_srm.nets.heads import DeterministicActor


@dataclass(frozen=True)
class DrQV2Settings(ActorCriticSettings):
    """DrQ-v2.

    Args:
        target_head_rate: the Polyak coefficient of the target's projection and Q heads.
        initial_noise: the standard deviation of the action noise at the start.
        final_noise: the standard deviation of the action noise after `noise_decay_updates`.
        noise_decay_updates: the number of updates over which the standard deviation changes linearly.
        noise_clip: the maximum absolute noise in the target and in the actor's loss. Exploration is not clipped.
    """

    weak: Literal["none", "shift", "crop"] = "shift"
    learning_rate: float = 1e-4
    actor_period: int = 1
    target_period: int = 1
    initial_noise: float = 1.0
    final_noise: float = 0.1
    noise_decay_updates: float = 50_000
    noise_clip: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "model", self, "initial_noise", "final_noise", "noise_clip")
        require(
            self.noise_decay_updates > 0, f"model.noise_decay_updates must be above 0, not {self.noise_decay_updates}"
        )


class DrQV2(ActorCritic):
    settings_class = DrQV2Settings
    defaults_name = "drqv2"
    actor_name = "deterministic"
    has_target_encoder = False
    settings: DrQV2Settings
    actor: DeterministicActor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.before_update(0)

    def before_update(self, update_index: int) -> None:
        """Write the scheduled noise into the actor's buffer, since a CUDA graph would freeze a Python number."""
        settings = self.settings
        progress = min(update_index / settings.noise_decay_updates, 1)
        self.actor.noise_std.fill_(settings.initial_noise + progress * (settings.final_noise - settings.initial_noise))

    def build_phases(self) -> list[Phase]:
        tau, period = self.settings.target_head_rate, self.settings.target_period
        return [
            *super().build_phases(),
            TargetUpdatePhase.from_modules([self.target_critic], [self.critic], tau, period),
        ]

    def compute_next_value(self, online_features: Tensor, target_features: Tensor) -> Tensor:
        action = self.actor.sample_action(online_features, self.settings.noise_clip)
        return self.reduce_q_values(self.target_critic(target_features, action))

    def compute_actor_loss(self, views: Views) -> Tensor:
        features = self.get_actor_features(views)
        return -self.evaluate_actions(features, self.actor.sample_action(features, self.settings.noise_clip)).mean()

    def get_metrics(self) -> dict[str, Tensor]:
        return super().get_metrics() | {"noise_std": self.actor.noise_std.clone()}
