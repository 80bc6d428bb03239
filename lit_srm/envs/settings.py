"""The settings of an environment, the result of a step, and episode seeds."""

import json
import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from lit_srm import catalog
from lit_srm.envs.dmc.mode_names import parse_mode_names
from lit_srm.errors import UserError, match_name, require, require_at_least

EPISODE_FRAMES = 1000
# The upper limits of the settings that allocate memory.
ENV_LIMITS = {"size": 2_048, "frame_stack": 256, "shadow_size": 16_384}
_POSITIVE_FIELDS = ("action_repeat", "size", "frame_stack", "shadow_size", "max_episode_frames")
_GYMNASIUM_FIELDS = ("observation_key", "from_render", "max_episode_frames", "kwargs")
_TRAINING_FIELDS = ("mode", "mode_label")


@dataclass(frozen=True, repr=False)
class EnvSettings:
    """Specifies how a task is stepped and rendered.

    Args:
        task: `domain-task`, as dm_control spells them, or `gym:ID` for a Gymnasium environment.
        action_repeat: the number of simulator frames for which an action is repeated.
        camera: the index of the dm_control camera.
        size: the height and width of a rendered frame, in pixels.
        frame_stack: the number of frames in an observation.
        shadow_size: the resolution of MuJoCo's shadow map; null keeps the model's value.
        coarse_shapes: render round shapes with fewer triangles, which is several times faster in software.
        observation_key: for Gymnasium, the image's key in a dict observation; null selects its only image.
        from_render: for Gymnasium, whether frames come from render(); null does so if no observation is an image.
        max_episode_frames: for Gymnasium, the time limit of an episode; null keeps the environment's limit.
        kwargs: for Gymnasium, keyword arguments of the environment's constructor.
        mode: the mode of training episodes: any single or composed mode; `train` is the unmodified environment.
        mode_label: set automatically: `mode` with a digest of its files in place of their path.
    """

    task: str
    action_repeat: int = 4
    camera: int = 0
    size: int = 84
    frame_stack: int = 3
    shadow_size: int | None = None
    coarse_shapes: bool = False
    observation_key: str | None = None
    from_render: bool | None = None
    max_episode_frames: int | None = None
    kwargs: dict[str, Any] | None = field(default=None, hash=False)
    mode: str = "train"
    mode_label: str | None = None

    def __post_init__(self) -> None:
        for name in (*_POSITIVE_FIELDS, "camera"):
            value = getattr(self, name)
            require(isinstance(value, int | np.integer | None), f"env.{name} must be an integer, not {value!r}")
        require_at_least(1, "env", self, *_POSITIVE_FIELDS)
        require_at_least(0, "env", self, "camera")
        for name, limit in ENV_LIMITS.items():
            value = getattr(self, name)
            require(value is None or value <= limit, f"env.{name}={value} is beyond the limit of {limit:,}")
        self._normalize_mode()
        if self.is_gymnasium:
            require(self.mode == "train", f"env.mode={self.mode} applies only to dm_control tasks, not to {self.task}")
            require(self.camera == 0, f"env.camera applies only to dm_control tasks; for {self.task}, use env.kwargs")
            require(
                not self.from_render or self.observation_key is None,
                "env.from_render=true and env.observation_key select different frames; set only one",
            )
            try:
                json.dumps(self.kwargs, sort_keys=True)
            except (TypeError, ValueError) as error:
                raise UserError(f"env.kwargs must be JSON values ({error}); bind others in a callable") from None
            return
        for name in _GYMNASIUM_FIELDS:
            require(getattr(self, name) is None, f"env.{name} applies only to gym: tasks, not to {self.task}")
        require(
            EPISODE_FRAMES % self.action_repeat == 0,
            f"env.action_repeat must divide an episode's {EPISODE_FRAMES} frames; got {self.action_repeat}",
        )

    def _normalize_mode(self) -> None:
        try:
            name, *other_names = parse_mode_names([self.mode])
        except UserError as error:
            raise UserError(f"env.mode: {error}") from None
        require(not other_names, f"env.mode must be a single mode, such as {name}, not the group {self.mode}")
        object.__setattr__(self, "mode", name)

    def __repr__(self) -> str:
        """Describe what evaluation depends on. Evaluation directories store a digest of this text, so it is stable."""
        values = {"task": self.task} | self.to_config()["env"]
        values = {name: value for name, value in values.items() if name not in _TRAINING_FIELDS}
        # YAML may reorder keys, and has no tuples.
        values["kwargs"] = json.dumps(self.kwargs, sort_keys=True) if self.kwargs else None
        items = (
            f"{name}={value!r}" for name, value in values.items() if name not in _GYMNASIUM_FIELDS or value is not None
        )
        return f"EnvSettings({', '.join(items)})"

    @property
    def is_gymnasium(self) -> bool:
        return self.task.startswith(catalog.GYMNASIUM_PREFIX)

    @property
    def episode_steps(self) -> int:
        """The agent steps of an episode. For a Gymnasium task this is only an estimate."""
        return math.ceil((self.max_episode_frames or EPISODE_FRAMES) / self.action_repeat)

    def to_config(self) -> dict[str, Any]:
        """Return the config keys `task` and `env`, from which `EnvSettings(task, **env)` rebuilds the settings."""
        values = {item.name: getattr(self, item.name) for item in fields(EnvSettings)}
        return {"task": values.pop("task"), "env": json.loads(json.dumps(values))}


class EnvProperties(NamedTuple):
    """The properties that a worker reports after it has built its environment."""

    action_dim: int
    # MuJoCo's OpenGL backend, or the source of a Gymnasium environment's frames.
    renderer: str
    has_time_limit: bool


def load_env_settings(task: str, preset: str, **overrides: Any) -> EnvSettings:
    """Return the default settings of `task` under `preset`, with `overrides` applied."""
    task, preset = catalog.match_task(task), match_name("preset", preset, catalog.list_names("preset"))
    layers = [
        catalog.load_task_defaults(task),
        catalog.load_entry("preset", preset),
        catalog.load_task_entry(task, preset),
    ]
    defaults = {name: value for layer in layers for name, value in layer.get("env", {}).items()}
    return EnvSettings(task, **defaults | overrides)


class StepResult(NamedTuple):
    """The result of a reset or step.

    `obs` is (3 × frame_stack, size, size) uint8. `done` is true at the end of an episode, and `terminated` if that
    end is a terminal state and not a truncation.
    """

    obs: np.ndarray
    reward: float
    done: bool
    terminated: bool
    # The message of a step's PhysicsError, or those of a reset's failed attempts.
    physics_errors: tuple[str, ...] = ()
    # The newest frame's segmentation mask, (1, size, size) uint8, from an environment with `has_masks`.
    mask: np.ndarray | None = None

    @property
    def failed(self) -> bool:
        """Whether a PhysicsError truncated the episode. If so, this is not a transition, and `obs` is repeated."""
        return self.done and bool(self.physics_errors)

    @property
    def replay_frame(self) -> np.ndarray:
        """The newest RGB frame, with `mask` as a fourth channel if there is one."""
        return self.obs[-3:] if self.mask is None else np.concatenate([self.obs[-3:], self.mask])


def get_training_seed(run_seed: int, episode: int) -> tuple[int, ...]:
    """Return the seed of a training episode. Episode indices are assigned to ranks round-robin."""
    return (0, run_seed, episode)


def get_evaluation_seed(episode: int) -> tuple[int, ...]:
    """Return the seed of an evaluation episode, which is the same in every run and is never a training seed."""
    return (1, 0, episode)
