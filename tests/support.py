"""Helpers and arguments that several test modules share."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import seed_everything

from lit_srm.batch import Batch, Spaces
from lit_srm.cli.main import main
from lit_srm.config.layers import load_layered_config
from lit_srm.config.parser import parse_config
from lit_srm.replay.buffer import ReplayBuffer
from lit_srm.runs.csv_io import read_rows
from lit_srm.runs.directory import RunDirectory
from lit_srm.training.collector import UpdateRequest
from lit_srm.training.module import AgentModule
from lit_srm.training.trainer import build_trainer
from tests.toy_env import TOY_ARGUMENTS

REPOSITORY_ROOT = Path(__file__).parents[1]
# Real dm_control training, in a few seconds: an episode is 20 agent steps.
TINY_RUN_ARGS = [
    "--task=cartpole-balance",
    "--frames=2500",
    "--env.action_repeat=50",
    "--env.size=28",
    "--model.net.filters=4",
    "--model.net.hidden=16",
    "--data.batch_size=4",
    "--data.warmup_steps=10",
    "--data.updates_per_step=1",
    "--evaluation.modes=train",
    "--evaluation.every=1000",
    "--evaluation.episodes=1",
    "--evaluation.final_episodes=2",
    "--evaluation.parallel=1",
    "--evaluation.background=false",
    "--evaluation.video=false",
]
# The schedule of `TINY_RUN_ARGS` on the NumPy environment, where an agent step is one frame.
TOY_RUN_ARGS = [*TOY_ARGUMENTS, "--frames=50", "--data.batch_size=4", "--data.warmup_steps=10", "--evaluation.every=20"]

# Lightning's flag turns 16-mixed into bf16 on a CPU; its plugin keeps float16 and the scaler.
PRECISIONS = {
    "32-true": [],
    "bf16-mixed": ["--trainer.precision=bf16-mixed"],
    "16-mixed": [
        "--trainer.plugins+={class_path: lightning.pytorch.plugins.MixedPrecision, "
        "init_args: {precision: 16-mixed, device: cpu}}"
    ],
}
FIT_COMMAND = [sys.executable, "-m", "lit_srm.cli", "fit"]
# These run the code of another algorithm with other settings.
VARIANT_ALGOS = ("sac", "rad", "soda-o", "svea-c", "mechanism-sac", "mechanism-rad", "pieg")


def mark_slow_if(is_slow, *values):
    return pytest.param(*values, marks=[pytest.mark.slow] if is_slow else [])


def get_shared_path(name):
    path = REPOSITORY_ROOT.parent / "shared" / name
    if not path.exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{path} is missing")
    return path


def load_parity_vectors(name):
    return {key: torch.from_numpy(value) for key, value in np.load(get_shared_path(f"parity/{name}.npz")).items()}


def run_fit(output_directory, *arguments):
    assert main(["fit", *arguments, f"--run={output_directory}"]) == 0
    return RunDirectory(Path(output_directory))


def read_run_state(run):
    """Return the results that must not depend on how often `run` was interrupted."""
    weights = torch.load(run.checkpoint_path, weights_only=True)["state_dict"]
    return {
        "weights": hashlib.sha256(b"".join(value.numpy().tobytes() for value in weights.values())).hexdigest(),
        "metrics": [row | {"seconds": None} for row in read_rows(run.metrics_path)],
        "episodes": run.episodes_path.read_text(),
        "scores": run.read_metadata()["scores"],
    }


def wait_until(condition, process=None):
    deadline = time.monotonic() + 90
    while not condition():
        assert process is None or process.poll() is None, f"the process exited with code {process.returncode}"
        assert time.monotonic() < deadline, "timeout"
        time.sleep(0.02)


def copy_fixture_run(version):
    """Copy the small PAD run with format `version` to the working directory."""
    return RunDirectory(
        shutil.copytree(REPOSITORY_ROOT / "tests" / "fixtures" / f"format{version}", Path(f"format{version}"))
    )


def parse_settings(*arguments):
    config = parse_config(load_layered_config(list(arguments)))
    seed_everything(config.seed, verbose=False)
    return config


def fit_batches(config, module, batches, **options):
    """Train `module` on `batches` with the Trainer that a real run uses."""
    trainer = build_trainer(config, **{"accelerator": "cpu"} | options)
    trainer.fit(module, batches)
    return trainer


def get_subprocess_environ():
    """Return the environment variables with which a subprocess can import `tests.toy_env` from any directory."""
    return os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}


def build_torchrun_command():
    """Return a torchrun command whose rendezvous uses a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    addresses = ["--local-addr=127.0.0.1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [sys.executable, "-m", "torch.distributed.run", *addresses]


def run_python(code, **environment):
    variables = {key: value for key, value in (os.environ | environment).items() if value is not None}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=variables)


def make_float_batch(count=6, height=24, width=24, device="cpu"):
    with torch.device(device):
        obs, next_obs = torch.rand(2, count, 9, height, width)
        return Batch(obs, torch.rand(count, 2), torch.rand(count, 1), torch.ones(count), torch.ones(count), next_obs)


def has_overlay(arguments):
    return any(term.name == "overlay" for term in load_layered_config(list(arguments)).strong_augmentation.iter_terms())


def get_offline_encoder_args(arguments):
    """Return the arguments with which PIE-G's encoder is small and needs no download, if `arguments` select it."""
    is_pieg = any("pieg" in argument for argument in arguments) and (
        load_layered_config(list(arguments)).loaded_encoder == "pieg"
    )
    return ["--encoder_args.weights=null", "--encoder_args.output_dim=8"] if is_pieg else []


def build_module_and_batches(arguments, device="cpu", updates=4):
    arguments = [*get_offline_encoder_args(arguments), *arguments]
    if has_overlay(arguments):
        arguments = [*arguments, "--augment.overlay.pictures=generated", "--augment.overlay.pool_size=1"]
    config = parse_settings(*arguments)
    spaces = Spaces(9, config.env.size, 2)
    algorithm = config.build_algorithm(spaces)
    replay = ReplayBuffer(20, algorithm.spaces, config.data.n_step, device)
    first_frame, *frames = np.random.randint(0, 256, (10, *replay.frames.shape[1:]), dtype=np.uint8)
    replay.start_episode(first_frame)
    for frame in frames:
        replay.add_transition(np.zeros(2), 1, False, frame)
    return (
        config,
        AgentModule(algorithm, config.speed),
        (algorithm.sample_batch(replay, 4, update) for update in range(updates)),
    )


def generate_requests(algorithm, n_step, count, device="cpu", priority_exponent=0):
    """Return `count` requests on a circular buffer that gains one transition before each."""
    spaces, generator = algorithm.spaces, np.random.default_rng(0)
    replay = ReplayBuffer(12, spaces, n_step, device, priority_exponent=priority_exponent)
    first_frame, *frames = generator.integers(0, 256, (count + 1, 3, spaces.size, spaces.size), dtype=np.uint8)
    replay.start_episode(first_frame)
    return _Requests(replay, frames, generator)


class _Requests:
    def __init__(self, replay, frames, generator):
        self.replay, self.frames, self.generator = replay, frames, generator

    def __len__(self):
        return len(self.frames)

    def __iter__(self):
        for frame in self.frames:
            self.replay.add_transition(self.generator.uniform(-1, 1, 2), self.generator.random(), False, frame)
            yield UpdateRequest(self.replay, 4)
