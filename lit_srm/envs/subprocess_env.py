"""Runs an environment in a worker process, so that it steps concurrently with the learner."""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_srm.envs.dmc.appearance import TRAINING_APPEARANCE, Appearance
from lit_srm.envs.dmc.renderer import select_backend
from lit_srm.envs.dmc.segmentation import SegmentedFrame
from lit_srm.envs.gymnasium_env import resolve_factory
from lit_srm.envs.settings import EnvProperties, EnvSettings, StepResult
from lit_srm.errors import require
from lit_srm.signals import block_stop_signals


def _build_worker_environ() -> dict[str, str]:
    # pygame prints a banner, and opens the audio device and the display even when it renders to an array.
    defaults = {"PYGAME_HIDE_SUPPORT_PROMPT": "1", "SDL_AUDIODRIVER": "dummy", "SDL_VIDEODRIVER": "dummy"}
    # On small frames, the thread pools of Mesa and BLAS are slower than a single thread.
    defaults["LP_NUM_THREADS"] = "0"
    overrides = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    # The worker uses this process's module search path, so a file in the working directory cannot shadow a module.
    overrides["PYTHONPATH"] = os.pathsep.join(sys.path)
    return {**defaults, **os.environ, **overrides}


class SubprocessEnv:
    """`reset_async` and `step_async` return immediately; `receive_result` blocks for the oldest pending result."""

    def __init__(self, settings: EnvSettings, has_masks: bool = False) -> None:
        require(
            not (has_masks and settings.is_gymnasium),
            f"robust, composite and align need dm_control's colors or segmentation, and do not support {settings.task}",
        )
        self.settings, self.has_masks = settings, has_masks
        arguments = (resolve_factory(settings), None) if settings.is_gymnasium else (settings, select_backend())
        self._connection, worker_connection = multiprocessing.Pipe()
        with block_stop_signals():
            # A forked child cannot render, and multiprocessing's spawn would import the user's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "lit_srm.envs.worker", str(worker_connection.fileno())],
                pass_fds=[worker_connection.fileno()],
                stdin=subprocess.DEVNULL,
                env=_build_worker_environ(),
            )
        worker_connection.close()
        self._connection.send((*arguments, has_masks))

    @functools.cached_property
    def properties(self) -> EnvProperties:
        """The worker's first message, so the first access blocks until the environment is built."""
        return self._receive_message()

    @property
    def action_dim(self) -> int:
        """The dimension of an action."""
        return self.properties.action_dim

    @property
    def renderer(self) -> str:
        return self.properties.renderer

    def reset_async(self, seed: Sequence[int], appearance: Appearance = TRAINING_APPEARANCE) -> None:
        self._send_request("reset", seed, appearance)

    def step_async(self, action: np.ndarray) -> None:
        self._send_request("step", action)

    def receive_result(self) -> StepResult:
        return self._receive_response()

    def get_unsupported_reason(self, appearances: Sequence[Appearance]) -> str | None:
        return self._call_worker("get_unsupported_reason", appearances)

    def render_segmented_samples(self) -> list[tuple[np.ndarray, SegmentedFrame]]:
        return self._call_worker("render_segmented_samples")

    def get_gl_renderer(self) -> str:
        return self._call_worker("get_gl_renderer")

    def get_frame_rate(self) -> float:
        return self._call_worker("get_frame_rate")

    def _call_worker(self, *request: object) -> Any:
        self._send_request(*request)
        return self._receive_response()

    def _send_request(self, *request: object) -> None:
        # If the worker has exited, the next `_receive_message` raises the error.
        with contextlib.suppress(ConnectionError):
            self._connection.send(request)

    def _receive_response(self) -> Any:
        # The worker sends its properties before any response.
        _ = self.properties
        return self._receive_message()

    def _receive_message(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"the simulator process exited with code {self._process.wait()}") from None
        if isinstance(message, Exception):
            raise message
        return message

    def close(self) -> None:
        self._connection.close()
        self._process.wait()
