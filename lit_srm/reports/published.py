"""Compares the scores of runs with the published ones."""

import functools
from collections import defaultdict
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from lit_srm import catalog
from lit_srm.formatting import format_count
from lit_srm.reports.formats import Table, TableCell
from lit_srm.reports.method_labels import format_setting
from lit_srm.reports.section import Section
from lit_srm.reports.tables import MISSING_CELL, describe_seed_counts, summarize_scores
from lit_srm.runs.csv_io import read_rows
from lit_srm.runs.directory import flatten_config
from lit_srm.runs.dmcgb_protocol import IMAGE_SIZES
from lit_srm.runs.records import RunRecord

# The settings that all runs published on DMC-GB share.
_DMCGB_SETTINGS = {
    "encoder": "conv",
    "env.frame_stack": 3,
    "env.camera": 0,
    "env.shadow_size": None,
    "env.coarse_shapes": False,
    "data.batch_size": 128,
    "data.n_step": 1,
    "data.warmup_steps": 1000,
    "data.updates_per_step": 1,
    "data.replay_steps": None,
    "data.num_envs": 1,
    "data.priority_exponent": 0,
    "model.discount": 0.99,
    "model.reward_scale": 1,
    "model.learning_rate": 1e-3,
    "model.temperature_rate": 1e-4,
    "model.temperature_beta1": 0.5,
    "model.use_target_encoder": True,
    "model.exact_log_prob": False,
    "model.q_reduction": "min",
    "model.initial_temperature": 0.1,
    "model.actor_period": 2,
    "model.target_period": 2,
    "model.target_head_rate": 0.01,
    "model.target_encoder_rate": 0.05,
    "model.net.layers": 11,
    "model.net.strided_layers": 1,
    "model.net.filters": 32,
    "model.net.conv_init": "delta",
    "model.net.standardise_pixels": False,
    "model.net.motion_filters": 0,
    "model.net.center_pixels": False,
    "model.net.final_relu": False,
    "model.net.projection_tanh": True,
    "model.net.hidden_norm": False,
    "model.net.projection": 100,
    "model.net.hidden": 1024,
}
_PUBLISHED_SEED_COUNT = 5


class Protocol(NamedTuple):
    """The conditions under which a benchmark's scores were published."""

    preset: str
    step_count: int
    episode_count: int
    image_sizes: tuple[int, ...]
    settings: dict[str, Any]


@functools.cache
def load_protocol(mode: str) -> Protocol:
    if not mode.startswith("dmcgb2_"):
        return Protocol("paper", 500_000, 30, IMAGE_SIZES, _DMCGB_SETTINGS)
    preset: Any = OmegaConf.to_container(catalog.load_entry("preset", "dmcgb2"))
    settings = dict(flatten_config({section: preset[section] for section in ("env", "model", "data")}))
    step_count = preset["frames"] // preset["env"]["action_repeat"]
    return Protocol("dmcgb2", step_count, preset["evaluation"]["final_episodes"], (84,), _DMCGB_SETTINGS | settings)


@functools.cache
def _load_published_scores() -> dict[str, dict[tuple[str, str], dict[str, TableCell]]]:
    """Return the cells by mode, by method and source, and by task."""
    cells: dict[str, dict[tuple[str, str], dict[str, TableCell]]] = defaultdict(lambda: defaultdict(dict))
    for row in read_rows(catalog.CONFIG_DIRECTORY / "published-scores.csv"):
        numbers = {
            "mean": float(row["mean"]),
            "std": float(row["std"]) if row["std"] else None,
            "n": _PUBLISHED_SEED_COUNT,
        }
        detail, note = row["std"] and f"± {row['std']}", f"(n={_PUBLISHED_SEED_COUNT})"
        cells[row["mode"]][row["method"], row["source"]][row["task"]] = TableCell(
            row["mean"], detail, note, numbers=numbers
        )
    return cells


def find_protocol_deviations(record: RunRecord, mode: str) -> list[str]:
    protocol, step_count = load_protocol(mode), record.frames // record.action_repeat
    if record.preset != protocol.preset:
        return [f"the {record.preset} preset"]
    # DMC-GB's logs name the convolutional encoder differently, and `dmcgb_deviations` covers that argument.
    settings = record.settings | ({"encoder": "conv"} if record.settings.get("encoder") == "cnn" else {})
    expected_settings = {
        "env.action_repeat": catalog.load_task_defaults(record.task)["env"].get("action_repeat", 4)
    } | protocol.settings
    deviations = []
    if step_count != protocol.step_count:
        deviations.append(f"{step_count:,} agent steps")
    if record.episode_counts[mode] < protocol.episode_count:
        deviations.append(format_count(record.episode_counts[mode], "episode"))
    if settings.get("env.size", 84) not in protocol.image_sizes:
        deviations.append(f"env.size={settings['env.size']}")
    if record.is_privileged:
        deviations.append("the simulator's masks")
    if record.training_mode != "train" and "train_env_mode" not in settings:
        deviations.append(f"env.mode={record.training_mode}")
    if "generated" in str(settings.get("augment.overlay.pictures")):
        deviations.append("generated overlay images")
    deviations += [
        f"{key}={format_setting(settings[key], [value])}"
        for key, value in expected_settings.items()
        if settings.get(key, value) != value
    ]
    return deviations + record.dmcgb_deviations


def build_published_table(section: Section, mode: str) -> Table | None:
    published = _load_published_scores().get(mode, {})
    tasks = [task for task in section.tasks if any(task in scores for scores in published.values())]
    rows, names_by_deviation = [], defaultdict(list)
    for method in section.runs:
        if records := section.select_runs([method], tasks, [mode]):
            name, label = section.get_name(method), section.get_score_label(method, mode)
            deviations = dict.fromkeys(item for record in records for item in find_protocol_deviations(record, label))
            for deviation in deviations:
                names_by_deviation[deviation].append(name)
            source = TableCell("these runs" + " †" * bool(deviations))
            rows.append([TableCell(name), source, *(summarize_scores(section, method, task, mode) for task in tasks)])
    if not rows:
        return None
    caption = (
        f"Mean return ± standard deviation over {describe_seed_counts(section, tasks, [mode])} for these runs, "
        f"and over {_PUBLISHED_SEED_COUNT} seeds as published."
    )
    if names_by_deviation:
        protocol = load_protocol(mode)
        details = "; ".join(
            deviation if len(names) == len(rows) else f"{deviation} for {', '.join(names)}"
            for deviation, names in names_by_deviation.items()
        )
        caption += (
            f" † marks runs whose protocol differs from the published one (the {protocol.preset} preset, "
            f"{protocol.step_count:,} agent steps), so that their scores can't be compared with it: {details}."
        )
    rows += [
        [*map(TableCell, names), *(scores.get(task, MISSING_CELL) for task in tasks)]
        for names, scores in published.items()
        if scores.keys() & set(tasks)
    ]
    caption += section.explain_marks(tasks, [mode])
    return Table(
        f"published-{mode}", f"{mode}, beside published scores", caption, ["method", "source", *tasks], rows, 2
    )
