"""Runs with two ranks, as real gloo processes."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from lit_srm.cli.main import main
from lit_srm.envs.dmc import egl
from lit_srm.evaluation.stored import evaluate
from lit_srm.runs.directory import RunDirectory
from tests.support import (
    FIT_COMMAND,
    REPOSITORY_ROOT,
    TOY_RUN_ARGS,
    build_torchrun_command,
    get_subprocess_environ,
    read_run_state,
    wait_until,
)

ARGUMENTS = [*TOY_RUN_ARGS, "--aug=srm", "--frames=301", "--evaluation.every=100", "--evaluation.episodes=3"]
TWO_RANK_COMMAND = [*FIT_COMMAND, *ARGUMENTS, "--trainer.devices=2"]
RUN = RunDirectory(Path("run"))


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    run = RunDirectory(tmp_path_factory.mktemp("uninterrupted"))
    run.stdout = subprocess.check_output(
        [*TWO_RANK_COMMAND, f"--run={run.path}"], env=get_subprocess_environ(), text=True, timeout=200
    )
    return run


@contextlib.contextmanager
def start_two_rank_run():
    with subprocess.Popen(
        [*TWO_RANK_COMMAND, "--run=run"], env=get_subprocess_environ(), start_new_session=True
    ) as rank_zero:
        try:
            wait_until(RUN.metrics_path.exists, rank_zero)
            (rank_one,) = (child for child in psutil.Process(rank_zero.pid).children() if "fit" in child.cmdline())
            yield rank_zero, rank_one
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rank_zero.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "algos",
    [
        ["drq", "curl", "soda-c"],
        pytest.param(["pad", "simgrl", "madi", "sgqn", "sada", "robust"], marks=pytest.mark.slow),
    ],
)
def test_two_ranks_stay_identical_and_match_one_process_on_the_global_batch(algos):
    stdout = subprocess.check_output(
        [sys.executable, "-m", "tests.training.two_ranks", *algos], cwd=REPOSITORY_ROOT, text=True, timeout=200
    )
    assert stdout.split() == algos


@pytest.mark.slow
def test_graphs_with_collectives_equal_eager_updates():
    command = [*build_torchrun_command(), "--nproc-per-node=2", "-m", "tests.training.graphed_ranks", "cpu"]
    assert subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True, timeout=200).split() == ["drq", "soda-c"]


def test_two_rank_run_splits_budget_and_writes_results_once(uninterrupted_run):
    metadata, state = uninterrupted_run.read_metadata(), read_run_state(uninterrupted_run)
    assert (metadata["frames"], metadata["agent_steps"], metadata["updates"]) == (301, 301, 301)
    assert uninterrupted_run.stdout.count("budget") == uninterrupted_run.stdout.count("trained") == 1
    returns = [row["return"] for row in state["metrics"] if row["return"]]
    assert len(set(returns)) == len(returns) == 14
    assert state["episodes"].count("\n") == 1 + 3 * 3 + 2
    checkpoint = torch.load(uninterrupted_run.checkpoint_path, weights_only=True)
    first, second = checkpoint["OnlineDataModule"]["ranks"]
    assert (first["replay"][-1][1], second["replay"][-1][1]) == (150 + 8, 149 + 8)
    first, second = checkpoint["ranks"]
    assert not first["generators"]["cpu"].equal(second["generators"]["cpu"])
    assert evaluate(uninterrupted_run.policy_path, episodes=2, out="evaluation").scores == metadata["scores"]


@pytest.mark.slow
def test_two_rank_run_resumes_exactly_after_signal_to_one_rank(uninterrupted_run, capsys):
    with start_two_rank_run() as (rank_zero, rank_one):
        rank_one.send_signal(signal.SIGTERM)
        assert rank_zero.wait(30) == 143
    assert RUN.read_metadata()["status"] == "interrupted"
    assert main(["fit", *ARGUMENTS, "--run=run"]) == 2
    assert "trainer.devices (2 there, 1 now)" in capsys.readouterr().err
    subprocess.run([*TWO_RANK_COMMAND, "--run=run"], env=get_subprocess_environ(), check=True, timeout=200)
    assert read_run_state(RUN) == read_run_state(uninterrupted_run)


@pytest.mark.slow
@pytest.mark.parametrize("killed_rank", [1, 0])
def test_job_exits_when_one_rank_is_killed(killed_rank):
    with start_two_rank_run() as (rank_zero, rank_one):
        (rank_one if killed_rank == 1 else rank_zero).kill()
        assert rank_zero.wait(30) != 0
        wait_until(lambda: not rank_one.is_running() or rank_one.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_two_torchrun_nodes_match_two_devices(uninterrupted_run):
    torchrun = [*build_torchrun_command(), "--nnodes=2"]
    nodes = [
        subprocess.Popen(
            [
                *torchrun,
                f"--node-rank={node}",
                "--no-python",
                "env",
                "--",
                *FIT_COMMAND,
                *ARGUMENTS,
                "--trainer.num_nodes=2",
            ],
            env=get_subprocess_environ(),
        )
        for node in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    (run_directory,) = Path("runs").glob("*/*/*/*")
    assert read_run_state(RunDirectory(run_directory)) == read_run_state(uninterrupted_run)


def test_egl_device_matches_cuda_device(monkeypatch):
    assert isinstance(egl.query_egl_cuda_indices(), list)
    monkeypatch.setattr(egl, "query_egl_cuda_indices", lambda: [None, 1, 0])
    egl.set_render_device(0)
    egl.select_egl_device()
    assert os.environ["MUJOCO_EGL_DEVICE_ID"] == "2"
