"""`clozekit distill`"""

import logging
from dataclasses import replace
from typing import Any

from clozekit.errors import ClozekitError
from clozekit.evaluation.result_store import EvaluationResults, ModelResult, shorten_paths, write_results
from clozekit.inference.loading import load_model
from clozekit.inference.model import LoadedModel
from clozekit.inference.model_directory import ModelDirectory, open_model_directory
from clozekit.pipelines.distillation.comparison import ComparedModel, compare_models, flag_score_loss
from clozekit.pipelines.distillation.job import build_distillation_job
from clozekit.pipelines.distillation.student import plan_derived_student, plan_pretrained_student
from clozekit.pipelines.distillation.transfer_set import TransferEncoder, read_unlabeled_records
from clozekit.pipelines.finetuning_data import FinetuneData, read_finetune_data
from clozekit.pipelines.leakage import drop_tokenized_duplicates
from clozekit.pipelines.training_run import TrainingContext, execute_distributed_run, run_training_with_progress
from clozekit.reporting.model_card import write_model_card
from clozekit.schemas.events import EventHandler
from clozekit.schemas.manifest import Manifest
from clozekit.schemas.option_groups import DeviceOptions, InferenceOptions
from clozekit.schemas.options import DistillOptions, FinetuneOptions
from clozekit.schemas.record_serialization import serialize_record
from clozekit.storage.fingerprint import compute_file_digests, compute_fingerprint
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.model_files import list_model_files, list_sentence_transformers_files

log = logging.getLogger(__name__)


def distill(options: DistillOptions, on_event: EventHandler | None = None) -> dict[str, Any]:
    teacher_directory = open_model_directory(resolve_model_path(options.teacher))
    teacher = _load_teacher(options, teacher_directory)
    finetune_options = _convert_options(options, teacher)
    data = read_finetune_data(finetune_options, model=teacher)
    train = [row._replace(distractors=()) for row in drop_tokenized_duplicates(data.splits, teacher.tokenizer)]
    data = data._replace(splits=data.splits | {"train": train})
    dev, unlabeled = data.splits["dev"], read_unlabeled_records(options, teacher, data)
    teacher = replace(teacher, task=teacher.task.with_metric(options.metric, dev))
    task = teacher.task.prepare_training(finetune_options, train, dev)
    if options.student:
        student = plan_pretrained_student(options.student, teacher, task)
    else:
        student = plan_derived_student(options, teacher_directory, task, train)
    if options.prune_vocabulary:
        student = student.with_pruned_vocabulary(teacher, [*train, *unlabeled])
    encoder = TransferEncoder.from_tasks(teacher.task, student.task, train)
    _log_dev_overlap(options, teacher, data)
    sources = [teacher_directory.path, student.source.path]
    model_digests = compute_file_digests(
        file
        for path in dict.fromkeys(sources)
        for file in list_model_files(path) + list_sentence_transformers_files(path)
    )
    contents = model_digests, list(map(serialize_record, unlabeled))

    def train_student(context: TrainingContext) -> Manifest:
        job = build_distillation_job(context, teacher, student, encoder, data, unlabeled)
        trial = job.finish_training(run_training_with_progress(context, job.training_job))
        run, split = job.evaluate_final_model(), str(data.evaluation_split)
        if not context.process_group.is_main_process:
            return Manifest(kind="model")
        manifest = job.save_model()
        log.info("Comparing the student with the teacher.")
        comparison = compare_models(
            ComparedModel(teacher.task, teacher.backend, teacher_directory.path, teacher_directory.config),
            ComparedModel(
                job.saved_task, job.training_job.backend.freeze_network(), context.staging_directory, student.config
            ),
            split,
            data.splits[split],
        )
        manifest.result |= {"comparison": comparison, "flags": manifest.result["flags"] + flag_score_loss(comparison)}
        write_model_card(manifest, student.task.tokenizer, context.staging_directory)
        # Equal for runs that differ only in their seed, which `compare` groups.
        setup = compute_fingerprint(options.model_copy(update={"seed": 0}), data.serialize_train_and_dev(), contents)
        name = f"student of {shorten_paths([options.teacher])[0]}"
        entry = ModelResult(name=name, setup=setup, winner=trial, trials=[trial], runs=[run])
        results = EvaluationResults(spec=student.task.spec, split=split, rows=data.splits[split], entries=[entry])
        write_results(results, context.staging_directory)
        return manifest

    fingerprint = compute_fingerprint(options, data.serialize_splits(), contents)
    return execute_distributed_run(options, fingerprint, train_student, sources, on_event)


def _load_teacher(options: DistillOptions, directory: ModelDirectory) -> LoadedModel:
    if not (directory.config.task_head or directory.is_sentence_transformer or directory.manifest.score_range):
        raise ClozekitError(
            f"{options.teacher} has no task head, so it has no predictions to teach. Train one with "
            "`clozekit finetune`, and pass that model."
        )
    return load_model(
        InferenceOptions(model=options.teacher, **options.model_dump(include=set(DeviceOptions.model_fields)))
    )


def _convert_options(options: DistillOptions, teacher: LoadedModel) -> FinetuneOptions:
    """Return the options with which `finetune` would read and split the same data."""
    shared_options: dict[str, Any] = {name: value for name, value in options if name in FinetuneOptions.model_fields}
    shared_options |= {"task": teacher.task.spec.task, "model": options.teacher}
    return FinetuneOptions.model_construct(**shared_options)


def _log_dev_overlap(options: DistillOptions, teacher: LoadedModel, data: FinetuneData) -> None:
    """With the options and seed of the teacher's run, the same rows are held out."""
    split, manifest = data.evaluation_split, teacher.manifest
    sizes = {f"{name}_rows": len(data.splits[name]) for name in (["test"] if split == "test" else ["train", "dev"])}
    has_same_split = sizes.items() <= manifest.data.items() and manifest.settings["seed"] == options.seed
    if (options.test if split == "test" else options.dev) is None and not has_same_split:
        log.warning(
            f"The rows that are held out of --train are not the teacher's {split} split. If the teacher was trained on "
            "them, its score is too high. Pass rows that it has not seen as --dev or --test."
        )
