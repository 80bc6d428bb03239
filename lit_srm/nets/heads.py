"""The actor and the critic, each on the encoder's features."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_srm.nets.decoupled import DecoupledActor, DecoupledCritic
from lit_srm.nets.layers import apply_batched_mlps, build_mlp, build_projection
from lit_srm.nets.settings import NetSettings
from lit_srm.precision import promote_to_float32

_MAX_ACTION = 1 - 1e-6


class SquashedGaussianActor(nn.Module):
    """A Gaussian policy squashed by tanh."""

    def __init__(self, feature_dim: int, action_dim: int, net_settings: NetSettings) -> None:
        super().__init__()
        self.projection = build_projection(feature_dim, net_settings)
        self.layers = build_mlp(net_settings.projection, 2 * action_dim, net_settings)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gaussian's mean, and its log standard deviation within (-10, 2)."""
        mean, raw_log_std = promote_to_float32(self.layers(self.projection(features))).chunk(2, 1)
        return mean, 6 * raw_log_std.tanh() - 4

    def sample_action(self, features: Tensor, exact_log_prob: bool = False) -> tuple[Tensor, Tensor]:
        """Return actions, (batch, action_dim), and their log-probabilities, (batch,).

        Without `exact_log_prob`, tanh's derivative is at least 1e-6, as in DMC-GB.
        """
        mean, log_std = self(features)
        noise = torch.randn_like(mean)
        pre_tanh = torch.addcmul(mean, noise, log_std.exp())
        action = pre_tanh.tanh()
        if exact_log_prob:
            log_det_jacobian = 2 * (math.log(2) - pre_tanh - F.softplus(-2 * pre_tanh))
        else:
            log_det_jacobian = ((1 - action.square()).relu() + 1e-6).log()
        return action, -(0.5 * noise.square() + log_std + log_det_jacobian).sum(1) - 0.5 * math.log(
            math.tau
        ) * mean.shape[1]

    def compute_mode(self, features: Tensor) -> Tensor:
        return self(features)[0].tanh()

    def sample_exploration_action(self, features: Tensor) -> Tensor:
        return self.sample_action(features)[0]


class DeterministicActor(nn.Module):
    """DrQ-v2's actor. The algorithm schedules `noise_std`, the standard deviation of the noise on its actions."""

    noise_std: Tensor

    def __init__(self, feature_dim: int, action_dim: int, net_settings: NetSettings) -> None:
        super().__init__()
        self.projection = build_projection(feature_dim, net_settings)
        self.layers = build_mlp(net_settings.projection, action_dim, net_settings)
        self.register_buffer("noise_std", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        return promote_to_float32(self.layers(self.projection(features))).tanh()

    def sample_action(self, features: Tensor, noise_clip: float | None = None) -> Tensor:
        """Add Gaussian noise within ±`noise_clip`, and clamp to the action range with a straight-through gradient."""
        mean = self(features)
        noise = torch.randn_like(mean) * self.noise_std
        action = mean + (noise if noise_clip is None else noise.clamp(-noise_clip, noise_clip))
        return action - action.detach() + action.detach().clamp(-_MAX_ACTION, _MAX_ACTION)

    def compute_mode(self, features: Tensor) -> Tensor:
        return self(features)

    def sample_exploration_action(self, features: Tensor) -> Tensor:
        return self.sample_action(features)


# By the name that a policy file stores.
ACTORS: dict[str, type[SquashedGaussianActor | DeterministicActor | DecoupledActor]] = {
    "gaussian": SquashedGaussianActor,
    "deterministic": DeterministicActor,
    "decoupled": DecoupledActor,
}


class TwinCritic(nn.Module):
    """Two Q-functions on one projection."""

    def __init__(self, feature_dim: int, action_dim: int, net_settings: NetSettings) -> None:
        super().__init__()
        self.projection = build_projection(feature_dim, net_settings)
        self.heads = nn.ModuleList(build_mlp(net_settings.projection + action_dim, 1, net_settings) for _ in range(2))

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Return Q-values of shape (batch, 2)."""
        state_action = torch.cat([self.projection(features), action], 1)
        # Batching the heads is faster on a GPU. On a CPU it only adds the cost of stacking their weights.
        if state_action.is_cpu:
            return promote_to_float32(torch.cat([head(state_action) for head in self.heads], 1))
        return promote_to_float32(apply_batched_mlps(self.heads, state_action))


type Critic = TwinCritic | DecoupledCritic
