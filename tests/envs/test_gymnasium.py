import contextlib
import os
import pickle
import sys
import threading
import types
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from lit_srm import make_gymnasium_factory
from lit_srm.envs.dmc.modes import TRAIN_MODE, load_mode, parse_mode_names
from lit_srm.envs.gymnasium_adapter import GymnasiumAdapter
from lit_srm.envs.settings import EnvSettings
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.errors import UserError
from lit_srm.evaluation import rollouts
from lit_srm.evaluation.scoring import partition_supported_modes
from lit_srm.testing.environments import check_environment
from tests.toy_env import TOY_TASK, ToyEnv

ZERO_ACTION = np.zeros(1, np.float32)


def build_adapter(env=TOY_TASK, **options):
    return GymnasiumAdapter(make_gymnasium_factory(env, **{"size": 8, "frame_stack": 2} | options))


def patch_toy_env(**attributes):
    def build_env():
        env = ToyEnv()
        vars(env).update(attributes)
        return env

    return build_env


def run_episode(adapter, action=ZERO_ACTION):
    steps = [adapter.reset([3])]
    while not steps[-1].done:
        steps.append(adapter.step(action))
    return steps


@pytest.mark.parametrize(
    ("kwargs", "options", "source"),
    [
        ({"shape": (16, 16)}, {}, "observation"),
        ({"shape": (16, 16, 1)}, {}, "observation"),
        ({"shape": (16, 16, 4)}, {}, "observation"),
        ({"shape": (12, 30, 3)}, {}, "observation"),
        ({"shape": (3, 12, 30), "channels_first": True}, {}, "observation"),
        ({"dtype": "float32"}, {}, "observation"),
        ({"observation": "dict"}, {}, "observation['pixels']"),
        ({"observation": "dict"}, {"observation_key": "pixels"}, "observation['pixels']"),
        ({"observation": "state"}, {}, "render()"),
        ({"dtype": "float32"}, {"from_render": True}, "render()"),
    ],
)
def test_adapter_converts_every_image_format_to_same_rgb_frames(kwargs, options, source):
    adapter = build_adapter(kwargs=kwargs, **options)
    assert adapter.renderer == source
    for step, expected in zip(run_episode(adapter), run_episode(build_adapter()), strict=True):
        assert (step.obs.shape, step.obs.dtype) == ((6, 8, 8), np.uint8)
        assert step.obs.max() > 170
        # The columns at the edge between the halves depend on the original width.
        np.testing.assert_allclose(step.obs[..., [0, 1, 6, 7]].astype(int), expected.obs[..., [0, 1, 6, 7]], atol=1)


def test_adapter_preserves_channel_order():
    frame = np.full((16, 16, 3), (10, 20, 30), np.uint8)
    assert build_adapter(patch_toy_env(render=lambda: frame)).reset([0]).obs[:, 0, 0].tolist() == [10, 20, 30] * 2


def test_adapter_rescales_actions_to_bounds():
    steps = run_episode(build_adapter(), np.ones(1))
    is_right_lit = [float(step.obs[-1, 0, -1] > 0) for step in steps[:-1]]
    assert [step.reward for step in steps[1:]] == is_right_lit
    assert set(is_right_lit) == {0, 1}


@pytest.mark.parametrize("env", [TOY_TASK, ToyEnv])
def test_action_repeat_need_not_divide_the_time_limit(env):
    adapter = build_adapter(env, action_repeat=7, max_episode_frames=23)
    steps = run_episode(adapter)
    assert [step.reward for step in steps[1:]] == [3.5, 3.5, 3.5, 1]
    assert not steps[-1].terminated
    assert adapter.has_time_limit
    assert adapter.step(ZERO_ACTION).reward == 0


def test_termination_ends_the_action_repeat():
    _, step = run_episode(build_adapter(action_repeat=7, kwargs={"termination_probability": 1}))
    assert (step.reward, step.terminated) == (0.5, True)


IMAGE_SPACE = spaces.Box(0, 255, (16, 16, 3), np.uint8)
STATE_SPACE = spaces.Box(0, 1, (3,))


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPole-v1", {}, r"gym:CartPole-v1: the action space must be a bounded Box of floats, not Discrete\(2\)"),
        (patch_toy_env(action_space=spaces.Box(-np.inf, 1, (1,))), {}, "must be a bounded Box"),
        (patch_toy_env(action_space=spaces.Box(0, 3, (1,), int)), {}, "Box of floats"),
        ("Pendulm-v1", {}, "unknown Gymnasium environment 'Pendulm-v1'; nearest: Pendulum-v1"),
        ("missing_module:Toy-v0", {}, "cannot import the environment's module missing_module"),
        ("a:b:c", {}, "must be gym:ID or gym:module:ID"),
        (ToyEnv(), {}, "or a class or function that creates the environment, not ToyEnv"),
        (dict, {}, "must return a gymnasium.Env"),
        (patch_toy_env(lock=threading.Lock()), {}, "must be picklable"),
        (TOY_TASK, {"kwargs": {"color": 1}}, "the constructor failed: TypeError.*color"),
        (TOY_TASK, {"kwargs": {"dtype": np.uint8}}, "env.kwargs must be JSON values"),
        (TOY_TASK, {"observation_key": "pixels"}, "needs a Dict observation space"),
        (TOY_TASK, {"observation_key": "pixels", "from_render": True}, "set only one"),
        ("ToyDict-v0", {"observation_key": "pixel"}, "unknown env.observation_key 'pixel'; nearest: pixels"),
        ("ToyDict-v0", {"observation_key": "state"}, "must be a bounded Box of shape"),
        ("ToyState-v0", {"from_render": False}, "must be a bounded Box of shape"),
        (patch_toy_env(observation_space=spaces.Dict(a=IMAGE_SPACE, b=IMAGE_SPACE)), {}, "set env.observation_key"),
        (patch_toy_env(observation_space=STATE_SPACE, render=lambda: None), {}, "must return an array, not NoneType"),
        (patch_toy_env(render=lambda: np.full((9, 9), 255.0)), {"from_render": True}, r"values in \[0, 1\]"),
        (patch_toy_env(render=lambda: np.zeros((9, 9), np.uint8)), {}, r"has shape \(9, 9\), but its space"),
        (patch_toy_env(reset=lambda **_: IMAGE_SPACE.low), {}, r"reset must return \(observation, info\)"),
        (patch_toy_env(step=lambda _: (IMAGE_SPACE.low, 0, False, {})), {}, "step must return"),
        (patch_toy_env(step=lambda _: (IMAGE_SPACE.low, np.nan, False, False, {})), {}, "reward must be finite"),
        (patch_toy_env(step=lambda _: 1 / 0), {}, r"step failed: ZeroDivisionError.*line \d+"),
    ],
)
def test_adapter_error_names_violated_constraint(env, options, message):
    with pytest.raises(UserError, match=message):
        build_adapter(env, **options).step(ZERO_ACTION)


def test_env_settings_reject_keys_of_other_task_kind():
    with pytest.raises(UserError, match=r"env\.from_render applies only to gym: tasks"):
        EnvSettings("walker-walk", from_render=True)
    with pytest.raises(UserError, match=r"env\.camera applies only to dm_control"):
        EnvSettings(TOY_TASK, camera=1)
    with pytest.raises(UserError, match=r"robust, composite and align need dm_control's"):
        SubprocessEnv(EnvSettings(TOY_TASK), has_masks=True)


def test_env_settings_repr_matches_existing_evaluation_directories():
    assert repr(EnvSettings("walker-walk")) == (
        "EnvSettings(task='walker-walk', action_repeat=4, camera=0, size=84, frame_stack=3, shadow_size=None, "
        "coarse_shapes=False)"
    )


def test_factory_config_rebuilds_environment():
    factory = pickle.loads(pickle.dumps(make_gymnasium_factory("Toy-v0", size=8, kwargs={"shape": (9, 20)})))
    config = factory.to_config()
    settings = EnvSettings(config["task"], **config["env"])
    assert repr(settings) == repr(factory) != repr(make_gymnasium_factory("Toy-v0", size=8))
    with contextlib.closing(SubprocessEnv(settings)) as env:
        env.reset_async([3])
        np.testing.assert_array_equal(env.receive_result().obs, GymnasiumAdapter(factory).reset([3]).obs)


def test_stored_task_causes_no_import(monkeypatch):
    Path("stored_module.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UserError, match="specify stored_module as the plugin"):
        SubprocessEnv(EnvSettings("gym:stored_module:Stored-v0"))
    assert not Path("imported").exists()
    with pytest.raises(UserError, match=r"gym:callable/ToyEnv was a Python callable.*env_factory="):
        SubprocessEnv(EnvSettings(make_gymnasium_factory(ToyEnv).to_config()["task"]))


def test_worker_builds_unimportable_class_without_renderer(monkeypatch):
    module = types.ModuleType("notebook_cell")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("from tests.toy_env import ToyEnv\nclass CellEnv(ToyEnv): pass", vars(module))
    spec = gymnasium.envs.registration.EnvSpec("Cell-v0", "notebook_cell:CellEnv")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    os.environ["MUJOCO_GL"] = "invalid"
    settings = EnvSettings("gym:Cell-v0")
    with contextlib.closing(SubprocessEnv(settings)) as env:
        modes = [load_mode(name, settings, 1) for name in parse_mode_names("train,official,geometric")]
        supported_modes, reasons = partition_supported_modes(modes, env)
    assert supported_modes == [TRAIN_MODE]
    assert len(reasons) == 10


def test_evaluation_truncates_episodes_without_a_time_limit(monkeypatch, caplog):
    monkeypatch.setattr(rollouts, "MAX_EVALUATION_FRAMES", 30)
    policy = SimpleNamespace(parameters=lambda: iter([torch.zeros(1)]), act=lambda obs: np.zeros((len(obs), 1)))
    with contextlib.closing(
        rollouts.Evaluator(make_gymnasium_factory(ToyEnv, size=8, action_repeat=2), 1)
    ) as evaluator:
        episodes = list(evaluator.run_episodes(policy, [rollouts.Episode(TRAIN_MODE, index) for index in range(2)]))
    assert [episode.episode_return for episode in episodes] == [15, 15]
    assert caplog.text.count("has no time limit") == 1


@pytest.mark.slow
def test_contract_check_rejects_a_nondeterministic_environment():
    with pytest.raises(UserError, match="must depend only on reset's seed and the actions, but obs differs"):
        check_environment("ToyNondeterministic-v0")


@pytest.mark.slow
def test_contract_check_rejects_constant_frames():
    with pytest.raises(UserError, match="frames must depend on the state"):
        check_environment(patch_toy_env(render=lambda: IMAGE_SPACE.low))


@pytest.mark.parametrize(
    "env", ["Pendulum-v1", *(pytest.param(env, marks=pytest.mark.slow) for env in ("Reacher-v5", "cartpole-swingup"))]
)
def test_real_environment_meets_the_contract(env):
    check_environment(env, step_count=3)


def test_mujoco_task_renders_and_terminates_early():
    with contextlib.closing(SubprocessEnv(make_gymnasium_factory("InvertedPendulum-v5", size=32))) as env:
        env.reset_async([0])
        steps = [env.receive_result()]
        while not steps[-1].done:
            env.step_async(np.ones(1))
            steps.append(env.receive_result())
    assert steps[-1].terminated
    assert len(steps) < 20
    assert len({step.obs[-3:].tobytes() for step in steps}) == len(steps)
