"""Decoupled Q-learning with advantage learning: one network is both the critic and the policy."""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from lit_srm.algorithms.phases import Phase, TargetUpdatePhase, Views
from lit_srm.algorithms.q_learner import QLearner, QLearnerSettings
from lit_srm.errors import require, require_at_least
from lit_srm.nets.decoupled import DecoupledActor, DecoupledCritic, compute_max_advantage


@dataclass(frozen=True)
class DecQNSettings(QLearnerSettings):
    """DecQN.

    Args:
        target_head_rate: the Polyak coefficient of the whole target network, with its encoder.
        temperature: the softmax temperature of exploration, in units of scaled reward; 0 is greedy.
        gap_weight: the fraction of Q(s, a) − max Q(s, ·) that is added to the target; 0 is plain Q-learning.
    """

    weak: Literal["none", "shift", "crop"] = "shift"
    target_period: int = 1
    temperature: float = 0.05
    gap_weight: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "model", self, "temperature")
        require(0 <= self.gap_weight < 1, f"model.gap_weight must be at least 0 and below 1, not {self.gap_weight}")


class DecQN(QLearner):
    settings_class = DecQNSettings
    defaults_name = "decqn"
    actor_name = "decoupled"
    uses_online_next_features = False
    settings: DecQNSettings
    actor: DecoupledActor
    critic: DecoupledCritic
    target_critic: DecoupledCritic

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.actor.temperature.fill_(self.settings.temperature)

    def build_critic(self) -> DecoupledCritic:
        return DecoupledCritic(self.actor)

    def build_phases(self) -> list[Phase]:
        assert self.target_encoder is not None
        tau, period = self.settings.target_head_rate, self.settings.target_period
        return [
            *super().build_phases(),
            TargetUpdatePhase.from_modules(
                [self.target_encoder, self.target_critic], [self.encoder, self.critic], tau, period
            ),
        ]

    def compute_next_value(self, online_features: Tensor, target_features: Tensor) -> Tensor:
        values, advantages = self.target_critic.actor(target_features)
        return values + compute_max_advantage(advantages)

    def apply_critic(self, features: Tensor, actions: Tensor, views: Views) -> Tensor:
        """Also cache Q(s, a) − max Q(s, ·) for the first of the critic's views as `action_gap`."""
        q_values, gaps = self.critic.compute_q_values_and_gaps(features, actions)
        views.cache["action_gap"] = gaps[: len(views.weak.action)]
        return q_values

    def adjust_target(self, td_target: Tensor, views: Views) -> Tensor:
        return td_target + self.settings.gap_weight * views.cache["action_gap"]

    def describe_loss_inputs(self) -> dict[str, tuple[str, ...]]:
        return {loss: views for loss, views in super().describe_loss_inputs().items() if loss != "actor"}
