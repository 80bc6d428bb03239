import math

import numpy as np
import pytest
import torch

from lit_srm.algorithms.sac import SAC
from lit_srm.augment.compose import apply_with_probability
from lit_srm.batch import Batch, Spaces
from lit_srm.config.schema import SpeedSettings
from lit_srm.errors import UserError
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.replay.priorities import CANDIDATE_COUNT, Priorities
from lit_srm.resampling import CropWindow
from lit_srm.training.collector import UpdateRequest
from lit_srm.training.updater import Updater
from tests.support import build_module_and_batches, parse_settings

CPU = torch.device("cpu")


def add_transitions(replay, count, env_index=0):
    for _ in range(count):
        frame = np.random.randint(256, size=replay.frames.shape[1:], dtype=np.uint8)
        replay.add_transition(np.zeros(2), np.random.random(), False, frame, env_index)


def build_replay(transition_count, capacity=20, size=2, num_envs=1):
    replay = ReplayBuffer(capacity, Spaces(9, size, 2), num_envs=num_envs, priority_exponent=0.5)
    for env_index in range(num_envs):
        replay.start_episode(np.zeros((3, size, size), np.uint8), env_index)
        add_transitions(replay, transition_count, env_index)
    return replay


def test_selection_is_proportional_to_the_power_of_the_error():
    priorities = Priorities(4, 0.5, CPU)
    priorities.record_errors(torch.tensor([1, 2, 3, 2]), torch.tensor([0.99, 3.99, 24.99, 0.0]))
    torch.manual_seed(0)
    indices = priorities.select_indices(torch.tensor([[3, 1, 2]]).expand(20_000, -1))
    torch.testing.assert_close(indices.bincount() / len(indices), torch.tensor([0, 1, 2, 5]) / 8, atol=0.01, rtol=0)


def test_oversampling_is_limited_by_the_candidate_count():
    replay = build_replay(100, capacity=110)
    replay.priorities.record_errors(torch.tensor([7]), torch.tensor([1e12]))
    torch.manual_seed(0)
    indices = replay.sample_indices(20_000)
    assert (indices == 7).float().mean() == pytest.approx(1 - 0.99**CANDIDATE_COUNT, abs=0.01)
    assert set(indices.tolist()) == set(range(100))


def test_new_transition_replaces_the_priority_of_its_slot_by_the_latest_maximum():
    replay = build_replay(20)
    replay.priorities.record_errors(torch.tensor([0]), torch.tensor([99.99]))
    replay.priorities.record_errors(torch.tensor([5, 6]), torch.tensor([8.99, 3.99]))
    add_transitions(replay, 1)
    assert replay.priorities.values[[0, 1, 5, 6]].tolist() == pytest.approx([3, 1, 3, 2])


@pytest.mark.parametrize(("transition_count", "capacity"), [(9, 20), (9, 33), (47, 20)])
def test_restored_buffer_samples_the_same_frames(transition_count, capacity):
    source = build_replay(transition_count, num_envs=2)
    source.priorities.record_errors(source.sample_indices(30), 100 * torch.rand(30))
    restored = ReplayBuffer(capacity, Spaces(9, 2, 2), num_envs=2, priority_exponent=0.5)
    restored.load_state_dict(source.state_dict())
    restored.set_priority_state(source.get_priority_state())
    frames = []
    for replay in (source, restored):
        np.random.seed(0)
        torch.manual_seed(0)
        add_transitions(replay, 2)
        frames.append(replay.frames[replay.sample_indices(500)])
    assert torch.equal(*frames)


class BatchConstructor(torch.nn.Identity):
    def transition(self, batch):
        return Batch(batch.obs, -batch.action, batch.rewards, batch.steps, batch.not_terminal, batch.next_obs)


def test_indices_survive_an_augmentation_that_omits_them():
    batch = build_replay(9).gather_transitions(torch.tensor([2, 5]), CropWindow())
    assert apply_with_probability(BatchConstructor(), 0.5).transition(batch).indices.tolist() == [2, 5]


def run_update(algorithm, replay):
    Updater(algorithm, SpeedSettings(), CPU, lambda *_: None).run_update(UpdateRequest(replay, 1), 0)


def test_update_records_the_error_of_the_sampled_transition():
    arguments = ["--algo=drq", "--model.discount=0", "--model.reward_scale=1"]
    config, module, _ = build_module_and_batches(arguments)
    for head, value in zip(module.critic.heads, (-2, 5), strict=True):
        head[-1].weight.data.zero_()
        head[-1].bias.data.fill_(value)
    replay = build_replay(9, size=config.env.size)
    run_update(module.algorithm, replay)
    # For a reward r from 0 to 1, the mean of |-2 - r| and |5 - r| is 3.5.
    assert replay.priorities.values.sort().values.tolist() == pytest.approx([1] * 19 + [math.sqrt(3.51)])


def test_algorithm_without_td_errors_is_rejected(monkeypatch):
    monkeypatch.setattr(SAC, "compute_critic_loss", lambda self, views: self.compute_q_values(views).mean())
    config, module, _ = build_module_and_batches([])
    with pytest.raises(UserError, match=r"data\.priority_exponent must be 0 for SAC"):
        run_update(module.algorithm, build_replay(9, size=config.env.size))


@pytest.mark.parametrize("exponent", [-0.1, 1.5])
def test_invalid_exponent_is_rejected(exponent):
    with pytest.raises(UserError, match=r"data\.priority_exponent must be between 0 and 1"):
        parse_settings(f"--data.priority_exponent={exponent}")
