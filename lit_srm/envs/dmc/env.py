"""A dm_control task in this process, with action repeat and stacked frames."""

import contextlib
import importlib
import logging
import os
from collections.abc import Iterator, Sequence

import numpy as np
from dm_control.rl.control import PhysicsError

from lit_srm.envs.dmc.appearance import TRAINING_APPEARANCE, Appearance
from lit_srm.envs.dmc.chroma_key import compute_chroma_key_mask
from lit_srm.envs.dmc.coverage import CoverageProbe
from lit_srm.envs.dmc.egl import select_egl_device
from lit_srm.envs.dmc.renderer import apply_render_quality, query_gl_driver, select_backend
from lit_srm.envs.dmc.scene_animator import SceneAnimator, get_undefined_reason
from lit_srm.envs.dmc.scene_editor import SceneEditor
from lit_srm.envs.dmc.segmentation import SegmentationCamera, SegmentedFrame
from lit_srm.envs.physics_errors import MAX_CONSECUTIVE_FAILURES
from lit_srm.envs.settings import EnvSettings, StepResult, get_evaluation_seed
from lit_srm.errors import UserError, require
from lit_srm.native import import_triton

_SAMPLE_EPISODE_COUNT = 2
_SAMPLE_FRAME_COUNT = 20


def _is_actionable(record: logging.LogRecord) -> bool:
    """Return false for MuJoCo's deprecation warning about the suite's cheetah.xml, which users cannot edit."""
    return "'settotalmass' is deprecated" not in record.getMessage()


class DMControlEnv:
    """An episode depends only on its seed, its appearance and its actions, and not on earlier episodes."""

    def __init__(self, settings: EnvSettings, renderer: str | None = None, has_masks: bool = False) -> None:
        if renderer is None:
            # This is the user's process, which may construct an optimizer later.
            import_triton()
        # dm_control reads the variable once, when it is imported.
        os.environ["MUJOCO_GL"] = renderer or select_backend()
        if os.environ["MUJOCO_GL"] == "egl":
            select_egl_device()
        suite, mujoco = (importlib.import_module(f"dm_control.{name}") for name in ("suite", "mujoco"))
        logging.getLogger("absl").addFilter(_is_actionable)
        self.settings = settings
        domain, task = settings.task.split("-")
        self._env = suite.load(domain, task, task_kwargs={"random": 0})
        # Only pixels are observed, so the state observation of every frame is not computed.
        self._env.task.get_observation = lambda _physics: {}
        self.physics = self._env.physics
        camera_count = self.physics.model.ncam
        require(
            settings.camera < camera_count,
            f"env.camera must be from 0 to {camera_count - 1} for {domain}; got {settings.camera}",
        )
        self._configure_rendering()
        self._animator = SceneAnimator(self.physics, settings)
        add_screen = self._animator.add_screen
        self._segmentation_camera = SegmentationCamera(self.physics, settings, add_screen) if has_masks else None
        self._camera = mujoco.Camera(
            self.physics, settings.size, settings.size, settings.camera, scene_callback=add_screen
        )
        self._scene_editor = SceneEditor(self.physics)
        self._background: Iterator[np.ndarray] | None = None
        self.coverage = CoverageProbe(self._render_samples)

        spec = self._env.action_spec()
        self.action_dim: int = spec.shape[0]
        # An actuator without limits reports MuJoCo's maximum value as its range, so its action is not rescaled.
        is_limited = self.physics.model.actuator_ctrllimited.astype(bool)
        self._action_center = np.where(is_limited, (spec.maximum + spec.minimum) / 2, 0)
        self._action_scale = np.where(is_limited, (spec.maximum - spec.minimum) / 2, 1)

    def _configure_rendering(self) -> None:
        visual = self.physics.model.vis
        visual.global_.offwidth = visual.global_.offheight = self.settings.size
        apply_render_quality(self.physics.model, self.settings.shadow_size, self.settings.coarse_shapes)

    def render(self) -> np.ndarray:
        """Return the current frame, (3, size, size), before chroma keying."""
        with self._animator.override_camera_pose():
            return self._render_current_pose()

    def _render_current_pose(self) -> np.ndarray:
        return self._camera.render().transpose(2, 0, 1).copy()

    def render_segmented_samples(self) -> list[tuple[np.ndarray, SegmentedFrame]]:
        assert self._segmentation_camera, "render_segmented_samples needs has_masks=True"
        with self._animator.override_camera_pose():
            return self._segmentation_camera.render_samples(self._render_current_pose)

    def _render_mask(self) -> np.ndarray | None:
        if self._segmentation_camera is None:
            return None
        with self._animator.override_camera_pose():
            return self._segmentation_camera.render_segmentation().compute_mask()

    def _render_observation(self) -> np.ndarray:
        frame = self.render()
        if self._background is None:
            return frame
        return np.where(compute_chroma_key_mask(frame), next(self._background), frame)

    def get_unsupported_reason(self, appearances: Sequence[Appearance]) -> str | None:
        """Return why the mode with `appearances` is not supported, or None. This may reset the environment."""
        if appearances and (reason := get_undefined_reason(appearances[0], self.settings)):
            return reason
        return self.coverage.get_unsupported_reason(appearances)

    def _render_samples(self, appearance: Appearance) -> np.ndarray:
        """Render the first evaluation episodes at their start and after random actions, before chroma keying."""
        rng, frames = np.random.RandomState(0), []
        for episode in range(_SAMPLE_EPISODE_COUNT):
            self.reset(get_evaluation_seed(episode), appearance)
            frames.append(self.render())
            # After a PhysicsError MuJoCo restores the model's default pose, which is a valid sample too.
            with contextlib.suppress(PhysicsError):
                for action in rng.uniform(-1, 1, (_SAMPLE_FRAME_COUNT, self.action_dim)):
                    self._env.step(self._action_center + self._action_scale * action)
            frames.append(self.render())
        return np.stack(frames)

    def reset(self, seed: Sequence[int], appearance: Appearance = TRAINING_APPEARANCE) -> StepResult:
        # The editor uploads to the sky's texture, so the animator must first restore it.
        self._animator.close_episode()
        self._scene_editor.apply_appearance(appearance)
        self._background = appearance.background.iter_frames(self.settings.size) if appearance.background else None
        self._env.task.random.seed(seed)
        physics_errors = self._reset_physics()
        self._animator.start_episode(appearance)
        self._step_count = 0
        self._failed_step: StepResult | None = None
        self._obs = np.tile(self._render_observation(), (self.settings.frame_stack, 1, 1))
        return StepResult(
            self._obs, 0.0, done=False, terminated=False, physics_errors=physics_errors, mask=self._render_mask()
        )

    def _reset_physics(self) -> tuple[str, ...]:
        """Sample initial states until one is valid, and return the error messages of the invalid ones."""
        messages: list[str] = []
        while len(messages) < MAX_CONSECUTIVE_FAILURES:
            try:
                self._env.reset()
                return tuple(messages)
            except PhysicsError as error:
                messages.append(str(error))
        raise UserError(
            f"{self.settings.task} cannot be reset: {len(messages)} consecutive attempts raised a PhysicsError; "
            f"the last one: {messages[-1]}"
        )

    def step(self, action: np.ndarray) -> StepResult:
        """Apply `action`, given in [-1, 1], for `action_repeat` frames.

        A PhysicsError truncates the episode: this step, and any other before the next reset, is `failed`.
        """
        if self._failed_step is None:
            try:
                return self._simulate_step(action)
            except PhysicsError as error:
                self._failed_step = StepResult(
                    self._obs, 0.0, done=True, terminated=False, physics_errors=(str(error),)
                )
        return self._failed_step

    def _simulate_step(self, action: np.ndarray) -> StepResult:
        control = self._action_center + self._action_scale * action
        reward = 0.0
        for _ in range(self.settings.action_repeat):
            time_step = self._env.step(control)
            reward += float(time_step.reward)
            if time_step.last():
                break
        self._step_count += 1
        self._animator.advance_frames(self.settings.action_repeat)
        self._obs = np.concatenate([self._obs[3:], self._render_observation()])
        done = time_step.last() or self._step_count == self.settings.episode_steps
        return StepResult(self._obs, reward, done, terminated=bool(time_step.discount == 0), mask=self._render_mask())

    def get_frame_rate(self) -> float:
        """Return the number of agent steps per simulated second."""
        return 1 / (self._env.control_timestep() * self.settings.action_repeat)

    def get_gl_renderer(self) -> str:
        """Return OpenGL's renderer and driver version."""
        with self.physics.contexts.gl.make_current() as context:
            return context.call(query_gl_driver)

    def close(self) -> None:
        # An open video or OSMesa context prints tracebacks if it is finalized at interpreter exit.
        self._background = None
        self._animator.close_episode()
        self.physics.free()
