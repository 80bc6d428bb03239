"""Real PhysicsErrors, which MuJoCo raises for a NaN control, in complete commands."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lit_srm.cli.main import main
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.runs.csv_io import read_rows
from lit_srm.runs.directory import RunDirectory
from lit_srm.training.collector import Collector
from tests.support import REPOSITORY_ROOT, TINY_RUN_ARGS, read_run_state, run_fit

pytestmark = pytest.mark.usefixtures("fast_toy_runs")
ARGUMENTS = [*TINY_RUN_ARGS, "--threads=1", "--frames=1500", "--evaluation.every=null"]
RUN = RunDirectory(Path("run"))


def inject_errors(patch, should_fail):
    """Send NaN instead of each action for which `should_fail` is true. Return the list that collects those actions."""
    step_async, replaced = SubprocessEnv.step_async, []

    def step_with_errors(env, action):
        if should_fail(action):
            replaced.append(action)
            action = np.full_like(action, np.nan)
        step_async(env, action)

    patch.setattr(SubprocessEnv, "step_async", step_with_errors)
    return replaced


def is_large(action):
    return action[0] > 0.7


@pytest.mark.slow
def test_training_counts_physics_errors_and_resumes_exactly(monkeypatch, capsys):
    replaced = inject_errors(monkeypatch, is_large)
    uninterrupted = run_fit("uninterrupted", *ARGUMENTS)
    error_count = len(replaced)
    assert uninterrupted.is_finished
    assert uninterrupted.read_metadata()["physics_errors"] == error_count > 1
    assert capsys.readouterr().err.count("PhysicsError in a training episode") == error_count

    request_update, replaced[:] = Collector.request_update, []

    def stop_during_failed_step(collector, *arguments):
        count_before, request = len(replaced), request_update(collector, *arguments)
        if collector.update_count > 10 and len(replaced) > count_before:
            signal.raise_signal(signal.SIGTERM)
        return request

    with monkeypatch.context() as patch:
        patch.setattr(Collector, "request_update", stop_during_failed_step)
        assert main(["fit", *ARGUMENTS, "--run=run"]) == 128 + signal.SIGTERM
    assert 0 < RUN.read_metadata()["physics_errors"] == len(replaced) - 1
    assert read_run_state(run_fit("run", *ARGUMENTS)) == read_run_state(uninterrupted)
    assert RUN.read_metadata()["physics_errors"] == error_count


@pytest.mark.slow
def test_persistent_errors_stop_the_run_with_one_message(monkeypatch, capsys):
    inject_errors(monkeypatch, lambda _: True)
    assert main(["fit", *ARGUMENTS, "--run=run"]) == 2
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "10 consecutive episodes ended in a PhysicsError" in last_line
    assert "mjWARN_BADCTRL" in last_line
    assert (RUN.read_metadata()["status"], RUN.read_metadata()["physics_errors"]) == ("failed", 10)


@pytest.mark.slow
def test_truncated_evaluation_episode_is_marked_in_every_output(monkeypatch, capsys):
    # 30 training steps, 20 of the first final episode, and 5 valid ones of the second.
    step_numbers = iter(range(1, 1000))
    inject_errors(monkeypatch, lambda _: next(step_numbers) == 56)
    run = run_fit("run", *ARGUMENTS)
    output = capsys.readouterr()
    assert "PhysicsError in evaluation episode 1 of train" in output.err
    assert "1 truncated by a PhysicsError" in output.out
    assert (run.read_metadata()["physics_errors"], run.read_metadata()["scores"]["train"]["physics_errors"]) == (0, 1)
    rows = read_rows(run.episodes_path)
    assert [row["physics_error"] for row in rows] == ["", "1"]
    assert 0 < float(rows[1]["return"]) <= 5 * 50
    for episode_count, is_marked in [(2, True), (1, False)]:
        assert main(["evaluate", "run", f"--episodes={episode_count}", "--workers=1"]) == 0
        assert ("1 truncated by a PhysicsError" in capsys.readouterr().out) == is_marked


@pytest.mark.slow
def test_physics_error_count_is_summed_over_ranks():
    Path("failing.py").write_text(
        f"import sys; sys.path.append({str(REPOSITORY_ROOT)!r})\n"
        "import pytest\n"
        "from tests.training.test_physics_errors import inject_errors, is_large\n"
        "inject_errors(pytest.MonkeyPatch(), is_large)\n"
    )
    command = [sys.executable, "-m", "lit_srm.cli", "fit", *ARGUMENTS, "--trainer.devices=2", "--plugin=failing.py"]
    result = subprocess.run([*command, "--run=run"], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    saved_counts = [
        rank["data"]["physics_errors"][0] for rank in torch.load(RUN.checkpoint_path)["OnlineDataModule"]["ranks"]
    ]
    assert min(saved_counts) > 0
    assert (
        RUN.read_metadata()["physics_errors"] == result.stderr.count("PhysicsError in a training") >= sum(saved_counts)
    )
