"""Reads the results that reports use, from a run directory or from the logs of the DMC-GB implementation."""

import contextlib
import hashlib
import json
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_srm import catalog
from lit_srm.errors import UserError, normalize_name, require
from lit_srm.runs import dmcgb_protocol
from lit_srm.runs.directory import FORMAT_VERSION, NON_IDENTITY_KEYS, RunDirectory, flatten_config, get_training_label
from lit_srm.runs.episodes import read_results
from lit_srm.runs.locate import get_method_name
from lit_srm.runs.metrics import sample_progress
from lit_srm.runs.migrations import LEGACY_DEFAULTS, describe_newer_format
from lit_srm.runs.platforms import Platform, describe_simulator_mix, get_platforms

# These keys concern hardware or logging, or are already fields of RunRecord.
_NON_METHOD_KEYS = (*NON_IDENTITY_KEYS, "seed_everything", "run", "plugin", "trainer.", "env.mode")
_PRECISION_KEYS = ("trainer.precision", "trainer.plugins")
_LEGACY_DATA_KEYS = ("data.num_envs", "data.priority_exponent")
_LEGACY_SAC_KEYS = (
    "model.temperature_beta1",
    "model.use_target_encoder",
    "model.exact_log_prob",
    "model.critic_loss_scale",
    "model.q_reduction",
)
_TRAIN_KEY, _TEST_KEY = "episode_reward", "episode_reward_test_env"
_BIN_COUNT = 20
# A suffix of the method name, so that every table and figure shows it and such runs are never pooled with others.
PRIVILEGED = " (privileged)"
MASK_SOURCE_KEYS = ("model.mask_source", "extension.robust.mask_source")


@dataclass
class RunRecord:
    """The settings and results of one run.

    Attributes:
        curves: The mean evaluation return by mode and frame count.
        episode_counts: The number of episodes in the final evaluation, by mode.
        training_returns: The mean training return in each bin of the budget, by the frame count at the bin's end.
    """

    path: Path
    preset: str
    task: str
    method: str
    seed: int
    frames: int
    action_repeat: int
    status: str
    settings: dict[str, Any]
    started: str
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    episode_counts: dict[str, int] = field(default_factory=dict)
    seconds: dict[int, float] = field(default_factory=dict)
    training_returns: dict[int, float] = field(default_factory=dict)
    integrity_warnings: list[str] = field(default_factory=list)
    platforms: list[Platform] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # For logs of the DMC-GB implementation: the arguments that differ from the published protocol.
    dmcgb_deviations: list[str] = field(default_factory=list)
    # The label of the mode that the run was trained under.
    training_mode: str = "train"

    @property
    def is_privileged(self) -> bool:
        return PRIVILEGED in self.method

    @property
    def full_method_name(self) -> str:
        """Return `method`, followed by the training mode unless that is the unmodified environment."""
        return self.method + ("" if self.training_mode == "train" else f" (trained on {self.training_mode})")

    @property
    def scores(self) -> dict[str, float]:
        """Return the mean return of the final policy, not the best one, by mode."""
        return {mode: self.curves[mode][max(self.curves[mode])] for mode in self.episode_counts}

    @property
    def run_id(self) -> str:
        """Return an ID that does not change when the run is resumed, extended or moved."""
        identity = (self.task, self.method, self.seed, self.started)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:20]


def build_record(path: Path, config: dict[str, Any], metadata: dict[str, Any]) -> RunRecord:
    """Build a record without curves from the contents of config.yaml and run.json."""
    require({"preset", "algo", "aug", "task", "env"} <= config.keys(), "its config.yaml is not the config of a run")
    format_version = metadata.get("format_version", 0)
    require(format_version <= FORMAT_VERSION, describe_newer_format("it", format_version))
    settings = {
        key: value
        for key, value in flatten_config(config)
        if key.startswith(_PRECISION_KEYS) or not key.startswith(_NON_METHOD_KEYS)
    }
    # Otherwise a run that predates a setting would be pooled with runs that all change it.
    legacy_keys = (*_LEGACY_DATA_KEYS, *(_LEGACY_SAC_KEYS if "model.temperature_rate" in settings else ()))
    settings = {key: LEGACY_DEFAULTS[key] for key in legacy_keys} | settings
    if digest := metadata.get("code_digest") or settings.get("own_code"):
        # The digest of the Trainer's code comes last, and is not part of a method.
        settings["own_code"] = str(digest).partition("trainer-")[0].rstrip("+") or None
    if image_source := metadata.get("augmentation", {}).get("pictures"):
        settings["augment.overlay.pictures"] = image_source
    method = get_method_name(config)
    if any(settings.get(key) == "simulator" for key in MASK_SOURCE_KEYS):
        method += PRIVILEGED
    return RunRecord(
        path,
        config["preset"],
        config["task"],
        method,
        config["seed_everything"],
        config["frames"],
        config["env"]["action_repeat"],
        metadata.get("status", "unknown"),
        settings,
        f"{metadata.get('started')} {metadata.get('id', '')}",
        training_mode=get_training_label(config),
    )


def read_run(run: RunDirectory) -> RunRecord:
    metadata = run.read_metadata_strict()
    record = build_record(run.path, run.read_config(), metadata)
    record.platforms = get_platforms(metadata)
    if mix := describe_simulator_mix(record.platforms):
        record.warnings.append(f"Trained or scored with mixed simulators ({mix})")
    if error_count := metadata.get("physics_errors"):
        record.warnings.append(f"Physics errors truncated {error_count:,} of its training episodes")
    returns: dict[tuple[int, str], list[float]] = defaultdict(list)
    frames_by_updates = {}
    for (frame_count, _, updates), mode, _, episode_return, _ in read_results(run.episodes_path):
        returns[updates, mode].append(episode_return)
        frames_by_updates[updates] = frame_count
    for (updates, mode), values in sorted(returns.items()):
        record.curves.setdefault(mode, {})[frames_by_updates[updates]] = statistics.fmean(values)
        if updates == metadata.get("updates"):
            record.episode_counts[mode] = len(values)
    for mode, score in metadata.get("scores", {}).items():
        if error_count := score.get("physics_errors"):
            record.warnings.append(f"Physics errors truncated {error_count:,} of its final episodes of {mode}")
        if (episode_count := record.episode_counts.get(mode, 0)) < score["episodes"]:
            record.integrity_warnings.append(
                f"{episode_count} of its {score['episodes']} final episodes of {mode} are in episodes.csv"
            )
    # Only figures use these, so an invalid metrics.csv does not invalidate the scores.
    try:
        frames, seconds, training_returns = sample_progress(run.metrics_path, approximate_row_count=200)
        record.seconds = dict(zip(frames, seconds, strict=True))
        record.training_returns = _compute_binned_returns(frames, training_returns, record.frames)
    except UserError as error:
        record.warnings.append(f"No training or wall time curve ({error})")
    return record


def _compute_binned_returns(frames: list[int], returns: list[float | None], budget: int) -> dict[int, float]:
    returns_by_bin = defaultdict(list)
    for frame_count, episode_return in zip(frames, returns, strict=True):
        if episode_return is not None:
            returns_by_bin[math.ceil(frame_count * _BIN_COUNT / budget)].append(episode_return)
    return {
        bin_number * budget // _BIN_COUNT: statistics.fmean(returns) for bin_number, returns in returns_by_bin.items()
    }


def _parse_log_line(line: str, line_number: int) -> dict[str, Any]:
    try:
        return json.loads(line)
    except ValueError:
        raise UserError(f"line {line_number} of eval.log is not JSON") from None


def _get_dmcgb_mode(key: str, eval_mode: object) -> str | None:
    """Return the mode of a key in eval.log, or None if it is unknown. SGQN's and MaDi's forks append it to the key."""
    if key == _TRAIN_KEY:
        return "train"
    name = eval_mode if key == _TEST_KEY else key.partition(f"{_TEST_KEY}_")[2]
    mode = normalize_name(str(name or "none")).replace("-", "_")
    return None if mode == "none" else mode


def read_dmcgb_run(directory: Path) -> RunRecord:
    """Read `<domain>_<task>/<algorithm>/<seed>/`, which contains eval.log and info.log."""
    metadata = json.loads((directory / "info.log").read_bytes())
    arguments, path_parts = metadata["args"], directory.absolute().parts
    task = catalog.match_task(
        f"{arguments['domain_name']}-{arguments['task_name']}" if "domain_name" in arguments else path_parts[-3]
    )
    settings = dmcgb_protocol.select_settings(arguments, task)
    action_repeat = int(settings["action_repeat"])
    rows: list[dict[str, Any]] = []
    *complete_lines, last_line = (directory / "eval.log").read_text("utf-8-sig").strip().splitlines() or [""]
    lines = [_parse_log_line(line, line_number) for line_number, line in enumerate(complete_lines, 1) if line.strip()]
    with contextlib.suppress(ValueError):
        lines.append(json.loads(last_line))
    for row in lines:
        # That implementation cannot resume, and appends to the log when it is restarted.
        rows = [*rows, row] if rows and row["step"] > rows[-1]["step"] else [row]
    last_step = int(rows[-1]["step"]) if rows else 0
    budget, period = (
        int(str(arguments.get(name, default)).replace("k", "000"))
        for name, default in (("train_steps", last_step), ("eval_freq", 1))
    )
    # It evaluates only at multiples of the period, so its final score may precede its last update.
    budget -= budget % period
    record = RunRecord(
        directory,
        "paper",
        task,
        f"{path_parts[-2]} (DMC-GB)",
        int(arguments.get("seed", path_parts[-1])),
        budget * action_repeat,
        action_repeat,
        "finished" if rows and last_step >= budget else f"its newest attempt reached step {last_step:,} of {budget:,}",
        settings,
        str(metadata.get("timestamp")),
    )
    if settings["train_env_mode"] != "clean":
        record.training_mode = str(settings["train_env_mode"])
    if deviations := dmcgb_protocol.list_deviations(settings, task):
        record.dmcgb_deviations = deviations
        record.warnings.append(f"Not DMC-GB's protocol ({', '.join(deviations)})")
    # The key without a suffix comes last, so it takes precedence if the test mode is also `train`.
    for key in sorted({key for row in rows for key in row if key.startswith(_TRAIN_KEY)}, reverse=True):
        if (mode := _get_dmcgb_mode(key, arguments.get("eval_mode"))) is None:
            record.warnings.append(f"The mode of {key} in eval.log is unknown, so it is excluded")
            continue
        record.curves[mode] = {int(row["step"]) * action_repeat: float(row[key]) for row in rows if key in row}
        require(all(map(math.isfinite, record.curves[mode].values())), f"{key} is not always finite")
        if key in rows[-1]:
            record.episode_counts[mode] = int(arguments.get("eval_episodes", 30))
        else:
            record.warnings.append(f"The last evaluation in eval.log has no {key}, so it has no final score")
    return record
