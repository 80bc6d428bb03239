from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_srm.batch import Spaces
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.resampling import CropWindow
from lit_srm.training.cuda_graph import GraphCache
from tests.fake_graphs import install_fake_recorder


def make_frame(number):
    return np.full((3, 2, 2), number, dtype=np.uint8)


def build_reference_transitions(episodes, capacity, frame_stack, n_step):
    """Return every transition whose frames are among the last `capacity`, keyed by its first frame number."""
    oldest_kept = sum(len(frames) for frames, _ in episodes) - capacity
    transitions = {}
    for frames, terminal in episodes:
        padded = [frames[0]] * (frame_stack - 1) + frames
        for t in range(len(frames) - 1):
            end = min(t + n_step, len(frames) - 1)
            if padded[t] >= oldest_kept:
                rewards = [number / 2 for number in frames[t + 1 : end + 1]]
                transitions[frames[t]] = {
                    "obs": padded[t : t + frame_stack],
                    "next_obs": padded[end : end + frame_stack],
                    "action": [frames[t + 1], -frames[t + 1]],
                    "rewards": rewards + [0] * (n_step - len(rewards)),
                    "steps": end - t,
                    "not_terminal": not (terminal and end == len(frames) - 1),
                }
    return transitions


@settings(deadline=None, max_examples=200, database=None)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=8),
    extra_capacity=st.integers(2, 30),
    frame_stack=st.integers(1, 4),
    n_step=st.integers(1, 7),
    just_reset=st.booleans(),
)
def test_buffer_matches_reference_model(lengths, extra_capacity, frame_stack, n_step, just_reset):
    replay = ReplayBuffer(frame_stack + extra_capacity, Spaces(3 * frame_stack, 2, 2), n_step)
    episodes, number = [], 0
    for length, terminal in lengths + [(0, False)] * just_reset:
        frames = list(range(number, number + length + 1))
        replay.start_episode(make_frame(number))
        for frame in frames[1:]:
            replay.add_transition(
                np.array([frame, -frame]), frame / 2, terminal and frame == frames[-1], make_frame(frame)
            )
        episodes.append((frames, terminal))
        number = frames[-1] + 1
    expected = build_reference_transitions(episodes, replay.capacity, frame_stack, n_step)
    assert len(replay) == len(expected)

    batch = replay.gather_transitions(replay.sample_indices(2000).unique(), CropWindow(max_offset=1))
    transitions = {}
    for i in range(len(batch.obs)):
        row = {name: getattr(batch, name)[i].tolist() for name in ("action", "rewards", "steps", "not_terminal")}
        row |= {name: getattr(batch, name)[i, ::3, 0, 0].tolist() for name in ("obs", "next_obs")}
        transitions[row["obs"][-1]] = row
    assert transitions == expected


def test_buffer_samples_uniformly_and_shifts_obs_and_next_obs_independently():
    replay = ReplayBuffer(20, Spaces(3, 16, 1))
    frame = np.arange(256, dtype=np.uint8).reshape(16, 16)[None].repeat(3, 0)
    replay.start_episode(frame)
    for _ in range(10):
        replay.add_transition(np.zeros(1), 0, False, frame)
    indices = replay.sample_indices(5000)
    assert indices.bincount().tolist() == pytest.approx([500] * 10, abs=80)
    batch = replay.gather_transitions(indices, CropWindow(max_offset=2))
    has_same_shift = batch.obs[:, 0, 8, 8] == batch.next_obs[:, 0, 8, 8]
    assert has_same_shift.float().mean().item() == pytest.approx(1 / 25, abs=0.015)
    assert batch.obs.dtype == torch.uint8
    assert batch.obs.is_contiguous()


@pytest.mark.parametrize("spaces", [Spaces(9, 84, 6), Spaces(9, 48, 38)])
def test_buffer_memory_overhead_is_below_five_percent(spaces):
    replay = ReplayBuffer(100, spaces)
    allocated_bytes = sum(value.nbytes for value in vars(replay).values() if hasattr(value, "nbytes"))
    assert allocated_bytes <= 1.05 * 100 * 3 * spaces.size**2
    assert replay.nbytes == ReplayBuffer.estimate_nbytes(100, spaces)


@settings(deadline=None, max_examples=40, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=80))
def test_interleaved_environments_match_separate_buffers(events):
    spaces = Spaces(6, 2, 1)
    replay, separate_replays = ReplayBuffer(7, spaces, 3, num_envs=3), [ReplayBuffer(7, spaces, 3) for _ in range(3)]
    for number, (env_index, kind) in enumerate(events):
        for target, index in ((replay, env_index), (separate_replays[env_index], 0)):
            if kind == 0 or not target.rings[index].frames_written:
                target.start_episode(make_frame(100 + number), index)
            target.add_transition(np.array([number]), number, kind == 1, make_frame(number), index)

    def list_transitions(source):
        indices = source.sample_indices(500).unique()
        batch = replace(source.gather_transitions(indices, CropWindow()), indices=None)
        columns = [value for value in vars(batch).values() if torch.is_tensor(value)]
        columns.append(source.gather_observations(source.get_successors(indices), CropWindow()))
        return list(zip(*(column.tolist() for column in columns), strict=True))

    expected = [row for source in separate_replays if len(source) for row in list_transitions(source)]
    assert list_transitions(replay) == expected


def test_captured_sampling_is_uniform_over_transitions_added_after_the_capture(monkeypatch):
    segments = install_fake_recorder(monkeypatch)
    replay, cache = ReplayBuffer(20, Spaces(3, 2, 1), num_envs=3), GraphCache()

    def add_episode(env_index, step_count):
        replay.start_episode(make_frame(0), env_index)
        for _ in range(step_count):
            replay.add_transition(np.zeros(1), 0, False, make_frame(0), env_index)

    add_episode(0, 2)
    while not segments:
        cache.run("sample", lambda: replay.sample_indices(5000))
    add_episode(2, 8)
    indices, counts = cache.run("sample", lambda: replay.sample_indices(5000)).unique(return_counts=True)
    assert indices.tolist() == [0, 1, *range(40, 48)]
    assert counts.tolist() == pytest.approx([500] * 10, abs=80)
