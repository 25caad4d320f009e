"""The training driver of `pretrain`, `finetune` and sweep trials."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from clozekit.batching.batch import Dataset
from clozekit.batching.contrastive import ContrastiveDataset
from clozekit.errors import ClozekitError
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.device import DeviceContext
from clozekit.pipelines.resume_validation import Settings, read_resume_settings, should_restart, write_resume_settings
from clozekit.reporting.event_log import EventLog
from clozekit.reporting.plateau import PlateauDetector
from clozekit.reporting.progress import show_training_progress
from clozekit.reporting.tracking.dispatcher import open_dispatcher
from clozekit.reporting.tracking.reporter import RunReporter
from clozekit.schemas.events import EvaluationEvent, EventHandler, ProgressEvent, ResumeEvent, TrainingEvent
from clozekit.schemas.manifest import MANIFEST_FILE, Manifest
from clozekit.schemas.options import DistillOptions, FinetuneOptions, PretrainOptions
from clozekit.storage.output_directory import (
    CHECKPOINTS_DIRECTORY,
    FOLDS_DIRECTORY,
    execute_run,
    has_training_progress,
    list_checkpoints,
)
from clozekit.training.checkpoints import CheckpointManager
from clozekit.training.config import TrainingConfig
from clozekit.training.contrastive import ContrastiveTrainer
from clozekit.training.distributed import ProcessGroup
from clozekit.training.loop import DivergenceError, EvaluationFunction, SelectionKey, Trainer
from clozekit.training.stored_settings import restore_training_config

TrainingCommandOptions = PretrainOptions | FinetuneOptions | DistillOptions


@dataclass(frozen=True)
class TrainingContext:
    """The devices and directories of one run."""

    options: TrainingCommandOptions
    device_context: DeviceContext
    process_group: ProcessGroup
    staging_directory: Path  # receives the trained model
    scratch_directory: Path  # contains the checkpoints, and persists if the run is interrupted
    reporter: RunReporter

    def __str__(self) -> str:
        world_size = self.process_group.world_size
        return f"{world_size} processes, each on {self.device_context}" if world_size > 1 else str(self.device_context)

    def pin_settings(self, settings: Settings) -> None:
        """Store the resolved `settings`, after validating them against those of the existing checkpoints and folds."""
        directory = self.scratch_directory
        stored = self.process_group.run_on_main_process(
            lambda: read_resume_settings(directory) if has_training_progress(directory) else {}
        )
        must_restart = should_restart(self.options, stored, settings)
        if self.process_group.is_main_process:
            for path in (directory / CHECKPOINTS_DIRECTORY, directory / FOLDS_DIRECTORY):
                if must_restart and path.exists():
                    shutil.rmtree(path)
            write_resume_settings(directory, settings)

    def start_reporting(self, resolved_options: Settings, config: TrainingConfig) -> None:
        if self.process_group.is_main_process:
            settings = {**resolved_options, **asdict(config), **asdict(self.device_context)}
            self.reporter.start_run(self.scratch_directory, has_training_progress(self.scratch_directory), settings)

    def restore_config(self, config: TrainingConfig) -> TrainingConfig:
        """Return the config of the latest checkpoint, or `config` if there is none."""
        return self.process_group.run_on_main_process(lambda: restore_training_config(config, self.scratch_directory))


class TrainingJob(NamedTuple):
    backend: TorchBackend
    dataset: Dataset
    config: TrainingConfig
    evaluate_model: EvaluationFunction
    resolved_options: Settings  # for trackers: the values that the model and the data determine, by option name
    selection_key: SelectionKey | None = None  # without it, the final weights are kept
    export_model: Callable[[Path], object] | None = None  # makes each checkpoint a model directory


def run_training(
    context: TrainingContext,
    job: TrainingJob,
    event_log: EventLog,
    consume_events: Callable[[Iterator[TrainingEvent]], object],
    should_stop: Callable[[EvaluationEvent], bool] = lambda _: False,
) -> list[EvaluationEvent]:
    """Train or resume `job`, and return all of its evaluations, including those restored from a checkpoint.

    `consume_events` must exhaust its iterator. `should_stop` is called with each evaluation, and can end the run early.
    """
    process_group = context.process_group
    checkpoints = CheckpointManager(context.scratch_directory, context.options, job.export_model)
    trainer_type = ContrastiveTrainer if isinstance(job.dataset, ContrastiveDataset) else Trainer
    trainer = trainer_type(
        job.backend, job.dataset, job.config, job.evaluate_model, job.selection_key, process_group, checkpoints
    )
    evaluations: list[EvaluationEvent] = []
    context.start_reporting(job.resolved_options, job.config)

    def iter_events() -> Iterator[TrainingEvent]:
        for event in event_log.record_events(trainer) if process_group.is_main_process else trainer:
            yield event
            if isinstance(event, ProgressEvent):
                continue
            for evaluation in event.evaluations if isinstance(event, ResumeEvent) else [event]:
                evaluations.append(evaluation)
                if should_stop(evaluation):
                    return

    with trainer.signal_handler.defer_signals():
        consume_events(iter_events())
    return evaluations


def run_training_with_progress(
    context: TrainingContext, job: TrainingJob, plateau_detector: PlateauDetector | None = None
) -> list[EvaluationEvent]:
    """Call `run_training` with a progress bar, and with the event log and training curves in `--out`."""
    options = context.options
    # A finished run in --out keeps its event log until the new run replaces it.
    log_directory = context.scratch_directory if (options.out / MANIFEST_FILE).exists() else options.out
    event_log = EventLog(log_directory, context.reporter)

    def show_events(events: Iterator[TrainingEvent]) -> None:
        try:
            show_training_progress(
                plateau_detector.monitor_events(events, event_log.entries) if plateau_detector else events
            )
        except DivergenceError as error:
            raise ClozekitError(f"{error} {_format_divergence_remedy(context, job)}") from None
        finally:
            event_log.write_curves()

    evaluations = run_training(context, job, event_log, show_events)
    if context.process_group.is_main_process:
        event_log.copy_files(context.staging_directory)
    return evaluations


def _format_divergence_remedy(context: TrainingContext, job: TrainingJob) -> str:
    checkpoints = list_checkpoints(context.scratch_directory)
    if not checkpoints:
        return "No checkpoint was saved. Decrease --lr, or increase --warmup."
    action = (
        "Continue from it with --model, a lower --lr and a new --out, or restart" if job.export_model else "Restart"
    )
    return f"The last valid checkpoint is {checkpoints[-1]}. {action} with a lower --lr and --overwrite."


def execute_distributed_run(
    options: TrainingCommandOptions,
    fingerprint: str,
    train: Callable[[TrainingContext], Manifest],
    inputs: Iterable[Path],
    on_event: EventHandler | None,
) -> dict[str, Any]:
    """Call `train` on every process. Only the main process locks `--out`, reports, and publishes its result."""
    device_context = DeviceContext.from_options(options)
    process_group = ProcessGroup.from_environment(device_context)

    def join_run(staging_directory: Path, scratch_directory: Path, main_fingerprint: str) -> Manifest:
        if not all(process_group.all_gather(scratch_directory.is_dir())):
            raise ClozekitError(f"Not every node can access {options.out}. Put --out on a shared file system.")
        if not all(process_group.all_gather(fingerprint == main_fingerprint)):
            raise ClozekitError("The nodes have different data or options. Run the same command on each.")
        directories = staging_directory, scratch_directory
        return train(TrainingContext(options, device_context, process_group, *directories, reporter))

    def start_run(staging_directory: Path, scratch_directory: Path) -> Manifest:
        manifest = join_run(*process_group.broadcast_object((staging_directory, scratch_directory, fingerprint)))
        splits = {name: value for name, value in manifest.result.items() if isinstance(value, dict)}
        metrics = {name: split.get("metrics", {}) for name, split in splits.items()}
        if "folds" in splits:
            metrics["folds"] = {name: splits["folds"][name] for name in ("mean", "low", "high")}
        reporter.finish_run(metrics, staging_directory)
        return manifest

    with open_dispatcher(options, options.out, on_event) as send_message:
        reporter = RunReporter(send_message, options, options.out.resolve().name)
        # The main process broadcasts the arguments of `join_run`, unless the run is finished, and then the result.
        if process_group.is_main_process:
            message = process_group.broadcast_object(execute_run(options, fingerprint, start_run, inputs))
        elif isinstance(message := process_group.broadcast_object(None), tuple):
            join_run(*message)
            message = process_group.broadcast_object(None)
    return dict(message)
