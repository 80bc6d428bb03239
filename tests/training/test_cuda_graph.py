"""Tests the GPU path on a CPU: captured updates equal eager ones, and losses compile without graph breaks."""

import copy
import functools
import math
import random

import numpy as np
import pytest
import torch
from lightning import Callback, seed_everything
from torch import nn

from lit_srm import catalog
from lit_srm.algorithms.phases import Views
from lit_srm.augment.spec import REGISTRY
from lit_srm.augment.srm import SRM
from lit_srm.config.schema import SpeedSettings
from lit_srm.host_calls import call_on_host
from lit_srm.nets.heads import TwinCritic
from lit_srm.nets.layers import apply_batched_mlps
from lit_srm.nets.settings import NetSettings
from lit_srm.training import cuda_graph
from lit_srm.training.graph_check import find_graph_mismatch
from tests.fake_graphs import install_fake_recorder
from tests.support import (
    PRECISIONS,
    VARIANT_ALGOS,
    build_module_and_batches,
    fit_batches,
    generate_requests,
    make_float_batch,
    mark_slow_if,
)

SMALL_MODEL_ARGS = ["--model.net.hidden=8", "--model.net.filters=4"]


@pytest.fixture
def segments(monkeypatch):
    return install_fake_recorder(monkeypatch)


def train_copy(config, module, sources, **speed):
    module = copy.deepcopy(module)
    module.speed = SpeedSettings(**speed)
    seed_everything(0, verbose=False)
    step_count = fit_batches(config, module, sources).global_step
    return step_count, module.pop_metrics(), module.state_dict()


def assert_replay_equals_eager(arguments, monkeypatch, get_sources=None, update_count=14):
    """Compare with a reference that takes the same code path, but never ends its warm-up."""
    config, module, _ = build_module_and_batches([*SMALL_MODEL_ARGS, *arguments])
    results = []
    for warmup_call_count in (1, math.inf):
        monkeypatch.setattr(cuda_graph, "WARMUP_CALL_COUNT", warmup_call_count)
        sources = (get_sources or generate_requests)(module.algorithm, config.data.n_step, update_count)
        results.append(train_copy(config, module, sources, graph=True))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("algo", "precision"),
    [
        *(mark_slow_if(algo in VARIANT_ALGOS, algo, "32-true") for algo in catalog.list_names("algo")),
        ("drq", "bf16-mixed"),
    ],
)
def test_graphed_updates_equal_eager_updates_while_buffer_grows(algo, precision, segments, monkeypatch):
    arguments = [f"--algo={algo}", "--aug=srm", "--model.target_period=2", *PRECISIONS[precision]]
    assert_replay_equals_eager(arguments, monkeypatch)
    # One graph for each combination of the target's period and SRM's apply flag.
    assert len(segments) == 4
    assert sum(segment.replay_count for segment in segments) == 14 - 2 * 4


@pytest.mark.parametrize(
    ("algo", "encoder"),
    [
        mark_slow_if(algo != ("drqv2" if encoder == "pieg" else "drq") or "frozen" in encoder, algo, encoder)
        for algo in ("drq", "drqv2", "madi")
        for encoder in [*catalog.list_names("encoder"), "resnet18 --encoder_args.frozen=true"]
        if encoder != "conv"
    ],
)
def test_graphed_updates_and_actions_equal_eager_ones_with_each_encoder(algo, encoder, segments, monkeypatch):
    arguments = [f"--algo={algo}", *f"--encoder={encoder}".split(), "--env.size=16", "--model.actor_period=2"]
    assert_replay_equals_eager(arguments, monkeypatch, update_count=8)
    assert [segment.replay_count for segment in segments] == [2, 2]

    monkeypatch.setattr(cuda_graph, "WARMUP_CALL_COUNT", 1)
    policy = build_module_and_batches([*SMALL_MODEL_ARGS, *arguments])[1].algorithm.policy
    explore = cuda_graph.GraphedExplorer(policy)
    for observations in np.random.randint(256, size=(4, 1, 9, 16, 16), dtype=np.uint8):
        torch.manual_seed(0)
        expected = policy.act(observations, explore=True)
        torch.manual_seed(0)
        assert (explore(observations)() == expected).all()
    assert segments[-1].replay_count == 2


def test_graph_samples_by_the_priorities_that_it_updates(segments, monkeypatch):
    get_sources = functools.partial(generate_requests, priority_exponent=1)
    assert_replay_equals_eager(["--algo=decqn"], monkeypatch, get_sources)
    assert [segment.replay_count for segment in segments] == [12]


def test_graph_accepts_batches_from_loader(segments, monkeypatch):
    def sample_batches(algorithm, n_step, count):
        torch.manual_seed(0)
        return iter(
            [algorithm.sample_batch(request.replay, 4, 0) for request in generate_requests(algorithm, n_step, count)]
        )

    assert_replay_equals_eager([], monkeypatch, sample_batches, update_count=8)
    assert [segment.replay_count for segment in segments] == [2] * 4


class StatefulDimming(nn.Module):
    """A graph that captured this would repeat one random value and one schedule value."""

    def __init__(self):
        super().__init__()
        self.generator, self.strength = np.random.default_rng(0), 0.0

    def before_update(self, update):
        self.strength = update / 20

    def forward(self, observations):
        return observations * (1 - self.strength * self.generator.random())


@pytest.mark.parametrize(
    ("algo", "aug"),
    [
        ("drq", "kornia.augmentation.RandomGaussianNoise"),
        *((algo, "dimming") for algo in ("svea-c", "soda-c", "pad", "sgqn")),
    ],
)
def test_third_party_augmentations_run_between_segments_in_every_update(algo, aug, segments, monkeypatch):
    monkeypatch.setitem(REGISTRY, "dimming", StatefulDimming)
    assert_replay_equals_eager([f"--algo={algo}", f"--aug={aug}"], monkeypatch, update_count=8)
    assert len(segments) > 2
    assert {segment.replay_count for segment in segments} == {2}


def test_graph_count_is_independent_of_phase_periods(segments, monkeypatch):
    assert_replay_equals_eager(["--model.actor_period=3", "--model.target_period=5"], monkeypatch, update_count=32)
    assert len(segments) == 4


class Scheduler(Callback):
    def __init__(self, set_value):
        self.set_value = set_value

    def on_train_batch_start(self, trainer, module, *_):
        if module.update_count >= 6:
            self.set_value(trainer, module, 1 / module.update_count)


@pytest.mark.parametrize(
    "set_value",
    [
        lambda trainer, _, value: trainer.optimizers[0].param_groups[0].update(lr=value / 100),
        lambda _, module, value: setattr(module.algorithm.augmentation, "weight", value),
    ],
    ids=["learning rate", "augmentation"],
)
def test_scheduled_value_disables_graphs_and_takes_effect(set_value, segments, monkeypatch, caplog):
    config, module, _ = build_module_and_batches(
        [*SMALL_MODEL_ARGS, "--aug=overlay", "--augment.overlay.refresh_every=100"]
    )
    states = []
    for warmup_call_count in (1, math.inf):
        monkeypatch.setattr(cuda_graph, "WARMUP_CALL_COUNT", warmup_call_count)
        module_copy = copy.deepcopy(module)
        module_copy.speed = SpeedSettings(graph=True)
        seed_everything(0, verbose=False)
        fit_batches(
            config, module_copy, generate_requests(module_copy.algorithm, 3, 9), callbacks=[Scheduler(set_value)]
        )
        states.append(module_copy.state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)
    assert [segment.replay_count for segment in segments] == [1, 1]
    assert "a callback has changed" in caplog.text


class HostNoise(nn.Module):
    def forward(self, features):
        return features * random.uniform(0, 5)


class ValueReader(nn.Module):
    def forward(self, features):
        return features / (1 + features.abs().max().item())


@pytest.mark.parametrize(
    ("layer", "reason"), [(nn.Identity, None), (HostNoise, "losses or actions differ"), (ValueReader, "read a value")]
)
def test_find_graph_mismatch_detects_uncapturable_code(layer, reason, segments):
    algorithm = build_module_and_batches([*SMALL_MODEL_ARGS, "--aug=conv"])[1].algorithm
    algorithm.critic.projection.append(layer())
    weights, rng_state = copy.deepcopy(algorithm.state_dict()), torch.get_rng_state()
    mismatch = find_graph_mismatch(algorithm, torch.device("cpu"))
    assert mismatch is None if reason is None else reason in mismatch
    torch.testing.assert_close((algorithm.state_dict(), torch.get_rng_state()), (weights, rng_state), atol=0, rtol=0)
    assert reason or min(segment.replay_count for segment in segments) > 0


def test_graphed_explorer_uses_new_observations_weights_and_noise(segments):
    policy = build_module_and_batches(["--algo=mechanism-dropout"])[1].algorithm.policy
    explore = cuda_graph.GraphedExplorer(policy)
    for seed in range(7):
        observations = np.random.randint(256, size=(1, 9, 48, 48), dtype=np.uint8)
        policy.actor.layers[-1].bias.data.add_(0.1)
        torch.manual_seed(seed)
        expected = policy.act(observations, explore=True)
        torch.manual_seed(seed)
        assert (explore(observations)() == expected).all()
    assert segments[0].replay_count == 3


def test_graph_warmup_and_capture_use_same_input_layout(segments):
    layouts = []

    def double_values():
        values = call_on_host(lambda: source)
        layouts.append((values.stride(), values.data_ptr()))
        return 2 * values

    graph = cuda_graph.GraphedFunction(double_values, cuda_graph.CudaRecorder())
    for source in torch.rand(6, 3, 6)[:, :, :2]:
        assert graph().equal(2 * source)
    assert layouts == [layouts[0]] * 4


@pytest.mark.parametrize("variant", ["paper", "circle"])
def test_srm_follows_host_apply_flag(variant):
    srm, batch, masked_count = SRM(p=0.3, variant=variant, inner=0.1, width=0.2), make_float_batch(2), 0
    random.seed(0)
    for _ in range(200):
        is_applied = srm.sample_apply_flag()
        assert srm.transition(batch).obs.equal(batch.obs) != is_applied
        masked_count += is_applied
    assert 45 <= masked_count <= 75


def test_critic_loss_skips_identical_view_with_same_gradient():
    _, module, _ = build_module_and_batches([*SMALL_MODEL_ARGS, "--aug=srm", "--model.recipe=averaged"])
    algorithm = module.algorithm.double()
    batch, results, row_counts = make_float_batch(4, 48, 48).map_observations(torch.Tensor.double), [], []
    batch.action, batch.rewards = batch.action.double(), batch.rewards.double()
    algorithm.encoder.register_forward_hook(lambda _, inputs, __: row_counts.append(len(inputs[0])))
    for strong in (batch, batch.map_observations(torch.clone)):
        torch.manual_seed(0)
        loss = algorithm.compute_critic_loss(Views(batch, batch, strong))
        results.append((loss, torch.autograd.grad(loss, list(algorithm.encoder.parameters()))))
    torch.testing.assert_close(*results, atol=1e-12, rtol=0)
    assert row_counts == [4, 4, 8, 8]


@pytest.mark.parametrize(
    "algo",
    [
        *("curl", "pad", "soda-o", "simgrl", "madi", "sada", "sgqn", "robust", "mechanism-conv1", "pieg"),
        *(f"drq --encoder={name}" for name in ("impala", "vit", "resnet18")),
        "sada --preset=dmcgb2",
        "decqn --preset=quick2",
    ],
)
@pytest.mark.slow
def test_losses_compile_once_without_graph_breaks(algo, monkeypatch):
    compiled, counts, compile_ = [], [], torch.compile

    def record_graph(graph, _):
        compiled.append(graph)
        return graph.forward

    def record_count(requests):
        for request in requests:
            counts.append(len(compiled))
            yield request

    torch.compiler.reset()
    monkeypatch.setattr("lit_srm.training.updater.COMPILED_VIEW_DEVICES", {"cpu"})
    monkeypatch.setattr(
        torch, "compile", lambda loss, **options: compile_(loss, **options, backend=record_graph, fullgraph=True)
    )
    config, module, _ = build_module_and_batches(
        [*f"--algo={algo}".split(), "--aug=srm", *SMALL_MODEL_ARGS, "--speed.compile=true"]
    )
    requests = generate_requests(module.algorithm, config.data.n_step, 8, "cpu", config.data.priority_exponent)
    fit_batches(config, module, record_count(requests))
    assert len(module._optimizers_by_phase) <= counts[4] == len(compiled), "a later update compiled again"


@pytest.mark.parametrize("hidden_norm", [False, True])
def test_batched_heads_equal_separate_ones(hidden_norm):
    heads = TwinCritic(5, 2, NetSettings(projection=3, hidden=6, hidden_norm=hidden_norm)).double().heads
    for parameter in heads.parameters():
        parameter.data.normal_()
    inputs = torch.randn(4, 5, dtype=torch.float64)
    results = [apply_batched_mlps(heads, inputs), torch.cat([head(inputs) for head in heads], 1)]
    torch.testing.assert_close(*[(q, torch.autograd.grad(q.square().sum(), list(heads.parameters()))) for q in results])
