"""Checks the devices, renderers and assets of this machine."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from lit_srm import catalog
from lit_srm.envs.dmc import assets, renderer
from lit_srm.envs.dmc.egl import set_render_device
from lit_srm.envs.settings import load_env_settings
from lit_srm.envs.step_timing import measure_step_milliseconds
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.errors import UserError
from lit_srm.evaluation.rollouts import count_available_cores
from lit_srm.formatting import format_count
from lit_srm.replay.memory import format_bytes, get_available_memory
from lit_srm.runs.platforms import get_package_versions

_SOFTWARE_DRIVERS = ("llvmpipe", "softpipe", "swrast", "swiftshader", "software")
_CUDA_REMEDY = "if nvidia-smi lists a GPU, check CUDA_VISIBLE_DEVICES and install the torch build for its CUDA version"
_EGL_REMEDY = (
    "install NVIDIA's EGL library (libnvidia-gl or libegl-nvidia0), or start the container with "
    "NVIDIA_DRIVER_CAPABILITIES=all; and leave MUJOCO_GL unset"
)


class Diagnostic(NamedTuple):
    """The result of one check. It is a problem if it has a `remedy`, and prevents all training if `is_fatal`."""

    component: str
    message: str
    remedy: str = ""
    is_fatal: bool = False


def _check_devices() -> tuple[list[Diagnostic], int]:
    """Return the diagnostics of the CPU and of each GPU, and the number of GPUs."""
    free_memory, gpu_count = format_bytes(get_available_memory()), torch.cuda.device_count()
    diagnostics = [Diagnostic("cpu", f"{format_count(count_available_cores(), 'core')}, {free_memory} of memory free")]
    for index in range(gpu_count):
        properties = torch.cuda.get_device_properties(index)
        diagnostics.append(Diagnostic(f"cuda:{index}", f"{properties.name}, {format_bytes(properties.total_memory)}"))
    if not gpu_count:
        diagnostics.append(Diagnostic("cuda", "torch finds no GPU", _CUDA_REMEDY if shutil.which("nvidia-smi") else ""))
    return diagnostics, gpu_count


def _check_rendering(gpu_count: int) -> Iterator[Diagnostic]:
    for backend in renderer.BACKENDS:
        failure = renderer.probe_backend(backend)
        yield Diagnostic(backend, "renders" if failure is None else f"does not render ({failure})")
    try:
        backend = renderer.select_backend()
    except UserError as error:
        yield Diagnostic("renderer", "none", str(error), is_fatal=True)
        return
    for gpu_index in range(gpu_count) or [None]:
        set_render_device(gpu_index)
        for preset in catalog.list_names("preset"):
            settings = load_env_settings("walker-walk", preset)
            with contextlib.closing(SubprocessEnv(settings)) as env:
                driver, milliseconds = env.get_gl_renderer(), measure_step_milliseconds(env)
            resolution = f"{settings.size}×{settings.size}"
            yield Diagnostic(f"{preset} step", f"{milliseconds:.1f} ms on walker-walk at {resolution}")
        is_software = any(name in driver.lower() for name in _SOFTWARE_DRIVERS)
        device = "the CPU" if is_software else "a GPU"
        component = "renderer" if gpu_index is None else f"renderer, cuda:{gpu_index}"
        yield Diagnostic(
            component, f"{backend} on {device}: {driver}", _EGL_REMEDY if is_software and gpu_count else ""
        )


def _check_assets() -> Iterator[Diagnostic]:
    try:
        directory = assets.get_asset_directory()
    except UserError as error:
        yield Diagnostic("assets", str(error), "correct or unset LIT_SRM_ASSETS")
        return
    remedy = "complete that directory, or unset LIT_SRM_ASSETS" if assets.get_override_directory() else "lit-srm assets"
    for name in assets.ASSET_SETS:
        file_count, missing_count = len(assets.load_manifest(name)), len(assets.find_missing_assets(name, directory))
        message = f"{file_count - missing_count} of {file_count} files in {directory}"
        yield Diagnostic(name, message, remedy if missing_count else "")


def collect_diagnostics() -> list[Diagnostic]:
    """Run all checks. This starts a simulator process for each preset and GPU."""
    versions = [Diagnostic(package, version) for package, version in get_package_versions().items()]
    devices, gpu_count = _check_devices()
    return [*versions, *devices, *_check_rendering(gpu_count), *_check_assets()]


def group_components_by_remedy(diagnostics: Iterable[Diagnostic]) -> dict[str, list[str]]:
    components: dict[str, list[str]] = {}
    for diagnostic in diagnostics:
        if diagnostic.remedy:
            components.setdefault(diagnostic.remedy, []).append(diagnostic.component)
    return components
