import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lit_srm import catalog
from lit_srm.cli.main import main
from lit_srm.envs.dmc.modes import load_mode
from lit_srm.envs.settings import EnvSettings
from lit_srm.runs.directory import RunDirectory
from lit_srm.runs.locate import get_default_directory
from lit_srm.runs.media import write_video
from lit_srm.sweeps import status
from lit_srm.sweeps.jobs import SweepJob
from lit_srm.sweeps.plan import SweepPlan
from lit_srm.sweeps.study import expand_grid, parse_flags, read_study
from tests.support import REPOSITORY_ROOT, TINY_RUN_ARGS, parse_settings, wait_until
from tests.toy_env import TOY_ARGUMENTS

JOB_COUNTS = {
    "precision": 10,
    "small-scale": 37,
    "robust-ablation": 18,
    "srm-table1": 275,
    "srm-figure4": 175,
    "srm-figure5": 125,
    "srm-figure6": 150,
    "srm-figure7": 175,
    "decqn": 11,
    "camera": 3,
    "mechanism-figure3": 60,
    "mechanism-figure6": 75,
    "mechanism-figure7": 10,
}
DEFAULT_STUDY_CASES = [("precision", "paper"), ("srm-figure6", "quick")]
FAILING_PLUGIN = """
import os, torch
from lit_srm.augment import register

@register("failing")
class FailingAugmentation(torch.nn.Identity):
    def before_update(self, update):
        assert update < 3 or os.path.exists("fixed"), "injected failure"
"""


def build_plan(*arguments):
    return SweepPlan(expand_grid({}, parse_flags(list(arguments))), Path("runs"))


@pytest.mark.parametrize("preset", ["quick", "paper"])
@pytest.mark.parametrize("name", catalog.list_names("study"))
def test_builtin_study_has_expected_job_count(name, preset):
    assert len(expand_grid(read_study(name), {"preset": preset})) == JOB_COUNTS[name]


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param(name, preset, marks=() if (name, preset) in DEFAULT_STUDY_CASES else pytest.mark.slow)
        for name in catalog.list_names("study")
        for preset in ("quick", "paper")
    ],
)
def test_builtin_study_is_valid(name, preset):
    study = read_study(name)
    jobs = SweepPlan(expand_grid(study, {"preset": preset, "task": "finger-spin", "seed": "3"}), Path("runs")).jobs
    distinct = {str(sorted(settings.items())) for settings in expand_grid(study, {"task": "finger-spin", "seed": "3"})}
    assert len({job.run.path for job in jobs}) == len(distinct)
    assert all("seed_everything: 3" in job.config and f"preset: {preset}" in job.config for job in jobs)


def test_study_loader_accepts_hand_edited_yaml():
    Path("clean.yaml").write_text("task: [walker-walk]\nseed: [0, 1, 5]\nmodel.learning_rate: [0.0001, 0.001]\n")
    Path("saved.YML").write_bytes(
        b"\xef\xbb\xbfTasks: walker-walk\r\nseeds: 0-1, 5\r\nmodel:\r\n  learning_rate: [1e-4, 1e-3]"
    )
    saved, clean = (
        SweepPlan(expand_grid(read_study(name), {}), Path("runs")).jobs for name in ("saved.YML", "clean.yaml")
    )
    assert [job.config for job in saved] == [job.config for job in clean]


def test_device_count_is_read_from_flag():
    assert [job.device_count for job in build_plan("--trainer.devices=1,2").jobs] == [1, 2]


def test_augmentation_settings_apply_only_to_jobs_with_that_augmentation():
    jobs = build_plan("--aug=none,srm", "--augment.srm.p", "0.25,1", "--evaluation.modes=train,rotate_easy").jobs
    assert [job.run.path.parent.name for job in jobs] == [
        "drq",
        "drq+srm_augment.srm.p=0.25",
        "drq+srm_augment.srm.p=1",
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--aug=srm,srn"], "nearest: srm"),
        (["--data.batch_size=8,0"], "--data.batch_size=0"),
        (["--env.size=48,8"], "too few"),
        (["--frames=1e5,10"], "warm-up"),
        (["--augment.srm.p=1"], "add it to `aug`"),
        (["--evaluation.episodes=1,2"], "differ only in settings that do not affect training"),
        (["srm-table1", "--preset=paper", "--algo=svea-o", "--task=walker-walk"], "overlay needs its pictures"),
        (["--evaluation.modes=official"], "can't download"),
        (["--evaluation.modes=rotate_easy+folder_hard:missing"], "missing"),
        (["--env.mode=train,distracting_0.1:missing"], "missing"),
        (["--lr=1e-3,1e-4", "--model.learning_rate=1"], "under two names"),
        (["--data.batch_size=16000", "--env.size=2000"], "of memory are free"),
        (["--seed=4-2"], "ranges"),
        (["--seed=0-4000000000"], "at most 10,000 runs, but seed has 4,000,000,001 values"),
        ([f"--seed={'9' * 5000}"], "below 2**32"),
        (["--seed=0-9999", "--aug=none,srm"], "this grid has more: 10,000 seed × 2 aug"),
        ([f"--key{index}=1,2" for index in range(60)], "at most 10,000 runs"),
        (["small-scale", "--seed=0-999"], "runs of other methods"),
        (["--seed="], "seed has no values"),
        (["--trainer.num_nodes=2"], "needs --slurm"),
        (["--seed=0", "--seed=1"], "twice"),
        (["table1"], "nearest: srm-table1"),
        ([], "specify a study"),
    ],
)
def test_sweep_starts_no_job_if_one_is_invalid(arguments, expected, capsys):
    assert main(["sweep", *arguments]) == 2
    assert expected in capsys.readouterr().err
    assert not Path("runs").exists()


def test_plan_finds_run_finished_by_other_sweep():
    _, job = build_plan("--data.batch_size=8,16").jobs
    job.run.acquire_lock(job.config).release()
    job.run.update_metadata(status="finished", scores={name: {"episodes": 10} for name in job.mode_labels})
    job.run.episodes_path.touch()
    for extra_flags in ([], ["--trainer.precision=32-true,bf16-mixed"], ["--frames=160000,200000"]):
        matching_job, *others = build_plan("--data.batch_size=16", *extra_flags).jobs
        assert (matching_job.run.path, matching_job.is_finished) == (job.run.path, True)
        assert all(other.run.is_empty for other in others)
    for extra_flags in ("--evaluation.modes=rotate_easy", "--evaluation.final_episodes=11"):
        assert status.get_status(*build_plan("--data.batch_size=16", extra_flags).jobs) == "unscored"


def write_clip(directory, gray_level):
    Path(directory).mkdir(parents=True)
    write_video(Path(directory, "clip.mp4"), [np.full((16, 16, 3), gray_level, np.uint8)] * 2, 16)


def test_finished_run_is_pending_until_it_has_scores_of_directory_mode():
    write_clip("clips+1.0", 0)
    flag = "--evaluation.modes=folder_hard:clips+1.0+rotate_easy"
    (job,) = build_plan(flag).jobs
    job.run.acquire_lock(job.config).release()
    job.run.episodes_path.touch()
    label = load_mode(flag.partition("=")[2], EnvSettings("walker-stand")).label
    for labels, expected_status in ((["train"], "unscored"), (["train", label], "done")):
        job.run.update_metadata(status="finished", scores={name: {"episodes": 10} for name in labels})
        assert status.get_status(job) == expected_status


def test_training_modes_have_distinct_directories():
    write_clip("clips/a", 0)
    write_clip("clips_a", 255)
    modes = "train,builtin_distracting_0.1,folder_easy:clips/a,folder_easy:clips_a"
    directories = [job.run.path.parent for job in build_plan(f"--env.mode={modes}").jobs]
    assert {directory.parent for directory in directories} == {Path("runs/quick/walker-stand")}
    assert len(set(directories)) == 4
    assert directories[1].name == "drq_env.mode=builtin_distracting_0.1"


def test_constant_training_mode_has_directory_of_fit():
    write_clip("clips", 0)
    (job,) = build_plan("--env.mode=folder_easy:clips").jobs
    assert job.run.path == get_default_directory(parse_settings("--env.mode=folder_easy:clips"))


@pytest.mark.slow
def test_sweep_trains_under_each_mode_and_evaluate_marks_trained_scores(capsys):
    write_clip("clips+1.0", 0)
    modes = ["folder_hard:clips+1.0+rotate_easy", "builtin_distracting_0.1"]
    command = ["sweep", *TINY_RUN_ARGS, "--frames=600", f"--env.mode={','.join(modes)}"]
    assert main(command) == main([*command, "--status"]) == 0
    assert capsys.readouterr().out.count("2 runs: 2 done") == 2
    (run_directory,) = Path("runs").glob("*/*/*folder_hard*/seed0")
    assert main(["evaluate", str(run_directory), f"--modes={modes[0]},builtin_color_easy", "--episodes=1"]) == 0
    _, trained_row, unseen_row, _ = capsys.readouterr().out.splitlines()
    assert ("not zero-shot" in trained_row, "not zero-shot" in unseen_row) == (True, False)


def test_dry_run_counts_jobs_and_estimates_cost(capsys):
    hours = []
    for frames, keep_replay in ((100_000, True), (2_000_000, False)):
        flags = [f"--frames={frames}", f"--checkpoint.keep_replay={keep_replay}"]
        assert main(["sweep", *TINY_RUN_ARGS, *flags, "--seed=0-2", "--dry-run"]) == 0
        printed = capsys.readouterr().out
        assert ("of disk" in printed) == keep_replay
        hours.append(float(re.search(r"about ([\d.]+) hours", printed)[1]))
    assert "3 runs: 3 waiting" in printed
    assert hours[1] > max(0.05, 4 * hours[0])
    assert not Path("runs").exists()


def test_sweep_continues_after_failure_and_second_call_retries_only_failed_job(capsys, monkeypatch):
    """The failing job is a shell command, which saves importing torch. The slow test below resumes a real one."""
    os.environ["PYTHONPATH"] = str(REPOSITORY_ROOT)
    start_process, started_seeds = SweepJob.start_process, []

    def start_or_fail(job, *arguments):
        started_seeds.append(job.seed)
        if job.seed != 0:
            return start_process(job, *arguments)
        job.append_log("AssertionError: injected failure")
        return subprocess.Popen(["false"])

    monkeypatch.setattr(SweepJob, "start_process", start_or_fail)
    for _ in range(2):
        assert main(["sweep", *TOY_ARGUMENTS, "--seed=0,1", "--jobs=1"]) == 2
        printed = capsys.readouterr().out
        assert "2 runs: 1 FAILED, 1 done" in printed
        assert "drq/seed0.log: AssertionError: injected failure" in printed
    assert started_seeds == [0, 1, 0]


@pytest.mark.slow
def test_sweep_continues_after_failure_and_second_call_resumes_failed_job(capsys):
    Path("mine.py").write_text(FAILING_PLUGIN)
    os.environ["PYTHONPATH"] = str(REPOSITORY_ROOT)
    command = ["sweep", *TOY_ARGUMENTS, "--plugin=mine.py", "--aug=failing,none", "--checkpoint.every=0", "--jobs=2"]
    task_directory = Path("runs/quick/gym_tests.toy_env_Toy-v0")
    assert main(command) == 2
    printed = capsys.readouterr().out
    assert "2 runs: 1 FAILED, 1 done" in printed
    assert f"{task_directory}/drq+failing/seed0.log: AssertionError: injected failure" in printed
    finished_log = (task_directory / "drq/seed0.log").read_text()
    Path("fixed").touch()
    assert main(command) == 0
    assert "2 runs: 2 done" in capsys.readouterr().out
    assert "resuming" in (task_directory / "drq+failing/seed0.log").read_text()
    assert (task_directory / "drq/seed0.log").read_text() == finished_log


@pytest.mark.slow
def test_job_locked_by_other_sweep_is_not_a_failure(capsys, monkeypatch):
    start_process, locks = SweepJob.start_process, []

    def lock_and_start_process(job, *arguments):
        locks.append(job.run.acquire_lock(job.config))
        return start_process(job, *arguments)

    monkeypatch.setattr(SweepJob, "start_process", lock_and_start_process)
    assert main(["sweep", *TINY_RUN_ARGS]) == 0
    locks[0].release()
    printed = capsys.readouterr().out
    assert "running elsewhere" in printed
    assert "FAILED" not in printed


@pytest.mark.slow
def test_signal_saves_running_jobs_and_starts_no_more(capsys):
    arguments = ["sweep", *TINY_RUN_ARGS, "--frames=1e6", "--seed=0,1", "--jobs=1"]
    run = RunDirectory(Path("runs/quick/cartpole-balance/drq/seed0"))
    with subprocess.Popen([sys.executable, "-m", "lit_srm.cli", *arguments]) as sweep:
        try:
            wait_until(run.metrics_path.exists, sweep)
            assert main([*arguments, "--status"]) == 0
        finally:
            sweep.send_signal(signal.SIGTERM)
        assert sweep.wait(60) == 143
    assert run.checkpoint_path.exists()
    assert main([*arguments, "--status"]) == 0
    assert re.findall(r"2 runs: (.*)", capsys.readouterr().out) == ["1 running, 1 waiting", "1 stopped, 1 waiting"]


def test_each_job_interpolates_its_own_seed():
    plan = build_plan("--seed=1,2", "--data.n_step=${seed}")
    assert [re.findall(r"n_step: (\d+)", job.config) for job in plan.jobs] == [["1"], ["2"]]
