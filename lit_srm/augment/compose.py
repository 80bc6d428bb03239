"""Applies augmentations to whole transitions, and combines them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_srm.batch import Batch
from lit_srm.errors import require_fraction
from lit_srm.resampling import center_crop


def augment_batch(augmentation: nn.Module, batch: Batch) -> Batch:
    """Call the module's `transition` method if it has one; otherwise augment s and s′ independently."""
    transition: Callable[[Batch], Batch] | None = getattr(augmentation, "transition", None)
    if transition is not None:
        # A copy, so that a method that assigns to its fields changes no other view.
        return transition(replace(batch))
    obs = augmentation(batch.obs)
    return replace(batch, obs=obs, next_obs=None if batch.next_obs is None else augmentation(batch.next_obs))


def is_built_in(augmentation: nn.Module) -> bool:
    """Return whether lit_srm defines every submodule. Other modules may sample on the host or keep state in Python."""
    return all(
        type(module) in (nn.Identity, nn.ModuleList) or type(module).__module__.startswith("lit_srm.")
        for module in augmentation.modules()
    )


def collect_hooks(name: str, root: nn.Module) -> list[Callable[..., Any]]:
    """Return the method `name` of each module within `root` that has it."""
    return [getattr(module, name) for module in root.modules() if hasattr(module, name)]


class Chain(nn.Sequential):
    """Applies its members from left to right."""

    def transition(self, batch: Batch) -> Batch:
        for member in self:
            batch = augment_batch(member, batch)
        return batch


def get_chain_members(augmentation: nn.Module) -> list[nn.Module]:
    """Return the members of a `Chain`, or a list of `augmentation` alone."""
    return list(augmentation) if isinstance(augmentation, Chain) else [augmentation]


class RandomChoice(nn.Module):
    """Applies one randomly selected member to each sample, the same for s and s′.

    Every member processes the whole batch, since indexing by a random mask would synchronize with the device.
    """

    def __init__(self, members: Sequence[nn.Module], weights: Sequence[float] | None = None) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.weights = list(weights or [1 / len(members)] * len(members))

    def forward(self, observations: Tensor) -> Tensor:
        return self._select_outputs(
            torch.rand(len(observations), device=observations.device), [member(observations) for member in self.members]
        )

    def transition(self, batch: Batch) -> Batch:
        random_values = torch.rand(len(batch.obs), device=batch.obs.device)
        results = [augment_batch(member, batch) for member in self.members]
        selected: dict[str, Any] = {
            name: self._select_outputs(random_values, [getattr(result, name) for result in results])
            # A member that constructs its own Batch may omit `indices`.
            for name, value in vars(replace(batch, indices=None)).items()
            if isinstance(value, Tensor) and any(getattr(result, name) is not value for result in results)
        }
        return replace(batch, **selected)

    def _select_outputs(self, random_values: Tensor, candidates: list[Tensor]) -> Tensor:
        if candidates[0].ndim == 4:
            # If one member crops, center-crop the other outputs to its size.
            width = min(candidate.shape[-1] for candidate in candidates)
            candidates = [center_crop(candidate, width) for candidate in candidates]
        selected, cumulative_probability = candidates[0], 0.0
        random_values = random_values.view(-1, *[1] * (selected.ndim - 1))
        for weight, candidate in zip(self.weights[:-1], candidates[1:], strict=True):
            cumulative_probability += weight
            selected = torch.where(random_values >= cumulative_probability, candidate, selected)
        return selected


def apply_with_probability(augmentation: nn.Module, p: float) -> nn.Module:
    """Apply `augmentation` to each sample with probability `p`."""
    require_fraction("an augmentation's p", p)
    return augmentation if p == 1 else RandomChoice([augmentation, nn.Identity()], [p, 1 - p])
