import contextlib
import importlib

import numpy as np
import pytest

from lit_srm import catalog
from lit_srm.envs.dmc.env import DMControlEnv
from lit_srm.envs.settings import EnvSettings
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.errors import UserError

# These include tasks that randomize their model at a reset, and one with unlimited actuators.
DEFAULT_TASKS = {"walker-walk", "reacher-hard", "point_mass-hard", "manipulator-bring_ball", "lqr-lqr_2_1"}


def open_env(task, **options):
    return contextlib.closing(DMControlEnv(EnvSettings(task, **catalog.load_tasks()[task] | options)))


def test_env_matches_unmodified_dm_control():
    with open_env("walker-walk") as env:
        suite = importlib.import_module("dm_control.suite")
        assert set(catalog.load_tasks()) == {f"{domain}-{task}" for domain, task in suite.ALL_TASKS}
        action = np.linspace(-1, 1, 6)
        first, second = env.reset([7]), env.step(action)
    reference_env = suite.load("walker", "walk", task_kwargs={"random": np.random.RandomState([7])})
    reference_env.reset()
    first_frame = reference_env.physics.render(84, 84, 0).transpose(2, 0, 1)
    reward = sum(reference_env.step(action).reward for _ in range(4))
    second_frame = reference_env.physics.render(84, 84, 0).transpose(2, 0, 1)
    reference_env.physics.free()
    assert np.array_equal(first.obs, np.concatenate([first_frame] * 3))
    assert np.array_equal(second.obs, np.concatenate([first_frame, first_frame, second_frame]))
    assert second.reward == pytest.approx(reward)


@pytest.mark.parametrize(
    "task",
    [pytest.param(task, marks=() if task in DEFAULT_TASKS else pytest.mark.slow) for task in catalog.load_tasks()],
)
def test_episode_depends_only_on_seed(task):
    with open_env(task, size=24, shadow_size=16, coarse_shapes=True) as env:

        def run_episode(seed):
            env.reset([seed])
            step = env.step(np.full(env.action_dim, 0.5))
            return step.obs.tobytes(), step.reward, env.physics.data.qpos.tobytes()

        first, other, repeated = run_episode(1), run_episode(2), run_episode(1)
    assert first == repeated
    assert first != other
    assert len(set(first[0])) > 10


def test_time_limit_truncates_without_terminating():
    with open_env("cartpole-balance", size=8, shadow_size=16, coarse_shapes=True) as env:
        env.reset([0])
        steps = [env.step(np.zeros(1)) for _ in range(125)]
    assert [step.done for step in steps] == [False] * 124 + [True]
    assert not any(step.terminated for step in steps)


def test_physics_error_truncates_only_current_episode():
    with open_env("cartpole-balance", size=16, shadow_size=16, coarse_shapes=True) as env:
        env.reset([0])
        valid = env.step(np.ones(1))
        env.physics.data.qvel[:] = 1e20
        for step in (env.step(np.ones(1)), env.step(np.ones(1))):
            assert (step.failed, step.done, step.terminated, step.reward) == (True, True, False, 0)
            assert np.array_equal(step.obs, valid.obs)
        env.reset([0])
        repeated = env.step(np.ones(1))
    assert not repeated.failed
    assert repeated.reward == valid.reward
    assert np.array_equal(repeated.obs, valid.obs)


def test_reset_retries_after_physics_error_up_to_limit(monkeypatch):
    with open_env("cartpole-balance", size=8, shadow_size=16, coarse_shapes=True) as env:
        task, invalid_count = env._env.task, 2
        initialize_episode = task.initialize_episode

        def initialize_invalid_episode(physics):
            nonlocal invalid_count
            initialize_episode(physics)
            if invalid_count:
                invalid_count -= 1
                physics.data.qvel[:] = 1e20
                physics.step()

        monkeypatch.setattr(task, "initialize_episode", initialize_invalid_episode)
        step = env.reset([0])
        assert (len(step.physics_errors), step.failed) == (2, False)
        assert not env.step(np.zeros(1)).done
        invalid_count = 10
        with pytest.raises(UserError, match=r"cartpole-balance cannot be reset: 10 consecutive .*mjWARN_BAD"):
            env.reset([0])


def test_actions_are_rescaled_to_task_bounds():
    with open_env("quadruped-walk", size=8, shadow_size=16) as env:
        env.reset([0])
        for bound_index, action in enumerate((-1, 1)):
            env.step(np.full(env.action_dim, action))
            assert env.physics.data.ctrl == pytest.approx(env.physics.model.actuator_ctrlrange[:, bound_index])


def test_subprocess_env_reports_invalid_setting_and_worker_exit():
    with contextlib.closing(SubprocessEnv(EnvSettings("walker-walk", camera=9))) as env:
        with pytest.raises(UserError, match="camera must be from 0 to 1 for walker; got 9"):
            _ = env.action_dim
        with pytest.raises(RuntimeError, match="simulator process exited"):
            env.receive_result()


def test_cheetah_loads_without_warnings(capfd):
    with contextlib.closing(SubprocessEnv(EnvSettings("cheetah-run"))) as env:
        assert env.action_dim == 6
    assert capfd.readouterr().err == ""
