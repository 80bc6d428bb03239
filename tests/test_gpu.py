"""GPU tests, run by `make gpu-check`. LIT_SRM_CHECK_DEVICE=cpu runs those that also work on a CPU."""

import contextlib
import copy
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import seed_everything

from lit_srm import catalog
from lit_srm.augment.srm import SRM
from lit_srm.config.schema import SpeedSettings
from lit_srm.envs.dmc.egl import query_egl_cuda_indices, set_render_device
from lit_srm.envs.settings import EnvSettings
from lit_srm.envs.subprocess_env import SubprocessEnv
from lit_srm.nets.encoders.base import ObservationSpec
from lit_srm.nets.encoders.conv import ConvEncoder
from lit_srm.nets.settings import NetSettings
from lit_srm.runs.directory import RunDirectory
from lit_srm.training.cuda_graph import GraphedExplorer
from tests.support import (
    FIT_COMMAND,
    REPOSITORY_ROOT,
    TINY_RUN_ARGS,
    build_module_and_batches,
    build_torchrun_command,
    fit_batches,
    generate_requests,
    read_run_state,
    run_fit,
)

DEVICE = os.environ.get("LIT_SRM_CHECK_DEVICE", "cuda")
DEVICE_RUN_ARGS = [*TINY_RUN_ARGS, "--aug=srm", f"--trainer.accelerator={DEVICE}"]
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="no GPU")]
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@needs_gpu
def test_compiled_graphs_equal_eager_updates(monkeypatch, caplog):
    """The start-up check of a `paper` run does not compile. This test is first, since it takes longest."""
    monkeypatch.setattr("torch._inductor.config.fallback_random", True)
    monkeypatch.setattr("lit_srm.nets.encoders.conv._MIN_BLOCK_BATCH_SIZE", 1)
    sizes = ["--model.net.layers=3", "--model.net.filters=4", "--model.net.hidden=32"]
    periods = ["--model.actor_period=1", "--model.target_period=1"]
    config, module, _ = build_module_and_batches(["--preset=paper", "--aug=srm", *sizes, *periods])
    compiled, eager = (train_in_float64(config, module, graph=flag, compile=flag) for flag in (True, False))
    assert "without compilation" not in caplog.text
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_every_algorithm_and_augmentation_updates(precision):
    """Graphs are off: four updates would replay none, and each pair's start-up check would add 80 updates."""
    pairs = [(algo, "srm") for algo in catalog.list_names("algo")] + [("drq", aug) for aug in catalog.list_names("aug")]
    for algo, aug in [*pairs, ("drq", "kornia.augmentation.RandomGrayscale")]:
        config, module, batches = build_module_and_batches(
            [f"--algo={algo}", f"--aug={aug}", f"--trainer.precision={precision}", "--speed.graph=false"], DEVICE
        )
        fit_batches(config, module, batches, accelerator=DEVICE)
        assert np.isfinite(list(module.pop_metrics().values())).all(), (algo, aug)


def test_updates_match_cpu_updates(monkeypatch):
    monkeypatch.setattr(torch, "randn_like", lambda like: torch.full_like(like, 0.3))
    config, module, batches = build_module_and_batches(["--algo=curl"])
    module, batches = module.double(), list(batches)
    module_copy = copy.deepcopy(module)
    fit_batches(config, module, iter(batches))
    fit_batches(config, module_copy, iter(batches), accelerator=DEVICE)
    torch.testing.assert_close(module_copy.state_dict(), module.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_srm_is_exact_under_autocast(dtype):
    srm, observations = SRM(p=1, inner=0.1, width=0.1), torch.rand(8, 9, 84, 84)
    with torch.autocast(DEVICE, dtype):
        masked = srm(observations.to(DEVICE))
    torch.testing.assert_close(masked.cpu(), srm(observations), atol=1e-4, rtol=0)


@needs_gpu
def test_egl_renders_on_each_training_gpu():
    assert set(range(torch.cuda.device_count())) <= set(query_egl_cuda_indices())
    set_render_device(torch.cuda.device_count() - 1)
    with contextlib.closing(SubprocessEnv(EnvSettings("walker-walk"))) as env:
        assert "NVIDIA" in env.get_gl_renderer()


def train_in_float64(config, module, replay_device="cuda", **speed):
    module = copy.deepcopy(module).double()
    module.speed = SpeedSettings(**speed, tf32=False)
    seed_everything(0, verbose=False)
    requests = generate_requests(module.algorithm, config.data.n_step, 40, replay_device, config.data.priority_exponent)
    assert fit_batches(config, module, requests, accelerator="cuda").global_step == 40
    assert module.speed.graph == speed["graph"], "the start-up check disabled the graphs"
    return module


@needs_gpu
@pytest.mark.parametrize(
    ("algo", "aug"),
    [
        *((algo, "srm") for algo in catalog.list_names("algo")),
        *(("svea-c", aug) for aug in catalog.list_names("aug") if aug not in ("conv", "srm")),
        ("drq", "kornia.augmentation.RandomGrayscale"),
        ("soda-c", "kornia.augmentation.RandomGrayscale"),
    ],
)
def test_graphs_equal_eager_updates_while_buffer_grows(algo, aug):
    config, module, _ = build_module_and_batches([f"--algo={algo}", f"--aug={aug}", "--model.net.hidden=32"])
    graphed, eager = (train_in_float64(config, module, graph=graph) for graph in (True, False))
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-6, rtol=0)


@needs_gpu
@pytest.mark.parametrize("replay_device", ["cuda", "cpu"])
def test_graphs_equal_eager_updates_with_prioritized_replay(replay_device):
    config, module, _ = build_module_and_batches(["--preset=quick2", "--model.net.hidden=32"])
    graphed, eager = (train_in_float64(config, module, replay_device, graph=graph) for graph in (True, False))
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-6, rtol=0)


@needs_gpu
@pytest.mark.parametrize("encoder", catalog.list_names("encoder"))
def test_graphs_equal_eager_updates_with_every_encoder(encoder):
    config, module, _ = build_module_and_batches([f"--encoder={encoder}", "--aug=srm", "--model.net.hidden=32"])
    graphed, eager = (train_in_float64(config, module, graph=graph) for graph in (True, False))
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict(), atol=1e-6, rtol=0)


@needs_gpu
def test_graphed_acting_equals_eager_acting():
    policy = build_module_and_batches([])[1].algorithm.policy.cuda()
    explore = GraphedExplorer(policy)
    for seed in range(8):
        observations = np.random.randint(256, size=(1, 9, 48, 48), dtype=np.uint8)
        torch.manual_seed(seed)
        expected = policy.act(observations, explore=True)
        torch.manual_seed(seed)
        np.testing.assert_allclose(explore(observations)(), expected, atol=1e-6)


@needs_gpu
def test_compiled_encoder_equals_eager_encoder():
    encoder, observations = (
        ConvEncoder(ObservationSpec(3, 3, 84, 84), NetSettings(conv_init="orthogonal")).cuda(),
        torch.rand(16, 9, 84, 84).cuda(),
    )
    reference = copy.deepcopy(encoder).double()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        outputs = torch.compile(encoder)(observations), reference(observations.double())
        for features in outputs:
            features.square().sum().backward()
    pairs = [outputs, *((a.grad, b.grad) for a, b in zip(encoder.parameters(), reference.parameters(), strict=True))]
    assert max((actual - expected).norm() / expected.norm() for actual, expected in pairs) < 1e-3


@needs_gpu
def test_two_ranks_keep_their_graphs_and_stay_identical():
    """Both use one GPU, which gloo allows and NCCL does not."""
    command = [*build_torchrun_command(), "--nproc-per-node=2", "-m", "tests.training.graphed_ranks", "cuda"]
    assert subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True, timeout=200).split() == ["drq", "soda-c"]


@needs_gpu
def test_default_run_selects_graphs_and_keeps_them_on_resume():
    run_fit("run", *DEVICE_RUN_ARGS, "--trainer.max_steps=25")
    config = run_fit("run", *DEVICE_RUN_ARGS).read_config()
    assert config["speed"] == {"compile": False, "graph": True, "tf32": True}
    assert (config["trainer"]["precision"], config["trainer"]["benchmark"]) == (None, True)


def test_resume_restores_device_rng_state():
    arguments = [*DEVICE_RUN_ARGS, "--algo=pad", "--trainer.precision=16-mixed"]
    uninterrupted = run_fit("uninterrupted", *arguments)
    run_fit("resumed", *arguments, "--trainer.max_steps=25")
    states = [
        torch.load(run.checkpoint_path, weights_only=True) for run in (uninterrupted, run_fit("resumed", *arguments))
    ]
    assert [state["global_step"] for state in states] == [50, 50]
    first, second = (state["ranks"][0]["generators"][DEVICE] for state in states)
    assert first.equal(second)


def test_gpu_run_resumes_and_evaluates_without_gpu():
    run_fit("run", *TINY_RUN_ARGS, "--aug=srm", "--trainer.max_steps=25")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "LIT_SRM_RENDER_GPU": "99"}
    subprocess.run([*FIT_COMMAND, *TINY_RUN_ARGS, "--aug=srm", "--run=run"], env=environment, check=True)
    assert len(read_run_state(RunDirectory(Path("run")))["metrics"]) == 3


@pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_devices_keep_their_graphs_and_resume():
    command = [*FIT_COMMAND, *DEVICE_RUN_ARGS, "--algo=soda-c", "--trainer.devices=2", "--run=run"]
    for limit in (["--trainer.max_steps=25"], []):
        result = subprocess.run([*command, *limit], capture_output=True, text=True, timeout=100)
        assert result.returncode == 0, result.stderr
        assert "without a CUDA graph" not in result.stderr
    run = RunDirectory(Path("run"))
    assert (run.is_finished, run.read_config()["speed"]["graph"]) == (True, DEVICE == "cuda")
