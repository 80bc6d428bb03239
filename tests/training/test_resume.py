import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning import Callback
from safetensors.torch import load_file

import lit_srm
from lit_srm import catalog
from lit_srm.algorithms.sac import SAC
from lit_srm.analysis.agents import load_agents
from lit_srm.cli.main import main
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.errors import StoppedBySignal
from lit_srm.evaluation import background
from lit_srm.evaluation.stored import evaluate
from lit_srm.reports.collect import collect_records
from lit_srm.runs.agents import load_agent
from lit_srm.runs.directory import RunDirectory
from lit_srm.runs.locate import get_default_directory
from lit_srm.runs.metrics import read_metrics
from lit_srm.training import run as training
from lit_srm.training.module import AgentModule
from tests.support import (
    FIT_COMMAND,
    PRECISIONS,
    TINY_RUN_ARGS,
    TOY_RUN_ARGS,
    copy_fixture_run,
    get_offline_encoder_args,
    get_subprocess_environ,
    has_overlay,
    parse_settings,
    read_run_state,
    run_fit,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("fast_toy_runs")
BASE_ARGS = [*TOY_RUN_ARGS, "--aug=srm"]
RUN = RunDirectory(Path("run"))


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return read_run_state(run_fit(tmp_path_factory.mktemp("uninterrupted"), *BASE_ARGS))


def run_until_signal(step, arguments, signal_number=signal.SIGTERM):
    """Raise a signal at the `step`th action sent to a simulator, counting evaluation and re-executed episodes."""
    original, sent_actions = SubprocessEnv.step_async, []

    def signal_and_step(env, action):
        sent_actions.append(action)
        if len(sent_actions) == step:
            signal.raise_signal(signal_number)
        original(env, action)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SubprocessEnv, "step_async", signal_and_step)
        assert main(["fit", *arguments, "--run=run"]) == 128 + signal_number
    assert RUN.read_metadata()["status"] == "interrupted"
    return RUN.read_metadata()["agent_steps"], RUN.read_metadata()["updates"]


def test_resume_is_exact_after_signals_in_warmup_episode_and_evaluations(uninterrupted_run, capsys):
    assert run_until_signal(4, BASE_ARGS, signal.SIGINT) == (4, 0)
    assert run_until_signal(15, BASE_ARGS, signal.SIGUSR1) == (15, 15)
    assert run_until_signal(20 + 7, BASE_ARGS) == (20, 20)
    assert not RUN.episodes_path.exists()
    assert run_until_signal(20 + 20 + 20 + 20 + 10 + 25, BASE_ARGS) == (50, 50)
    assert "the same command continues it" in capsys.readouterr().err
    assert read_run_state(run_fit("run", *BASE_ARGS)) == uninterrupted_run


@pytest.mark.slow
def test_background_evaluation_matches_inline_results_after_signal(uninterrupted_run):
    arguments = [*BASE_ARGS, "--evaluation.background=true"]
    assert run_until_signal(23, arguments) == (23, 23)
    assert [path.name[:12] for path in RUN.pending_evaluation_directory.iterdir()] == ["000000000020"]
    assert read_run_state(run_fit("run", *arguments)) == uninterrupted_run
    assert list(RUN.pending_evaluation_directory.iterdir()) == []


@pytest.mark.slow
def test_background_evaluation_failure_loses_no_updates_or_scores(uninterrupted_run, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(background, "sys", SimpleNamespace(executable="false", path=sys.path))
        assert main(["fit", *BASE_ARGS, "--evaluation.background=true", "--run=run"]) == 2
    assert "failed with exit code 1" in capsys.readouterr().err.splitlines()[-1]
    assert RUN.read_metadata()["updates"] == 50
    assert read_run_state(run_fit("run", *BASE_ARGS)) == uninterrupted_run


def get_algorithm_args(algo):
    arguments = [f"--algo={algo}", "--env.size=32", "--model.net.layers=3"]
    if has_overlay(arguments):
        arguments += [f"--augment.overlay.{option}" for option in ("pool_size=16", "refresh_every=1", "side=32")]
    return arguments + get_offline_encoder_args(arguments)


class SignalCallback(Callback):
    """Raises SIGTERM when the run has taken `agent_steps` steps."""

    def __init__(self, agent_steps):
        self.agent_steps = agent_steps

    def on_train_batch_end(self, trainer, *_):
        if trainer.datamodule.collector.agent_steps >= self.agent_steps:
            signal.raise_signal(signal.SIGTERM)


def assert_resume_is_exact(arguments, stop_step):
    config = parse_settings(*arguments, "--evaluation.every=null", "--evaluation.final_episodes=1")
    with pytest.raises(StoppedBySignal):
        lit_srm.fit(config, output_directory="run", callbacks=[SignalCallback(stop_step)])
    stopped_at = RUN.read_metadata()["agent_steps"]
    resumed, uninterrupted = (
        RunDirectory(lit_srm.fit(config, output_directory=name).output_directory) for name in ("run", "uninterrupted")
    )
    assert stop_step <= stopped_at < resumed.read_metadata()["agent_steps"]
    assert read_run_state(resumed) == read_run_state(uninterrupted)


@pytest.mark.parametrize(
    "algo",
    [
        pytest.param(algo, marks=pytest.mark.slow if algo.startswith("mechanism") else ())
        for algo in catalog.list_names("algo")
        if algo not in ("robust", "composite")
    ],
)
def test_resume_is_exact_for_algorithm(algo):
    aux_batch = ["--model.aux_batch=4"] if algo.startswith("soda") else []
    arguments = [*BASE_ARGS, "--frames=10", "--data.warmup_steps=3", *get_algorithm_args(algo), *aux_batch]
    assert_resume_is_exact(arguments, stop_step=5)


def test_resume_is_exact_with_prioritized_replay():
    data_arguments = ["--data.priority_exponent=1", "--data.num_envs=2", "--data.replay_steps=12"]
    assert_resume_is_exact([*BASE_ARGS, "--frames=40", *data_arguments], stop_step=27)


@pytest.mark.parametrize(
    ("algo", "extensions"), [("robust", "align"), pytest.param("composite", "none", marks=pytest.mark.slow)]
)
def test_resume_is_exact_for_color_key_algorithm_on_dm_control(algo, extensions):
    arguments = [*TINY_RUN_ARGS, "--aug=srm", "--threads=1", "--frames=1400", *get_algorithm_args(algo)]
    assert_resume_is_exact([*arguments, f"--extensions={extensions}"], stop_step=23)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--data.updates_per_step=1.5", "--data.replay_steps=8", *PRECISIONS["16-mixed"]],
        ["--data.updates_per_step=0.5"],
        ["--aug=kornia.augmentation.RandomErasing+dropout", "--data.updates_per_step=0.7"],
    ],
    ids=["full buffer and gradient scaler", "two steps per update", "kornia"],
)
def test_resume_is_exact_with_settings(arguments):
    assert_resume_is_exact([*BASE_ARGS, "--frames=34", *arguments], stop_step=23)


def test_resume_is_exact_after_max_steps(uninterrupted_run):
    assert run_fit("run", *BASE_ARGS, "--trainer.max_steps=20").read_metadata()["status"] == "stopped"
    assert read_run_state(run_fit("run", *BASE_ARGS)) == uninterrupted_run


def test_larger_budget_extends_run_and_keeps_scores(uninterrupted_run):
    before = run_fit("run", *BASE_ARGS, "--frames=28").episodes_path.read_text()
    after = read_run_state(run_fit("run", *BASE_ARGS, "--checkpoint.keep_replay=false"))
    assert after["episodes"].startswith(before)
    assert after | {"episodes": None} == uninterrupted_run | {"episodes": None}
    assert RUN.read_config()["frames"] == 50
    assert not RUN.replay_directory.exists()


def test_unfinished_extension_keeps_finished_scores_and_policy(uninterrupted_run, capsys):
    short_args = [*BASE_ARGS, "--frames=28"]
    finished_scores, finished_policy = (
        run_fit("run", *short_args).read_metadata()["scores"],
        RUN.policy_path.read_bytes(),
    )
    # A limit makes the extension write a policy and scores of its own.
    assert run_fit("run", *BASE_ARGS, "--trainer.max_steps=35").read_metadata()["scores"] != finished_scores
    (record,), (warning,) = collect_records([RUN.path])
    assert (record.status, record.frames) == ("finished", 28)
    assert record.scores == {"train": pytest.approx(finished_scores["train"]["mean"])}
    assert warning.startswith("Extension unfinished")
    assert RunDirectory(record.path).policy_path.read_bytes() == finished_policy
    assert [analyzed.agent.counters.frames for analyzed in load_agents(RUN.path)] == [28]
    assert load_agent(RUN.path)[1].path == record.path.absolute()
    capsys.readouterr()
    run_fit("run", *short_args, "--checkpoint.keep_replay=false")
    assert "already finished" in capsys.readouterr().out
    shutil.copytree(RUN.path, get_default_directory(parse_settings(*short_args)))
    assert main(["sweep", *short_args, "--status"]) == 0
    assert "1 run: 1 done" in capsys.readouterr().out
    assert read_run_state(run_fit("run", *BASE_ARGS))["weights"] == uninterrupted_run["weights"]
    assert [record.frames for record in collect_records([RUN.path])[0]] == [50]


@pytest.mark.slow
def test_resume_keeps_csv_title_line_and_rejects_invalid_row(capsys):
    run = copy_fixture_run(2)
    arguments = [f"--config={run.config_path}", "--frames=2000"]
    header, row = run.metrics_path.read_text().splitlines(keepends=True)
    run.metrics_path.write_text(f"{header}{row}Mean,,,,208\n")
    before = {path: path.read_bytes() for path in run.path.rglob("[!.]*.*")}
    assert main(["fit", *arguments, f"--run={run.path}"]) == 2
    assert "line 3 of format2/metrics.csv" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.path.rglob("[!.]*.*")}
    run.metrics_path.write_text(f"My run\n{header}{row}")
    run_fit(run.path, *arguments)
    assert run.metrics_path.read_text().startswith(f"My run\n{header}")
    assert [row["frames"] for row in read_metrics(run.metrics_path)] == ["1000", "2000"]


def flip_bit(path):
    content = bytearray(path.read_bytes())
    # A zip file's headers and padding have no checksum, and no effect.
    content[content.find(b"format_version") if path.suffix == ".ckpt" else len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt_files",
    [
        lambda: flip_bit(RUN.checkpoint_path),
        pytest.param(lambda: os.truncate(RUN.checkpoint_path, 5000), marks=pytest.mark.slow),
        lambda: flip_bit(max(RUN.replay_directory.rglob("*.safetensors"))),
    ],
    ids=["flipped bit", "truncated", "replay"],
)
def test_resume_falls_back_when_last_checkpoint_is_corrupt(uninterrupted_run, corrupt_files, capsys):
    run_until_signal(55, [*BASE_ARGS, "--checkpoint.every=0"])
    corrupt_files()
    assert read_run_state(run_fit("run", *BASE_ARGS)) == uninterrupted_run
    assert "resuming from run/checkpoints/previous.ckpt" in capsys.readouterr().err


def test_resume_changes_no_file_without_valid_checkpoint(capsys):
    run_until_signal(55, BASE_ARGS)
    os.truncate(RUN.checkpoint_path, 5000)
    before = RUN.metrics_path.read_text()
    assert main(["fit", *BASE_ARGS, "--run=run"]) == 2
    assert "run/checkpoints/last.ckpt: the file is damaged" in capsys.readouterr().err
    assert RUN.metrics_path.read_text() == before


def test_finished_run_is_not_overwritten_without_checkpoints(capsys):
    run_fit("run", *BASE_ARGS)
    assert run_fit("run", *BASE_ARGS, "--frames=60", "--checkpoint.every=null").read_metadata()["updates"] == 60
    assert run_fit("run", *BASE_ARGS, "--frames=70").read_metadata()["updates"] == 70
    assert "resuming from" not in capsys.readouterr().err
    before = RUN.policy_path.read_bytes()
    for path in RUN.path.rglob("*.ckpt"):
        path.unlink()
    assert main(["fit", *BASE_ARGS, "--run=run", "--frames=80"]) == 2
    assert RUN.policy_path.read_bytes() == before


def test_failed_write_keeps_last_checkpoint(uninterrupted_run, capsys):
    run_until_signal(15, BASE_ARGS)
    before, limits = RUN.checkpoint_path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        status = main(["fit", *BASE_ARGS, "--run=run", "--checkpoint.every=0"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "can't save the run: [Errno 27] File too large" in capsys.readouterr().err
    assert RUN.checkpoint_path.read_bytes() == before
    assert read_run_state(run_fit("run", *BASE_ARGS)) == uninterrupted_run


def test_fit_rejects_insufficient_disk_space_before_training(monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: psutil.disk_usage(".")._replace(free=1000))
    assert main(["fit", *BASE_ARGS, "--run=run"]) == 2
    assert "checkpoint.every=null" in capsys.readouterr().err
    assert not RUN.path.exists()
    assert not run_fit("run", *BASE_ARGS, "--checkpoint.every=null").replay_directory.exists()


def test_non_finite_loss_stops_run_before_checkpoint(monkeypatch, capsys):
    original, calls = SAC.compute_critic_loss, iter(range(1000))
    # Added, so that the gradients and the weights stay finite.
    monkeypatch.setattr(
        SAC, "compute_critic_loss", lambda *arguments: original(*arguments) + (torch.inf if next(calls) == 14 else 0)
    )
    assert main(["fit", *BASE_ARGS, "--run=run", "--checkpoint.every=0"]) == 2
    assert "the critic loss was not finite" in capsys.readouterr().err
    assert torch.load(RUN.checkpoint_path, weights_only=True)["updates"] == 14
    assert RUN.read_metadata()["status"] == "failed"


@pytest.mark.slow
def test_run_rejects_second_process_and_saves_on_process_group_signal(uninterrupted_run, capsys):
    arguments = [*BASE_ARGS, "--run=run", "--frames=1000000"]
    with subprocess.Popen([*FIT_COMMAND, *arguments], start_new_session=True, env=get_subprocess_environ()) as process:
        try:
            wait_until(RUN.metrics_path.exists, process)
            assert main(["fit", *arguments]) == 2
        finally:
            os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(30) == 143
    assert "another process is training run" in capsys.readouterr().err
    assert torch.load(RUN.checkpoint_path, weights_only=True)["updates"] == RUN.read_metadata()["updates"] >= 20


def test_global_step_continues_after_resume(monkeypatch):
    run_until_signal(15, BASE_ARGS)
    steps = []
    monkeypatch.setattr(AgentModule, "on_train_batch_end", lambda module, *_: steps.append(module.global_step))
    run_fit("run", *BASE_ARGS, "--trainer.max_steps=18")
    assert steps == [16, 17, 18]


def test_format_1_run_is_reported_and_never_overwritten(capsys):
    run = copy_fixture_run(1)
    arguments = [f"--config={run.config_path}", "--evaluation.modes=train"]
    before = {path: path.read_bytes() for path in run.path.rglob("*.*")}
    run_fit(run.path, *arguments)
    assert "already finished" in capsys.readouterr().out
    assert main(["fit", *arguments, f"--run={run.path}", "--frames=2000"]) == 2
    assert before == {path: path.read_bytes() for path in run.path.rglob("*.*")}
    torch.testing.assert_close(
        load_file(run.policy_path),
        {
            name: value
            for name, value in load_file(run_fit("again", *arguments).policy_path).items()
            if "inverse" not in name
        },
        # The same initial weights, and then 15 Adam steps of 1e-3 on other batches in each run.
        atol=0.03,
        rtol=0,
    )


def test_format_2_run_is_evaluated_and_extended_in_eager_float32(monkeypatch):
    # The settings that a new run would select on a GPU.
    gpu_settings = {"speed.graph": True, "speed.compile": False, "speed.tf32": True, "trainer.benchmark": True}
    monkeypatch.setattr(training, "select_settings", lambda *_: gpu_settings)
    run = copy_fixture_run(2)
    stored_score = run.read_metadata()["scores"]["train"]
    assert evaluate(run.policy_path, episodes=2, out="elsewhere").scores["train"] == pytest.approx(
        stored_score, rel=1e-2
    )
    assert run_fit(run.path, f"--config={run.config_path}", "--frames=2000").read_metadata()["updates"] == 20
    assert [row["frames"] for row in read_run_state(run)["metrics"]] == ["1000", "2000"]
    config = run.read_config()
    assert config["speed"] == {"compile": False, "graph": False, "tf32": False}
    assert (config["trainer"]["precision"], config["trainer"]["benchmark"]) == (None, False)


@pytest.mark.slow
def test_resume_is_exact_after_thirty_sigkills():
    """With a checkpoint at every update, most of the kills interrupt a save."""
    arguments = [*BASE_ARGS, "--frames=2000", "--evaluation.every=200", "--data.replay_steps=300"]
    delays, update_counts = torch.rand(30, generator=torch.Generator().manual_seed(0)).tolist(), [0]
    for delay in delays:
        with subprocess.Popen(
            [*FIT_COMMAND, *arguments, "--run=run", "--checkpoint.every=0"],
            stdout=subprocess.PIPE,
            env=get_subprocess_environ(),
        ) as process:
            assert process.stdout.readline().startswith(b"run")
            time.sleep(1.5 * delay)
            process.kill()
            assert process.wait() == -9
        checkpoint_paths = [path for path in (RUN.checkpoint_path, RUN.previous_checkpoint_path) if path.exists()]
        update_counts.append(torch.load(checkpoint_paths[0], weights_only=True)["updates"] if checkpoint_paths else 0)
    assert update_counts == sorted(update_counts)
    assert update_counts[-1] > 100
    assert read_run_state(run_fit("run", *arguments)) == read_run_state(run_fit("uninterrupted", *arguments))
