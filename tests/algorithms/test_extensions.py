"""Extensions on either learner, and with each other."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from lit_srm import catalog
from lit_srm.algorithms.adaptation import load_adapter_factory
from lit_srm.algorithms.phases import GradientPhase, TargetUpdatePhase
from lit_srm.algorithms.sac import SAC, SACSettings
from lit_srm.batch import Spaces
from lit_srm.errors import UserError
from lit_srm.nets.encoders.base import Encoder
from lit_srm.nets.encoders.registry import ENCODERS
from lit_srm.nets.encoders.spec import EncoderSpec
from lit_srm.nets.settings import NetSettings
from lit_srm.runs.policy_file import StoredAgent, get_policy_spec, read_policy_file
from lit_srm.testing.algorithms import check_algorithm, check_extension
from lit_srm.training.module import AgentModule
from tests.support import build_module_and_batches, fit_batches, generate_requests, has_overlay, parse_settings

EXTENSIONS = catalog.list_names("extension")
INCOMPATIBLE_WITH_ROBUST = ("composite", "madi", "pad", "sada", "sgqn", "soda")
SMALL_MODEL_ARGS = ["--model.net.hidden=8", "--model.net.filters=4"]


def train_algorithm(*arguments):
    """Return the algorithm after four updates, and the names of the weights that did not change."""
    config, module, batches = build_module_and_batches([*arguments, *SMALL_MODEL_ARGS])
    initial_state = {key: value.clone() for key, value in module.named_parameters() if "weight" in key}
    fit_batches(config, module, batches)
    assert all(parameter.isfinite().all() for parameter in module.parameters())
    return module.algorithm, [key for key, value in initial_state.items() if value.equal(module.get_parameter(key))]


def get_small_overrides(*arguments):
    overlay = {"augment.overlay.pool_size": 1} if has_overlay(arguments) else {}
    return {"model.net.hidden": 8, "model.net.filters": 4, **overlay}


@pytest.mark.parametrize(
    "algo",
    [
        pytest.param(name, marks=[] if name in ("drq", "drqv2", "decqn") else pytest.mark.slow)
        for name in catalog.list_names("algo")
    ],
)
def test_built_in_algorithm_passes_contract_checks(algo):
    check_algorithm(algo, get_small_overrides(f"--algo={algo}"))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXTENSIONS)
def test_built_in_extension_passes_contract_checks(name):
    check_extension(name, get_small_overrides(f"--extensions={name}"))


@pytest.mark.parametrize("extensions", ["pad+curl+soda+continuity", "sada+madi+sgqn+curl+pad", "robust+curl"])
@pytest.mark.parametrize("algo", ["drqv2", "decqn"])
def test_combined_extensions_train_every_network(algo, extensions):
    assert train_algorithm(f"--algo={algo}", f"--extensions={extensions}", "--aug=srm")[1] == []


@pytest.mark.slow
@pytest.mark.parametrize("pair", list(itertools.permutations(EXTENSIONS, 2)), ids="+".join)
@pytest.mark.parametrize("algo", ["drq", "drqv2", "decqn"])
def test_each_pair_trains_or_is_rejected_by_name(algo, pair):
    arguments = [f"--algo={algo}", f"--extensions={'+'.join(pair)}"]
    if "align" in pair:
        # The aligner's output weights start at 0, so its first step changes no other layer.
        arguments.append("--extension.align.aux_period=1")
    if "robust" in pair and (others := set(pair).intersection(INCOMPATIBLE_WITH_ROBUST)):
        with pytest.raises(UserError, match=f"{others.pop()} cannot be combined with robust"):
            parse_settings(*arguments)
    elif set(pair) == {"composite", "sada"}:
        with pytest.raises(UserError, match=f"{pair[1]} cannot be combined with {pair[0]}"):
            parse_settings(*arguments)
    else:
        assert train_algorithm(*arguments)[1] == []


@pytest.mark.parametrize(
    ("algo", "equivalent"),
    [("curl", ["--algo=rad", "--extensions=curl"]), ("sgqn", ["--algo=drq", "--extensions=sgqn"])],
)
def test_added_extension_trains_like_included_one(algo, equivalent):
    states = []
    for arguments in ([f"--algo={algo}"], equivalent):
        states.append(train_algorithm(*arguments)[0].state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_curl_steps_before_any_other_phase_changes_its_cached_anchors():
    algorithm = build_module_and_batches(["--algo=pad", "--extensions=soda+curl", *SMALL_MODEL_ARGS])[1].algorithm
    names = [phase.name for phase in algorithm.prepare_phases() if isinstance(phase, GradientPhase)]
    assert names == ["critic", "actor", "alpha", "curl", "aux", "soda"]


@pytest.mark.parametrize(
    ("arguments", "algo_aug", "critic_views"),
    [
        (["--algo=drq", "--preset=paper"], "overlay", ("weak",)),
        (["--algo=svea-c"], "conv", ("weak", "strong")),
    ],
)
def test_default_augmentation_applies_only_without_algo_aug(arguments, algo_aug, critic_views):
    config, module, _ = build_module_and_batches([*arguments, "--extensions=soda", *SMALL_MODEL_ARGS])
    assert (config["algo_aug"], module.algorithm.loss_views.critic) == (algo_aug, critic_views)


def test_simulator_masks_replace_extras_too():
    arguments = ["--extensions=curl+robust", "--extension.robust.mask_source=simulator", *SMALL_MODEL_ARGS]
    _, module, batches = build_module_and_batches(arguments)
    batch = next(batches)
    positives = module.algorithm.build_views(batch).weak.extras["positive"]
    torch.testing.assert_close(positives, batch.extras["positive"][:, 3::4] / 255)


def test_added_pad_adapts_from_policy_file():
    config, module, _ = build_module_and_batches(
        ["--algo=drqv2", "--extensions=pad", "--extension.pad.aux_rate=0.1", *SMALL_MODEL_ARGS]
    )
    algorithm, observations = module.algorithm, np.random.randint(0, 256, (3, 1, 9, 48, 48), dtype=np.uint8)
    StoredAgent(algorithm.state_dict(), get_policy_spec(algorithm.policy), config.to_yaml(), None).save_policy(
        Path("policy")
    )
    agent, actions = read_policy_file("policy"), []
    for factory in (
        algorithm.get_adapter_factory(),
        load_adapter_factory(agent.build_policy(), agent.weights, agent.settings),
    ):
        torch.manual_seed(0)
        actions.append(list(map(factory(), observations)))
    assert np.array_equal(*actions)
    assert not np.array_equal(actions[0][-1], algorithm.policy.act(observations[-1]))


class NormalizedEncoder(Encoder):
    """Has running statistics, no feature map and no ReLU."""

    def __init__(self, observation_spec, is_frozen=False):
        super().__init__(observation_spec)
        self.output_dim = 4
        self.layers = nn.Sequential(nn.Conv2d(9, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.AdaptiveMaxPool2d(1))
        self.requires_grad_(not is_frozen)

    def forward(self, observations):
        return self.layers(observations).flatten(1)


@pytest.fixture
def build_with_encoder(monkeypatch):
    monkeypatch.setitem(ENCODERS.registered, "normalized", NormalizedEncoder)

    def build_algorithm(config, **arguments):
        return config.method.build_algorithm(Spaces(9, 24, 2), None, EncoderSpec("normalized", arguments))

    return build_algorithm


@pytest.mark.parametrize(
    ("name", "is_frozen", "requirement"),
    [
        ("pad", False, "a SpatialEncoder"),
        ("continuity", False, "a SpatialEncoder"),
        ("sgqn", False, "nn.ReLU modules"),
        ("soda", True, "a trainable encoder"),
    ],
)
def test_unsupported_encoder_is_rejected_by_name(name, is_frozen, requirement, build_with_encoder):
    with pytest.raises(UserError, match=f"{name} does not support encoder normalized: it needs {requirement}"):
        build_with_encoder(parse_settings(f"--extensions={name}"), is_frozen=is_frozen)


@pytest.mark.parametrize("algo", ["curl", "drqv2"])
def test_frozen_encoder_stays_unchanged_while_heads_train(algo, build_with_encoder):
    config = parse_settings(f"--algo={algo}", *SMALL_MODEL_ARGS)
    algorithm = build_with_encoder(config, is_frozen=True)
    initial_state = {key: value.clone() for key, value in algorithm.policy.state_dict().items()}
    fit_batches(config, AgentModule(algorithm), generate_requests(algorithm, 3, 4))
    changed = {key for key, value in algorithm.policy.state_dict().items() if not value.equal(initial_state[key])}
    assert {key.partition(".")[0] for key in changed} == {"actor"}


def test_target_update_copies_buffers_and_averages_parameters(build_with_encoder):
    algorithm = build_with_encoder(parse_settings("--model.target_encoder_rate=0.25", *SMALL_MODEL_ARGS))
    online, target = algorithm.encoder.layers[1], algorithm.target_encoder.layers[1]
    online.running_mean.fill_(3)
    online.bias.data.fill_(4)
    for phase in algorithm.prepare_phases():
        if isinstance(phase, TargetUpdatePhase):
            phase.update_targets()
    assert (target.running_mean.tolist(), target.bias.tolist()) == ([3] * 4, [1] * 4)


def test_max_gradient_norm_applies_to_every_gradient_phase():
    algorithm = build_module_and_batches(["--algo=curl", "--model.max_gradient_norm=0.5", *SMALL_MODEL_ARGS])[
        1
    ].algorithm
    phases = [phase for phase in algorithm.prepare_phases() if isinstance(phase, GradientPhase)]
    assert [phase.max_gradient_norm for phase in phases] == [0.5] * 4
    default_algorithm = SAC(Spaces(9, 24, 2), SACSettings(NetSettings(layers=1, hidden=8)))
    assert default_algorithm.prepare_phases()[0].max_gradient_norm is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--algo=curl", "--extensions=curl"], "extensions repeats curl: algo curl already includes it"),
        (["--extensions=pad+pad"], "extensions repeats pad"),
        (["--extensions=curl+"], "extensions must be names joined by"),
        (["--extensions=crul"], "unknown extension 'crul'; nearest: curl"),
        (["--algo=madi", "--extensions=robust"], "madi cannot be combined with robust"),
        (["--algo=sada", "--extensions=composite"], "composite cannot be combined with sada"),
        (["--extensions=soda", "--extension.soda.aux_batch=1"], "extension.soda.aux_batch must be at least 2"),
        (["--algo=soda-c", "--model.aux_batch=1"], "model.aux_batch must be at least 2"),
        (["--algo=curl", "--extension.curl.aux_rate=1"], "that algo includes are under model"),
        (["--algo=drqv2", "--model.initial_temperature=1"], "unknown setting 'model.initial_temperature'"),
        (["--model.max_gradient_norm=0"], "model.max_gradient_norm must be above 0"),
    ],
)
def test_invalid_selection_names_cause(arguments, message):
    with pytest.raises(UserError, match=message):
        parse_settings(*arguments)
