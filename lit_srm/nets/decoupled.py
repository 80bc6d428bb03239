"""DecQN's network: a state value, and an advantage for each bin of each action dimension."""

import torch
from torch import Tensor, nn

from lit_srm.errors import require
from lit_srm.nets.layers import build_mlp, build_projection
from lit_srm.nets.settings import NetSettings
from lit_srm.precision import promote_to_float32

# Small initial advantages make the first Boltzmann policy nearly uniform.
_OUTPUT_GAIN = 0.1


class DecoupledActor(nn.Module):
    """Selects one of `action_bins` evenly spaced values in each action dimension. The algorithm sets `temperature`."""

    temperature: Tensor

    def __init__(self, feature_dim: int, action_dim: int, net_settings: NetSettings) -> None:
        super().__init__()
        self.action_dim, self.bin_count = action_dim, net_settings.action_bins
        self.projection = build_projection(feature_dim, net_settings)
        self.layers = build_mlp(net_settings.projection, 1 + action_dim * self.bin_count, net_settings)
        self.layers.get_parameter(f"{len(self.layers) - 1}.weight").detach().mul_(_OUTPUT_GAIN)
        self.register_buffer("temperature", torch.ones(()))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return values, (batch,), and advantages, (batch, action_dim, bin_count), whose mean over the bins is 0."""
        outputs = promote_to_float32(self.layers(self.projection(features)))
        advantages = outputs[:, 1:].unflatten(1, (self.action_dim, self.bin_count))
        return outputs[:, 0], advantages - advantages.mean(2, keepdim=True)

    def compute_mode(self, features: Tensor) -> Tensor:
        return self._select_actions(self(features)[1])

    def sample_exploration_action(self, features: Tensor) -> Tensor:
        """Sample each dimension from softmax(advantages / temperature), with Gumbel noise."""
        advantages = self(features)[1]
        return self._select_actions(advantages - self.temperature * torch.empty_like(advantages).exponential_().log())

    def _select_actions(self, scores: Tensor) -> Tensor:
        return scores.argmax(2).to(scores.dtype) * (2 / (self.bin_count - 1)) - 1


def compute_max_advantage(advantages: Tensor) -> Tensor:
    """Return the advantage of the greedy action, shape (batch,)."""
    return advantages.amax(2).mean(1)


def compute_action_advantage(advantages: Tensor, actions: Tensor) -> Tensor:
    """Return the advantage of `actions`, shape (batch,). It is linear between bins, where warm-up actions lie."""
    bin_count = advantages.shape[2]
    positions = (actions[:, :, None] + 1) * ((bin_count - 1) / 2)
    weights = (1 - (positions - torch.arange(bin_count, device=actions.device)).abs()).relu()
    return (weights * advantages).sum(2).mean(1)


class DecoupledCritic(nn.Module):
    """The Q-function of a `DecoupledActor`. It has no weights of its own."""

    def __init__(self, actor: DecoupledActor) -> None:
        super().__init__()
        require(
            isinstance(actor, DecoupledActor),
            f"DecoupledCritic needs actor_name = 'decoupled', but the actor is a {type(actor).__name__}",
        )
        self.actor = actor

    @property
    def projection(self) -> nn.Sequential:
        return self.actor.projection

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Return Q-values of shape (batch, 1)."""
        return self.compute_q_values_and_gaps(features, action)[0]

    def compute_q_values_and_gaps(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Return Q-values, (batch, 1), and Q(s, a) − max Q(s, ·), (batch,), which has no gradient."""
        values, advantages = self.actor(features)
        action_advantages = compute_action_advantage(advantages, action)
        gaps = action_advantages.detach() - compute_max_advantage(advantages.detach())
        return (values + action_advantages)[:, None], gaps
