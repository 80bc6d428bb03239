"""Steps the environments and fills the replay buffer."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_srm import distributed
from lit_srm.batch import MaskedSpaces, Spaces
from lit_srm.config.schema import DataSettings
from lit_srm.envs.dmc.appearance import Appearance
from lit_srm.envs.dmc.modes import TRAIN_MODE, EvaluationMode
from lit_srm.envs.physics_errors import PhysicsErrorCounter
from lit_srm.envs.settings import get_training_seed
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.errors import require
from lit_srm.nets.policy import Policy
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.replay.memory import select_storage_device
from lit_srm.runs.directory import Counters
from lit_srm.training.episode_runner import EpisodeRunner

# Launches the policy on a batch of observations, and returns a function that waits for the actions.
type Explore = Callable[[np.ndarray], Callable[[], np.ndarray]]

_logger = logging.getLogger(__name__)


def build_eager_explorer(policy: Policy) -> Explore:
    return lambda observations: functools.partial(policy.act, observations, explore=True)


def get_spaces(env: SubprocessEnv) -> Spaces:
    return (MaskedSpaces if env.has_masks else Spaces)(3 * env.settings.frame_stack, env.settings.size, env.action_dim)


class UpdateRequest(NamedTuple):
    """Requests one update on `batch_size` transitions of `replay`. The module samples them, so that a graph can.

    It is not a dataclass, since Lightning would deep-copy one, including the replay buffer.

    Attributes:
        collect_overlapped_steps: to be called once, after sampling and before the host waits for any new weights.
    """

    replay: ReplayBuffer
    batch_size: int
    collect_overlapped_steps: Callable[[], None] = lambda: None


class Collector:
    """Collects the experience for each update of a run of `frames` frames.

    As in the benchmark's loop, an action is selected before an update and its transition is stored after it. The
    simulator therefore runs during the update, with the same result as sequential execution.

    With several ranks, every counter and setting is a total. The ranks share one schedule's steps round-robin.

    A rank assigns its steps to its environments round-robin. The first step of each round stores the previous round's
    results in a fixed order, calls the policy once and starts the round's steps, so timing has no effect.

    Args:
        envs: this rank's environments, which have equal settings.
        select_action: launches the policy on a batch of observations, and returns a function that awaits the actions.
        is_graphed: whether each update is launched as one CUDA graph. The update is then queued behind the
            policy before the host waits for the action. Otherwise, where an update has several steps, the last is taken
            during the update, and the buffer has one transition fewer.
        mode: supplies each episode's appearance.
        max_started_steps: how many steps a round starts at once; by default all. Each later step of the round starts
            one more, so that simulators do not preempt a learner on the CPU. This does not affect the results.
    """

    def __init__(
        self,
        envs: Sequence[SubprocessEnv],
        settings: DataSettings,
        frames: int,
        seed: int,
        select_action: Explore,
        device: torch.device,
        is_graphed: bool = False,
        mode: EvaluationMode = TRAIN_MODE,
        max_started_steps: int | None = None,
    ) -> None:
        env = envs[0]
        self.env, self.settings, self.seed, self._mode = env, settings, seed, mode
        self._select_action, self._is_graphed = select_action, is_graphed
        self._max_started_steps = max_started_steps or len(envs)
        self._update_ratio = settings.update_ratio
        self.total_steps, self.total_updates = settings.compute_budget(frames, env.settings.action_repeat)
        world_size = distributed.get_world_size()
        require(
            settings.batch_size % world_size == 0,
            f"data.batch_size={settings.batch_size} is a total, so it must be divisible by the {world_size} ranks",
        )
        require(
            settings.warmup_steps >= world_size,
            f"data.warmup_steps={settings.warmup_steps} must be at least the number of ranks, {world_size}",
        )
        self._runners = [
            EpisodeRunner(envs[i], functools.partial(self._get_reset_arguments, i)) for i in range(len(envs))
        ]
        self.replay = self._allocate_replay(device)
        self.agent_steps = self.update_count = 0
        self._overlapped_step_count = 1 if not is_graphed and 2 * self._update_ratio <= 1 else 0
        # The function that waits for the policy's actions, and the steps of this rank that they are for.
        self._pending_actions: tuple[Callable[[], np.ndarray], range] | None = None
        # Training episodes that are not logged yet, each with the counters at its end.
        self.finished_episodes: list[tuple[Counters, float]] = []
        self._action_rng = np.random.default_rng([seed, distributed.get_rank()])
        self.physics_errors = PhysicsErrorCounter()
        # Set by `finish_collection` if training stopped before the end of the budget.
        self._state_at_early_stop: dict[str, Any] | None = None

    def _allocate_replay(self, device: torch.device) -> ReplayBuffer:
        env, spaces = self.env.settings, get_spaces(self.env)
        total_steps = min(self.total_steps, self.settings.replay_steps or self.total_steps)
        num_envs = len(self._runners)
        steps = math.ceil(total_steps / (distributed.get_world_size() * num_envs))
        # Each episode stores its first frame as well, and the oldest transition needs its whole stack. A Gymnasium
        # episode may end after any step, and the buffer can't grow later, because a CUDA graph records its address.
        episode_count = steps + 1 if env.is_gymnasium else math.ceil(steps / env.episode_steps)
        capacity = steps + episode_count + env.frame_stack
        return ReplayBuffer(
            capacity,
            spaces,
            self.settings.n_step,
            select_storage_device(ReplayBuffer.estimate_nbytes(num_envs * capacity, spaces), device),
            num_envs=num_envs,
            max_transitions=steps if env.is_gymnasium else None,
            priority_exponent=self.settings.priority_exponent,
        )

    @property
    def counters(self) -> Counters:
        return Counters(self.agent_steps * self.env.settings.action_repeat, self.agent_steps, self.update_count)

    @property
    def has_no_pending_updates(self) -> bool:
        """Whether all updates that are due after `agent_steps` steps have been requested."""
        return self.update_count + 1 > self.agent_steps * self._update_ratio

    def request_update(self, on_warmup_step: Callable[[], None] = lambda: None) -> UpdateRequest:
        """Take the steps that precede the next update. `on_warmup_step` lets a run stop during a long warm-up."""
        while self.agent_steps < self.settings.warmup_steps:
            self._begin_step()
            on_warmup_step()
        self._step_until(self.update_count + 1, self._overlapped_step_count)
        if self.update_count == 0:
            self._store_transitions()
            # If PhysicsErrors ended every warm-up step, there is nothing to sample yet.
            while not len(self.replay):
                self._start_round(range(1))
                self._store_transitions()
        self.update_count += 1
        return UpdateRequest(
            self.replay, self.settings.batch_size // distributed.get_world_size(), self._collect_overlapped_steps
        )

    def _collect_overlapped_steps(self) -> None:
        self._step_until(self.update_count)
        self._send_pending_actions()

    def _step_until(self, update_count: int, deferred_step_count: int = 0) -> None:
        while (self.agent_steps + deferred_step_count) * self._update_ratio < update_count:
            self._begin_step()

    def finish_collection(self) -> None:
        """Take the budget's steps that follow the last update, and receive the pending results.

        After an early stop, the replay buffer and `get_rank_state` stay unchanged. An uninterrupted run stores the
        pending transitions only at this rank's next round, so storing them now would make a resume inexact.
        """
        if self.update_count < self.total_updates and self._state_at_early_stop is None:
            self._state_at_early_stop = self.get_rank_state()
        while self.update_count == self.total_updates and self.agent_steps < self.total_steps:
            self._begin_step()
        self._store_transitions()

    def get_rank_state(self) -> dict[str, Any]:
        """Return this rank's state. The first environment's episode is at the top level, as in format 2."""
        if self._state_at_early_stop is not None:
            return self._state_at_early_stop
        first_state, *other_states = (runner.state_dict() for runner in self._runners)
        episode_count = first_state.pop("episode_count")
        return first_state | {
            "counts": (self.agent_steps, self.update_count, episode_count),
            "other_envs": other_states,
            "finished": [(tuple(counters), total) for counters, total in self.finished_episodes],
            "random_actions": self._action_rng.bit_generator.state,
            "physics_errors": astuple(self.physics_errors),
            "priorities": self.replay.get_priority_state(),
        }

    def set_rank_state(self, state: dict[str, Any]) -> None:
        """Restore each environment by re-executing its episode's actions. All ranks must call this."""
        self.agent_steps, self.update_count, episode_count = state["counts"]
        env_states = [state | {"episode_count": episode_count}, *state.get("other_envs", [])]
        require(
            len(env_states) == len(self._runners),
            f"the checkpoint was saved with data.num_envs={len(env_states)}, not {len(self._runners)}",
        )
        self._action_rng.bit_generator.state = state["random_actions"]
        self.finished_episodes = [(Counters(*counters), total) for counters, total in state["finished"]]
        self.physics_errors = PhysicsErrorCounter(*state.get("physics_errors", ()))
        if priority_state := state.get("priorities"):
            self.replay.set_priority_state(priority_state)
        is_reproduced = list(map(EpisodeRunner.restore_episode, self._runners, env_states))
        (has_mismatch,) = distributed.all_reduce_max(not all(is_reproduced))
        if has_mismatch and distributed.is_rank_zero():
            _logger.warning(
                "%s did not reproduce the interrupted episode from its seed and "
                "actions, so a new episode starts; the run will differ from an uninterrupted one",
                self.env.settings.task,
            )

    def _get_reset_arguments(self, env_index: int, episode_count: int) -> tuple[tuple[int, ...], Appearance]:
        local_episode = episode_count * len(self._runners) + env_index
        episode = local_episode * distributed.get_world_size() + distributed.get_rank()
        return get_training_seed(self.seed, episode), self._mode.get_training_appearance(self.seed, episode)

    @staticmethod
    def _count_local_steps(agent_steps: int) -> int:
        """Return how many of the run's first `agent_steps` steps this rank takes."""
        return len(range(distributed.get_rank(), agent_steps, distributed.get_world_size()))

    def _begin_step(self) -> None:
        if self.agent_steps % distributed.get_world_size() == distributed.get_rank():
            local_step, num_envs = self._count_local_steps(self.agent_steps), len(self._runners)
            warmup_end, env_index = self._count_local_steps(self.settings.warmup_steps), local_step % num_envs
            # The end of the warm-up splits a round, so that the policy acts only after its first updates.
            if env_index == 0 or local_step == warmup_end:
                round_end = local_step - env_index + num_envs
                self._start_round(
                    range(local_step, min(round_end, warmup_end) if local_step < warmup_end else round_end)
                )
            else:
                self._start_deferred_steps(local_step)
        self.agent_steps += 1

    def _start_deferred_steps(self, local_step: int) -> None:
        """Start the steps of the current round from `local_step` on, up to the limit and within the budget."""
        env_index, remaining_count = (
            local_step % len(self._runners),
            self._count_local_steps(self.total_steps) - local_step,
        )
        for runner in self._runners[env_index : env_index + min(self._max_started_steps, remaining_count)]:
            if runner.deferred_action is not None:
                runner.step_async(runner.deferred_action)

    def _start_round(self, local_steps: range) -> None:
        self._store_transitions()
        num_envs = len(self._runners)
        runners = {step % num_envs: self._runners[step % num_envs] for step in local_steps}
        idle_runners = {env_index: runner for env_index, runner in runners.items() if runner.obs is None}
        for runner in idle_runners.values():
            runner.reset_async()
        for env_index, runner in idle_runners.items():
            step = runner.receive_result()
            self.physics_errors.record_step(step, "a training episode")
            self.replay.start_episode(step.replay_frame, env_index)
        if self.agent_steps < self.settings.warmup_steps:
            for runner in runners.values():
                runner.step_async(self._action_rng.uniform(-1, 1, self.env.action_dim).astype(np.float32))
            return
        # A CUDA graph needs one shape, so a partial round has a row for every environment too.
        settings = self.env.settings
        observations = np.zeros((num_envs, 3 * settings.frame_stack, settings.size, settings.size), np.uint8)
        for env_index, runner in runners.items():
            assert runner.obs is not None
            observations[env_index] = runner.obs
        self._pending_actions = self._select_action(observations), local_steps
        if not self._is_graphed:
            self._send_pending_actions()

    def _send_pending_actions(self) -> None:
        if self._pending_actions is None:
            return
        (wait_for_actions, local_steps), self._pending_actions = self._pending_actions, None
        actions = wait_for_actions()
        require(
            bool(np.isfinite(actions).all()), f"training diverged: no finite action after {self.update_count} updates"
        )
        for local_step in local_steps:
            env_index = local_step % len(self._runners)
            self._runners[env_index].deferred_action = actions[env_index]
        self._start_deferred_steps(local_steps.start)

    def _store_transitions(self) -> None:
        self._send_pending_actions()
        for env_index, runner in enumerate(self._runners):
            if not runner.has_pending_step:
                continue
            step = runner.receive_result()
            self.physics_errors.record_step(step, "a training episode")
            if not step.failed and self._state_at_early_stop is None:
                self.replay.add_transition(
                    runner.actions[-1], step.reward, step.terminated, step.replay_frame, env_index
                )
            if step.done:
                self.finished_episodes.append((self.counters, runner.episode_return))
                runner.end_episode()
