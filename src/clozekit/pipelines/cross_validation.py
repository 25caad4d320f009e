"""K-fold cross-validation of a fine-tuning plan, for `--folds` in `finetune` and in each trial of `sweep`.

A fold's run has no dev split, and the fold is its test split. The fold therefore selects no epoch and no threshold.
"""

import gc
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from clozekit.data.folds import Fold, get_fold_indices, merge_folds
from clozekit.evaluation.fold_store import FoldPredictions, read_fold_predictions, write_fold_predictions
from clozekit.evaluation.leaderboard import Leaderboard
from clozekit.evaluation.result_store import OUT_OF_FOLD_SPLIT, EvaluatedRun, EvaluationResults, ModelResult, Trial
from clozekit.pipelines.finetuning import FinetuneJob, compute_objective
from clozekit.pipelines.finetuning_data import encode_data
from clozekit.pipelines.finetuning_plan import FinetunePlan, build_finetune_plan
from clozekit.pipelines.training_run import TrainingContext, run_training
from clozekit.reporting.event_log import EventLog
from clozekit.reporting.logging_config import suppress_logging
from clozekit.reporting.run_warnings import flag_constant_folds
from clozekit.schemas.events import TrainingEvent
from clozekit.schemas.options import FinetuneOptions
from clozekit.schemas.results import FoldScores
from clozekit.storage.output_directory import CHECKPOINTS_DIRECTORY, FOLDS_DIRECTORY, TENSORBOARD_FILE
from clozekit.tasks.base import EncodedRecord, Logits, Task
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.training.loop import DivergenceError

EventConsumer = Callable[[Iterator[TrainingEvent]], object]


class FoldResult(NamedTuple):
    predictions: FoldPredictions
    outputs: list[tuple[EncodedRecord, Logits]]  # one per holdout record
    report: MetricReport
    is_restored: bool  # whether an interrupted run had finished this fold


def iter_fold_results(
    context: TrainingContext, plan: FinetunePlan, consume_events: EventConsumer
) -> Iterator[FoldResult]:
    """Train and evaluate each fold, or restore its stored predictions. `plan` is that of the run on all rows."""
    task = plan.encoded_data.task
    context.reporter.is_parent = True
    context.start_reporting(plan.resolved_options, plan.training_config)
    for number, fold in enumerate(plan.data.folds, 1):
        directory = context.scratch_directory / FOLDS_DIRECTORY / f"fold-{number}"
        reporter = context.reporter.create_child(directory.name, {"fold": number})
        stored = context.process_group.run_on_main_process(partial(read_fold_predictions, directory))
        fold_context = replace(context, scratch_directory=directory, reporter=reporter)
        try:
            predictions = stored or _train_fold(fold_context, plan, fold, consume_events)
        except Exception as error:
            reporter.fail_run()
            if isinstance(error, DivergenceError):
                raise DivergenceError(f"Fold {number}: {error} Decrease --lr, or increase --warmup.") from None
            raise
        outputs = list(zip(task.encode_records(fold.holdout), predictions.logits, strict=True))
        report = task.compute_metrics(outputs)
        if not stored:
            gc.collect()  # the fold's network is in a reference cycle, and would otherwise remain in GPU memory
            if context.process_group.is_main_process:
                reporter.finish_run({"holdout": report.metrics}, directory)
                write_fold_predictions(predictions, directory)
                shutil.rmtree(directory / CHECKPOINTS_DIRECTORY, ignore_errors=True)
        yield FoldResult(predictions, outputs, report, is_restored=bool(stored))


def _train_fold(
    context: TrainingContext, plan: FinetunePlan, fold: Fold, consume_events: EventConsumer
) -> FoldPredictions:
    options = context.options
    assert isinstance(options, FinetuneOptions)
    data = plan.data._replace(splits={"train": fold.train, "test": fold.holdout}, folds=())
    with suppress_logging():  # the plan for all rows has logged the same messages
        # All folds use the task of all rows, so their logits have the same labels and windows.
        fold_plan = build_finetune_plan(
            options, plan.base_model, data, encode_data(options, data, plan.encoded_data.task)
        )._replace(feature_cache=plan.feature_cache)
    context.scratch_directory.mkdir(parents=True, exist_ok=True)
    job, event_log = FinetuneJob(context, fold_plan), EventLog(context.scratch_directory, context.reporter)
    trial = job.finish_training(run_training(context, job.training_job, event_log, consume_events))
    start_time = time.perf_counter()
    return FoldPredictions(job.compute_test_logits(), time.perf_counter() - start_time, trial.used)


def copy_fold_curves(scratch_directory: Path, destination: Path) -> None:
    """Copy each fold's TensorBoard file, if it has one, to its own subdirectory of `destination`."""
    for event_file in (scratch_directory / FOLDS_DIRECTORY).glob(f"*/{TENSORBOARD_FILE}"):
        (destination / event_file.parent.name).mkdir(parents=True)
        shutil.copy(event_file, destination / event_file.parent.name)


@dataclass
class CrossValidation:
    """Aggregates the results of a plan's folds. Only `mean_metrics` and `build_trial` accept unfinished folds."""

    plan: FinetunePlan
    fold_results: Sequence[FoldResult]

    @property
    def _task(self) -> Task:
        return self.plan.encoded_data.task

    @property
    def mean_metrics(self) -> dict[str, float]:
        """The mean of each metric over the folds that have it."""
        values = defaultdict(list)
        for result in self.fold_results:
            for name, value in result.report.metrics.items():
                values[name].append(value)
        return {name: fmean(values[name]) for name in values}

    def build_trial(self) -> Trial:
        metrics, settings = self.mean_metrics, self.fold_results[0].predictions.settings
        objective = compute_objective(self._task, metrics)
        return Trial(seed=self.plan.training_config.seed, used=settings, dev=metrics, value=objective)

    @cached_property
    def _outputs(self) -> list[tuple[EncodedRecord, Logits]]:
        return merge_folds(self.plan.data.folds, (result.outputs for result in self.fold_results))

    @cached_property
    def _pooled_report(self) -> MetricReport:
        if self._task.ranks_rows:  # the outputs of different folds' models cannot be ranked together
            return MetricReport(self.mean_metrics, {})
        return self._task.compute_metrics(self._outputs)

    @property
    def final_plan(self) -> FinetunePlan:
        """The plan of the run on all rows, with the pooled out-of-fold logits."""
        return self.plan._replace(out_of_fold_outputs=self._outputs)

    @cached_property
    def out_of_fold_run(self) -> EvaluatedRun:
        return EvaluatedRun(
            seed=self.plan.training_config.seed,
            metrics=self.mean_metrics,
            outcomes=merge_folds(
                self.plan.data.folds, (self._task.decode_outcomes(result.outputs) for result in self.fold_results)
            ),
            null_threshold=self._task.spec.null_threshold,
            flags=flag_constant_folds([result.report.constant_prediction for result in self.fold_results]),
            rows_per_second=len(self._outputs) / sum(result.predictions.seconds for result in self.fold_results),
            fold_indices=get_fold_indices(self.plan.data.folds),
        )

    def build_result(self) -> dict[str, Any]:
        """Return the keys that `--folds` adds to `schemas.results.FinetuneResult`."""
        task, report, run = self._task, self._pooled_report, self.out_of_fold_run
        records = [encoded.record for encoded, _ in self._outputs]
        entries = [ModelResult(name="", setup="", runs=[run])]
        (row,) = Leaderboard(
            "", EvaluationResults(spec=task.spec, split=OUT_OF_FOLD_SPLIT, rows=records, entries=entries)
        ).ranking
        scores = [result.report.metrics[task.main_metric] for result in self.fold_results]
        pooled_scores = {"rows": len(records), "metrics": report.metrics, **report.details}
        return {
            "folds": FoldScores(
                metric=task.main_metric, mean=fmean(scores), low=row.low, high=row.high, scores=scores, flags=run.flags
            ),
            "out_of_fold": pooled_scores | task.compute_reference_scores(records, records),
        }
