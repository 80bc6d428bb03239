"""Circular buffers of frames, from which observations and n-step transitions are assembled on the device."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_srm.batch import Batch, Spaces
from lit_srm.errors import require
from lit_srm.replay.priorities import CANDIDATE_COUNT, Priorities
from lit_srm.resampling import CropWindow

# Stored instead of not_terminal, to mark the first frame of an episode.
_EPISODE_START = -1


def _upload(values: np.ndarray, destination: Tensor) -> None:
    """Copy `values` to `destination`. For a GPU, pinned memory avoids synchronizing with the running update."""
    source = torch.from_numpy(values)
    destination.copy_(source.pin_memory() if destination.is_cuda else source, non_blocking=True)


@dataclass
class RingState:
    """The host's counters for one environment's circular buffer, which starts at index `offset` of the storage."""

    offset: int
    frames_written: int = 0
    episode_start: int = 0
    position: int = 0
    transitions_written: int = 0
    transitions_dropped: int = 0

    @property
    def transition_count(self) -> int:
        return self.transitions_written - self.transitions_dropped


class ReplayBuffer:
    """Stores each frame once, as uint8, with the action and reward that led to it.

    Every slot has a position, which increases by 1 within an episode and jumps between episodes. Two slots are
    j steps of one episode apart exactly when their positions differ by j, so one comparison keeps stacks and
    returns from crossing an episode's end, the wrap-around index or slots that were never written.

    Args:
        capacity: The frames in each environment's circular buffer. All buffers share one allocation.
        max_transitions: The transitions to keep for each environment; by default all whose frames are stored.
        priority_exponent: If above 0, transitions are sampled by `priorities`, and otherwise uniformly.
    """

    def __init__(
        self,
        capacity: int,
        spaces: Spaces,
        n_step: int = 1,
        device: torch.device | str = "cpu",
        *,
        num_envs: int = 1,
        max_transitions: int | None = None,
        priority_exponent: float = 0.0,
    ) -> None:
        self.capacity, self.n_step, self.frame_stack = capacity, n_step, spaces.channels // 3
        if capacity < self.frame_stack + 2:
            raise ValueError(f"capacity must be at least frame_stack + 2 = {self.frame_stack + 2}; got {capacity}")
        self.device, self._max_transitions = torch.device(device), max_transitions or capacity
        self.rings = [RingState(env_index * capacity) for env_index in range(num_envs)]
        slot_count = num_envs * capacity
        with self.device:
            self.frames = torch.empty(slot_count, spaces.frame_channels, spaces.size, spaces.size, dtype=torch.uint8)
            # The action, the reward and not_terminal, in one row so that a step is one copy to the device.
            self.step_data = torch.zeros(slot_count, spaces.actions + 2, dtype=torch.float32)
            self.positions = torch.full((slot_count,), -2 * self.frame_stack)
            # Separate circular buffers: the slot of each stored transition's first observation.
            self.start_indices = torch.zeros(slot_count, dtype=torch.int64)
            # The host's counters, for sampling in a CUDA graph; see `_upload_sampling_range`.
            self._sampling_range = torch.zeros(2, num_envs, dtype=torch.int64)
            self._history_offsets = torch.arange(1 - self.frame_stack, 1)
            self._n_step_offsets = torch.arange(1, n_step + 1)
        # For each transition, the number of the oldest frame in its stack. Kept on the host, so that dropping
        # transitions whose frames are overwritten never synchronizes with the device.
        self._oldest_frame = np.zeros(slot_count, dtype=np.int64)
        self.priorities = Priorities(slot_count, priority_exponent, self.device) if priority_exponent else None

    def __len__(self) -> int:
        return sum(ring.transition_count for ring in self.rings)

    @property
    def frames_written(self) -> int:
        return sum(ring.frames_written for ring in self.rings)

    @property
    def nbytes(self) -> int:
        return sum(
            array.nbytes
            for array in (self.frames, self.step_data, self.positions, self.start_indices, self._oldest_frame)
        )

    @staticmethod
    def estimate_nbytes(capacity: int, spaces: Spaces) -> int:
        return capacity * (spaces.frame_channels * spaces.size**2 + 4 * (spaces.actions + 2) + 3 * 8)

    def start_episode(self, frame: np.ndarray, env_index: int = 0) -> None:
        ring = self.rings[env_index]
        ring.position += 1
        ring.episode_start = ring.frames_written
        self.step_data[self._write_frame(ring, frame), -1].fill_(_EPISODE_START)
        self._upload_sampling_range()

    def add_transition(
        self, action: np.ndarray, reward: float, terminal: bool, frame: np.ndarray, env_index: int = 0
    ) -> None:
        """Record one agent step and the (frame_channels, size, size) frame that it led to."""
        ring = self.rings[env_index]
        previous, row = ring.frames_written - 1, self._get_index(ring, ring.transitions_written)
        index = self._write_frame(ring, frame)
        _upload(np.append(action, (reward, not terminal)).astype(np.float32), self.step_data[index])
        self.start_indices[row].fill_(start_index := self._get_index(ring, previous))
        if self.priorities:
            self.priorities.reset_slot(start_index)
        self._oldest_frame[row] = max(ring.episode_start, previous + 1 - self.frame_stack)
        ring.transitions_written += 1
        ring.transitions_dropped = max(ring.transitions_dropped, ring.transitions_written - self._max_transitions)
        self._upload_sampling_range()

    def _get_index(self, ring: RingState, number: int) -> int:
        return ring.offset + number % self.capacity

    def _upload_sampling_range(self) -> None:
        """With the stored transitions of all buffers numbered consecutively from 0, upload two values per buffer.

        The first maps such a number to the buffer's own count by addition. The second is the end of its numbers.
        """
        ends = np.cumsum([ring.transition_count for ring in self.rings])
        _upload(np.stack([[ring.transitions_written for ring in self.rings] - ends, ends]), self._sampling_range)

    def restore_frames(self, start: int, frames: np.ndarray, step_data: np.ndarray, env_index: int = 0) -> None:
        """Write saved `frames` and `step_data` from frame number `start`, so that sampling continues identically.

        They may begin in the middle of an episode: transitions that need earlier frames are dropped, as in the
        saved buffer.
        """
        require(
            env_index < len(self.rings), f"the checkpoint has more environments than data.num_envs={len(self.rings)}"
        )
        self.rings[env_index].frames_written = start
        for frame, row in zip(frames, step_data, strict=True):
            if row[-1] == _EPISODE_START:
                self.start_episode(frame, env_index)
            else:
                self.add_transition(row[:-2], row[-2], not row[-1], frame, env_index)

    def state_dict(self) -> dict[str, Any]:
        """Return each environment's stored frames and their step data on the host, oldest first."""
        frames, step_data, ring_states = self.frames.cpu(), self.step_data.cpu(), []
        for ring in self.rings:
            indices = self._list_newest_indices(ring, self.capacity)
            first = ring.frames_written - len(indices)
            ring_states.append({"first": first, "frames": frames[indices], "outcomes": step_data[indices]})
        return {"rings": ring_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for env_index, ring_state in enumerate(state["rings"]):
            self.restore_frames(
                ring_state["first"], ring_state["frames"].numpy(), ring_state["outcomes"].numpy(), env_index
            )

    def get_priority_state(self) -> dict[str, Any] | None:
        """Return each environment's priorities, oldest first. Unlike the frames, they change after being written."""
        if self.priorities is None:
            return None
        values = self.priorities.values.cpu()
        ring_values = [values[self._list_newest_indices(ring, self.capacity)] for ring in self.rings]
        return {"rings": ring_values, "initial_value": self.priorities.initial_value.item()}

    def set_priority_state(self, state: dict[str, Any]) -> None:
        """Restore the priorities, after the frames. The capacity may exceed that of the saved buffer."""
        assert self.priorities is not None
        self.priorities.initial_value.fill_(state["initial_value"])
        for ring, values in zip(self.rings, state["rings"], strict=True):
            self.priorities.values[self._list_newest_indices(ring, len(values))] = values.to(self.device)

    def _list_newest_indices(self, ring: RingState, max_count: int) -> Tensor:
        return ring.offset + torch.arange(max(0, ring.frames_written - max_count), ring.frames_written) % self.capacity

    def _write_frame(self, ring: RingState, frame: np.ndarray) -> int:
        index, overwritten = self._get_index(ring, ring.frames_written), ring.frames_written - self.capacity
        while (
            ring.transition_count and self._oldest_frame[self._get_index(ring, ring.transitions_dropped)] <= overwritten
        ):
            ring.transitions_dropped += 1
        _upload(frame, self.frames[index])
        self.positions[index].fill_(ring.position)
        ring.position += 1
        ring.frames_written += 1
        return index

    def sample_indices(self, batch_size: int) -> Tensor:
        """Sample the start indices of `batch_size` transitions, from all environments, with replacement."""
        if self.priorities is None:
            return self._sample_uniformly(batch_size)
        return self.priorities.select_indices(self._sample_uniformly(batch_size * CANDIDATE_COUNT).view(batch_size, -1))

    def _sample_uniformly(self, batch_size: int) -> Tensor:
        ring, *other_rings = self.rings
        if not other_rings and self.start_indices.is_cpu and not torch.compiler.is_compiling():
            rows = torch.randint(ring.transitions_dropped, ring.transitions_written, (batch_size,))
            return self.start_indices[rows % self.capacity]
        # A graph would freeze bounds that are Python numbers, and never sample a newer transition.
        shifts, ends = self._sampling_range
        numbers = torch.randint(2**62, (batch_size,), device=self.device) % ends[-1]
        if not other_rings:
            return self.start_indices[(numbers + shifts) % self.capacity]
        env_indices = (numbers[:, None] >= ends).sum(1)
        return self.start_indices[env_indices * self.capacity + (numbers + shifts[env_indices]) % self.capacity]

    def get_successors(self, indices: Tensor) -> Tensor:
        """Return the index of the frame that follows each of `indices`, which must be starts of transitions."""
        return self._shift_indices(indices, 1)

    def gather_observations(self, indices: Tensor, window: CropWindow) -> Tensor:
        """Build the stacked observations whose newest frames are at `indices`.

        Args:
            indices: Buffer indices, int64, shape (batch,).
            window: The crop to apply, with an independent random offset per observation.

        Returns:
            A uint8 tensor of shape (batch, frame_channels * frame_stack, height, width), oldest frame first.
        """
        history_length = self._is_same_episode(indices, self._history_offsets).sum(1, keepdim=True)
        sources = self._shift_indices(indices[:, None], self._history_offsets.clamp(min=1 - history_length))
        return window.crop_random(
            self.frames.index_select(0, sources.flatten()).view(len(indices), -1, *self.frames.shape[2:])
        )

    def gather_transitions(self, indices: Tensor, window: CropWindow) -> Batch:
        """Build the n-step transitions from `indices`, truncated at an episode's end and at the newest frame."""
        is_valid = self._is_same_episode(indices, self._n_step_offsets)
        steps = is_valid.sum(1)
        ends = self._shift_indices(indices, steps)
        step_data = self.step_data[self._shift_indices(indices[:, None], self._n_step_offsets)]
        rewards = torch.where(is_valid, step_data[:, :, -2], 0)
        obs, next_obs = self.gather_observations(torch.cat([indices, ends]), window).chunk(2)
        return Batch(obs, step_data[:, 0, :-2], rewards, steps, self.step_data[ends, -1], next_obs, indices=indices)

    def _shift_indices(self, indices: Tensor, offsets: Tensor | int) -> Tensor:
        """Add `offsets` to `indices`, wrapping around within each index's own circular buffer."""
        wrapped = (indices + offsets) % self.capacity
        return wrapped if len(self.rings) == 1 else wrapped + (indices - indices % self.capacity)

    def _is_same_episode(self, indices: Tensor, offsets: Tensor) -> Tensor:
        return self.positions[self._shift_indices(indices[:, None], offsets)] == self.positions[indices, None] + offsets
