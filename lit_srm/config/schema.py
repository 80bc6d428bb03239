"""The sections of a config that the training loop reads. Their docstrings are the help text of their keys."""

import math
from dataclasses import dataclass
from fractions import Fraction

from lit_srm.envs.dmc.modes import parse_mode_names, prepend_train_mode
from lit_srm.errors import require, require_at_least, require_fraction


@dataclass(frozen=True)
class DataSettings:
    """Settings for collecting and sampling transitions.

    Args:
        batch_size: transitions per update.
        n_step: agent steps of reward before a target bootstraps.
        warmup_steps: agent steps of random actions; their updates run when the warm-up ends.
        updates_per_step: updates per agent step.
        replay_steps: capacity of the replay buffer in agent steps; null stores all steps of the run.
        num_envs: environments that each rank steps in parallel, with one batched policy call. Budgets are totals.
        priority_exponent: transitions are sampled by their latest absolute TD error to this power; 0 is uniform.
    """

    batch_size: int = 128
    n_step: int = 1
    warmup_steps: int = 1000
    updates_per_step: float = 1.0
    replay_steps: int | None = None
    num_envs: int = 1
    priority_exponent: float = 0.0

    def __post_init__(self) -> None:
        require_at_least(1, "data", self, "batch_size", "n_step", "warmup_steps", "replay_steps", "num_envs")
        require_at_least(0.001, "data", self, "updates_per_step")
        require_fraction("data.priority_exponent", self.priority_exponent)

    @property
    def update_ratio(self) -> Fraction:
        return Fraction(self.updates_per_step).limit_denominator(1000)

    def compute_budget(self, frames: int, action_repeat: int) -> tuple[int, int]:
        """Return the number of agent steps and the number of updates in a run of `frames` frames."""
        step_count = math.ceil(frames / action_repeat)
        require(
            step_count >= self.warmup_steps,
            f"frames={frames} gives {step_count} agent steps at env.action_repeat={action_repeat}, fewer than the "
            f"warm-up of data.warmup_steps={self.warmup_steps}; increase frames or decrease data.warmup_steps",
        )
        update_count = math.floor(step_count * self.update_ratio)
        require(
            update_count >= 1,
            f"frames={frames} gives {step_count} agent steps and no update at "
            f"data.updates_per_step={self.updates_per_step}; increase frames or data.updates_per_step",
        )
        return step_count, update_count


@dataclass(frozen=True)
class EvaluationSettings:
    """Settings for evaluating the policy.

    Args:
        modes: the test distributions to evaluate in addition to `train`, comma-separated.
        every: frames between evaluations during training; null evaluates only at the end.
        episodes: episodes per mode in those evaluations.
        final_episodes: episodes per mode in the final evaluation.
        parallel: parallel episodes per device, each in its own process; null divides the cores among the ranks.
        background: evaluate in a separate process during training. null enables this on a GPU or with an idle core,
            unless `trainer.callbacks` is set, because callbacks would receive the scores late.
        video: record a video of the first episode of the final evaluation.
    """

    modes: list[str] | str = "train"
    every: int | None = None
    episodes: int = 30
    final_episodes: int = 30
    parallel: int | None = None
    background: bool | None = None
    video: bool = True

    def __post_init__(self) -> None:
        require_at_least(1, "evaluation", self, "every", "episodes", "final_episodes", "parallel")
        parse_mode_names(self.modes)

    @property
    def mode_names(self) -> list[str]:
        return prepend_train_mode(self.modes)


@dataclass(frozen=True)
class CheckpointSettings:
    """Settings for checkpoints.

    Args:
        every: seconds between checkpoints. null does not save the replay buffer, so the run cannot be resumed.
        keep_replay: keep a finished run's replay buffer, which extending the run requires.
    """

    every: float | None = 120
    keep_replay: bool = True

    def __post_init__(self) -> None:
        require_at_least(0, "checkpoint", self, "every")


@dataclass(frozen=True)
class SpeedSettings:
    """Speed settings. For null, a new run selects a value by its device, and a resumed run keeps its stored value.

    Args:
        compile: pass sampling and each loss through `torch.compile`; chosen on a GPU from 50,000 updates.
        graph: replay updates and acting as CUDA graphs; chosen on a GPU.
        tf32: allow TensorFloat-32 in the float32 matrix products of updates; chosen on a GPU.
    """

    compile: bool | None = None
    graph: bool | None = None
    tf32: bool | None = None
