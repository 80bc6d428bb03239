"""Loads the trained agents of an analysis, and collects their observations."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from lit_srm.envs.dmc.modes import EvaluationMode, load_mode
from lit_srm.errors import UserError, require
from lit_srm.evaluation.rollouts import Episode, Evaluator
from lit_srm.nets.decoupled import DecoupledActor, DecoupledCritic
from lit_srm.nets.encoders.base import SpatialEncoder
from lit_srm.nets.heads import Critic, TwinCritic
from lit_srm.nets.policy import Policy, normalize_pixels
from lit_srm.reports.collect import walk_directories
from lit_srm.reports.method_labels import group_by_method_label
from lit_srm.runs.agents import load_agent
from lit_srm.runs.directory import RunDirectory
from lit_srm.runs.platforms import describe_simulator_mix, query_platform
from lit_srm.runs.policy_file import StoredAgent
from lit_srm.runs.records import build_record

_logger = logging.getLogger(__name__)

Sources = Path | str | Sequence[Path | str]
_MIN_EPISODE_COUNT = 2


@dataclass
class AnalyzedAgent:
    """A stored agent. Agents with the same `label` differ only in their seed."""

    label: str
    seed: int
    path: Path
    agent: StoredAgent

    @functools.cached_property
    def policy(self) -> Policy:
        return self.agent.build_policy()

    @functools.cached_property
    def critic(self) -> Critic | None:
        """DecQN's policy, or the checkpoint's `TwinCritic` if the checkpoint has these weights; otherwise None."""
        if isinstance(self.policy.actor, DecoupledActor):
            return DecoupledCritic(self.policy.actor)
        agent, run = load_agent(self.path)
        if not agent.get_weights_with_prefix("critic.") and run and run.checkpoint_path.exists():
            try:
                agent, _ = load_agent(run.checkpoint_path)
            except UserError as error:
                _logger.warning("Q-values are skipped: %s", error)
        if agent.digest != self.agent.digest or not agent.get_weights_with_prefix("critic."):
            return None
        critic = TwinCritic(self.policy.encoder.output_dim, self.policy.spaces.actions, self.policy.net_settings)
        try:
            critic.load_state_dict(agent.get_weights_with_prefix("critic."))
        except RuntimeError:
            _logger.warning("Q-values are skipped: the critic of %s is not a TwinCritic", self.path)
            return None
        return critic.eval()

    @functools.cached_property
    def training_mode(self) -> EvaluationMode:
        """The run's `env.mode`, on whose evaluation episodes the policy is analyzed."""
        settings = self.agent.env_settings
        try:
            return load_mode(settings.mode, settings)
        except UserError as error:
            raise UserError(f"{self.path} was trained on env.mode={settings.mode}: {error}") from None

    def get_encoder_stages(self) -> Sequence[nn.Module]:
        encoder = self.policy.encoder
        if not isinstance(encoder, SpatialEncoder):
            raise UserError(
                f"{self.path} has encoder {self.policy.encoder_spec.name}, but this analysis needs the feature maps "
                "of a SpatialEncoder, such as conv, impala or resnet18"
            )
        return encoder.get_stages()

    @property
    def id_columns(self) -> dict[str, Any]:
        return {"method": self.label, "task": self.agent.env_settings.task, "seed": self.seed, "run": self.path}


def _find_finished_runs(parent: Path) -> list[Path]:
    """Find runs at or below `parent` by their status, because a run stopped by a limit also has a policy file."""
    runs = [RunDirectory(path).find_result() for path, files in walk_directories([parent]) if "config.yaml" in files]
    require(bool(runs), f"there is no run below {parent}")
    finished = [run.path for run in runs if run.is_finished and run.policy_path.exists()]
    for run in (run for run in runs if run.path not in finished):
        _logger.warning(
            "%s is unfinished, so it is skipped; to analyze it, specify its checkpoint or policy file", run.path
        )
    return finished


def load_agents(sources: Sources) -> list[AnalyzedAgent]:
    """Load agents from run directories, checkpoints, policy files, and directories that contain runs."""
    if isinstance(sources, Path | str):
        sources = [sources]
    source_paths = [Path(source).expanduser() for source in sources]
    require(bool(source_paths), "sources must contain at least one trained run")
    paths: list[Path] = []
    for source in source_paths:
        paths += _find_finished_runs(source) if source.is_dir() else [source]
    require(bool(paths), f"there is no finished run in {', '.join(map(str, source_paths))}")
    # Deduplicate by weights. Runs sort last, so they replace standalone policy files, which have no critic.
    loaded = sorted(((path, *load_agent(path)) for path in paths), key=lambda entry: entry[2] is not None)
    agents = dict({agent.digest: (path, agent) for path, agent, _ in loaded}.values())
    records = [build_record(path, agent.settings, {}) for path, agent in agents.items()]
    has_multiple_tasks = len({record.task for record in records}) > 1
    for record in records:
        counters = agents[record.path].counters
        record.settings["frames"] = counters.frames if counters else None
        if has_multiple_tasks:
            record.method += f" on {record.task}"
    return [
        AnalyzedAgent(label, record.seed, record.path, agents[record.path])
        for label, group in sorted(group_by_method_label(records).items())
        for record in sorted(group, key=lambda record: record.seed)
    ]


def load_spatial_agents(sources: Sources) -> list[AnalyzedAgent]:
    """Call `load_agents`, and reject an encoder without feature maps before any agent is analyzed."""
    agents = load_agents(sources)
    for analyzed in agents:
        analyzed.get_encoder_stages()
    return agents


def iter_with_evaluators(agents: Iterable[AnalyzedAgent], name: str) -> Iterator[tuple[AnalyzedAgent, Evaluator]]:
    """Yield each agent with an evaluator, reused while the environment settings are equal, and show progress."""
    evaluator = None
    with contextlib.ExitStack() as stack:
        for analyzed in tqdm(agents, name, unit=" runs", leave=False, disable=None):
            if evaluator is None or evaluator.settings != analyzed.agent.env_settings:
                stack.close()
                evaluator = stack.enter_context(contextlib.closing(Evaluator(analyzed.agent.env_settings)))
            if mix := describe_simulator_mix(
                [*analyzed.agent.platforms, query_platform(evaluator.start_workers(1)[0])]
            ):
                _logger.warning("%s is trained and analyzed with mixed simulators: %s", analyzed.path, mix)
            yield analyzed, evaluator


def collect_policy_observations(analyzed: AnalyzedAgent, evaluator: Evaluator, sample_count: int) -> Tensor:
    """Return `sample_count` cropped observations in [0, 1], evenly spaced over episodes of the training mode."""
    require(sample_count > 1, f"samples must be at least 2, not {sample_count}")
    batch_size = max(_MIN_EPISODE_COUNT, math.ceil(sample_count / evaluator.settings.episode_steps))
    observations: list[np.ndarray] = []
    start = 0
    # Episodes that terminate early are shorter than `episode_steps`.
    while len(observations) < sample_count:
        episodes = [
            Episode(analyzed.training_mode, index, observations=[]) for index in range(start, start + batch_size)
        ]
        list(evaluator.run_episodes(analyzed.policy, episodes))
        observations += [observation for episode in episodes for observation in episode.observations or ()]
        start += batch_size
    indices = np.linspace(0, len(observations) - 1, sample_count).astype(int)
    samples = torch.from_numpy(np.stack([observations[index] for index in indices]))
    return normalize_pixels(analyzed.policy.window.crop_center(samples), torch.float32)
