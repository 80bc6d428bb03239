"""The clips of DAVIS 2017: their order in the Distracting Control Suite, their location and their frames."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lit_srm.envs.dmc.user_backgrounds import ImageBackground, compute_fingerprint
from lit_srm.errors import require
from lit_srm.media_files import list_files, read_image

_TRAIN_CLIPS = """
    bear bmx-bumps boat boxing-fisheye breakdance-flare bus car-turn cat-girl classic-car color-run crossing dance-jump
    dancing disc-jockey dog-agility dog-gooses dogs-scale drift-turn drone elephant flamingo hike hockey horsejump-low
    kid-football kite-walk koala lady-running lindy-hop longboard lucia mallard-fly mallard-water miami-surf
    motocross-bumps motorbike night-race paragliding planes-water rallye rhino rollerblade schoolgirls scooter-board
    scooter-gray sheep skate-park snowboard soccerball stroller stunt surf swing tennis tractor-sand train tuk-tuk
    upside-down varanus-cage walking
"""
_VAL_CLIPS = """
    bike-packing blackswan bmx-trees breakdance camel car-roundabout car-shadow cows dance-twirl dog dogs-jump
    drift-chicane drift-straight goat gold-fish horsejump-high india judo kite-surf lab-coat libby loading mbike-trick
    motocross-jump paragliding-launch parkour pigs scooter-black shooting soapbox
"""
CLIP_NAMES = {"train": _TRAIN_CLIPS.split(), "val": _VAL_CLIPS.split()}
_CLIP_PARENTS = ("DAVIS/JPEGImages/480p", "JPEGImages/480p", "480p", ".")


@dataclass(frozen=True)
class DavisClip:
    name: str
    paths: tuple[str, ...]

    @property
    def frame_count(self) -> int:
        return len(self.paths)

    def open_frames(self, size: int) -> Callable[[int], np.ndarray]:
        return lambda index: read_image(self.paths[index], size)

    def validate_frames(self, frame_count: int | None) -> None:
        """Raise `UserError` if one of the first `frame_count` frames, or with None any frame, cannot be decoded."""
        for path in map(Path, self.paths[:frame_count]):
            _validate_frame(path, path.lstat().st_mtime_ns)


@functools.cache
def _validate_frame(path: Path, _modification_time: int) -> None:
    """Cached, because the intensities of a group share their clips."""
    read_image(path, 1)


def compute_clips_fingerprint(clips: Iterable[DavisClip]) -> str:
    return compute_fingerprint(ImageBackground(clip.paths) for clip in clips)


def find_clips(directory: Path, clip_names: list[str], mode_name: str) -> list[DavisClip]:
    """Return those of `clip_names` that have frames. `directory` is any level of the unpacked archive."""
    require(directory.is_dir(), f"{mode_name}: {directory} is not a directory")
    require(os.access(directory, os.R_OK | os.X_OK), f"{mode_name}: {directory} is not readable")
    parent = next(directory / path for path in _CLIP_PARENTS if (directory / path).is_dir())
    clips = [
        DavisClip(name, tuple(paths))
        for name in clip_names
        if (parent / name).is_dir() and (paths := list_files(parent / name, (".jpg",), mode_name))
    ]
    require(
        bool(clips),
        f"{mode_name}: {parent} contains none of the mode's {len(clip_names)} DAVIS 2017 clips, such as "
        f"{clip_names[0]}/00000.jpg; for other clips, use folder_hard:PATH",
    )
    return clips
