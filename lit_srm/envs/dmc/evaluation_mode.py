"""A mode is a label, the appearances of its evaluation episodes, and a distribution of training appearances."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from lit_srm.envs.dmc.appearance import TRAINING_APPEARANCE, Appearance, merge_appearances

AppearanceSampler = Callable[[np.random.RandomState], Appearance]
# A smaller set of files is shared by training and evaluation, because half of it would be too few for either.
_MIN_SPLIT_SIZE = 100
_MAX_HELD_OUT_COUNT = 100


@dataclass(frozen=True)
class EvaluationMode:
    """Scores are stored under `label`.

    Args:
        appearances: those of evaluation; empty if the mode is not defined for the task.
        training_sampler: generates a new training appearance; None samples one of `appearances`.
    """

    label: str
    appearances: Sequence[Appearance]
    training_sampler: AppearanceSampler | None = field(default=None, compare=False)

    def get_appearance(self, episode: int) -> Appearance:
        """Return an evaluation episode's appearance. None repeats before all have been used."""
        permutation_index, index = divmod(episode, len(self.appearances))
        return self.appearances[self._get_permutation(permutation_index)[index]]

    def list_used_appearances(self, episode_count: int | None) -> Sequence[Appearance]:
        """Return those of `appearances` that the first `episode_count` evaluation episodes use, or all for None."""
        return [self.appearances[index] for index in self._get_permutation(0)[:episode_count]]

    def get_training_appearance(self, run_seed: int, episode: int) -> Appearance:
        """Return a training episode's appearance, which depends only on the arguments."""
        return self.sample_training_appearance(np.random.RandomState([7, run_seed, episode]))

    def sample_training_appearance(self, rng: np.random.RandomState) -> Appearance:
        """Without a `training_sampler`, a large set excludes the appearances of the first evaluation episodes."""
        if self.training_sampler is not None:
            return self.training_sampler(rng)
        count = len(self.appearances)
        held_out_count = min(count // 2, _MAX_HELD_OUT_COUNT) if count >= _MIN_SPLIT_SIZE else 0
        return self.appearances[self._get_permutation(0)[rng.randint(held_out_count, count)]]

    def _get_permutation(self, permutation_index: int) -> np.ndarray:
        return np.random.RandomState([2, permutation_index]).permutation(len(self.appearances))


TRAIN_MODE = EvaluationMode("train", [TRAINING_APPEARANCE])


def format_label(name: str, available_count: int, expected_count: int, fingerprint: str) -> str:
    partial_suffix = f"_partial_{available_count}of{expected_count}" if available_count < expected_count else ""
    return f"{name}{partial_suffix}_{fingerprint}"


def format_partial_label(name: str, available_files: Sequence[str], expected_count: int) -> str:
    digest = hashlib.sha256(b"".join(hashlib.sha256(file.encode()).digest() for file in available_files)).hexdigest()
    return format_label(name, len(available_files), expected_count, digest[:8])


def sample_merged_appearance(modes: Sequence[EvaluationMode], rng: np.random.RandomState) -> Appearance:
    return merge_appearances(mode.sample_training_appearance(rng) for mode in modes)


@dataclass(frozen=True)
class _ComposedMode(EvaluationMode):
    components: Sequence[EvaluationMode] = ()

    def get_appearance(self, episode: int) -> Appearance:
        return merge_appearances(mode.get_appearance(episode) for mode in self.components)


def compose_modes(modes: Sequence[EvaluationMode]) -> EvaluationMode:
    """Return the mode whose episode n combines episode n of each of `modes`. `appearances` holds only the first."""
    is_defined = all(mode.appearances for mode in modes)
    return _ComposedMode(
        "+".join(mode.label for mode in modes),
        [merge_appearances(mode.get_appearance(0) for mode in modes)] if is_defined else [],
        functools.partial(sample_merged_appearance, modes),
        modes,
    )
