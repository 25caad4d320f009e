"""Ranks labelled rows by the probability that their label is wrong, for `check --label-errors`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from clozekit.arrays import FloatArray
from clozekit.baselines.out_of_fold import KERNEL_FOLD_COUNT, assign_folds
from clozekit.errors import ClozekitError
from clozekit.pipelines.finetuning_data import open_base_model
from clozekit.pipelines.leakage import compute_duplicate_keys
from clozekit.reporting.label_errors import LABEL_ERRORS_SIGNATURE
from clozekit.reporting.progress import track_progress
from clozekit.schemas.options import CheckOptions
from clozekit.schemas.records import Record, Span
from clozekit.storage.output_file import has_foreign_content, validate_output_file
from clozekit.tasks.base import Task
from clozekit.tasks.label_errors.interface import AssessmentInput, LabelAssessment
from clozekit.tasks.registry import get_task_type
from clozekit.text.file_discovery import get_source_paths


def validate_label_errors_path(path: Path, options: CheckOptions) -> None:
    """Raise ClozekitError unless `path` is a new CSV file, or an earlier result that is not an input."""
    input_paths = [name for source in (options.train, options.dev, options.test) for name in get_source_paths(source)]
    validate_output_file(path, True, [".csv"], input_paths, flag="--label-errors")
    if has_foreign_content(path, LABEL_ERRORS_SIGNATURE):
        raise ClozekitError(f"--label-errors {path} exists, and `check` did not write it. Choose another name.")


def assess_labels(options: CheckOptions, task: Task, records: Sequence[Record]) -> list[LabelAssessment]:
    """Assess each record's label with classifiers that were fitted neither on the record nor on its duplicates."""
    keys = list(compute_duplicate_keys(task.tokenizer, records))
    folds = assign_folds(keys, [sorted(task.get_gold_labels(record)) for record in records], options.seed)

    def embed_spans(texts: Sequence[str], text_spans: Sequence[Sequence[Span]]) -> FloatArray:
        from clozekit.inference.span_embeddings import SpanEncoder  # imports torch

        encoder = SpanEncoder(open_base_model(options), task.spec.max_length, options)
        return encoder.embed_spans(
            texts, text_spans, partial(track_progress, title="embedding", unit="texts", total=len(texts))
        )

    if (distinct_count := len(set(keys))) < KERNEL_FOLD_COUNT:
        raise ClozekitError(
            f"--label-errors needs at least {KERNEL_FOLD_COUNT} distinct texts for cross-validation, and the data has "
            f"{distinct_count}. Add rows, or omit the option."
        )
    # Labels that occur only in dev or test are classes here too.
    task = task.with_spec(labels=get_task_type(options.task).infer_spec(options, records).labels)
    with threadpool_limits(options.threads, user_api="blas"):
        return task.assess_labels(AssessmentInput(records, folds, embed_spans))
