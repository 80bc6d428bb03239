"""The types that the replay buffer, the augmentations and the algorithms pass to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor


@dataclass(frozen=True)
class Spaces:
    """An environment's observation shape, (`channels`, `size`, `size`), and its action dimension, `actions`."""

    channels: int
    size: int
    actions: int
    # The number of channels that the replay buffer stores per frame.
    frame_channels: ClassVar[int] = 3

    def select_rgb(self, observations: Tensor) -> Tensor:
        """Return the RGB channels of observations from the replay buffer."""
        return observations.unflatten(1, (-1, self.frame_channels))[:, :, :3].flatten(1, 2)


class MaskedSpaces(Spaces):
    """The replay buffer stores each frame's segmentation mask as a fourth channel, so one crop applies to both."""

    frame_channels = 4

    def select_masks(self, observations: Tensor) -> Tensor:
        """Return the masks of observations from the replay buffer, with one channel per frame."""
        return observations[:, 3 :: self.frame_channels]


@dataclass
class Batch:
    """Transitions that span up to n agent steps each.

    Attributes:
        obs: (batch, 3 × frames, height, width), oldest frame first; uint8 from the replay buffer, and floats in
            [0, 1] in an algorithm's views. With `MaskedSpaces`, the replay buffer returns 4 × frames channels.
        action: (batch, action_dim), the action taken at `obs`.
        rewards: (batch, n), one per step of the transition, and zero after its last step.
        steps: (batch,), the number of agent steps in the transition.
        not_terminal: (batch,), zero if `next_obs` is terminal. Truncation by a time limit is not terminal.
        next_obs: The observations after the last step; None in a view that the target is not computed on.
        extras: Additional observations that an algorithm sampled for an auxiliary loss.
        indices: (batch,), where the transitions start in the replay buffer; None if they are not from one.
    """

    obs: Tensor
    action: Tensor
    rewards: Tensor
    steps: Tensor
    not_terminal: Tensor
    next_obs: Tensor | None
    extras: dict[str, Tensor] = field(default_factory=dict)
    indices: Tensor | None = None

    def map_observations(self, transform: Callable[[Tensor], Tensor]) -> "Batch":
        return replace(
            self,
            obs=transform(self.obs),
            next_obs=None if self.next_obs is None else transform(self.next_obs),
            extras={name: transform(observations) for name, observations in self.extras.items()},
        )
