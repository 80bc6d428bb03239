"""Algorithms and extensions from outside the package: selection, identity, validation and inspection."""

import sys
import types
from pathlib import Path

import pytest
import torch
import yaml

from lit_srm import load_config
from lit_srm.batch import Spaces
from lit_srm.cli.main import main
from lit_srm.config.inspection import TrustedCode
from lit_srm.config.layers import load_layered_config
from lit_srm.config.parser import parse_config
from lit_srm.config.stored_runs import match_stored_run
from lit_srm.errors import UserError
from lit_srm.methods import ALGORITHMS, EXTENSIONS
from lit_srm.runs.csv_io import read_rows
from lit_srm.runs.locate import get_default_directory, get_method_name
from lit_srm.runs.policy_file import load_policy
from lit_srm.testing.algorithms import check_algorithm, check_extension
from tests.support import TINY_RUN_ARGS, parse_settings, run_fit
from tests.toy_env import TOY_ARGUMENTS

SOURCE = """
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lit_srm.algorithms import register_algorithm, register_extension
from lit_srm.algorithms.base import Algorithm, AlgorithmSettings
from lit_srm.algorithms.drqv2 import DrQV2
from lit_srm.algorithms.extension import Extension, ExtensionSettings
from lit_srm.algorithms.phases import GradientPhase

Path("imported").touch()


@dataclass(frozen=True)
class CloningSettings(AlgorithmSettings):
    cloning_rate: float = 0.01


@register_algorithm("cloning")
class Cloning(Algorithm):
    settings_class = CloningSettings

    def build_phases(self):
        return [GradientPhase("cloning", self.compute_loss, list(self.policy.parameters()), self.settings.cloning_rate)]

    def compute_loss(self, views):
        return (self.actor.compute_mode(self.encoder(views.weak.obs)) - views.weak.action).square().mean()


class Variant(DrQV2):
    pass


@dataclass(frozen=True)
class DecaySettings(ExtensionSettings):
    weight: float = 1.0


@register_extension("decay")
class Decay(Extension):
    settings_class = DecaySettings

    def setup(self):
        self.scale = nn.Parameter(torch.ones(2))

    def extend_phases(self, phases):
        return [*phases, GradientPhase(self.phase_name, self.compute_loss, [self.scale], 0.1)]

    def compute_loss(self, views):
        return self.settings.weight * self.scale.square().sum()
"""
SELECTOR_ARGS = ["--algo=methods_module.Variant", "--extensions=curl+methods_module.Decay"]


@pytest.fixture(autouse=True)
def user_module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for registry in (ALGORITHMS, EXTENSIONS):
        monkeypatch.setattr(registry, "registered", {})
    Path("methods_module.py").write_text(SOURCE)
    yield
    for name in ("methods_module", "notebook"):
        sys.modules.pop(name, None)


def run_notebook(source):
    """Execute `source` in a module without a file, like a notebook's `__main__`."""
    sys.modules["notebook"] = module = types.ModuleType("notebook")
    exec(source, vars(module))
    return module


def test_class_paths_train_and_policy_loads_without_their_code():
    run = run_fit("run", *SELECTOR_ARGS, "--extension.Decay.weight=3", *TOY_ARGUMENTS, "--frames=25")
    assert get_method_name(run.read_config()) == "methods_module.Variant+curl+methods_module.Decay"
    assert run.read_config()["model"]["learning_rate"] == parse_settings("--algo=drqv2").model.learning_rate
    row = read_rows(run.metrics_path)[-1]
    assert all(float(row[column]) > 0 for column in ("decay_loss", "curl_loss", "noise_std"))
    assert torch.load(run.checkpoint_path)["state_dict"]["algorithm.extensions.Decay.scale"].lt(1).all()
    Path("methods_module.py").unlink()
    del sys.modules["methods_module"]
    assert load_policy(run.policy_path).actor_name == "deterministic"


@pytest.mark.slow
def test_registered_algorithm_without_critic_trains():
    run = run_fit("run", "--plugin=methods_module.py", "--algo=cloning", "--model.cloning_rate=0.1", *TINY_RUN_ARGS)
    assert float(read_rows(run.metrics_path)[-1]["cloning_loss"]) > 0
    assert main(["evaluate", "run", "--episodes=3"]) == 0


@pytest.mark.parametrize(
    "arguments", [["--algo=methods_module.Cloning"], ["--plugin=methods_module.py", "--extensions=decay"]]
)
def test_edited_file_changes_digest(arguments):
    digest = parse_settings(*arguments)["own_code"]
    assert digest
    Path("methods_module.py").write_text(SOURCE.replace(".square()", ".abs()"))
    assert parse_settings(*arguments)["own_code"] != digest


@pytest.mark.parametrize(("selector", "name"), [("algo", "Cloning"), ("extensions", "Decay"), ("algo", "cloning")])
def test_edited_notebook_class_changes_digest(selector, name):
    digests = []
    for source in (SOURCE, SOURCE, SOURCE.replace(".square()", ".abs()")):
        component = getattr(run_notebook(source), name, name)
        digests.append(load_config(**{selector: component})["own_code"])
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize(
    "selection",
    [
        {"algo": "methods_module.Cloning", "model": {"cloning_rate": 0.5}},
        {"extensions": "methods_module.Decay", "extension": {"Decay": {"weight": 2}}},
        {"plugin": "methods_module.py", "extensions": "curl+decay", "extension": {"decay": {"weight": 2}}},
    ],
)
def test_inspection_finds_stored_run_without_importing_file_named_code(selection):
    def inspect_config(values):
        Path("inspected.yaml").write_text(yaml.safe_dump(values))
        config = parse_config(load_layered_config(["-c", "inspected.yaml"], TrustedCode([])))
        return yaml.safe_load(match_stored_run(config, config.to_yaml(), get_default_directory(config)))

    Path("config.yaml").write_text(yaml.safe_dump(selection))
    config = parse_settings("-c", "config.yaml")
    get_default_directory(config).mkdir(parents=True)
    (get_default_directory(config) / "config.yaml").write_text(config.to_yaml())
    Path("imported").unlink()
    sys.modules.pop("methods_module", None)
    ALGORITHMS.registered.clear()
    EXTENSIONS.registered.clear()

    assert inspect_config(selection) == config.values
    assert inspect_config({key: value for key, value in selection.items() if isinstance(value, str)}) != config.values
    assert not Path("imported").exists()


@pytest.mark.slow
def test_inspection_commands_import_only_code_in_flags(capsys):
    Path("study.yaml").write_text("algo: methods_module.Variant\nextensions: methods_module.Decay\n")
    assert main(["sweep", "study.yaml", "--dry-run", *TINY_RUN_ARGS]) == 0
    assert "methods_module.Decay, methods_module.Variant" in capsys.readouterr().err
    assert main(["preview", "-c", "study.yaml", "--aug=srm"]) == 2
    assert "--algo methods_module.Variant --extensions methods_module.Decay" in capsys.readouterr().err
    assert not Path("imported").exists()
    assert main(["sweep", "--dry-run", *SELECTOR_ARGS, *TINY_RUN_ARGS]) == 0
    assert Path("imported").exists()


@pytest.mark.slow
def test_sweep_names_runs_by_extensions_and_distributes_their_settings():
    arguments = ["--algo=drqv2", "--extensions=none,curl", "--extension.curl.aux_rate=0.5", "--jobs=1", "--out=runs"]
    assert main(["sweep", *arguments, *TINY_RUN_ARGS]) == 0
    configs = {path.parts[-3]: yaml.safe_load(path.read_text()) for path in Path("runs").rglob("seed0/config.yaml")}
    sections = {name: config.get("extension") for name, config in configs.items()}
    assert sections == {"drqv2": None, "drqv2+curl_extension.curl.aux_rate=0.5": {"curl": {"aux_rate": 0.5}}}
    assert main(["report", "runs", "--out=report"]) == 0
    assert {row["method"] for row in read_rows(Path("report/scores.csv"))} == {"drqv2", "drqv2+curl"}


@pytest.mark.parametrize(
    ("old", "new", "selector", "rule"),
    [
        ("Cloning(Algorithm)", "Cloning", "algo", "must be a subclass of lit_srm.algorithms.base.Algorithm"),
        ("def build_phases", "def list_phases", "algo", "must implement build_phases"),
        ("Cloning(Algorithm)", "Cloning(DrQV2)", "algo", "must be a subclass of .*DrQV2Settings"),
        ("@dataclass(frozen=True)\nclass Decay", "class Decay", "extensions", "must be decorated with @dataclass"),
        (".square().mean()", ".square()", "algo", "must be a scalar tensor"),
        ("views.weak.obs", "views.obs", "algo", "fails in a trial update: AttributeError"),
        ("self.phase_name", "'critic'", "extensions", "two phases are named 'critic'"),
        ("self.phase_name", "'Decay'", "extensions", "the name of phase 'Decay' must consist of a-z"),
        ("self.scale.square()", "self.scale.detach()", "extensions", "does not depend on its parameters"),
        ("[self.scale]", "[nn.Parameter(torch.ones(2))]", "extensions", "a checkpoint would not store it"),
    ],
)
def test_validation_names_violated_rule(old, new, selector, rule):
    notebook = run_notebook(SOURCE.replace(old, new))
    with pytest.raises(UserError, match=rule):
        load_config(**{selector: notebook.Cloning if selector == "algo" else notebook.Decay}).build_algorithm(
            Spaces(9, 16, 2)
        )


def test_extensions_need_q_learner():
    with pytest.raises(UserError, match="extensions need a subclass of QLearner"):
        load_config(algo=run_notebook(SOURCE).Cloning, extensions="curl")


@pytest.mark.parametrize(
    ("factor", "rule"),
    [
        ("np.random.rand()", "must depend only on the batch"),
        ("self.scale[0].item()", "must not read tensor values on the host"),
    ],
)
def test_contract_check_names_violated_rule(factor, rule):
    notebook = run_notebook(SOURCE.replace("self.settings.weight", factor))
    with pytest.raises(UserError, match=rule):
        check_extension(notebook.Decay, {"model.net.hidden": 8, "env.size": 16})


def test_algorithm_without_critic_passes_contract_checks():
    check_algorithm(run_notebook(SOURCE).Cloning, {"model.net.hidden": 8, "env.size": 16})
