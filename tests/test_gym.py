import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from PIL import Image

import lit_srm.gym  # noqa: F401
from lit_srm.envs.settings import get_evaluation_seed
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.errors import UserError
from tests.support import REPOSITORY_ROOT, get_shared_path, run_python

ACTION = np.ones(1, np.float32)


def make_env(**options):
    return gymnasium.make("lit_srm/cartpole-swingup-v0", preset="quick", size=16, **options)


def run_first_step(env):
    env.reset(seed=0)
    return env.step(ACTION)[0]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "mode",
    ["builtin_video_hard", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("train", "builtin_color_hard"))],
)
def test_env_passes_gymnasium_checker(mode):
    with gymnasium.make("lit_srm/cartpole-swingup-v0", mode=mode, preset="quick", render_mode="rgb_array") as env:
        check_env(env.unwrapped)
        env.reset(seed=0)
        end_flags = [env.step(np.zeros(1, np.float32))[2:4] for _ in range(125)]
    assert end_flags == [(False, False)] * 124 + [(False, True)]


@pytest.mark.parametrize(("mode", "reason"), [("shift_hard", "no camera shift"), ("builtin_video_easy", "little sky")])
def test_make_rejects_unsupported_mode(mode, reason):
    with pytest.raises(UserError, match=reason):
        gymnasium.make("lit_srm/pendulum-swingup-v0", mode=mode, preset="quick")


@pytest.mark.parametrize("name", ["size", "frame_stack", "shadow_size"])
def test_make_rejects_setting_beyond_its_limit(name):
    with pytest.raises(UserError, match=f"env.{name}=1000000 is beyond the limit"):
        gymnasium.make("lit_srm/cartpole-swingup-v0", **{name: 10**6})


@pytest.mark.parametrize(("name", "value"), [("size", 32.0), ("action_repeat", 2.5), ("camera", "0")])
def test_make_rejects_non_integer_setting(name, value):
    with pytest.raises(UserError, match=f"env.{name} must be an integer, not {value!r}"):
        gymnasium.make("lit_srm/cartpole-swingup-v0", **{name: value})


@pytest.fixture(scope="module")
def small_env():
    with make_env(mode="builtin_color_hard", render_mode="rgb_array") as env:
        yield env


def test_physics_error_truncates_episode_and_raises_only_if_persistent(small_env, monkeypatch):
    step_async = SubprocessEnv.step_async
    monkeypatch.setattr(SubprocessEnv, "step_async", lambda worker, action: step_async(worker, action * np.nan))
    for _ in range(9):
        first_obs, _ = small_env.reset()
        obs, reward, terminated, truncated, info = small_env.step(ACTION)
        assert np.array_equal(obs, first_obs)
        assert (reward, terminated, truncated) == (0, False, True)
        assert "mjWARN_BAD" in info["physics_error"]
    small_env.reset()
    with pytest.raises(UserError, match="10 consecutive episodes ended in a PhysicsError"):
        small_env.step(ACTION)


@pytest.mark.parametrize(("action", "expected"), [([np.nan], "must be finite"), ([0, 0], "have 1 elements, not 2")])
def test_step_rejects_invalid_action(small_env, action, expected):
    small_env.reset()
    with pytest.raises(UserError, match=expected):
        small_env.step(np.array(action, np.float32))


def test_modifying_returned_values_does_not_change_later_ones(small_env):
    obs, info = small_env.reset(seed=0)
    for _ in range(2):
        expected = obs.copy()
        obs[:], small_env.render()[:], info["modified"] = 0, 0, True
        assert np.array_equal(small_env.render(), expected[-3:].transpose(1, 2, 0))
        obs, *_, info = small_env.step(ACTION)
        assert np.array_equal(obs[:-3], expected[3:])
        assert info == {}


def test_render_fps_is_agent_steps_per_simulated_second(small_env):
    # Cartpole's control timestep is 0.01 s, and its action repeat is 8.
    assert small_env.metadata["render_fps"] == pytest.approx(12.5)


def test_env_works_from_other_threads(small_env):
    expected = run_first_step(small_env)
    with ThreadPoolExecutor(1) as pool:
        assert np.array_equal(pool.submit(run_first_step, small_env).result(), expected)


def test_split_and_episode_option_select_appearance(small_env, monkeypatch):
    env, requests, reset_async = small_env.unwrapped, [], SubprocessEnv.reset_async
    monkeypatch.setattr(
        SubprocessEnv, "reset_async", lambda worker, *request: requests.append(request) or reset_async(worker, *request)
    )
    env.reset(options={"episode": 3})
    assert requests.pop() == (get_evaluation_seed(3), env.mode.get_appearance(3))
    with pytest.raises(UserError, match="must be an integer"):
        env.reset(options={"episode": -1})
    for split in ("test", "train"):
        monkeypatch.setattr(env, "split", split)
        for seed in (0, 1, 0):
            env.reset(seed=seed)
        first, second, repeated = (appearance for _, appearance in requests[-3:])
        assert first == repeated != second
        assert (first in env.mode.appearances) == (second in env.mode.appearances) == (split == "test")
    with pytest.raises(UserError, match="split must be test"):
        env.reset(options={"episode": 3})


def test_interrupted_step_leaves_no_stale_response(small_env, monkeypatch):
    expected = run_first_step(small_env)
    with monkeypatch.context() as patch:
        patch.setattr(SubprocessEnv, "receive_result", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            small_env.step(ACTION)
    with pytest.raises(gymnasium.error.ResetNeeded):
        small_env.step(ACTION)
    assert np.array_equal(run_first_step(small_env), expected)


VECTOR_ENV_CODE = """
import signal, sys, gymnasium, numpy as np, lit_srm.gym
signal.alarm(120)
make_env = lambda: gymnasium.make("lit_srm.gym:lit_srm/cartpole-swingup-v0", preset="quick", size=8)
env, action = make_env(), np.ones(1, np.float32)
env.reset(seed=0)
expected = env.step(action)[0]
vector_env = gymnasium.vector.AsyncVectorEnv([{factory}], context="{start_method}")
env.close()
vector_env.reset(seed=0)
assert np.array_equal(vector_env.step(action[None])[0][0], expected)
vector_env.close()
print(sorted(sys.modules.keys() & ("torch", "lightning", "triton", "mujoco")))
"""


@pytest.mark.parametrize(
    ("start_method", "factory"),
    [
        ("fork", "make_env"),
        pytest.param("fork", "lambda: env", marks=pytest.mark.slow),
        pytest.param("spawn", "make_env", marks=pytest.mark.slow),
        pytest.param("forkserver", "make_env", marks=pytest.mark.slow),
    ],
)
def test_async_vector_env_matches_single_env_and_imports_no_torch(start_method, factory):
    result = run_python(VECTOR_ENV_CODE.format(start_method=start_method, factory=factory))
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr


@pytest.mark.slow
def test_optimizer_can_be_created_after_env_and_unclosed_env_exits_silently():
    result = run_python(
        "import gymnasium; env = gymnasium.make('lit_srm.gym:lit_srm/cartpole-swingup-v0'); env.reset()\n"
        "import torch; torch.optim.Adam([torch.zeros(1, requires_grad=True)]); env.reset()"
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
def test_documented_stable_baselines3_example_trains():
    (code,) = re.findall(
        r"```python\n([^`]*stable_baselines3[^`]*)```", (REPOSITORY_ROOT / "docs" / "interop.md").read_text()
    )
    result = run_python(code + "print(agent.num_timesteps, agent._n_updates)", OMP_NUM_THREADS="1")
    assert result.stdout.split() == ["300", "50"], result.stderr


MODE_CODE = """
import gymnasium, numpy as np, lit_srm.gym

def run_first_step(env, seed):
    env.reset(seed=seed)
    return env.step(np.zeros(6, np.float32))[:2]

def make_env(**options):
    return gymnasium.make("lit_srm/walker-walk-v0", preset="quick", size=24, **options)

with make_env() as env:
    plain_obs, plain_reward = run_first_step(env, 0)
for split in ("test", "train"):
    with make_env(mode={mode!r}, split=split) as env:
        (obs, reward), _, (repeated_obs, _) = (run_first_step(env, seed) for seed in (0, 1, 0))
    assert np.array_equal(obs, repeated_obs) and not np.array_equal(obs, plain_obs) and reward == plain_reward, split
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "mode",
    [
        "video_hard",
        "color_hard+rotate_easy",
        "dmcgb2_color_video_hard",
        "dmcgb2_rotate_shift_hard",
        "distracting_0.1:DAVIS",
        "builtin_distracting_hard_dynamic",
        "folder_hard:DAVIS",
    ],
)
def test_mode_changes_only_pixels_in_both_splits_without_torch(mode):
    Path("DAVIS/bear").mkdir(parents=True)
    for index in range(3):
        Image.new("L", (16, 9), 80 * index).save(f"DAVIS/bear/{index:05}.jpg")
    # These shadow the installed packages, in the worker process too.
    for name in ("torch", "lightning"):
        Path(f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    result = run_python(MODE_CODE.format(mode=mode), LIT_SRM_ASSETS=str(get_shared_path("data/dmcgb")))
    assert (result.returncode, result.stderr) == (0, "")


def test_copy_needs_reset_and_leaves_the_original_open(small_env):
    expected = run_first_step(small_env)
    small_env.reset(seed=0)
    copy.deepcopy(small_env).close()
    with pickle.loads(pickle.dumps(small_env)) as unpickled_env:
        with pytest.raises(gymnasium.error.ResetNeeded, match="copied"):
            unpickled_env.step(ACTION)
        assert np.array_equal(run_first_step(unpickled_env), expected)
    assert np.array_equal(small_env.step(ACTION)[0], expected)
