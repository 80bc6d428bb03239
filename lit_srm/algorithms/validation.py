"""Validation of an algorithm or an extension before a run starts."""

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_srm.algorithms.base import Algorithm, AlgorithmSettings
from lit_srm.algorithms.extension import Extension, ExtensionSettings, ExtensionSpec, validate_combination
from lit_srm.algorithms.phases import GradientPhase, Phase, TargetUpdatePhase, Views
from lit_srm.algorithms.q_learner import QLearner
from lit_srm.augment.compose import collect_hooks
from lit_srm.batch import Spaces
from lit_srm.errors import UserError, require
from lit_srm.replay.buffer import ReplayBuffer

_TRIAL_BATCH_SIZE = 4


def _validate_class(label: str, cls: Any, base: type, settings_base: type) -> None:
    require(
        isinstance(cls, type) and issubclass(cls, base),
        f"{label} must be a subclass of {base.__module__}.{base.__name__}",
    )
    if inspect.isabstract(cls):
        raise UserError(f"{label} must implement {', '.join(sorted(cls.__abstractmethods__))}")
    settings_class = cls.settings_class
    require(
        isinstance(settings_class, type) and issubclass(settings_class, settings_base),
        f"the settings_class of {label} must be a subclass of {settings_base.__module__}.{settings_base.__name__}",
    )
    require(
        "__dataclass_fields__" in vars(settings_class),
        f"the settings_class of {label} must be decorated with @dataclass(frozen=True)",
    )


def validate_algorithm_class(name: str, cls: Any) -> None:
    # A subclass of a learner needs that learner's settings.
    learners = [base for base in getattr(cls, "__mro__", ()) if base.__module__.startswith("lit_srm.algorithms.")]
    settings_base = getattr(learners[0], "settings_class", AlgorithmSettings) if learners else AlgorithmSettings
    _validate_class(f"algo {name}", cls, Algorithm, settings_base)


def validate_extension_class(name: str, cls: Any) -> None:
    _validate_class(f"extension {name}", cls, Extension, ExtensionSettings)


def validate_extensions(algo: str, cls: type[Algorithm], extensions: Sequence[ExtensionSpec]) -> None:
    require(
        not extensions or issubclass(cls, QLearner),
        f"extensions need a subclass of QLearner, and algo {algo} is not one",
    )
    validate_combination(extensions)


def build_trial_replay(spaces: Spaces, n_step: int, device: torch.device | str = "cpu") -> ReplayBuffer:
    """Return a small replay buffer of random transitions, without using a global random generator."""
    rng, replay = np.random.default_rng(0), ReplayBuffer(20 + spaces.channels, spaces, n_step, device)
    first_frame, *frames = rng.integers(0, 256, (10, *replay.frames.shape[1:]), dtype=np.uint8)
    replay.start_episode(first_frame)
    for frame in frames:
        replay.add_transition(rng.uniform(-1, 1, spaces.actions), rng.random(), False, frame)
    return replay


def _validate_column_name(kind: str, name: str) -> None:
    """Reject a name that is not lower case, since the reader of metrics.csv converts its header to lower case."""
    require(bool(re.fullmatch(r"[a-z0-9_]+", name)), f"the name of {kind} {name!r} must consist of a-z, 0-9 and _")


def validate_phases(algorithm: Algorithm, phases: Sequence[Phase]) -> None:
    require(
        all(isinstance(phase, GradientPhase | TargetUpdatePhase) for phase in phases),
        "a phase must be a GradientPhase or a TargetUpdatePhase",
    )
    gradient_phases = [phase for phase in phases if isinstance(phase, GradientPhase)]
    require(bool(gradient_phases), "an algorithm needs at least one GradientPhase")
    for phase in phases:
        is_valid = isinstance(phase.period, int) and phase.period > 0
        require(is_valid, f"a phase's period must be an integer above 0, not {phase.period!r}")
    names, registered_parameters = [phase.name for phase in gradient_phases], set(algorithm.parameters())
    for phase in gradient_phases:
        _validate_column_name("phase", phase.name)
        require(names.count(phase.name) == 1, f"two phases are named {phase.name!r}; phase names must be unique")
        require(bool(phase.parameters), f"phase {phase.name!r} has no trainable parameter")
        require(
            registered_parameters.issuperset(phase.parameters),
            f"phase {phase.name!r} trains a parameter that is not registered, so a checkpoint would not store it",
        )


def _validate_actor_is_updated(algorithm: Algorithm, phases: Sequence[Phase]) -> None:
    updated_parameters = {
        parameter
        for phase in phases
        for parameter in (phase.parameters if isinstance(phase, GradientPhase) else phase.target_parameters)
    }
    require(
        not updated_parameters.isdisjoint(algorithm.actor.parameters()),
        f"no phase updates the actor (actor_name={algorithm.actor_name!r}), so the policy would not learn",
    )


def _run_gradient_phase(phase: GradientPhase, views: Views) -> Tensor:
    loss = phase.loss_function(views)
    require(isinstance(loss, Tensor) and loss.ndim == 0, f"the loss of phase {phase.name!r} must be a scalar tensor")
    gradients = torch.autograd.grad(loss, phase.parameters, allow_unused=True) if loss.requires_grad else ()
    require(
        any(gradient is not None for gradient in gradients),
        f"the loss of phase {phase.name!r} does not depend on its parameters",
    )
    return loss.detach()


def compute_trial_losses(algorithm: Algorithm, replay: ReplayBuffer, update_index: int) -> dict[str, Tensor]:
    """Compute the loss and the gradient of each phase that is due in an update, without an optimizer step."""
    views = algorithm.build_views(algorithm.sample_batch(replay, _TRIAL_BATCH_SIZE, update_index))
    return {
        phase.name: _run_gradient_phase(phase, views)
        for phase in algorithm.prepare_phases()
        if isinstance(phase, GradientPhase) and update_index % phase.period == 0
    }


def list_trial_updates(algorithm: Algorithm) -> list[int]:
    """Return update index 0, at which all phases are due, and the index equal to each phase's period."""
    return sorted({0, *(phase.period for phase in algorithm.prepare_phases())})


def validate_update(algorithm: Algorithm, n_step: int) -> None:
    """Run trial updates on random transitions. They consume random numbers, and may change buffers."""
    phases = algorithm.prepare_phases()
    validate_phases(algorithm, phases)
    replay = build_trial_replay(algorithm.spaces, n_step)
    # The augmentation is shared with the instance that trains, so its schedule must not advance.
    shared_hooks = collect_hooks("before_update", algorithm.augmentation or nn.Identity())
    for hook in collect_hooks("before_update", algorithm):
        if hook not in shared_hooks:
            hook(0)
    for update_index in list_trial_updates(algorithm):
        for name, loss in compute_trial_losses(algorithm, replay, update_index).items():
            require(math.isfinite(loss), f"the loss of phase {name!r} is not finite on random transitions")
    for name, value in algorithm.get_metrics().items():
        _validate_column_name("metric", name)
        require(isinstance(value, Tensor) and value.ndim == 0, f"metric {name!r} must be a scalar tensor")
    _validate_actor_is_updated(algorithm, phases)
