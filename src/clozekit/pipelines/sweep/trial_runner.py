"""Runs the trials of a sweep, and caches the base model, tokenization and encoded data between them."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from clozekit.data.splits import sample_records
from clozekit.errors import ClozekitError, DiskError
from clozekit.evaluation.result_store import EvaluatedRun, StoredModel, Trial
from clozekit.inference.model_directory import ModelDirectory, open_model_directory
from clozekit.modeling.device import DeviceContext
from clozekit.pipelines.classifier_head import FeatureCache
from clozekit.pipelines.cross_validation import CrossValidation, FoldResult, iter_fold_results
from clozekit.pipelines.finetuning import FinetuneJob, compute_objective
from clozekit.pipelines.finetuning_data import EncodedData, FinetuneData, encode_data
from clozekit.pipelines.finetuning_plan import FinetunePlan, build_finetune_plan, build_training_task
from clozekit.pipelines.resume_validation import has_format_1_progress, write_resume_settings
from clozekit.pipelines.sweep.grid import TRAINING_ONLY_OPTIONS, GridPoint, build_trial_options
from clozekit.pipelines.sweep.halving import RUNG_FRACTIONS, HalvingPruner
from clozekit.pipelines.training_run import TrainingContext, run_training
from clozekit.reporting.event_log import EventLog
from clozekit.reporting.logging_config import suppress_logging
from clozekit.reporting.tracking.reporter import MessageSink, RunReporter
from clozekit.schemas.events import ProgressEvent, TrainingEvent
from clozekit.schemas.manifest import MANIFEST_FILE
from clozekit.schemas.option_groups import SegmentationOptions
from clozekit.schemas.options import FinetuneOptions, SweepOptions
from clozekit.storage.atomic_write import write_atomically
from clozekit.storage.fingerprint import compute_digest
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.output_directory import CHECKPOINTS_DIRECTORY, TRIAL_RESULT_FILE, write_manifest
from clozekit.tasks.diagnostics import Finding
from clozekit.tasks.registry import build_task, get_task_type, restore_format_1_variant
from clozekit.tokens.caching import CachingTokenizer
from clozekit.training.distributed import ProcessGroup
from clozekit.training.loop import DivergenceError


class TrialJob(NamedTuple):
    model: str
    point: GridPoint
    seed: int
    directory: Path
    previous_trials: tuple[Trial, ...] = ()  # the model's finished search trials; empty for a repeat
    is_repeat: bool = False  # whether the job repeats the best grid point with another seed
    min_objective_to_save: float | None = None  # the model is not saved if its objective is lower
    name: str = ""  # for trackers and `on_event`

    @property
    def model_directory(self) -> Path:
        return self.directory / "model"


class TrialResult(StoredModel):
    trial: Trial
    run: EvaluatedRun | None = None
    findings: tuple[Finding, ...] = ()


def read_trial_result(job: TrialJob) -> TrialResult | None:
    try:
        return TrialResult.model_validate_json((job.directory / TRIAL_RESULT_FILE).read_bytes())
    except (FileNotFoundError, ValueError):  # a power failure can truncate the file
        return None


def build_failed_trial(error: Exception, seed: int, point: GridPoint) -> Trial:
    message = str(error) if isinstance(error, ClozekitError) else repr(error)
    return Trial(seed=seed, status="failed", error=message, point=point)


@dataclass
class TrialRunner:
    options: SweepOptions
    data: FinetuneData
    device_overrides: dict[str, object]
    send_message: MessageSink

    def __post_init__(self) -> None:
        # The first three caches hold only their latest entry.
        self._base_model_cache: dict[str, ModelDirectory] = {}
        self._encoding_cache: dict[str, EncodedData] = {}
        self._feature_caches: dict[str, FeatureCache] = {}
        self._tokenizer_cache: dict[str, CachingTokenizer] = {}

    def __call__(self, job: TrialJob, on_progress: Callable[[float], object] = lambda progress: None) -> TrialResult:
        """Run `job` and store its result. `on_progress` receives the completed fraction of the trial."""
        reporter = None
        try:
            options = self._build_options(job)
            reporter = RunReporter(self.send_message, options, job.name, labels={"trial": job.name})
            base_model = self._open_base_model(options)  # outside `suppress_logging`, to log tokenizer warnings once
            with suppress_logging():
                result = self._run_trial(
                    job, options, self._build_plan(job, options, base_model), reporter, on_progress
                )
        except DiskError:
            raise
        except Exception as error:  # any failure of one model must not abort the trials of the others
            if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
                raise
            if reporter:
                reporter.fail_run()
            result = TrialResult(trial=build_failed_trial(error, job.seed, job.point))
            if not isinstance(error, DivergenceError):  # possibly transient, so a resumed sweep retries the trial
                return result
        with write_atomically(job.directory / TRIAL_RESULT_FILE) as file:
            file.write(result.model_dump_json())
        shutil.rmtree(job.directory / CHECKPOINTS_DIRECTORY, ignore_errors=True)
        return result

    def resolve_settings(self, job: TrialJob) -> dict[str, Any]:
        """Return the settings that `job` has under the current defaults, without training."""
        base_model = self._open_base_model(options := self._build_options(job))
        with suppress_logging():
            return _get_trial_settings(job, self._build_plan(job, options, base_model))

    def _run_trial(
        self,
        job: TrialJob,
        options: FinetuneOptions,
        plan: FinetunePlan,
        reporter: RunReporter,
        on_progress: Callable[[float], object],
    ) -> TrialResult:
        device_context = DeviceContext.from_options(options)
        context = TrainingContext(options, device_context, ProcessGroup(), job.model_directory, job.directory, reporter)
        shutil.rmtree(job.model_directory, ignore_errors=True)  # a killed attempt may have left a partial model
        job.model_directory.mkdir(parents=True)
        write_resume_settings(job.directory, _get_trial_settings(job, plan))
        pruner = HalvingPruner(job.previous_trials) if self.options.search == "halving" and not job.is_repeat else None
        rung_values: dict[int, float] = {}
        is_pruned = False

        def should_stop(progress: float, metrics: dict[str, float]) -> bool:
            nonlocal is_pruned
            for rung, fraction in enumerate(RUNG_FRACTIONS):
                if pruner and not is_pruned and rung not in rung_values and fraction <= progress < 1:
                    rung_values[rung] = compute_objective(plan.encoded_data.task, metrics)
                    is_pruned = pruner.should_stop(rung, rung_values[rung])
            return is_pruned

        def report_progress(events: Iterator[TrainingEvent]) -> None:
            for event in events:
                if isinstance(event, ProgressEvent):
                    on_progress((len(fold_results) + event.progress) / (len(plan.data.folds) + 1))

        def train_model(plan: FinetunePlan) -> tuple[FinetuneJob, Trial]:
            finetune_job = FinetuneJob(context, plan)
            evaluations = run_training(
                context,
                finetune_job.training_job,
                event_log,
                report_progress,
                lambda evaluation: not validation and should_stop(evaluation.progress, evaluation.metrics),
            )
            return finetune_job, finetune_job.finish_training(evaluations)

        event_log = EventLog(job.directory, reporter)
        fold_results: list[FoldResult] = []
        validation = CrossValidation(plan, fold_results) if plan.data.folds else None
        if validation:
            for fold_result in iter_fold_results(context, plan, report_progress):
                fold_results.append(fold_result)
                if should_stop(len(fold_results) / len(plan.data.folds), validation.mean_metrics):
                    break
            trial = validation.build_trial()
        else:
            finetune_job, trial = train_model(plan)
        trial.point, trial.rungs, trial.status = job.point, rung_values, "stopped" if is_pruned else "done"
        result = TrialResult(trial=trial, findings=tuple(plan.encoded_data.findings))
        is_best = all(trial.value >= previous.value for previous in job.previous_trials if previous.status == "done")
        is_above_minimum = job.min_objective_to_save is None or trial.value >= job.min_objective_to_save
        should_evaluate = not is_pruned and (is_best or job.is_repeat)  # no other trial is evaluated on the test split
        should_save = not is_pruned and (self.options.keep_weights or (is_best and is_above_minimum))
        final_metrics, has_test_split = {"dev": trial.dev}, "test" in plan.data.splits
        if validation and (should_save or (should_evaluate and has_test_split)):
            finetune_job, _ = train_model(validation.final_plan)
        if should_evaluate:
            result.run = (
                validation.out_of_fold_run if validation and not has_test_split else finetune_job.evaluate_final_model()
            )
            final_metrics |= {"test": result.run.metrics} if has_test_split else {}
        if should_save:
            event_log.write_curves()
            event_log.copy_files(job.model_directory)
            reporter.write_tensorboard(final_metrics, job.model_directory)
            manifest = finetune_job.save_model(validation.build_result() if validation else None)
            manifest.files = sorted({path.name for path in job.model_directory.iterdir()} - {MANIFEST_FILE})
            write_manifest(manifest, job.model_directory)
        reporter.finish_run(final_metrics, job.directory)
        return result

    def _build_options(self, job: TrialJob) -> FinetuneOptions:
        return build_trial_options(self.options, job.point, model=job.model, seed=job.seed, **self.device_overrides)

    def _build_plan(self, job: TrialJob, options: FinetuneOptions, base_model: ModelDirectory) -> FinetunePlan:
        uses_current_defaults = not any(map(has_format_1_progress, job.directory.parent.glob("*/")))
        train = sample_records(self.data.splits["train"], options.limit, self.options.seed)
        spec = get_task_type(options.task).apply_variant_options(self.data.spec, options)
        spec = spec if uses_current_defaults else restore_format_1_variant(spec)
        folds = [
            fold._replace(train=sample_records(fold.train, options.limit, self.options.seed))
            for fold in self.data.folds
        ]
        data = self.data._replace(spec=spec, splits=self.data.splits | {"train": train}, folds=folds)
        # All trials are ranked by the same metric, regardless of their class weights.
        options = options.model_copy(update={"metric": build_task(self.data.spec).main_metric})
        settings = options.model_dump(mode="json", exclude={*TRAINING_ONLY_OPTIONS, "train", "dev", "test"})
        key = compute_digest(settings, spec.variant)
        if key not in self._encoding_cache:
            self._encoding_cache.clear()  # before encoding, to limit peak memory
            self._encoding_cache[key] = encode_data(options, data, build_training_task(options, data, base_model))
        plan = build_finetune_plan(options, base_model, data, self._encoding_cache[key], uses_current_defaults)
        feature_key = compute_digest(key, options.seed, options.layers, options.precision)
        self._feature_caches = {feature_key: self._feature_caches.get(feature_key, {})}
        plan = plan._replace(feature_cache=self._feature_caches[feature_key])
        if self.options.search == "halving":
            return plan._replace(training_config=replace(plan.training_config, eval_shares=RUNG_FRACTIONS))
        return plan

    def _open_base_model(self, options: FinetuneOptions) -> ModelDirectory:
        key = compute_digest(options.model, options.model_dump(include=set(SegmentationOptions.model_fields)))
        if key not in self._base_model_cache:
            base_model = open_model_directory(resolve_model_path(options.model), None, options)
            tokenizer = base_model.tokenizer
            tokenizer_key = compute_digest(tokenizer.digest, tokenizer.special_tokens, tokenizer.uses_segments)
            caching_tokenizer = self._tokenizer_cache.setdefault(tokenizer_key, CachingTokenizer(tokenizer))
            self._base_model_cache = {key: replace(base_model, tokenizer=caching_tokenizer)}
        return self._base_model_cache[key]


def _get_trial_settings(job: TrialJob, plan: FinetunePlan) -> dict[str, Any]:
    settings = plan.task_settings | asdict(plan.training_config) | {"grid point": job.point}
    del settings["micro_batch_size"]  # does not affect the result, so it may change on resume
    return settings
