"""Formats the summaries that a run prints at its start and at its end."""

import datetime
import os
import platform
import secrets
from typing import Any

import torch

from lit_srm import distributed
from lit_srm.algorithms.base import Algorithm
from lit_srm.augment.compose import collect_hooks
from lit_srm.envs.dmc.modes import EvaluationMode
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.formatting import format_count
from lit_srm.replay.memory import format_bytes, get_archive_size
from lit_srm.runs.directory import RunDirectory, get_training_label
from lit_srm.runs.locate import get_method_name
from lit_srm.runs.platforms import describe_simulator_mix, get_package_versions, get_platforms
from lit_srm.runs.return_scale import count_return_decimals
from lit_srm.runs.score_marks import format_score_notes
from lit_srm.training.collector import Collector
from lit_srm.training.module import AgentModule


def _format_rows(rows: dict[str, object]) -> str:
    return "\n".join(f"{label:<13} {value}" for label, value in rows.items())


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"{device} (threads: {torch.get_num_threads()})"


def _collect_augmentation_metadata(algorithm: Algorithm) -> dict[str, str]:
    metadata = {
        str(key): str(value) for describe in collect_hooks("describe", algorithm) for key, value in describe().items()
    }
    if algorithm.dropout_probability:
        metadata["dropout"] = f"{algorithm.dropout_probability} in the hidden layers"
    return metadata


def _describe_simulator(run: RunDirectory) -> dict[str, str]:
    mix = describe_simulator_mix(get_platforms(run.read_metadata()))
    return {"simulator": f"mixed, which changes pixels and scores: {mix}"} if mix else {}


def _describe_training_mode(run: RunDirectory) -> dict[str, str]:
    label = get_training_label(run.read_config())
    return {} if label == "train" else {"training mode": f"{label}; mode train is the unmodified environment"}


def collect_provenance(run: RunDirectory, module: AgentModule, env: SubprocessEnv) -> dict[str, Any]:
    """Return the fields of run.json that are known at the start. A resume keeps `versions` and `renderer`."""
    metadata = run.read_metadata()
    assert module.config is not None
    return {
        "started": metadata.get("started") or datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "id": metadata.get("id") or secrets.token_hex(8),
        "versions": metadata.get("versions") or get_package_versions(),
        "renderer": metadata.get("renderer") or env.renderer,
        "training_mode": get_training_label(module.config.values),
        "augmentation": _collect_augmentation_metadata(module.algorithm),
        "hardware": {
            "device": _describe_device(module.trainer.strategy.root_device),
            "system": f"{platform.system()} {platform.machine()}",
            "cores": os.cpu_count(),
            "ranks": distributed.get_world_size(),
        },
    }


def format_start_summary(
    module: AgentModule, collector: Collector, run: RunDirectory, modes: list[EvaluationMode]
) -> str:
    config, trainer, algorithm, speed = module.config, module.trainer, module.algorithm, module.speed
    assert config is not None
    weak = [] if algorithm.settings.weak == "none" else [algorithm.settings.weak]
    chains = {
        "weak": "+".join(weak) or "plain pixels",
        "strong": "+".join([*weak, str(config.layers.strong_augmentation)]),
    }
    added_augmentation = "" if config["aug"] == "none" else f"+{config['aug']}"
    loss_inputs = {
        f"{loss} input": " and ".join(
            chains.get(view, view.format(weak=chains["weak"], aug=added_augmentation)) for view in views
        )
        for loss, views in algorithm.describe_loss_inputs().items()
    }
    cropped = f", cropped to {algorithm.input_size}" if algorithm.input_size < config.env.size else ""
    world_size = distributed.get_world_size()
    ranks = f"{world_size}, each with a batch of {config.data.batch_size // world_size} and a separate replay buffer"
    features = {"CUDA graphs": speed.graph, "torch.compile": speed.compile, "TF32": speed.tf32}
    enabled = [name for name, is_enabled in features.items() if is_enabled]
    action_repeat, replay = config.env.action_repeat, collector.replay
    return _format_rows(
        {
            "run": f"{get_method_name(config)} on {config.env.task}, seed {collector.seed}",
            "preset": config["preset"],
            "budget": f"{collector.total_steps * action_repeat:,} frames, {collector.total_steps:,} agent steps, "
            f"{collector.total_updates:,} updates",
            "device": f"{_describe_device(trainer.strategy.root_device)}, precision {trainer.precision}",
            **({"speed": ", ".join(enabled)} if enabled else {}),
            **({"ranks": ranks} if world_size > 1 else {}),
            "renderer": f"{collector.env.renderer}, {config.env.size}×{config.env.size} pixels{cropped}",
            **_describe_simulator(run),
            **loss_inputs,
            **_collect_augmentation_metadata(algorithm),
            **_describe_training_mode(run),
            "evaluated on": ", ".join(mode.label for mode in modes),
            **({"unsupported": ", ".join(skipped)} if (skipped := run.read_metadata()["cannot_apply"]) else {}),
            "replay": f"{format_bytes(replay.nbytes)} on {replay.device}, for {len(replay.frames):,} rendered frames",
            "directory": run.path,
            **({"resuming": f"from {collector.counters.frames:,} frames"} if collector.agent_steps else {}),
        }
    )


def format_result_summary(run: RunDirectory) -> str:
    metadata = run.read_metadata()
    means = [score["mean"] for score in metadata["scores"].values()]
    format_spec = f"3.{count_return_decimals(run.read_config()['task'], means)}f"
    scores = [
        f"{score['mean']:{format_spec}} ± {score['std']:{format_spec}} "
        f"over {format_count(score['episodes'], 'evaluation episode')} (mode {mode})" + format_score_notes(score)
        for mode, score in metadata["scores"].items()
    ]
    scores += [f"mode {mode} is not supported: {reason}" for mode, reason in metadata.get("cannot_apply", {}).items()]
    duration = datetime.timedelta(seconds=round(metadata["wall_seconds"]))
    early_stop_note = "" if run.is_finished else " (stopped before the end of its budget)"
    archive_size = format_bytes(get_archive_size(run.replay_directory))
    files = {"policy": run.policy_path, "curve": run.curve_path, "video": run.video_path}
    return _format_rows(
        {
            "score": f"\n{'':14}".join(scores),
            **_describe_training_mode(run),
            **_describe_simulator(run),
            "trained": f"{metadata['frames']:,} frames in {duration}{early_stop_note}",
            **(
                {"PhysicsError": f"{error_count} in training"}
                if (error_count := metadata.get("physics_errors"))
                else {}
            ),
            **{label: path for label, path in files.items() if path.exists()},
            **(
                {"replay": f"{run.replay_directory} ({archive_size}; delete it unless the run will be extended)"}
                if run.replay_directory.exists()
                else {}
            ),
        }
    )
