import subprocess
from pathlib import Path

import pytest
import yaml

from lit_srm import catalog
from lit_srm.cli.main import main
from lit_srm.config.schema import DataSettings
from lit_srm.errors import UserError
from tests.support import REPOSITORY_ROOT, parse_settings, run_python


@pytest.mark.parametrize(
    ("task", "repeat", "camera"),
    [("Walker_Walk", 4, 0), ("finger-spin", 2, 0), ("CARTPOLE-swingup", 8, 0), ("quadruped_walk", 4, 2)],
)
def test_paper_preset_matches_published_protocol(task, repeat, camera):
    config = parse_settings("--preset", "Paper", "--task", task)
    assert (config.env.action_repeat, config.env.camera, config.env.size, config.env.frame_stack) == (
        repeat,
        camera,
        84,
        3,
    )
    assert (config.env.shadow_size, config.env.coarse_shapes) == (None, False)
    assert config.frames == 500_000 * repeat
    assert tuple(vars(config.data).values()) == (128, 1, 1000, 1, None, 1, 0)
    model = config.model
    assert (model.weak, model.shift, model.recipe) == ("shift", 4, "averaged")
    assert (model.net.filters, model.net.projection, model.net.hidden) == (32, 100, 1024)
    assert config.evaluation.final_episodes == 30
    assert config.evaluation.mode_names == ["train", "color_easy", "color_hard", "video_easy", "video_hard"]


@pytest.mark.parametrize("task", catalog.list_names("task"))
def test_task_file_applies_to_quick_preset(task):
    assert task in catalog.load_tasks()
    assert parse_settings(f"--task={task}").frames == catalog.load_entry("task", task, "quick").frames


def list_result_configs():
    """Return a parameter for each published method and task. All except one per task are slow."""
    all_paths = sorted((REPOSITORY_ROOT / "results").glob("*/*/*/seed[01]/config.yaml"), reverse=True)
    paths = sorted({path.parents[1]: path for path in all_paths}.values())
    default_paths = {path.parts[-4]: path for path in paths}.values()
    return [
        pytest.param(path, id="/".join(path.parts[-4:-1]), marks=() if path in default_paths else pytest.mark.slow)
        for path in paths
    ]


@pytest.mark.parametrize("path", list_result_configs())
def test_published_results_match_current_preset(path):
    stored = parse_settings(f"--config={path}")
    arguments = [f"--{name}={stored[name]}" for name in ("preset", "task", "algo", "extensions", "aug")]
    if path.parts[-5] == "camera":
        study = catalog.load_entry("study", "camera")
        arguments += [f"--{key}={value}" for key, value in study.items() if key.startswith(("data.", "model."))]
    current = parse_settings(*arguments)
    for section in ("env", "data", "model", "augment"):
        assert getattr(stored, section) == getattr(current, section)


def test_print_config_shows_resolved_overrides_and_writes_nothing(capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["fit", "--preset=paper", "--aug=srm", "--env.action_repeat=2", "--augment.srm.p=0.1", "--print_config"])
    config = yaml.safe_load(capsys.readouterr().out)
    assert exit_info.value.code == 0
    assert (config["frames"], config["augment"]["srm"]["p"], config["model"]["discount"]) == (1_000_000, 0.1, 0.99)
    assert not list(Path().iterdir())


def test_config_loader_accepts_hand_edited_yaml():
    Path("clean.yaml").write_text(
        "task: walker-walk\naug: srm\nseed_everything: 3\nframes: 100000\nmodel:\n  learning_rate: 0.0001\n"
    )
    Path("saved.yaml").write_bytes(
        b"\xef\xbb\xbftask: Walker_Walk\r\naug: SRM \r\nseed: 3\r\nframes: 1e5\r\n"
        b"data:\r\nmodel.learning_rate: 1e-4\r\n"
    )
    assert parse_settings("--config=saved.yaml").to_yaml() == parse_settings("--config=clean.yaml").to_yaml()


def test_probability_suffix_is_stored_and_rejects_conflicting_value():
    assert parse_settings("--aug=cutout@0.25").augment["cutout"]["p"] == 0.25
    with pytest.raises(UserError, match="contradicts"):
        parse_settings("--aug=cutout@0.25", "--augment.cutout.p=0.5")
    with pytest.raises(UserError, match="one @"):
        parse_settings("--aug=cutout@0.25+cutout")


def test_flag_overrides_file_in_any_order():
    Path("mine.yaml").write_text("data: {batch_size: 7, n_step: 2}")
    data = parse_settings("--data.batch_size=9", "--config=mine.yaml").data
    assert (data.batch_size, data.n_step) == (9, 2)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model: {discont: 1}", "nearest: model.discount"),
        ("task: finger-spin", "contradicts"),
        ("", "key: value"),
        ("- a list", "key: value"),
        ("a: [", "not valid YAML"),
        ("data:\n\tbatch_size: 1", "line 2 has a tab"),
        ("aug:\xa0srm\nseed: 1", "line 1 has a no-break space"),
        ("frames: 1\nframes: 2", "duplicate key"),
        ("frames: ${nowhere}", "nowhere"),
    ],
)
def test_config_loader_rejects_invalid_file(text, expected):
    Path("mine.yaml").write_text(text)
    with pytest.raises(UserError, match=expected):
        parse_settings("--config=mine.yaml", "--task=walker-walk")


def test_unknown_name_is_reported_without_importing_torch():
    result = run_python(
        "import sys, lit_srm.cli.main as cli; cli.main(['fit', '--aug=srn']); print('torch' in sys.modules)"
    )
    assert "nearest: srm" in result.stderr
    assert result.stdout == "False\n"


def run_make(*arguments):
    return subprocess.run(["make", "-n", "-C", REPOSITORY_ROOT, *arguments], capture_output=True, text=True)


def test_make_passes_python_option_to_uv():
    assert "venv --clear --seed --python='/opt/python' .venv" in run_make("-B", "install", "PYTHON=/opt/python").stdout


def test_make_quotes_options_and_rejects_unknown_ones():
    command = run_make("train", "AUG=srm|shift", "RUN=it's $(here)", "SEED=1", "ARGS=--frames='${x}'").stdout
    assert all(part in command for part in ["--aug='srm|shift'", r"--run='it'\''s $(here)'", "--seed='1'", "${x}"])
    assert "unknown option aug" in run_make("train", "aug=srm").stderr


def test_compute_budget_rejects_run_without_updates():
    with pytest.raises(UserError, match=r"no update at data\.updates_per_step=0\.01"):
        DataSettings(warmup_steps=1, updates_per_step=0.01).compute_budget(frames=10, action_repeat=1)
