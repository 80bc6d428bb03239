"""Finds the backgrounds in a user's directory: videos, clips of numbered frames, and still images."""

import functools
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lit_srm.envs.dmc.video import DisplayTags, VideoBackground
from lit_srm.errors import UserError, require
from lit_srm.media_files import IMAGE_SUFFIXES, list_files, read_image, read_image_size

_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".ogv", ".gif")
# An episode uses only the start of a video, so a long video is identified by its first bytes and its size.
_FINGERPRINT_BYTES = 64 * 2**20
# Cameras number photographs too (IMG_0001), so a frame's number must be the whole stem or follow the word "frame".
_FRAME_STEM = re.compile(r"(?P<prefix>|.*frames?[-_. ]?)(?P<number>[0-9]+)", re.IGNORECASE)


@dataclass(frozen=True)
class ImageBackground:
    """Image files that play in a loop. A still image is a sequence of one file."""

    paths: tuple[str, ...]

    def iter_frames(self, size: int) -> Iterator[np.ndarray]:
        return itertools.cycle(_read_cached_image(path, _get_file_version(path), size) for path in self.paths)

    def validate_frames(self, frame_count: int) -> None:
        """Raise `UserError` if the first `frame_count` frames cannot be decoded."""
        for path in self.paths[:frame_count]:
            read_image(path, 1)


type UserBackground = VideoBackground | ImageBackground


def _get_file_version(path: str) -> tuple[int, ...]:
    try:
        status = Path(path).stat()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    return status.st_ino, status.st_size, status.st_mtime_ns


@functools.lru_cache(2048)
def _read_cached_image(path: str, file_version: tuple[int, ...], size: int) -> np.ndarray:
    """Decoding a frame can take longer than rendering one. The full cache holds 43 MB at 84×84."""
    return read_image(path, size)


def find_backgrounds(directory: Path, mode_name: str) -> list[UserBackground]:
    """Return the backgrounds under `directory`, sorted by the path of their first file."""
    suffixes = dict.fromkeys(_VIDEO_SUFFIXES + IMAGE_SUFFIXES)
    paths = [Path(file) for file in list_files(directory, suffixes, mode_name)]
    require(bool(paths), f"{mode_name}: {directory} contains no videos or images ({', '.join(suffixes)})")
    backgrounds: dict[Path, UserBackground] = {
        path: VideoBackground(path) for path in paths if path.suffix.lower() in _VIDEO_SUFFIXES
    }
    for frames in group_frames([path for path in paths if path not in backgrounds]):
        backgrounds[frames[0]] = ImageBackground(tuple(map(str, frames)))
    return [backgrounds[path] for path in sorted(backgrounds)]


def group_frames(image_paths: Iterable[Path]) -> Iterator[list[Path]]:
    """Yield each clip's frames in numeric order, and each other image as a list of one."""
    sequences = defaultdict(list)
    for path in image_paths:
        if match := _FRAME_STEM.fullmatch(path.stem):
            sequences[path.parent, match["prefix"], path.suffix.lower()].append((int(match["number"]), path))
        else:
            yield [path]
    for sequence in sequences.values():
        frames = [path for _, path in sorted(sequence)]
        if all(first == second for first, second in itertools.pairwise(map(read_image_size, frames))):
            yield frames
        else:
            yield from ([path] for path in frames)


def compute_fingerprint(backgrounds: Iterable[UserBackground]) -> str:
    """Return 8 hexadecimal digits that identify the backgrounds' pixels and order, regardless of their paths."""
    with ThreadPoolExecutor(4) as pool:
        return hashlib.sha256(b"".join(pool.map(_hash_background, backgrounds))).hexdigest()[:8]


def _hash_background(background: UserBackground) -> bytes:
    if isinstance(background, ImageBackground):
        file_hashes = (_hash_cached_image(path, _get_file_version(path)) for path in background.paths)
        return hashlib.sha256(b"images " + b"".join(file_hashes)).digest()
    # Version 0.4 ignored the tags, so a tagged video must not keep the fingerprint that it had then.
    tags = background.read_tags()
    return _hash_file(background.path, b"" if tags == DisplayTags() else repr(tuple(tags)).encode())


@functools.lru_cache(2**14)
def _hash_cached_image(path: str, file_version: tuple[int, ...]) -> bytes:
    """The modes of a group, and the runs of a sweep, share their files."""
    return _hash_file(Path(path))


def _hash_file(path: Path, trailer: bytes = b"") -> bytes:
    try:
        byte_count = path.stat().st_size
        with path.open("rb") as file:
            content = file.read(min(byte_count, _FINGERPRINT_BYTES))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
    return hashlib.sha256(b"%d %b%b" % (byte_count, content, trailer)).digest()
