"""Starts, resumes or extends the run that a config describes."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import yaml
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from lit_srm import distributed
from lit_srm.algorithms.base import Algorithm
from lit_srm.analysis.preview import build_algorithm_panels, save_preview
from lit_srm.config.experiment import ExperimentConfig
from lit_srm.config.stored_runs import record_code_digest, resolve_config, resolve_training_mode
from lit_srm.envs.training_mode import list_evaluation_modes
from lit_srm.errors import StoppedBySignal
from lit_srm.evaluation.stored import evaluate
from lit_srm.native import configure_malloc
from lit_srm.nets.encoders.base import initialize_pretrained_encoders
from lit_srm.nets.encoders.registry import is_built_in_encoder
from lit_srm.nets.policy import normalize_pixels
from lit_srm.replay.memory import require_disk_space
from lit_srm.runs.directory import RunDirectory, flatten_config
from lit_srm.runs.locate import get_default_directory, resolve_run_directory
from lit_srm.runs.score_marks import mark_trained_scores
from lit_srm.signals import StopSignalHandler
from lit_srm.training import launch, summary
from lit_srm.training.assembly import build_datamodule, build_module, build_run_callbacks
from lit_srm.training.callbacks.progress import FrameProgressBar
from lit_srm.training.datamodule import OnlineDataModule
from lit_srm.training.lightning_internals import disable_signal_handlers
from lit_srm.training.module import AgentModule
from lit_srm.training.speed import get_stored_settings, select_settings
from lit_srm.training.trainer import build_trainer

_PREVIEW_SAMPLE_COUNT = 6


def run_training(config: ExperimentConfig, user_callbacks: Sequence[Callback] = ()) -> RunDirectory:
    """Return the run once it is finished or stopped. Invalid settings are rejected before its directory is created."""
    # A Trainer needs the run's directory, and the ranks can't agree on one until a Trainer has started them.
    launch_trainer = build_trainer(config, logger=False, callbacks=[], enable_checkpointing=False)
    launch.launch_processes(launch_trainer)
    stored_config = _match_stored_config(resolve_training_mode(config))
    run = distributed.run_on_rank_zero(lambda: _locate_run(stored_config))
    distributed.run_on_rank_zero(lambda: record_code_digest(config, run))
    if distributed.run_on_rank_zero(lambda: run.is_complete_for(stored_config.to_yaml())):
        distributed.run_on_rank_zero(lambda: _report_finished_run(run, config))
        return run
    device = launch_trainer.strategy.root_device
    config = _select_background(stored_config, device, bool(user_callbacks))
    distributed.run_on_rank_zero(lambda: config.method.validate_env(config.env, run.checkpoint_path.exists()))
    configure_malloc()
    core_count, thread_count = torch.get_num_threads(), config["threads"]
    torch.set_num_threads(max(1, core_count - 1) if thread_count == -1 else thread_count or core_count)
    with contextlib.closing(build_datamodule(config)) as datamodule:
        algorithm = build_module(config, datamodule.env_spec).algorithm
        config = _select_speed(config, algorithm, run, device)
        module = AgentModule(algorithm, config.speed, config)
        if not run.checkpoint_path.exists():
            # Unusable weights are reported before the run's directory exists.
            distributed.run_on_all_ranks(lambda: initialize_pretrained_encoders(module))
        replay_bytes = datamodule.validate_capacity(device)
        if config.checkpoint.every is not None:
            distributed.run_on_rank_zero(
                lambda: require_disk_space(replay_bytes * distributed.get_world_size(), run.replay_directory)
            )
        return _run_experiment(config, module, datamodule, user_callbacks)


def _match_stored_config(config: ExperimentConfig) -> ExperimentConfig:
    """Return `config` with the user code digest under which a run from an earlier release was stored."""
    return replace(config, values=config.values | {"own_code": yaml.safe_load(resolve_config(config))["own_code"]})


def _locate_run(config: ExperimentConfig) -> RunDirectory:
    requested_directory = Path(config["run"]).expanduser() if config["run"] else None
    return resolve_run_directory(config.to_yaml(), requested_directory, get_default_directory(config))


def _select_speed(
    config: ExperimentConfig, algorithm: Algorithm, run: RunDirectory, device: torch.device
) -> ExperimentConfig:
    stored_settings = distributed.run_on_rank_zero(
        lambda: get_stored_settings(dict(flatten_config(run.read_config()))) if run.config_path.exists() else {}
    )
    return config.fill_unset(stored_settings or select_settings(config, algorithm, device))


def _select_background(config: ExperimentConfig, device: torch.device, has_callbacks: bool) -> ExperimentConfig:
    if not is_built_in_encoder(config.encoder.name):
        # Another process would import the user's file as it is then, and cannot import a notebook's class.
        return replace(config, evaluation=replace(config.evaluation, background=False))
    if config.evaluation.background is not None:
        return config
    has_spare_capacity = device.type == "cuda" or (config["threads"] == -1 and torch.get_num_threads() > 1)
    is_background = has_spare_capacity and not (has_callbacks or config["trainer.callbacks"])
    return replace(config, evaluation=replace(config.evaluation, background=is_background))


def _run_experiment(
    config: ExperimentConfig, module: AgentModule, datamodule: OnlineDataModule, user_callbacks: Sequence[Callback]
) -> RunDirectory:
    with contextlib.ExitStack() as stack:
        signal_handler, is_locked = StopSignalHandler(), False
        # Another process may lock an empty directory first.
        while not is_locked:
            run = distributed.run_on_rank_zero(lambda: _locate_run(config))
            writer, evaluation, checkpointer = build_run_callbacks(config, run, signal_handler)
            is_locked = distributed.run_on_rank_zero(functools.partial(writer.acquire_lock, config.to_yaml()))
        stack.callback(writer.release_lock)
        stack.enter_context(signal_handler)
        checkpoint_path = checkpointer.find_resumable_checkpoint()
        trainer = build_trainer(
            config,
            run.path,
            # The user's callbacks see the newest metrics, and have run when a checkpoint is saved.
            first_callbacks=[writer, evaluation],
            last_callbacks=[*user_callbacks, checkpointer],
            progress_bar=FrameProgressBar(evaluation),
            extra_loggers=_build_wandb_loggers(config, run, module, datamodule),
        )
        disable_signal_handlers(trainer)
        _run_trainer(trainer, module, datamodule, checkpoint_path)
    if distributed.is_rank_zero():
        print(summary.format_result_summary(run))
    return run


def _run_trainer(trainer: Trainer, module: AgentModule, datamodule: OnlineDataModule, checkpoint: Path | None) -> None:
    try:
        trainer.fit(module, datamodule=datamodule, ckpt_path=checkpoint, weights_only=True)
    except SystemExit:
        # Lightning converts a KeyboardInterrupt to SystemExit.
        raise KeyboardInterrupt from None
    except StoppedBySignal:
        # Lightning kills rank 0, which is still reporting the stop, as soon as a rank that it started fails.
        if not launch.is_lightning_subprocess(trainer):
            raise


def _build_wandb_loggers(
    config: ExperimentConfig, run: RunDirectory, module: AgentModule, datamodule: OnlineDataModule
) -> list[Logger]:
    if config["wandb"] not in ("online", "offline"):
        return []
    # Imported late: wandb takes a second to load.
    from lit_srm.training.wandb_logger import FaultTolerantWandbLogger

    def write_preview(path: Path) -> None:
        algorithm, replay = module.algorithm.cpu(), datamodule.collector.replay
        observations = replay.gather_observations(replay.sample_indices(_PREVIEW_SAMPLE_COUNT), algorithm.window)
        with distributed.disable_collectives():
            columns = build_algorithm_panels(algorithm, normalize_pixels(observations.cpu(), torch.float32))
        # A single row is the unmodified frames.
        if len(columns[0]) > 1:
            save_preview(columns, "", path)

    return [FaultTolerantWandbLogger(run, config["wandb"], write_preview)]


def _report_finished_run(run: RunDirectory, config: ExperimentConfig) -> None:
    """Evaluate any missing modes and print the scores. Evaluation settings are not part of a run's identity."""
    if not config.checkpoint.keep_replay:
        run.delete_replay()
    settings, metadata = config.evaluation, run.read_metadata()
    mode_names = list_evaluation_modes(config.env, settings.modes)
    if not run.has_scores(mode_names, settings.final_episodes):
        with distributed.disable_collectives():
            result = evaluate(run.path, mode_names, settings.final_episodes, workers=settings.parallel)
        run.update_metadata(
            scores=metadata["scores"] | mark_trained_scores(result.scores, config.env.mode),
            cannot_apply=metadata.get("cannot_apply", {}) | result.unsupported_modes,
        )
    print("This run is already finished. To repeat it, set `run` to a new directory.")
    print(summary.format_result_summary(run))
