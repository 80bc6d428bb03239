"""Rejects a run that cannot fit in memory, before its networks are allocated or its simulators started."""

import contextlib
import re
import resource
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor, nn

from lit_srm import distributed
from lit_srm.batch import Spaces
from lit_srm.config.experiment import ExperimentConfig
from lit_srm.errors import UserError, require
from lit_srm.nets.encoders.registry import is_built_in_encoder
from lit_srm.nets.heads import TwinCritic
from lit_srm.nets.policy import Policy
from lit_srm.replay.memory import format_bytes, get_available_memory
from lit_srm.rng_state import isolate_rngs

# The weights, their gradients and Adam's two moments.
_COPIES_PER_PARAMETER = 4
# Lower bounds on the private memory of a process.
_RANK_BYTES = 300 * 10**6
_GYMNASIUM_WORKER_BYTES, _SUITE_WORKER_BYTES = 20 * 10**6, 100 * 10**6
_SIZE_SETTINGS = "data.batch_size, env.size, env.frame_stack, or the sizes in model.net and encoder_args"


def estimate_update_bytes(config: ExperimentConfig) -> int:
    """Return a lower bound on one rank's memory for the critic's update, by tracing it on the meta device."""
    spaces = Spaces(3 * config.env.frame_stack, config.env.size, 1)
    batch_size = -(-config.data.batch_size // distributed.get_world_size())
    # The observations and the next observations, as float32.
    input_bytes = 2 * 4 * batch_size * spaces.channels * spaces.size**2
    net_settings, margin = config.model.net, config.model.window.margin
    # A user's constructor may need values, and the algorithm reports a margin that is too large.
    if not is_built_in_encoder(config.encoder.name) or 2 * margin >= spaces.size:
        return input_bytes
    # Views share a storage, so tensors are counted by that.
    saved_storages: set[torch.UntypedStorage] = set()

    def record_tensor(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            saved_storages.add(tensor.untyped_storage())
        return tensor

    with isolate_rngs(), torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda x: x):
        policy = Policy(spaces, net_settings, margin, config.encoder)
        critic = TwinCritic(policy.encoder.output_dim, spaces.actions, net_settings)
        observations = torch.empty(batch_size, spaces.channels, policy.input_size, policy.input_size)
        critic(policy.encode_observations(observations, align=False), torch.empty(batch_size, spaces.actions))
    parameters = list(nn.ModuleList([policy, critic]).parameters())
    parameter_bytes = sum(item.nbytes * (_COPIES_PER_PARAMETER if item.requires_grad else 1) for item in parameters)
    saved_storages -= {parameter.untyped_storage() for parameter in parameters}
    activation_bytes = sum(storage.nbytes() for storage in saved_storages)
    # Mixed precision halves the activations.
    if "16" in str(config["trainer.precision"]):
        activation_bytes //= 2
    return input_bytes + parameter_bytes + activation_bytes


def _get_allocatable_memory() -> int:
    """Return the available bytes, capped by this process's limit on its address space."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return get_available_memory()
    return min(get_available_memory(), limit - psutil.Process().memory_info().vms)


def _require_memory(subject: str, nbytes: int, free_bytes: int, settings: str) -> None:
    require(
        nbytes <= free_bytes,
        f"{subject} would take at least {format_bytes(nbytes)}, but {format_bytes(free_bytes)} of memory are free; "
        f"decrease {settings}",
    )


def validate_rank_memory(config: ExperimentConfig) -> None:
    """Raise `UserError` if this node cannot start the further processes of `trainer.devices`."""
    if (device_count := str(config["trainer.devices"])).isdecimal():
        rank_bytes = (int(device_count) - 1) * _RANK_BYTES
        _require_memory(f"{device_count} ranks", rank_bytes, get_available_memory(), "trainer.devices")


def validate_memory(config: ExperimentConfig) -> None:
    """Raise `UserError` if the simulators, an overlay's images or an update certainly exceed the memory."""
    worker_count = config.data.num_envs + min(config.evaluation.parallel or 1, config.evaluation.final_episodes)
    _require_memory(
        f"{worker_count} simulator processes",
        worker_count * (_GYMNASIUM_WORKER_BYTES if config.env.is_gymnasium else _SUITE_WORKER_BYTES),
        get_available_memory(),
        "data.num_envs or evaluation.parallel",
    )
    free_bytes = _get_allocatable_memory()
    if overlay := config.augment.get("overlay"):
        pool_bytes = overlay["pool_size"] * 3 * overlay["side"] ** 2
        _require_memory("the overlay's images", pool_bytes, free_bytes, "augment.overlay.pool_size or side")
    update_bytes = estimate_update_bytes(config)
    if update_bytes > free_bytes and config["trainer.accelerator"] != "cpu" and torch.cuda.is_available():
        free_bytes = torch.cuda.mem_get_info()[0]
    _require_memory("an update", update_bytes, free_bytes, _SIZE_SETTINGS)


@contextlib.contextmanager
def report_allocation_failure() -> Iterator[None]:
    """Convert a failed allocation, which the lower bounds of `validate_memory` do not exclude, to a `UserError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not re.search(
            "can't allocate memory|bad_alloc", str(error)
        ):
            raise
        cause = str(error).partition("\n")[0] or "MemoryError"
        raise UserError(f"out of memory; decrease data.replay_steps, {_SIZE_SETTINGS}. Cause: {cause}") from error
