"""Training under `env.mode`."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from lightning import Trainer
from PIL import Image

import lit_srm
from lit_srm.algorithms.extensions.robust import Robust, RobustSettings
from lit_srm.analysis.agents import collect_policy_observations, iter_with_evaluators, load_agents
from lit_srm.analysis.preview import collect_observations
from lit_srm.cli.main import main
from lit_srm.config.stored_runs import resolve_training_mode
from lit_srm.envs.dmc.appearance import TRAINING_APPEARANCE
from lit_srm.envs.dmc.davis import CLIP_NAMES
from lit_srm.envs.settings import EnvSettings
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.envs.training_mode import label_training_mode
from lit_srm.errors import UserError
from lit_srm.evaluation.stored import evaluate
from lit_srm.runs.directory import RunDirectory, diff_configs
from lit_srm.runs.locate import get_default_directory, resolve_run_directory
from lit_srm.runs.records import read_run
from lit_srm.runs.score_marks import mark_trained_scores
from tests.support import (
    FIT_COMMAND,
    TINY_RUN_ARGS,
    copy_fixture_run,
    get_subprocess_environ,
    mark_slow_if,
    read_run_state,
    run_fit,
)

# Two environments with episodes of 10 steps; update 27 is in the middle of their second episodes.
ARGUMENTS = [
    *TINY_RUN_ARGS,
    "--task=cartpole-balance",
    "--env.action_repeat=100",
    "--frames=4400",
    "--data.num_envs=2",
    "--evaluation.every=null",
    "--evaluation.final_episodes=1",
]
OVERRIDES = dict(flag.removeprefix("--").split("=") for flag in ARGUMENTS) | {"evaluation.every": None}
DEFAULT_RUN = RunDirectory(Path("runs/quick/cartpole-balance/drq_env.mode=folder_hard/seed0"))


def write_red_images(directory, count=4):
    Path(directory).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        Image.new("RGB", (8, 8), (250 - 30 * index, 0, 0)).save(Path(directory, f"red{index}.png"))


def compute_red_fraction(observations):
    return ((observations[:, -3] > 0.5) & (observations[:, -2] < 0.1)).float().mean().item()


def get_label(mode):
    return label_training_mode(EnvSettings("walker-walk", mode=mode)).mode_label


@pytest.mark.slow
def test_fit_resumes_exactly_after_a_move_and_rejects_changed_files(capsys, monkeypatch):
    write_red_images("images")
    arguments = [*ARGUMENTS, "--env.mode=Folder-Hard:images", "--evaluation.modes=rotate_easy"]
    assert main(["fit", *arguments, "--trainer.max_steps=27"]) == 0
    assert DEFAULT_RUN.read_metadata()["status"] == "stopped"

    write_red_images("images", 5)
    for flags in ([], [f"--run={DEFAULT_RUN.path}"]):
        assert main(["fit", *arguments, *flags]) == 2
        assert "the files of env.mode=folder_hard:images have changed" in capsys.readouterr().err
    Path("images/red4.png").unlink()

    shutil.move("images", "moved")
    assert main(["fit", *arguments, "--env.mode=folder_hard:moved"]) == 0
    assert list(DEFAULT_RUN.path.parent.iterdir()) == [DEFAULT_RUN.path]
    output = capsys.readouterr().out
    assert "resuming      from 2,700 frames" in output

    appearances, reset_async = [], SubprocessEnv.reset_async

    def record_appearance(env, seed, appearance=TRAINING_APPEARANCE):
        appearances.extend([appearance] if seed[0] == 0 else [])
        reset_async(env, seed, appearance)

    monkeypatch.setattr(SubprocessEnv, "reset_async", record_appearance)
    overrides = OVERRIDES | {"env.mode": "folder_hard:moved", "evaluation.modes": "rotate_easy"}
    result = lit_srm.fit(lit_srm.load_config(overrides=overrides), output_directory="uninterrupted")
    assert read_run_state(RunDirectory(result.output_directory)) == read_run_state(DEFAULT_RUN)
    assert len(appearances) == 6
    assert len({appearance.background for appearance in appearances} - {None}) > 1

    label = get_label("folder_hard:moved")
    score_label = label.replace("hard_", "hard_moved_")
    marks = {mode: score.get("trained_on") for mode, score in result.scores.items()}
    assert marks == {"train": None, score_label: True, "rotate_easy": None}
    assert [score_label in line for line in output.splitlines() if "not zero-shot" in line] == [True]
    assert DEFAULT_RUN.read_metadata()["training_mode"] == read_run(DEFAULT_RUN).training_mode == label
    assert not any(key.startswith("env.mode") for key in read_run(DEFAULT_RUN).settings)

    shutil.copy(DEFAULT_RUN.policy_path, "policy.safetensors")
    for analyzed, evaluator in iter_with_evaluators(load_agents("policy.safetensors"), "test"):
        assert analyzed.agent.env_settings.mode_label == label
        assert compute_red_fraction(collect_policy_observations(analyzed, evaluator, 4)) > 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env.mode=folder_hard:missing"], "missing"),
        (["--env.mode=folder_hard:empty"], "contains no videos"),
        mark_slow_if(True, ["--env.mode=folder_hard:corrupt"], "1.png"),
        (["--env.mode=builtin"], "not the group builtin"),
        (["--env.mode=colour_easy"], "env.mode: unknown mode"),
        (["--env.mode=builtin_color_easy", "--algo=robust"], "mask_source=simulator"),
        (["--env.mode=builtin_color_easy", "--algo=composite"], "composite's color key needs"),
        (["--env.mode=rotate_easy", "--extensions=align"], "env.mode=rotate_easy moves the camera"),
        mark_slow_if(True, ["--env.mode=builtin_video_easy", "--task=reacher-easy"], "not supported for reacher-easy"),
    ],
)
def test_invalid_mode_is_rejected_before_the_run_directory_exists(arguments, message, capsys):
    Path("empty").mkdir()
    Path("corrupt").mkdir()
    Image.effect_noise((64, 64), 64).save("corrupt/0.png")
    Path("corrupt/1.png").write_bytes(Path("corrupt/0.png").read_bytes()[:200])
    assert main(["fit", *ARGUMENTS, *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_run_is_found_after_a_move_and_rejected_after_a_change_of_its_files():
    def locate_run(mode):
        config = resolve_training_mode(lit_srm.load_config(overrides=OVERRIDES | {"env.mode": mode}))
        return resolve_run_directory(config.to_yaml(), None, get_default_directory(config)), config

    write_red_images("images")
    run, config = locate_run("folder_hard:images")
    assert run.path == DEFAULT_RUN.path
    (run.replay_directory / "0" / "segment").mkdir(parents=True)
    run.checkpoint_path.touch()
    run.config_path.write_text(config.to_yaml())
    shutil.move("images", "moved")
    assert locate_run("folder_hard:moved")[0].path == run.path
    write_red_images("images", 5)
    with pytest.raises(UserError, match="have changed"):
        locate_run("folder_hard:images")


def test_scores_with_a_trained_kind_of_change_are_marked():
    scores = {label: {"mean": 1} for label in ("train", "color_hard+adapt", "video_hard")}
    marks = [score.get("trained_on") for score in mark_trained_scores(scores, "builtin_color_easy").values()]
    assert marks == [None, True, None]


def test_gymnasium_task_rejects_a_mode():
    with pytest.raises(UserError, match=r"env\.mode=rotate_easy applies only to dm_control tasks"):
        EnvSettings("gym:Pendulum-v1", mode="rotate_easy")


def test_record_of_an_older_run_has_the_neutral_values_of_newer_settings():
    record = read_run(copy_fixture_run(2))
    assert record.training_mode == "train"
    assert (record.settings["data.num_envs"], record.settings["model.use_target_encoder"]) == (1, True)


def test_label_depends_on_davis_content_and_not_on_its_path():
    for name in CLIP_NAMES["train"][:2]:
        Path("davis", name).mkdir(parents=True)
        Image.new("RGB", (8, 8), "red").save(f"davis/{name}/00000.jpg")
    label = get_label("distracting_0.025:davis")
    shutil.move("davis", "moved")
    shutil.copytree("moved/bear", "moved/walking")
    assert get_label("distracting_0.025:moved") == label
    Image.new("RGB", (8, 8), "blue").save(f"moved/{name}/00000.jpg")
    assert get_label("distracting_0.025:moved") != label
    assert get_label("builtin_color_easy+rotate_easy") is None


def test_stored_runs_and_evaluation_digests_keep_their_identity():
    settings = EnvSettings("walker-walk")
    assert repr(replace(settings, mode="rotate_easy")) == (
        "EnvSettings(task='walker-walk', action_repeat=4, camera=0, size=84, frame_stack=3, shadow_size=None, "
        "coarse_shapes=False)"
    )
    config = settings.to_config()
    legacy_config = config | {"env": {key: value for key, value in config["env"].items() if "mode" not in key}}
    assert diff_configs(legacy_config, config) == []
    assert diff_configs(legacy_config, replace(settings, mode="rotate_easy").to_config()) == [
        "env.mode (train there, rotate_easy now)"
    ]


def test_preview_shows_the_training_mode():
    write_red_images("images")
    env = SubprocessEnv(EnvSettings("cartpole-balance", size=28, mode="folder_hard:images"))
    assert compute_red_fraction(collect_observations(env, 2, seed=0)) > 0.5


@pytest.mark.slow
def test_robust_accepts_camera_modes_and_with_simulator_masks_any_mode():
    settings = EnvSettings("walker-stand", size=48, mode="rotate_easy")
    assert Robust.describe_env_conflict(RobustSettings(), settings, "model") is None
    flags = ["--algo=robust", "--model.mask_source=simulator", "--augment.overlay.pool_size=4", "--env.size=32"]
    run = run_fit("run", *ARGUMENTS, *flags, "--env.mode=builtin_video_hard")
    assert run.read_metadata()["scores"]["builtin_video_hard"]["trained_on"]


@pytest.mark.slow
def test_user_trainer_stores_the_label_and_rejects_a_checkpoint_of_changed_files():
    def fit_with_user_trainer(checkpoint_path=None):
        config = lit_srm.load_config(overrides=OVERRIDES | {"env.mode": "folder_hard:images"})
        datamodule = lit_srm.build_datamodule(config)
        trainer = Trainer(max_epochs=1, max_steps=12, logger=False, enable_checkpointing=False)
        trainer.fit(lit_srm.build_module(config, datamodule.env_spec), datamodule=datamodule, ckpt_path=checkpoint_path)
        trainer.save_checkpoint("agent.ckpt")
        return datamodule.collector.replay.frames[:4] / 255

    write_red_images("images")
    assert compute_red_fraction(fit_with_user_trainer()) > 0.5
    scores = evaluate("agent.ckpt", episodes=1, workers=1).scores
    assert [score.get("trained_on") for score in scores.values()] == [None, True]
    write_red_images("images", 5)
    with pytest.raises(UserError, match=r"env\.mode \(folder_hard_\w+ there, folder_hard_\w+ now\)"):
        fit_with_user_trainer("agent.ckpt")
    shutil.rmtree("images")
    assert lit_srm.AgentModule.load_from_checkpoint("agent.ckpt").config.env.mode == "folder_hard:images"


@pytest.mark.slow
def test_two_ranks_resume_exactly():
    command = [*FIT_COMMAND, *ARGUMENTS, "--frames=6000", "--trainer.devices=2", "--env.mode=builtin_distracting_0.1"]
    for flags in (["--run=uninterrupted"], ["--run=run", "--trainer.max_steps=47"], ["--run=run"]):
        subprocess.run([*command, *flags], env=get_subprocess_environ(), check=True, timeout=200)
    assert read_run_state(RunDirectory(Path("run"))) == read_run_state(RunDirectory(Path("uninterrupted")))
