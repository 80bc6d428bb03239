"""Locates, verifies and downloads DMC-GB's palettes and videos."""

import csv
import functools
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from tqdm import tqdm

from lit_srm.catalog import CONFIG_DIRECTORY
from lit_srm.errors import UserError, require

ASSET_SETS = ("color_easy", "color_hard", "video_easy", "video_hard")
_DATA_SUBDIRECTORY = "src/env/data"
_BENCHMARK_COMMIT = "ff9c0aa8d47685ed972414c67f1b7225e37ff85e"
_DEFAULT_URL = f"https://raw.githubusercontent.com/nicklashansen/dmcontrol-generalization-benchmark/{_BENCHMARK_COMMIT}/{_DATA_SUBDIRECTORY}"


class AssetHostUnreachableError(UserError):
    """The host cannot be reached, so no other download should be attempted."""


@dataclass(frozen=True)
class Asset:
    """A row of conf/assets.csv. Every file has a Git blob ID; `sha256` is empty for four files."""

    path: str
    git_blob_sha1: str
    sha256: str

    def matches_checksum(self, file: Path) -> bool:
        if not file.is_file():
            return False
        content = file.read_bytes()
        blob_sha1 = hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
        return blob_sha1 == self.git_blob_sha1 and self.sha256 in ("", hashlib.sha256(content).hexdigest())


@functools.cache
def load_manifest(name: str) -> list[Asset]:
    with (CONFIG_DIRECTORY / "assets.csv").open(newline="") as file:
        return [Asset(**row) for row in csv.DictReader(file) if row["path"].startswith(name)]


def resolve_data_directory(directory: str | Path) -> Path:
    """Return `directory`, or its data subdirectory if it is a DMC-GB checkout."""
    path = Path(directory).expanduser().absolute()
    require(path.is_dir(), f"the asset directory {directory} does not exist or is not a directory")
    return path / _DATA_SUBDIRECTORY if (path / _DATA_SUBDIRECTORY).is_dir() else path


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("lit_srm") / "dmcgb"


def get_override_directory() -> Path | None:
    """Return the directory in LIT_SRM_ASSETS, if set. It is read in place and never written to."""
    return resolve_data_directory(override_path) if (override_path := os.environ.get("LIT_SRM_ASSETS")) else None


def get_asset_directory() -> Path:
    return get_override_directory() or get_cache_directory()


def find_missing_assets(name: str, directory: Path) -> list[Asset]:
    return [asset for asset in load_manifest(name) if not asset.matches_checksum(directory / asset.path)]


def format_missing_assets(name: str, directory: Path, assets: list[Asset]) -> str:
    descriptions = [
        f"{asset.path} is {'modified' if (directory / asset.path).exists() else 'missing'}" for asset in assets
    ]
    remainder = f", and {len(descriptions) - 4} more" if len(descriptions) > 4 else ""
    has_partial_mode = name.startswith("video") and len(assets) < len(load_manifest(name))
    hint = (
        f"; append _partial to the mode's name ({name}_partial, dmcgb2_{name}_partial) "
        "to evaluate on the remaining files, under a separate label"
        if has_partial_mode
        else ""
    )
    return f"{name} is incomplete in {directory}: {', '.join(descriptions[:4])}{remainder}{hint}"


def ensure_assets(name: str) -> Path:
    """Return the directory with all verified files of the set `name`, downloading those missing from the cache."""
    directory = get_asset_directory()
    if missing_assets := find_missing_assets(name, directory):
        require(
            get_override_directory() is None,
            f"{format_missing_assets(name, directory, missing_assets)} (the directory is set by LIT_SRM_ASSETS)",
        )
        _download_assets(name, missing_assets)
    return directory


def copy_to_cache(name: str, source: Path) -> None:
    for asset in find_missing_assets(name, get_cache_directory()):
        if asset.matches_checksum(source / asset.path):
            _store_verified_asset(asset, functools.partial(shutil.copyfile, source / asset.path))


def _download_assets(name: str, assets: list[Asset]) -> None:
    # Imported lazily: worker processes import this module, and never download.
    import pooch
    import requests

    base_url = (os.environ.get("LIT_SRM_ASSETS_URL") or _DEFAULT_URL).rstrip("/")
    download, failed_assets, cause = pooch.HTTPDownloader(timeout=20), [], ""
    for asset in tqdm(assets, f"downloading {name}", unit=" files", delay=0.5):
        try:
            if not _store_verified_asset(asset, functools.partial(download, f"{base_url}/{asset.path}", pooch=None)):
                failed_assets.append(asset)
                cause = f"{base_url}/{asset.path} does not match its checksum"
        except (requests.HTTPError, requests.exceptions.ChunkedEncodingError) as error:
            failed_assets.append(asset)
            cause = str(error)
        except requests.RequestException as error:
            raise AssetHostUnreachableError(
                f"can't download {name} from {base_url} ({type(error).__name__}); run `lit-srm assets` with network "
                "access, set LIT_SRM_ASSETS to a directory with DMC-GB's files, or use the builtin_ modes"
            ) from None
    require(
        not failed_assets,
        f"{format_missing_assets(name, get_cache_directory(), failed_assets)} (the last failure: {cause})",
    )


def _store_verified_asset(asset: Asset, write: Callable[[str], object]) -> bool:
    """Write a temporary file and rename it if its checksum matches, so that concurrent runs need no lock."""
    target = get_cache_directory() / asset.path
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        write(str(temporary_path))
        if is_valid := asset.matches_checksum(temporary_path):
            temporary_path.replace(target)
        return is_valid
    finally:
        temporary_path.unlink(missing_ok=True)
