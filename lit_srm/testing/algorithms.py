"""Contract checks for an algorithm or an extension. They raise a `UserError` that names the violated rule."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_srm.algorithms.base import Algorithm
from lit_srm.algorithms.validation import build_trial_replay, compute_trial_losses, list_trial_updates, validate_update
from lit_srm.batch import Spaces
from lit_srm.config.loader import load_config
from lit_srm.errors import require
from lit_srm.nets.encoders.validation import report_failure
from lit_srm.rng_state import isolate_rngs

_ACTION_DIM = 2


def check_algorithm(
    algo: type | str, overrides: Mapping[str, Any] | None = None, extensions: Sequence[type | str] = ()
) -> None:
    """Run the validation that precedes training, and check acting, storage, autocast and graph capture.

    Args:
        algo: A class at the top level of a module or notebook, a registered name or a class path.
        overrides: Settings by their dotted keys, on top of the `quick` preset.
        extensions: Extensions to add.
    """
    with isolate_rngs():
        config = load_config(algo=algo, extensions=extensions, overrides=overrides)
        name = "+".join([config["algo"], *config.layers.extensions])
        spaces, n_step = Spaces(3 * config.env.frame_stack, config.env.size, _ACTION_DIM), config.data.n_step
        algorithm = config.build_algorithm(spaces)
        meta_algorithm = copy.deepcopy(algorithm).to("meta")
        validate_update(algorithm, n_step)
        _check_restoration(algorithm, config.build_algorithm(spaces), n_step, name)

        observations = np.random.default_rng(0).integers(0, 256, (2, spaces.channels, *[spaces.size] * 2), np.uint8)
        for explore in (False, True):
            actions = algorithm.policy.act(observations, explore)
            require(bool((abs(actions) <= 1).all()), f"the actions of {name} must be within [-1, 1]")

        with report_failure(f"{name} must run under autocast"), torch.autocast("cpu", torch.bfloat16):
            losses = _compute_seeded_losses(algorithm, n_step)
        for key, loss in losses.items():
            require(loss.dtype == torch.float32, f"under autocast, the {key[1]} loss of {name} must be float32")

        # The meta device has no values, so it rejects the operations that a CUDA graph cannot capture.
        with report_failure(f"an update of {name} must not read tensor values on the host or mix in CPU tensors"):
            _compute_seeded_losses(meta_algorithm, n_step, "meta")


def check_extension(extension: type | str, overrides: Mapping[str, Any] | None = None) -> None:
    """Run `check_algorithm` on the extension with SAC, DrQ-v2 and DecQN."""
    for algo in ("drq", "drqv2", "decqn"):
        check_algorithm(algo, overrides, [extension])


def _compute_seeded_losses(algorithm: Algorithm, n_step: int, device: str = "cpu") -> dict[tuple[int, str], Tensor]:
    replay = build_trial_replay(algorithm.spaces, n_step, device)
    torch.default_generator.manual_seed(0)
    return {
        (update_index, name): loss
        for update_index in list_trial_updates(algorithm)
        for name, loss in compute_trial_losses(algorithm, replay, update_index).items()
    }


def _check_restoration(algorithm: Algorithm, rebuilt_algorithm: Algorithm, n_step: int, name: str) -> None:
    rebuilt_algorithm.load_state_dict(algorithm.state_dict())
    # A resumed run has the same seed, and so the same non-persistent buffers, such as an overlay's images.
    for rebuilt_buffer, buffer in zip(rebuilt_algorithm.buffers(), algorithm.buffers(), strict=True):
        rebuilt_buffer.copy_(buffer)
    losses, rebuilt_losses = (_compute_seeded_losses(instance, n_step) for instance in (algorithm, rebuilt_algorithm))
    for key, loss in losses.items():
        require(
            loss.equal(rebuilt_losses[key]),
            f"the {key[1]} loss of {name} must depend only on the batch, the state_dict and torch's generator; "
            "register its tensors as buffers, and sample with torch",
        )
