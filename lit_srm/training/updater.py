"""Runs the phases of one update: eagerly, compiled, or as CUDA graphs."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch._functorch import config as aot_autograd_config

from lit_srm import distributed
from lit_srm.algorithms.base import Algorithm
from lit_srm.algorithms.phases import GradientPhase, Phase, Views
from lit_srm.augment.compose import collect_hooks
from lit_srm.batch import Batch
from lit_srm.config.schema import SpeedSettings
from lit_srm.errors import UserError
from lit_srm.host_calls import call_on_host
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.replay.memory import raise_if_shared_gpu_is_full
from lit_srm.training.collector import UpdateRequest
from lit_srm.training.cuda_graph import GraphCache, run_concurrently

# On a CPU, compiled sampling gathers single pixels, and is ten times slower than copying rows.
COMPILED_VIEW_DEVICES = {"cuda"}
_logger = logging.getLogger(__name__)


@contextlib.contextmanager
def _allow_tf32() -> Iterator[None]:
    """Enable TF32 within the context only, so that acting has the same precision in training as in `evaluate`."""
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


class _Compiler:
    """Applies `torch.compile`. It needs a C compiler and Triton, so after one failure all functions run eagerly."""

    def __init__(self) -> None:
        self._has_failed = False

    def compile_function[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        compiled_function = torch.compile(function, dynamic=False)

        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            if self._has_failed:
                return function(*args, **kwargs)
            try:
                # Backward passes run outside autocast. Compiling them with the forward pass raises their errors here.
                with aot_autograd_config.patch(backward_pass_autocast="off", force_non_lazy_backward_lowering=True):
                    return compiled_function(*args, **kwargs)
            # Generated code raises AssertionError for unexpected strides, and Triton has its own exception classes.
            except Exception as error:
                raise_if_shared_gpu_is_full(error)
                self._has_failed = True
                # An error of the function itself is raised again here.
                result = function(*args, **kwargs)
                if distributed.is_rank_zero():
                    _logger.warning("updates run without compilation: %s", str(error).strip().partition("\n")[0])
                return result

        return call_function

    def compile_phase(self, phase: Phase) -> Phase:
        if not isinstance(phase, GradientPhase):
            return phase
        branches = {name: self.compile_function(branch) for name, branch in phase.branches.items()}
        return replace(phase, loss_function=self.compile_function(phase.loss_function), branches=branches)


class Updater:
    """Samples a batch, builds its views, and runs the phases that are due.

    Args:
        step_optimizer: Differentiates a phase's loss, and steps that phase's optimizer.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        speed: SpeedSettings,
        device: torch.device,
        step_optimizer: Callable[[GradientPhase, Tensor], None],
    ) -> None:
        self.algorithm, self.speed, self.device, self._step_optimizer = algorithm, speed, device, step_optimizer
        self.phases = algorithm.prepare_phases()
        self._sample_views: Callable[[ReplayBuffer, int, int], Views] = self._sample_and_build_views
        if speed.compile:
            compiler = _Compiler()
            self.phases = list(map(compiler.compile_phase, self.phases))
            if algorithm.compiles_views and device.type in COMPILED_VIEW_DEVICES:
                self._sample_views = compiler.compile_function(self._sample_and_build_views)
        # On a CPU, reading a random value from the batch's device costs nothing.
        uses_host_flags = speed.graph or device.type == "cuda"
        self._apply_flag_samplers = collect_hooks("sample_apply_flag", algorithm) if uses_host_flags else []
        # Updates in which the same phases are due run the same code, and are identified by the first one's index.
        self._first_indices: dict[tuple[bool, ...], int] = {}
        self._graphs = GraphCache[dict[str, Tensor]]()

    def disable_graphs(self) -> None:
        """Run later updates eagerly.

        The graphs are kept. Destroying one frees its stream's cuBLAS workspace, which the policy's graph still uses
        (pytorch/pytorch#193402).
        """
        self.speed = replace(self.speed, graph=False)

    def run_update(self, source: UpdateRequest | Batch, update_index: int) -> dict[str, Tensor]:
        """Return the detached loss of each gradient phase that was due. On a GPU, the kernels may still be running."""
        self._source = source
        are_due = tuple(update_index % phase.period == 0 for phase in self.phases)
        first_index = self._first_indices.setdefault(are_due, update_index)
        collect_steps = source.collect_overlapped_steps if isinstance(source, UpdateRequest) else lambda: None
        apply_flags = [sample_flag() for sample_flag in self._apply_flag_samplers]
        with _allow_tf32() if self.speed.tf32 else contextlib.nullcontext():
            if not self.speed.graph:
                return self._run_phases(first_index, collect_steps)
            losses = self._graphs.run((first_index, *apply_flags), lambda: self._run_phases(first_index, lambda: None))
        collect_steps()
        return {name: loss.clone() for name, loss in losses.items()}

    def _run_phases(self, update_index: int, on_first_loss: Callable[[], None]) -> dict[str, Tensor]:
        views = self._build_views(update_index)
        losses: dict[str, Tensor] = {}
        for phase in (phase for phase in self.phases if update_index % phase.period == 0):
            if isinstance(phase, GradientPhase):
                loss = self._compute_loss(phase, views)
                if not losses:
                    on_first_loss()
                self._step_optimizer(phase, loss)
                losses[phase.name] = loss.detach()
            else:
                phase.update_targets()
        self._update_priorities(views)
        return losses

    def _update_priorities(self, views: Views) -> None:
        if isinstance(self._source, Batch) or (priorities := self._source.replay.priorities) is None:
            return
        indices, td_errors = views.sampled.indices, self.algorithm.compute_td_errors(views)
        if indices is None:
            raise UserError("data.priority_exponent needs Batch.indices, which the algorithm's sample_batch omits")
        if priorities.values.device == self.device:
            priorities.record_errors(indices, td_errors)
        else:
            call_on_host(lambda: priorities.record_errors(indices, td_errors))

    def _build_views(self, update_index: int) -> Views:
        source = self._source
        if isinstance(source, UpdateRequest) and source.replay.frames.device == self.device:
            return self._sample_views(source.replay, source.batch_size, update_index)
        return self.algorithm.build_views(Batch(**call_on_host(lambda: vars(self._fetch_batch(update_index)))))

    def _sample_and_build_views(self, replay: ReplayBuffer, batch_size: int, update_index: int) -> Views:
        return self.algorithm.build_views(self.algorithm.sample_batch(replay, batch_size, update_index))

    def _fetch_batch(self, update_index: int) -> Batch:
        """Return the batch that the loader yielded, or one from a replay buffer in host memory."""
        if isinstance(source := self._source, Batch):
            return source
        return move_data_to_device(
            self.algorithm.sample_batch(source.replay, source.batch_size, update_index), self.device
        )

    def _compute_loss(self, phase: GradientPhase, views: Views) -> Tensor:
        if phase.branches and self.speed.graph and self.device.type == "cuda":
            results = run_concurrently([functools.partial(branch, views) for branch in phase.branches.values()])
            views.cache.update(zip(phase.branches, results, strict=True))
        return phase.loss_function(views)
