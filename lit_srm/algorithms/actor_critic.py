"""The base class of SAC and DrQ-v2: twin critics, and an actor with a loss of its own."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from lit_srm.algorithms.phases import GradientPhase, Phase, Views, collect_parameters
from lit_srm.algorithms.q_learner import QLearner, QLearnerSettings
from lit_srm.algorithms.views import concatenate_tensors
from lit_srm.errors import require_at_least
from lit_srm.nets.heads import TwinCritic
from lit_srm.nets.layers import add_dropout


@dataclass(frozen=True)
class ActorCriticSettings(QLearnerSettings):
    """The algorithm.

    Args:
        actor_period: updates between the actor's steps.
        q_reduction: how the target and the actor's loss combine the two Q heads.
    """

    actor_period: int = 2
    q_reduction: Literal["min", "mean"] = "min"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "model", self, "actor_period")


class ActorCritic(QLearner):
    """A learner whose actor maximizes twin critics.

    A subclass implements `compute_next_value` and `compute_actor_loss`, and adds its target updates to `build_phases`.
    """

    settings_class = ActorCriticSettings
    settings: ActorCriticSettings
    critic: TwinCritic
    target_critic: TwinCritic

    def build_critic(self) -> TwinCritic:
        critic = TwinCritic(self.encoder.output_dim, self.spaces.actions, self.settings.net)
        if self.dropout_probability:
            add_dropout(critic, self.dropout_probability)
        return critic

    @abstractmethod
    def compute_actor_loss(self, views: Views) -> Tensor: ...

    def build_phases(self) -> list[Phase]:
        learning_rate, period = self.settings.learning_rate, self.settings.actor_period
        return [
            *super().build_phases(),
            GradientPhase("actor", self.compute_actor_loss, collect_parameters(self.actor), learning_rate, period),
        ]

    def get_actor_features(self, views: Views) -> Tensor:
        """Return the features of the actor's views, without gradients.

        They are those of the critic's pass, from before its step, if that pass covers these views and either the
        encoder is frozen or there is no target encoder.
        """
        critic_views, actor_views = self.loss_views.critic, self.loss_views.actor
        can_reuse = self.target_encoder is None or self.encoder.is_frozen
        if not can_reuse or any(name not in critic_views for name in actor_views):
            return self.encode_actor_views(views).detach()
        features = views.cache["critic_features"].detach().chunk(len(critic_views))
        return concatenate_tensors([features[critic_views.index(name)] for name in actor_views])

    def evaluate_actions(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the reduced Q-values of the `actions` that the actor computed from `features`."""
        for extension in self.list_extensions():
            features = extension.select_q_features(features)
        return self.reduce_q_values(self.critic(features, actions))

    def reduce_q_values(self, q_values: Tensor) -> Tensor:
        """Reduce shape (batch, 2) to (batch,), as `q_reduction` specifies."""
        return q_values.amin(1) if self.settings.q_reduction == "min" else q_values.mean(1)
