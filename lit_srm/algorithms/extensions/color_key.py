"""`robust`'s color key, and its check against MuJoCo's segmentation."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lit_srm.envs.dmc.mode_names import changes_colors
from lit_srm.envs.dmc.segmentation import SegmentedFrame, TaskObject
from lit_srm.envs.settings import EnvSettings, get_training_seed
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.envs.training_mode import load_training_mode

# RGB distances from a frame's hue. The suite's floors and skies are below the first; its bodies reach the second.
_BACKGROUND_DISTANCE, _FOREGROUND_DISTANCE = 0.12, 0.55
_EPISODE_COUNT = 16
# With the presets' sizes and the default cameras, no object of the suite retains between 0.11 and 0.34.
MIN_RETENTION = 0.2
# In pixels. Anti-aliasing blends a smaller object into its surroundings, regardless of its color.
_MIN_AREA = 1


def compute_foreground_masks(observations: Tensor) -> Tensor:
    """Return one mask in [0, 1] per frame: each pixel's scaled distance from the multiples of the mean color."""
    batch_size, channels, height, width = observations.shape
    pixels = observations.reshape(-1, 3, height * width)
    hue = F.normalize(pixels.mean(2, keepdim=True))
    orthogonal_component = (torch.eye(3, device=hue.device, dtype=hue.dtype) - hue * hue.mT) @ pixels
    distance = orthogonal_component.to(observations.dtype).square_().sum(1).sqrt_()
    return (
        distance.sub_(_BACKGROUND_DISTANCE)
        .div_(_FOREGROUND_DISTANCE - _BACKGROUND_DISTANCE)
        .clamp_(0, 1)
        .view(batch_size, channels // 3, height, width)
    )


def compute_retention(key_masks: np.ndarray, frames: Sequence[SegmentedFrame]) -> dict[TaskObject, float]:
    """Return the fraction of each rendered object's area that `key_masks`, (frame count, size, size), retain.

    Tendons are excluded, since the bodies at their ends determine their state.
    """
    indices, retention = np.stack([frame.indices for frame in frames]), {}
    for index, task_object in enumerate(frames[0].objects):
        coverage = (indices == index).mean(3)
        areas = coverage.sum((1, 2))
        if task_object.kind != "tendon" and areas.any() and areas[areas > 0].mean() >= _MIN_AREA:
            retention[task_object] = float(np.minimum(key_masks, coverage).sum() / areas.sum())
    return retention


@functools.cache
def measure_retention(settings: EnvSettings) -> dict[TaskObject, float]:
    """Run `compute_retention` on initial states with fixed seeds, so that every run of a task gets the same result."""
    samples = []
    with contextlib.closing(SubprocessEnv(settings, has_masks=True)) as env:
        mode = load_training_mode(env)
        for episode_index in range(_EPISODE_COUNT):
            env.reset_async(get_training_seed(0, episode_index), mode.get_training_appearance(0, episode_index))
            env.receive_result()
            samples += env.render_segmented_samples()
    rgb_frames, segmented_frames = zip(*samples, strict=True)
    key_masks = compute_foreground_masks(torch.from_numpy(np.stack(rgb_frames)) / 255)
    return compute_retention(key_masks[:, 0].numpy(), segmented_frames)


def describe_key_conflict(env: EnvSettings, method: str) -> str | None:
    """Return why the color key of `method` cannot label the frames of `env`, or None."""
    if changes_colors(env.mode):
        return f"{method}'s color key needs the unmodified colors and background, which env.mode={env.mode} changes"
    dropped_objects = ", ".join(
        f"{kind} {name!r} ({retention:.0%} retained)"
        for (kind, name), retention in measure_retention(env).items()
        if retention < MIN_RETENTION
    )
    if dropped_objects:
        return f"on {env.task} at env.size={env.size}, {method}'s color key drops {dropped_objects}"
    return None
