"""Upgrades configs, checkpoints and policies of earlier formats as they are read. No stored file is changed."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from lit_srm.errors import UserError, require

if TYPE_CHECKING:
    from lit_srm.runs.directory import RunDirectory
    from lit_srm.runs.policy_file import StoredAgent

FORMAT_VERSION = 3
# Where Lightning stores the state of `OnlineDataModule` and of `EvaluationCallback`.
DATAMODULE_KEY, EVALUATION_KEY = "OnlineDataModule", "lit_srm.evaluation"
# Settings that older runs do not have, with their effective values.
LEGACY_DEFAULTS = {
    "encoder": "conv",
    "encoder_args.frozen": False,
    "extensions": "none",
    "model.net.action_bins": 3,
    "model.net.aligner": 0,
    "model.net.center_pixels": False,
    "model.net.frame_layers": 0,
    "model.net.frame_filters": 16,
    "model.net.masker": 0,
    "model.net.segmenter": 0,
    "model.mask_source": "key",
    "model.temperature_beta1": 0.5,
    "model.use_target_encoder": True,
    "model.exact_log_prob": False,
    "model.critic_loss_scale": 1.0,
    "model.q_reduction": "min",
    "augment.overlay.drift": 0,
    "data.num_envs": 1,
    "data.priority_exponent": 0.0,
    "env.mode": "train",
}
_LEGACY_DIGEST_PREFIX = "sha256-"


def describe_newer_format(source: Path | str, format_version: int) -> str:
    return (
        f"{source} was written by a newer lit_srm: format_version={format_version}, "
        f"but the maximum supported is {FORMAT_VERSION}; upgrade lit_srm"
    )


def migrate_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Upgrade in place. Format 1 has no state to resume from; `get_agent_description` supplies its `agent`."""
    require("format_version" in checkpoint, "this is not a lit_srm checkpoint")
    require(
        checkpoint["format_version"] <= FORMAT_VERSION,
        describe_newer_format("the checkpoint", checkpoint["format_version"]),
    )
    if checkpoint["format_version"] == 2 and "ranks" in checkpoint:
        states = checkpoint["ranks"]
        checkpoint[DATAMODULE_KEY] = {"ranks": [{key: state[key] for key in ("data", "replay")} for state in states]}
        checkpoint["callbacks"][EVALUATION_KEY] = states[0]["recorder"]
        checkpoint["ranks"] = [
            {"metrics": state["recorder"] | state["module"], "generators": state["generators"]} for state in states
        ]
        checkpoint["format_version"] = 3


def get_agent_description(
    checkpoint: Mapping[str, Any],
    path: Path,
    run: "RunDirectory | None",
    read_policy_spec: Callable[[Path], dict[str, Any]],
) -> dict[str, Any]:
    """Return the `agent` entry of a checkpoint. For format 1, which has none, rebuild it from the files of `run`."""
    if "agent" in checkpoint:
        return checkpoint["agent"]
    require(checkpoint["format_version"] <= 1, f"{path} has no config; build the module with lit_srm.build_module")
    if run is None:
        raise UserError(f"{path} has format 1, whose checkpoints need the config.yaml of their run directory")
    description = _describe_format1_agent(checkpoint, run.config_path.read_text(encoding="utf-8-sig"))
    if run.policy_path.exists():
        description["shape"] = read_policy_spec(run.policy_path)
    return description


def _describe_format1_agent(checkpoint: Mapping[str, Any], config_yaml: str) -> dict[str, Any]:
    config = yaml.safe_load(config_yaml)
    env, model, update_count = config["env"], config["model"], checkpoint["updates"]
    *_, output_bias = (value for name, value in checkpoint["state_dict"].items() if "policy.actor.layers" in name)
    crop_margin = config.get("augment", {}).get("crop", {}).get("margin", 0)
    shape = {
        "spaces": {"channels": 3 * env["frame_stack"], "size": env["size"], "actions": len(output_bias) // 2},
        "net": model["net"],
        "margin": crop_margin + (model["crop_margin"] if model["weak"] == "crop" else 0),
    }
    step_count = math.ceil(update_count / config["data"]["updates_per_step"])
    counters = (step_count * env["action_repeat"], step_count, update_count)
    return {"shape": shape, "config": config_yaml, "counters": counters}


def add_format1_inverse_model(
    agent: "StoredAgent", load_checkpoint_agent: Callable[[], "StoredAgent"]
) -> "StoredAgent":
    """Add PAD's inverse model, which format 1 stored only in the checkpoint, if the checkpoint has the same policy."""
    if agent.is_adaptive and not agent.get_weights_with_prefix("inverse."):
        with contextlib.suppress(UserError, FileNotFoundError):
            checkpoint_agent = load_checkpoint_agent()
            if checkpoint_agent.digest == agent.digest:
                return replace(agent, weights=checkpoint_agent.weights)
    return agent


def get_legacy_platforms(run_metadata: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the single platform, if any, that earlier releases stored under top-level keys of run.json."""
    platform = {key: run_metadata[key] for key in ("versions", "renderer") if key in run_metadata}
    return [platform] if platform else []


def is_legacy_code_digest(digest: object) -> bool:
    return str(digest).startswith(_LEGACY_DIGEST_PREFIX)


def compute_legacy_code_digest(class_files: Iterable[Path | None]) -> str | None:
    """Return the `own_code` that releases up to 0.3 stored: a hash of the text of each augmentation's file."""
    files = [file for file in class_files if file and file.is_file()]
    if not files:
        return None
    sources = "".join(file.read_text(encoding="utf-8-sig", errors="replace") for file in files)
    return _LEGACY_DIGEST_PREFIX + hashlib.sha256(sources.encode()).hexdigest()[:12]


def compute_format1_counters(config: Mapping[str, Any], run_metadata: Mapping[str, Any]) -> dict[str, int]:
    """Return the counters for a format 1 policy file, which has none: those in run.json, or else the budget."""
    step_count = math.ceil(config["frames"] / config["env"]["action_repeat"])
    update_count = math.floor(step_count * config["data"]["updates_per_step"])
    budget = {"frames": config["frames"], "agent_steps": step_count, "updates": update_count}
    return {name: run_metadata.get(name, value) for name, value in budget.items()}
