"""`clozekit finetune`"""

import logging
from dataclasses import asdict
from typing import Any

from clozekit.evaluation.result_store import EvaluationResults, ModelResult, shorten_paths, write_results
from clozekit.pipelines.cross_validation import CrossValidation, copy_fold_curves, iter_fold_results
from clozekit.pipelines.finetuning import FinetuneJob
from clozekit.pipelines.finetuning_data import (
    EncodedData,
    FinetuneData,
    encode_data,
    open_base_model,
    read_finetune_data,
)
from clozekit.pipelines.finetuning_plan import FinetunePlan, build_finetune_plan, build_training_task, should_fit_head
from clozekit.pipelines.resume_validation import has_format_1_progress
from clozekit.pipelines.training_run import TrainingContext, execute_distributed_run, run_training_with_progress
from clozekit.reporting.progress import show_training_progress
from clozekit.reporting.run_warnings import log_findings
from clozekit.schemas.events import EventHandler
from clozekit.schemas.manifest import Manifest
from clozekit.schemas.option_groups import TrainingOptions
from clozekit.schemas.options import FinetuneOptions
from clozekit.storage.fingerprint import compute_file_digests, compute_fingerprint
from clozekit.storage.model_files import list_dense_weight_files, list_weight_files
from clozekit.storage.output_directory import TENSORBOARD_DIRECTORY
from clozekit.tasks.base import Task
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tasks.registry import restore_format_1_variant

log = logging.getLogger(__name__)

_TRAINING_FIELDS = {name: field for name, field in TrainingOptions.model_fields.items() if name != "micro_batch_size"}


def finetune(options: FinetuneOptions, on_event: EventHandler | None = None) -> dict[str, Any]:
    # A score of the initial head would not show the effect of a training option, so those require a dev split.
    has_default_training = all(getattr(options, name) == field.default for name, field in _TRAINING_FIELDS.items())
    data, base_model = read_finetune_data(options, may_omit_dev=has_default_training), open_base_model(options)
    task = build_training_task(options, data, base_model)
    dense_paths = list_dense_weight_files(base_model.path) if task.head == EMBEDDING_HEAD else []
    weight_digests = compute_file_digests([*list_weight_files(base_model.path), *dense_paths])
    records = [*data.splits["train"], *data.splits.get("dev", ())]
    texts = (text for record in records for text in record.texts)
    model_contents = [base_model.config.settings, base_model.tokenizer.compute_digest(texts), weight_digests]
    linker_digest = task.linker and task.linker.spec.digest
    # Equal for runs that differ only in their seed, which `compare` groups.
    setup_fingerprint = compute_fingerprint(
        options.model_copy(update={"seed": 0}), data.serialize_train_and_dev(), model_contents, linker_digest
    )

    def train_model(context: TrainingContext) -> Manifest:
        uses_current_defaults = not context.process_group.run_on_main_process(
            lambda: has_format_1_progress(context.scratch_directory)
        )
        if not uses_current_defaults:
            stored_data = data._replace(spec=restore_format_1_variant(data.spec))
            return train_on_data(context, stored_data, build_training_task(options, stored_data, base_model), False)
        fits_head = should_fit_head(options, base_model, task)
        return train_on_data(context, data.without_dev() if fits_head else data, task, True)

    def train_on_data(
        context: TrainingContext, data: FinetuneData, task: Task, uses_current_defaults: bool
    ) -> Manifest:
        encoded_data = encode_data(options, data, task)
        spec, findings = encoded_data.task.spec, encoded_data.findings
        log_findings(findings)
        plan = build_finetune_plan(options, base_model, data, encoded_data, uses_current_defaults)
        context.pin_settings(plan.task_settings | (_get_fold_settings(plan) if data.folds else {}))
        validation = _cross_validate(context, plan) if data.folds else None
        job = FinetuneJob(context, validation.final_plan if validation else plan)
        column_summary = ", ".join(f"{role} from {name!r}" for role, name in data.columns.items())
        log.info(
            f"Fine-tuning on {context}{column_summary and f', with {column_summary}'}.\n"
            f"{_describe_data(encoded_data)}; {job.training_job.config}."
        )
        if data.estimates_dev:
            log.info(
                "With so few rows, all are trained on. The dev scores are an estimate: the out-of-fold scores of the "
                "linear head that training starts from. --folds 5 or --test measures the fine-tuned model."
            )
        trial = job.finish_training(run_training_with_progress(context, job.training_job))
        runs = [job.evaluate_final_model()] if data.evaluation_split or data.estimates_dev else []
        if not context.process_group.is_main_process:
            return Manifest(kind="model")
        if validation:
            trial, runs = validation.build_trial(), runs or [validation.out_of_fold_run]
            copy_fold_curves(context.scratch_directory, context.staging_directory / TENSORBOARD_DIRECTORY)
        if split := data.reported_split:
            (name,) = shorten_paths([options.model])
            result = ModelResult(
                name=name, setup=setup_fingerprint, winner=trial, trials=[trial], runs=runs, findings=findings
            )
            results = EvaluationResults(spec=spec, split=split, rows=data.reported_rows, entries=[result])
            write_results(results, context.staging_directory)
        return job.save_model(validation.build_result() if validation else None)

    fingerprint = compute_fingerprint(options, data.serialize_splits(), model_contents, linker_digest)
    return execute_distributed_run(options, fingerprint, train_model, [base_model.path], on_event)


def _get_fold_settings(plan: FinetunePlan) -> dict[str, Any]:
    """Return the training settings to pin, since a finished fold has no checkpoint that stores them."""
    return {name: value for name, value in asdict(plan.training_config).items() if name != "micro_batch_size"}


def _cross_validate(context: TrainingContext, plan: FinetunePlan) -> CrossValidation:
    fold_count, metric, results = len(plan.data.folds), plan.encoded_data.task.main_metric, []
    log.info(f"Cross-validating with {fold_count} folds on {context}. The saved model is then trained on all rows.")
    for number, result in enumerate(iter_fold_results(context, plan, show_training_progress), 1):
        results.append(result)
        score, suffix = result.report.metrics[metric], " (completed earlier)" if result.is_restored else ""
        log.info(f"fold {number}/{fold_count}:  {metric} {score:z.4f} on {len(result.outputs):,} rows{suffix}")
    return CrossValidation(plan, results)


def _describe_data(encoded_data: EncodedData) -> str:
    task = encoded_data.task
    label_summary = f"{len(task.known_labels)} labels; " if task.known_labels else ""
    row_summary = ", ".join(f"{len(records):,} {name}" for name, records in encoded_data.splits.items())
    return f"{label_summary}{row_summary} rows; length {task.spec.max_length}"
