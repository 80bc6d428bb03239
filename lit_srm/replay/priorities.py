"""Sampling weights from TD errors, for prioritized replay."""

import torch
from torch import Tensor

# Each sample is selected from this many uniform candidates, so no transition is oversampled by more than this factor.
CANDIDATE_COUNT = 16
# Added to each TD error, in units of scaled reward, so that every transition can be sampled again.
_ERROR_OFFSET = 0.01


class Priorities:
    """A priority for each slot of a replay buffer. Every method can run in a CUDA graph.

    Attributes:
        initial_value: The priority of a new transition, which is the largest one of the latest update.
    """

    def __init__(self, slot_count: int, exponent: float, device: torch.device) -> None:
        self.exponent = exponent
        self.values = torch.ones(slot_count, dtype=torch.float32, device=device)
        self.initial_value = self.values.new_ones(())

    def reset_slot(self, index: int) -> None:
        self.values[index].copy_(self.initial_value)

    def select_indices(self, candidates: Tensor) -> Tensor:
        """Select one index from each row of `candidates`, with probability proportional to its priority."""
        priorities = self.values[candidates]
        columns = (priorities / torch.empty_like(priorities).exponential_()).argmax(1, keepdim=True)
        return candidates.gather(1, columns)[:, 0]

    def record_errors(self, indices: Tensor, td_errors: Tensor) -> None:
        """Set the priorities of `indices` from their absolute `td_errors`. A repeated index gets its largest one."""
        priorities = (td_errors.to(self.values) + _ERROR_OFFSET) ** self.exponent
        self.values.scatter_reduce_(0, indices.to(self.values.device), priorities, "amax", include_self=False)
        self.initial_value.copy_(priorities.max())
