"""Measures the sensitivity of an agent's actions and Q-values to a perturbation of its observations."""

import torch
from torch import Tensor

from lit_srm.nets.heads import Critic
from lit_srm.nets.policy import Policy


class SensitivityProbe:
    """Always evaluates the critic at the action that the policy selects for the unperturbed observation."""

    @torch.inference_mode()
    def __init__(self, policy: Policy, critic: Critic | None, observations: Tensor) -> None:
        self.policy, self.critic = policy, critic
        features = policy.encode_observations(observations)
        self._action = policy.actor.compute_mode(features)
        self._q = critic(features, self._action).amin(1) if critic else None

    @torch.inference_mode()
    def measure_change(self, perturbed_observations: Tensor) -> dict[str, float | None]:
        """Return the mean absolute change in the action, whose range is [-1, 1], and in the Q-value."""
        features, q_change = self.policy.encode_observations(perturbed_observations), None
        if self.critic and self._q is not None:
            q_change = float((self.critic(features, self._action).amin(1) - self._q).abs().mean())
        action = self.policy.actor.compute_mode(features)
        return {"action_change": float((action - self._action).abs().mean()), "q_change": q_change}
