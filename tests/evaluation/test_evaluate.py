import contextlib
import os
import shutil
from pathlib import Path

import av
import numpy as np
import onnxruntime
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lit_srm.batch import Spaces
from lit_srm.cli.main import main
from lit_srm.envs.dmc.modes import load_mode
from lit_srm.evaluation.rollouts import Episode, Evaluator
from lit_srm.evaluation.stored import evaluate
from lit_srm.runs.directory import RunDirectory
from lit_srm.runs.episodes import read_results
from lit_srm.runs.export import export_policy
from lit_srm.runs.policy_file import StoredAgent, get_policy_spec, load_policy
from tests.support import TINY_RUN_ARGS, copy_fixture_run, get_shared_path, parse_settings, run_fit, run_python
from tests.toy_env import TOY_ARGUMENTS


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    return run_fit(tmp_path_factory.mktemp("run"), *TOY_ARGUMENTS, "--algo=pad", "--env.size=28", "--frames=30")


@pytest.fixture
def run(trained_run):
    return RunDirectory(Path(shutil.copytree(trained_run.path, "run")))


def test_evaluate_command_logs_episodes_once_and_prints_scores(capsys):
    run = run_fit("run", *TINY_RUN_ARGS, "--algo=pad", "--evaluation.every=null", "--threads=1")
    capsys.readouterr()
    os.environ["LIT_SRM_ASSETS"] = str(get_shared_path("data/dmcgb"))
    command = ["evaluate", "run", "--modes=train,color_hard,video_hard", "--episodes=3", "--no-adapt", "--workers=1"]
    before = read_results(run.episodes_path)
    assert main(command) == 0
    table, text, after = capsys.readouterr().out, run.episodes_path.read_text(), read_results(run.episodes_path)
    assert after[: len(before)] == before
    assert text.count("\n") - 1 == len(after) == len(before) + 7
    returns = [result.episode_return for result in after if result.mode == "video_hard"]
    assert table.splitlines()[3].split() == ["video_hard", f"{np.mean(returns):.0f}", f"{np.std(returns):.0f}", "3"]
    assert main([*command, "--video"]) == 0
    assert capsys.readouterr().out.startswith(table)
    assert main(["evaluate", "run", *command[1:]]) == 0
    assert capsys.readouterr().out == 2 * f"\nrun\n{table}"
    assert run.episodes_path.read_text() == text
    with av.open("run/videos/video_hard-2500.mp4") as video:
        assert len(list(video.decode(video=0))) == 20


@pytest.mark.parametrize("name", ["policy_path", "checkpoint_path"])
def test_evaluate_reproduces_run_scores_from_standalone_file(run, name):
    standalone_path = Path(shutil.copy(getattr(run, name), "."))
    result = evaluate(standalone_path, episodes=2, workers=1)
    assert result.scores == run.read_metadata()["scores"]
    assert list(result.scores) == ["train", "train+adapt"]
    assert read_results(result.episodes_file) == read_results(run.episodes_path)


@pytest.mark.parametrize(
    ("arguments", "action_dim", "episodes"),
    [
        (TOY_ARGUMENTS, 1, [("train", index) for index in range(4)]),
        pytest.param(
            ["--task=walker-walk", "--env.action_repeat=40"],
            6,
            [(name, index) for name in ("train", "builtin_video_hard") for index in range(2)],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["toy", "dm_control"],
)
def test_returns_do_not_depend_on_worker_count(arguments, action_dim, episodes):
    config = parse_settings(*arguments)
    policy = config.build_algorithm(Spaces(3 * config.env.frame_stack, config.env.size, action_dim)).policy
    returns = []
    for worker_count in (1, 3):
        requested = [Episode(load_mode(name, config.env), index) for name, index in episodes]
        with contextlib.closing(Evaluator(config.env, worker_count)) as evaluator:
            finished = evaluator.run_episodes(policy, requested)
            returns.append({(episode.mode.label, episode.index): episode.episode_return for episode in finished})
    assert returns[0] == returns[1]
    assert len(set(returns[0].values())) == 4


def remove_policy_weight(run):
    with safe_open(run.policy_path, "pt") as file:
        metadata = file.metadata()
    weights = {
        name: value.clone() for name, value in load_file(run.policy_path).items() if "layers.0.0.bias" not in name
    }
    save_file(weights, run.policy_path, metadata)


@pytest.mark.parametrize(
    ("corrupt_run", "arguments", "expected"),
    [
        (lambda run: run.policy_path.unlink(), ["run"], "holds no policy.safetensors"),
        (remove_policy_weight, ["run"], "don't make a whole policy"),
        (lambda run: os.truncate(run.policy_path, 900), ["run"], "damaged"),
        (lambda run: os.truncate(run.checkpoint_path, 9000), ["run/checkpoints/last.ckpt"], "damaged"),
        (id, ["run/config.yaml"], "no checkpoint"),
        (id, ["absent"], "doesn't exist"),
        (id, ["run", "--episodes=0"], "at least 1"),
        (id, ["run", "--device=tpu"], "device must be one of cpu; got tpu"),
        (lambda run: copy_fixture_run(2), ["format2", "--modes=train,video_hard"], "can't download"),
        (lambda run: copy_fixture_run(1), ["run", "--out=format1", "--workers=1"], "another policy's episodes"),
    ],
)
def test_evaluate_command_rejects_invalid_input_without_logging(run, corrupt_run, arguments, expected, capsys):
    corrupt_run(run)
    before = run.episodes_path.read_text()
    assert main(["evaluate", *arguments]) == 2
    assert expected in capsys.readouterr().err.splitlines()[-1]
    assert run.episodes_path.read_text() == before


@pytest.mark.parametrize("source", ["", "checkpoints/last.ckpt"])
def test_evaluate_loads_format1_run(source):
    run = copy_fixture_run(1)
    recorded, counters = run.read_metadata()["scores"], read_results(run.episodes_path)[0].counters
    run.episodes_path.unlink()
    if source:
        run.policy_path.unlink()
    scores = evaluate(run.path / source, episodes=2, workers=1).scores
    assert list(scores) == ["train", "train+adapt"]
    assert scores["train"] == pytest.approx(recorded["train"], rel=1e-2)
    assert {result.counters for result in read_results(run.episodes_path)} == {counters}


def test_evaluate_reports_unsupported_adaptation_for_format1_policy_without_checkpoint():
    run = copy_fixture_run(1)
    run.checkpoint_path.unlink()
    assert "no inverse model" in evaluate(run.path, episodes=2, workers=1).unsupported_modes["train+adapt"]


def test_exported_policy_loads_without_simulator(run):
    assert main(["export", "run/checkpoints/last.ckpt"]) == 0
    result = run_python(
        "import sys, numpy; sys.modules['mujoco'] = sys.modules['dm_control'] = None\n"
        "from lit_srm.runs.policy_file import load_policy\n"
        "print(load_policy('run/export/policy.safetensors').act(numpy.ones((1, 6, 28, 28), 'uint8')).item())"
    )
    assert float(result.stdout) == pytest.approx(
        load_policy(run.policy_path).act(np.ones((1, 6, 28, 28), np.uint8)).item()
    )
    assert main(["export", "run", "--out=run"]) == 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["--algo=rad", "--preset=paper"],
        pytest.param(["--algo=decqn"], marks=pytest.mark.slow),
        pytest.param(["--algo=mechanism-blurpool", "--aug=dropout"], marks=pytest.mark.slow),
    ],
)
def test_onnx_actions_match_policy(arguments, tmp_path):
    config = parse_settings(*arguments)
    algorithm = config.build_algorithm(Spaces(9, config.env.size, 6))
    _, path = export_policy(StoredAgent(algorithm.state_dict(), get_policy_spec(algorithm.policy), "", None), tmp_path)
    assert b"lit_srm/nets" not in path.read_bytes()
    for batch_size in (1, 70):
        observations = torch.randint(256, (batch_size, 9, config.env.size, config.env.size), dtype=torch.uint8).numpy()
        (actions,) = onnxruntime.InferenceSession(path).run(None, {"stacks": observations})
        assert actions == pytest.approx(algorithm.policy.act(observations), abs=1e-4)


@pytest.mark.parametrize("name", ["pruned.safetensors", "policy.safetensors"])
def test_evaluate_detaches_modified_weights_from_run(run, name):
    with safe_open(run.policy_path, "pt") as file:
        metadata = file.metadata()
    save_file({key: 0 * value for key, value in load_file(run.policy_path).items()}, run.path / name, metadata)
    before = run.episodes_path.read_text()
    assert (
        evaluate(run.path / name, episodes=2, workers=1, adapt=False).scores["train"]
        != run.read_metadata()["scores"]["train"]
    )
    assert run.episodes_path.read_text() == before


def test_policy_rejects_non_uint8_observations(run):
    with pytest.raises(ValueError, match="takes uint8"):
        load_policy(run.policy_path).act(np.ones((1, 6, 28, 28)))


@pytest.mark.parametrize(("device", "expected_gpu"), [("cuda:1", "1"), ("cuda", "2"), (None, "2"), ("cpu", None)])
def test_evaluate_starts_simulators_on_policy_gpu(run, device, expected_gpu, monkeypatch):
    def report_render_gpu(*_):
        raise InterruptedError(os.environ.get("LIT_SRM_RENDER_GPU"))

    for name, value in {"is_available": True, "device_count": 3, "current_device": 2}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.nn.Module, "to", lambda module, *_: module)
    monkeypatch.setattr(Evaluator, "start_workers", report_render_gpu)
    with pytest.raises(InterruptedError) as error:
        evaluate(run.path, device=device, adapt=False)
    assert error.value.args == (expected_gpu,)
