"""Reads, splits and encodes the labelled data of `finetune`, `sweep` and `check`."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from clozekit.data.columns import ColumnSelection
from clozekit.data.folds import Fold, merge_folds, split_folds
from clozekit.data.reader import load_records
from clozekit.data.splits import sample_records, select_split, split_holdout
from clozekit.errors import ClozekitError, format_values
from clozekit.evaluation.result_store import OUT_OF_FOLD_SPLIT
from clozekit.inference.inference_spec import inherit_embedding_settings, outputs_embeddings
from clozekit.inference.model import LoadedModel
from clozekit.inference.model_directory import ModelDirectory, open_model_directory
from clozekit.inference.prompts import apply_prompt_options
from clozekit.pipelines.leakage import drop_leaked_rows, drop_tokenized_duplicates, get_text_keys
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.record_serialization import format_record, serialize_record
from clozekit.schemas.records import Record
from clozekit.storage.hub import resolve_model_path
from clozekit.tasks.base import EncodedRecord, Task
from clozekit.tasks.common.issues import EXCEEDS_MAX_LENGTH
from clozekit.tasks.common.labels import count_labels
from clozekit.tasks.diagnostics import MIN_DEV_ROWS, Finding, diagnose_splits
from clozekit.tasks.registry import apply_decoding_options, build_task, get_task_type, validate_task_options

log = logging.getLogger(__name__)

_MIN_INFERRED_LENGTH, _LENGTH_MULTIPLE = 128, 32


class FinetuneData(NamedTuple):
    """The records and their properties, which are independent of the model."""

    spec: TaskSpec
    splits: dict[str, list[Record]]  # train, and optionally dev and test
    columns: dict[str, str]
    dropped_records: Sequence[Record] = ()  # removed from train because they share a text with the held-out dev split
    source_records: Sequence[Record] = ()  # the rows of all splits, before any is dropped
    folds: Sequence[Fold] = ()  # of the train split, for --folds
    few_rows: list[Record] | None = None  # all rows but the test split, if they are too few to hold out dev
    estimates_dev: bool = False  # whether the dev scores are the out-of-fold scores of the initial linear head

    def without_dev(self) -> "FinetuneData":
        """Return the data with all of `few_rows` in the train split, if it has them."""
        if not self.few_rows:
            return self
        splits = {name: records for name, records in self.splits.items() if name != "dev"} | {"train": self.few_rows}
        return self._replace(splits=splits, dropped_records=(), estimates_dev=True)

    @property
    def evaluation_split(self) -> str | None:
        """The split on which the final model is evaluated, if there is one."""
        return next((name for name in ("test", "dev") if name in self.splits), None)

    @property
    def reported_split(self) -> str | None:
        """The name of the rows whose outcomes are stored for `compare`."""
        return self.evaluation_split or (OUT_OF_FOLD_SPLIT if self.folds or self.estimates_dev else None)

    @property
    def reported_rows(self) -> list[Record]:
        if self.evaluation_split:
            return self.splits[self.evaluation_split]
        return merge_folds(self.folds, (fold.holdout for fold in self.folds)) if self.folds else self.splits["train"]

    def serialize_splits(self) -> dict[str, list[list[object]]]:
        return {name: list(map(serialize_record, records)) for name, records in self.splits.items()}

    def serialize_train_and_dev(self) -> list[str]:
        """Serialize the records in a form that is independent of the seed that split them into train and dev."""
        records = (*self.splits["train"], *self.splits.get("dev", ()), *self.dropped_records)
        return sorted(map(format_record, records))


class EncodedData(NamedTuple):
    task: Task  # with the `max_length` of training
    splits: dict[str, list[EncodedRecord]]
    findings: list[Finding]
    saved_max_length: int


def open_base_model(options: DatasetOptions, with_weights: bool = True) -> ModelDirectory:
    return open_model_directory(
        resolve_model_path(options.model, with_weights=with_weights), options.max_length, options
    )


def build_data_task(options: DatasetOptions, data: FinetuneData, base_model: ModelDirectory) -> Task:
    """Build the task for `data`, at the largest `max_length` that the options and the model allow."""
    spec = apply_decoding_options(data.spec, options)
    if outputs_embeddings(spec):
        spec = inherit_embedding_settings(spec, base_model)
    task = build_task(apply_prompt_options(spec, options), base_model.tokenizer, length_limit=base_model.length_limit)
    limit = base_model.length_limit
    default_length = min(limit, spec.max_length or task.defaults.max_length or limit)
    return task.with_spec(max_length=options.max_length or default_length).fit_limits(options, data.splits["train"])


def encode_data(options: DatasetOptions, data: FinetuneData, task: Task) -> EncodedData:
    """Encode and diagnose each split. Without `options.max_length`, reduce the task's to what the data requires."""
    train = drop_tokenized_duplicates(data.splits, task.tokenizer)
    splits = {
        name: task.encode_records(records, with_targets=name == "train")
        for name, records in (data.splits | {"train": train}).items()
    }
    all_records = [encoded for split in splits.values() for encoded in split]
    exceeds_length = any(issue.kind is EXCEEDS_MAX_LENGTH for encoded in all_records for issue in encoded.issues)
    full_length = task.window_builder.max_length
    if not (options.max_length or exceeds_length):
        length = max((int(example.lengths.max()) for encoded in all_records for example in encoded.examples), default=0)
        required_length = max(length + -length % _LENGTH_MULTIPLE, _MIN_INFERRED_LENGTH, 2 * (task.spec.stride or 0))
        task = task.with_spec(max_length=min(required_length, full_length))
    saved_length = full_length if task.defaults.saves_full_length else task.window_builder.max_length
    return EncodedData(task, splits, diagnose_splits(task, splits), saved_length)


def read_finetune_data(
    options: DatasetOptions, may_omit_dev: bool = False, model: LoadedModel | None = None
) -> FinetuneData:
    """Read the splits. By default, dev is held out from the training data, and there is no test split.

    With `may_omit_dev`, the result can have `few_rows`. Its splits stay the same, since fingerprints include them.
    With `model`, the task and its labels are that model's, instead of being inferred from the training data.
    """
    validate_task_options(options.task, options)
    task_type = type(model.task) if model else get_task_type(options.task)
    named_columns = options.get_column_names() | ({"group": options.group} if options.group else {})
    selection = ColumnSelection(named_columns, multi_label=options.multi_label)
    if model:
        selection = _select_model_columns(model.task, model.columns, named_columns)
    all_records, columns = load_records(task_type.record_schema, options.train, options.encoding, selection)
    if options.dev is None and not options.holdout_dev_fraction:
        all_records = _assign_dev_rows_to_train(all_records)
    train = select_split(all_records, "train")
    task = model.task if model else build_task(task_type.infer_spec(options, train))

    def read_split(name: str, source: Any) -> list[Record]:
        if source is None:
            return [record for record in all_records if record.split == name and train is not all_records]
        same_columns = _select_model_columns(task, columns, {})
        return select_split(load_records(task_type.record_schema, source, options.encoding, same_columns).rows, name)

    holdout = {"dev": read_split("dev", options.dev), "test": read_split("test", options.test)}
    for records in filter(None, [train if model else [], *holdout.values()]):
        task.validate_gold(records)

    holdout = {name: sample_records(records, options.limit, options.seed) for name, records in holdout.items()}
    source_records = [*sample_records(train, options.limit, options.seed), *holdout["dev"], *holdout["test"]]
    train = sample_records(drop_leaked_rows({"train": train, **holdout}, get_text_keys), options.limit, options.seed)
    row_count, dropped, few_rows = len(train), dict[str, list[Record]](), None
    for name, fraction in (("test", options.test_fraction), ("dev", options.holdout_dev_fraction)):
        if not fraction or holdout[name]:
            continue
        if name == "dev" and may_omit_dev and options.dev_fraction is None and task.has_few_rows(train):
            few_rows = train
        train, holdout[name], dropped[name] = split_holdout(train, fraction * row_count / len(train), options.seed)
        if few_rows:
            break
        if not holdout[name]:
            raise ClozekitError(
                f"No {name} rows can be held out of the {len(train)} rows in --train: every class needs a training "
                f"row that shares no text with them. Add rows{' or groups' if options.group else ''}, or pass "
                f"--{name}{' or --dev-fraction 0' if name == 'dev' else ''}."
            )
        if dropped[name]:
            log.info(
                f"{len(dropped[name]):,} of {row_count:,} rows share a text with the {len(holdout[name]):,} {name} "
                f"rows, and are dropped to prevent data leakage. To train on all rows, pass --{name}."
            )
    if not model:
        task_type.infer_spec(options, train)  # raises if --limit has left only one class
    splits = {"train": train} | {name: records for name, records in holdout.items() if records}
    folds = split_folds(train, options.folds, options.seed) if options.folds else []
    _log_fold_issues(task, folds)
    return FinetuneData(task.spec, splits, columns, dropped.get("dev", ()), source_records, folds, few_rows)


def _select_model_columns(task: Task, saved: Mapping[str, str], explicit: Mapping[str, str]) -> ColumnSelection:
    return ColumnSelection(explicit, saved, multi_label=task.is_multi_label, model_labels=task.known_labels)


def _log_fold_issues(task: Task, folds: Sequence[Fold]) -> None:
    row_count, untrained_labels = sum(len(fold.holdout) for fold in folds), set[str]()
    for fold in folds:
        untrained_labels |= count_labels(fold.holdout, task.get_gold_labels).keys() - count_labels(
            fold.train, task.get_target_labels
        )
    if untrained_labels:
        log.warning(
            f"Labels that occur in only one fold: {format_values(sorted(untrained_labels))}. That fold's model is not "
            "trained on them, which lowers its score. The saved model is. Add rows with these labels."
        )
    if folds and (min_size := min(len(fold.holdout) for fold in folds)) < MIN_DEV_ROWS:
        log.warning(
            f"The smallest fold has {min_size} of the {row_count:,} rows. On so few, F1 scores and correlations are "
            "biased, and so is their mean over the folds. Decrease --folds, or add rows."
        )
    if dropped_count := max((row_count - len(fold.train) - len(fold.holdout) for fold in folds), default=0):
        log.info(
            f"Up to {dropped_count:,} of {row_count:,} rows share a text with a fold, and are dropped from its "
            "training rows to prevent data leakage. The saved model is trained on them."
        )


def _assign_dev_rows_to_train(records: list[Record]) -> list[Record]:
    """Return `records`, with those that a split column marks as dev marked as train."""
    if dev_count := sum(record.split == "dev" for record in records):
        log.info(f"This run has no dev split, so the {dev_count:,} rows that are marked as dev are training rows.")
    return [record._replace(split="train") if record.split == "dev" else record for record in records]
