"""The modes of the Distracting Control Suite."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from lit_srm.envs.dmc import davis
from lit_srm.envs.dmc.appearance import Appearance, Clip, Distraction
from lit_srm.envs.dmc.evaluation_mode import EvaluationMode, format_label
from lit_srm.envs.dmc.mode_names import DISTRACTING_MODES, DistractingSpec
from lit_srm.envs.dmc.procedural import VoronoiClip


def _build_appearance(spec: DistractingSpec, clip: Clip | None, seed: tuple[int, ...]) -> Appearance:
    """Each distraction has a separate stream, so it is the same alone as with the other two."""
    camera, color, sky = (
        Distraction(spec.level.intensity, spec.level.tick_period, (*seed, stream)) for stream in range(3)
    )
    return Appearance(
        camera_distraction=camera if spec.has_camera else None,
        color_distraction=color if spec.has_color else None,
        sky_distraction=sky if clip else None,
        sky_clip=clip,
    )


def _sample_appearance(spec: DistractingSpec, clips: Sequence[Clip | None], rng: np.random.RandomState) -> Appearance:
    return _build_appearance(spec, clips[rng.randint(len(clips))], (9, *rng.randint(2**31, size=2).tolist()))


@dataclass(frozen=True)
class _DistractingMode(EvaluationMode):
    """`appearances` has one entry per clip, and each episode reseeds the distractions."""

    spec: DistractingSpec = field(kw_only=True)

    def get_appearance(self, episode: int) -> Appearance:
        return _build_appearance(self.spec, super().get_appearance(episode).sky_clip, (8, episode))


def _build_mode(name: str, clips: Sequence[Clip | None], training_clips: Sequence[Clip | None]) -> EvaluationMode:
    spec = DISTRACTING_MODES[name]
    appearances = [_build_appearance(spec, clip, (8, 0)) for clip in clips]
    return _DistractingMode(name, appearances, functools.partial(_sample_appearance, spec, training_clips), spec=spec)


def load_distracting_mode(name: str, directory: Path, episode_count: int | None) -> EvaluationMode:
    spec = DISTRACTING_MODES[name]
    if spec.clip_source is None:
        return _build_mode(name, [None], [None])
    if spec.clip_source == "builtin":
        full_count = len(davis.CLIP_NAMES["train"])
        indices = range(spec.level.clip_count or full_count)
        return _build_mode(name, [VoronoiClip(i) for i in indices], [VoronoiClip(full_count + i) for i in indices])
    clip_names = davis.CLIP_NAMES[spec.clip_source][: spec.level.clip_count]
    clips = davis.find_clips(directory, clip_names, name)
    mode = _build_mode(name, clips, clips)
    used_clips = {appearance.sky_clip for appearance in mode.list_used_appearances(episode_count)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda clip: clip.validate_frames(None if clip in used_clips else 1), clips))
    # The fingerprint covers the whole split, so that a report can tell which levels were scored on the same directory.
    fingerprint = davis.compute_clips_fingerprint(davis.find_clips(directory, davis.CLIP_NAMES[spec.clip_source], name))
    return replace(mode, label=format_label(name, len(clips), len(clip_names), fingerprint))
