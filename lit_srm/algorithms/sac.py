"""Soft actor-critic from pixels. DrQ, RAD and SVEA are this learner with other views."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lit_srm.algorithms.actor_critic import ActorCritic, ActorCriticSettings
from lit_srm.algorithms.phases import GradientPhase, Phase, TargetUpdatePhase, Views
from lit_srm.errors import require, require_at_least, require_fraction
from lit_srm.nets.encoders.base import Encoder
from lit_srm.nets.heads import SquashedGaussianActor


@dataclass(frozen=True)
class SACSettings(ActorCriticSettings):
    """The algorithm; the defaults are the SRM paper's.

    Args:
        temperature_rate: Adam's learning rate for log α, which is updated with the actor.
        initial_temperature: the initial value of α.
        target_encoder_rate: the Polyak coefficient of the target's encoder and projection.
        temperature_beta1: Adam's β₁ for log α.
        use_target_encoder: if false, as in DrQ-v2, the target uses the online encoder, and the actor's loss reuses the
            features of the critic's loss.
        exact_log_prob: compute tanh's log-derivative exactly; otherwise as DMC-GB's log(1 − a² + 1e-6).
        critic_loss_scale: a factor on the critic's loss, which is the sum of its two heads' losses.
    """

    temperature_rate: float = 1e-4
    initial_temperature: float = 0.1
    target_encoder_rate: float = 0.05
    temperature_beta1: float = 0.5
    use_target_encoder: bool = True
    exact_log_prob: bool = False
    critic_loss_scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, "model", self, "temperature_rate", "critic_loss_scale")
        require(
            0 <= self.temperature_beta1 < 1,
            f"model.temperature_beta1 must be at least 0 and below 1, not {self.temperature_beta1}",
        )
        require(
            self.initial_temperature > 0, f"model.initial_temperature must be above 0, not {self.initial_temperature}"
        )
        require_fraction("model.target_encoder_rate", self.target_encoder_rate)


class SAC(ActorCritic):
    """A squashed Gaussian actor, a learned temperature, and by default a target encoder."""

    settings_class = SACSettings
    settings: SACSettings
    actor: SquashedGaussianActor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(self.settings.initial_temperature)))

    def build_target_encoder(self) -> Encoder | None:
        return super().build_target_encoder() if self.settings.use_target_encoder else None

    def build_phases(self) -> list[Phase]:
        settings, critic, target = self.settings, self.critic, self.target_critic
        target_modules: list[nn.Module] = [target.projection]
        online_modules: list[nn.Module] = [critic.projection]
        if self.target_encoder is not None:
            target_modules.append(self.target_encoder)
            online_modules.append(self.encoder)
        return [
            *super().build_phases(),
            GradientPhase(
                "alpha",
                self.compute_alpha_loss,
                [self.log_alpha],
                settings.temperature_rate,
                settings.actor_period,
                beta1=settings.temperature_beta1,
            ),
            TargetUpdatePhase.from_modules(
                [target.heads], [critic.heads], settings.target_head_rate, settings.target_period
            ),
            TargetUpdatePhase.from_modules(
                target_modules, online_modules, settings.target_encoder_rate, settings.target_period
            ),
        ]

    def compute_next_value(self, online_features: Tensor, target_features: Tensor) -> Tensor:
        action, log_prob = self.actor.sample_action(online_features, self.settings.exact_log_prob)
        return self.reduce_q_values(self.target_critic(target_features, action)) - self.log_alpha.exp() * log_prob

    def compute_critic_loss(self, views: Views) -> Tensor:
        loss, scale = super().compute_critic_loss(views), self.settings.critic_loss_scale
        return loss if scale == 1 else scale * loss

    def compute_actor_loss(self, views: Views) -> Tensor:
        features = self.get_actor_features(views)
        action, log_prob = self.actor.sample_action(features, self.settings.exact_log_prob)
        views.cache["log_prob"] = log_prob.detach()
        q = self.evaluate_actions(features, action)
        return (self.log_alpha.detach().exp() * log_prob - q).mean()

    def compute_alpha_loss(self, views: Views) -> Tensor:
        return self.log_alpha.exp() * (self.spaces.actions - views.cache["log_prob"].mean())

    def get_metrics(self) -> dict[str, Tensor]:
        return super().get_metrics() | {"alpha": self.log_alpha.detach().exp()}
