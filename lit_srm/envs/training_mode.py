"""Loads and identifies the mode that `env.mode` selects for training episodes."""

from collections.abc import Iterable
from dataclasses import replace

from lit_srm.envs.dmc.davis import DavisClip, compute_clips_fingerprint
from lit_srm.envs.dmc.mode_names import DIRECTORY_MODES, parse_mode_names, prepend_train_mode, split_components
from lit_srm.envs.dmc.modes import EvaluationMode, load_mode
from lit_srm.envs.settings import EnvSettings
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.errors import require


def list_evaluation_modes(settings: EnvSettings, modes: str | Iterable[str]) -> list[str]:
    """Return `train`, the training mode, and then `modes`, normalized and without duplicates."""
    return prepend_train_mode([settings.mode, *parse_mode_names(modes)])


def label_training_mode(settings: EnvSettings) -> EnvSettings:
    """Return `settings` with the `mode_label` of the files as they are now. It is None if it would equal `mode`."""
    label = "+".join(_compute_label(component, settings) for component in split_components(settings.mode))
    return replace(settings, mode_label=None if label == settings.mode else label)


def _compute_label(component: str, settings: EnvSettings) -> str:
    name, _, path = component.partition(":")
    if not path:
        return load_mode(name, settings).label if name.endswith("_partial") else name
    mode = load_mode(component, settings)
    if name in DIRECTORY_MODES:
        # The directory's name is omitted, so that a renamed directory is the same mode.
        return f"{name}_{mode.label.rpartition('_')[2]}"
    clips = (appearance.sky_clip for appearance in mode.appearances)
    # Only the level's clips count, so that a run still resumes after other clips are added to the directory.
    fingerprint = compute_clips_fingerprint(clip for clip in clips if isinstance(clip, DavisClip))
    return f"{mode.label.rpartition('_')[0]}_{fingerprint}"


def load_training_mode(env: SubprocessEnv, validate_all_frames: bool = True) -> EvaluationMode:
    """Load the training mode of `env`, which must have no pending request and may be reset.

    Raises:
        UserError: A file is missing or cannot be decoded, or the task does not support the mode.
    """
    settings = env.settings
    mode = load_mode(settings.mode, settings, None if validate_all_frames else 0)
    if settings.mode != "train":
        reason = env.get_unsupported_reason(mode.appearances[:1])
        require(reason is None, f"env.mode={settings.mode} is not supported for {settings.task}: {reason}")
    return mode
