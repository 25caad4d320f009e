"""Builds the transfer set: the labelled, unlabelled and augmented inputs on which the student imitates the teacher."""

import logging
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.batching.batch import Batch
from clozekit.data.splits import sample_records
from clozekit.errors import ClozekitError
from clozekit.inference.model import LoadedModel
from clozekit.inference.predictor import try_encode_records
from clozekit.pipelines.distillation.augmentation import Augmenter
from clozekit.pipelines.distillation.targets import add_states_input
from clozekit.pipelines.finetuning_data import FinetuneData
from clozekit.pipelines.leakage import compute_duplicate_keys
from clozekit.reporting.logging_config import suppress_logging
from clozekit.schemas.options import DistillOptions
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Task

log = logging.getLogger(__name__)

_TARGET_TOKEN_COUNT = 450_000  # augmentation fills the transfer set up to this size
_MAX_AUGMENTATION_FACTOR = 20  # relative to the user's rows
_MIN_ALIGNED_FRACTION = 0.9
_ALIGNMENT_SAMPLE_SIZE, _PROBED_ROW_COUNT = 500, 20


class TransferExample(NamedTuple):
    teacher_input: Batch
    student_input: Batch
    gold_example: Batch | None  # the same window, encoded for training


class TransferSet(NamedTuple):
    examples: list[TransferExample]
    row_counts: dict[str, int]  # by source


def read_unlabeled_records(options: DistillOptions, teacher: LoadedModel, data: FinetuneData) -> list[Record]:
    """Return the distinct rows of --unlabeled that are in no split, since a dev or test row must not be trained on."""
    if options.unlabeled is None:
        return []
    reader = replace(teacher, columns=data.columns).build_reader(encoding=options.encoding)
    if not (records := reader.read_nonblank_records(options.unlabeled)):
        raise ClozekitError("Every text in --unlabeled is empty. Pass rows with text, or omit --unlabeled.")
    if all(
        isinstance(result, ClozekitError) for result in try_encode_records(teacher.task, records[:_PROBED_ROW_COUNT])
    ):
        teacher.task.encode_records(records[:1])  # raises the error, instead of skipping every row
    records = sample_records(records, options.limit, options.seed)
    records_by_key = dict(zip(compute_duplicate_keys(teacher.tokenizer, records), records, strict=True))
    labelled_keys = set(compute_duplicate_keys(teacher.tokenizer, list(chain.from_iterable(data.splits.values()))))
    # A held-out passage with another question, or a held-out sentence in another pair, is leaked too.
    holdout = [record for name in data.splits.keys() - {"train"} for record in data.splits[name]]
    holdout_keys, train_keys = (
        set().union(*_compute_text_keys(teacher.task, rows)) for rows in (holdout, data.splits["train"])
    )
    holdout_keys -= train_keys
    new_records = [record for key, record in records_by_key.items() if key not in labelled_keys]
    pairs = zip(new_records, _compute_text_keys(teacher.task, new_records), strict=True)
    kept = [record for record, keys in pairs if keys.isdisjoint(holdout_keys)]
    if len(kept) < len(records):
        log.info(
            f"{len(records) - len(kept):,} of {len(records):,} unlabelled rows repeat another row, or have a text of "
            "the labelled data, and are dropped."
        )
    return kept


def _compute_text_keys(task: Task, records: Sequence[Record]) -> list[set[Hashable]]:
    """Return the duplicate keys of each record's one or two texts. A query is such a text, but a question is not."""
    record_texts = [list(filter(None, (row.text, row.question if task.ranks_rows else row.text2))) for row in records]
    texts = list(dict.fromkeys(chain.from_iterable(record_texts)))
    keys = dict(zip(texts, compute_duplicate_keys(task.tokenizer, list(map(Record, texts))), strict=True))
    return [{keys[text] for text in texts} for texts in record_texts]


@dataclass(frozen=True)
class TransferEncoder:
    """Encodes each record for both models, in windows of the same length."""

    teacher_task: Task
    student_task: Task
    aligns_tokens: bool  # whether both split texts into the same tokens, so that their hidden states correspond

    @classmethod
    def from_tasks(cls, teacher_task: Task, student_task: Task, records: Sequence[Record]) -> "TransferEncoder":
        teacher_task = teacher_task.with_spec(max_length=student_task.spec.max_length, stride=student_task.spec.stride)
        sample = sample_records(list(records), _ALIGNMENT_SAMPLE_SIZE, 0)
        with suppress_logging():
            pairs = zip(teacher_task.encode_records(sample), student_task.encode_records(sample), strict=True)
        aligned_fraction = sum(_is_aligned(*pair) for pair in pairs) / len(sample)
        if student_task.reads_all_tokens and aligned_fraction < _MIN_ALIGNED_FRACTION:
            raise ClozekitError(
                f"--student splits {1 - aligned_fraction:.0%} of the training rows into other tokens than the teacher "
                f"does, and the targets of {student_task.spec.task} are per token. Choose a student with the "
                "teacher's tokenizer, or omit --student."
            )
        return cls(teacher_task, student_task, aligned_fraction >= _MIN_ALIGNED_FRACTION)

    def build_transfer_set(
        self, train: Sequence[Record], unlabeled: Sequence[Record], word_embeddings: FloatArray | None, seed: int
    ) -> TransferSet:
        sources = [*train, *unlabeled]
        with suppress_logging():
            examples = [*self._iter_examples(train, self._encode_gold(train)), *self._iter_examples(unlabeled)]
            target_token_count = _TARGET_TOKEN_COUNT * self.student_task.defaults.distillation_factor
            factor = target_token_count / sum(len(example.student_input) for example in examples) - 1
            augmented_count = round(len(sources) * min(max(factor, 0), _MAX_AUGMENTATION_FACTOR))
            if augmented_count:
                augmenter = Augmenter(self.student_task.tokenizer, word_embeddings, seed)
                examples += self._iter_examples(list(augmenter.iter_records(sources, augmented_count)))
        return TransferSet(examples, {"train": len(train), "unlabeled": len(unlabeled), "augmented": augmented_count})

    def _encode_gold(self, records: Sequence[Record]) -> list[list[Batch]]:
        """Return each record's training examples. A published teacher may have labels of other conventions."""
        task = self.student_task
        if task.is_third_party:
            return []
        is_known = [all(label in task.known_labels for label in task.get_target_labels(row)) for row in records]
        encoded_records = iter(task.encode_records(list(compress(records, is_known)), with_targets=True))
        return [next(encoded_records).examples if has_targets else [] for has_targets in is_known]

    def _iter_examples(
        self, records: Sequence[Record], gold_examples: Sequence[list[Batch]] = ()
    ) -> Iterator[TransferExample]:
        encodings = (try_encode_records(task, records) for task in (self.teacher_task, self.student_task))
        seen_examples: dict[int, Batch] = {}  # by identity; the rows of a passage share its example
        for index, (teacher, student) in enumerate(zip(*encodings, strict=True)):
            if isinstance(teacher, ClozekitError) or isinstance(student, ClozekitError):
                continue
            if self.aligns_tokens and not _is_aligned(teacher, student):
                continue
            teacher_inputs = self.teacher_task.join_pooled_windows(teacher.examples)
            student_inputs = self.student_task.join_pooled_windows(student.examples)
            count, gold = len(student_inputs), gold_examples[index] if gold_examples else []
            for number, student_input in enumerate(student_inputs):
                if id(student_input) in seen_examples:
                    continue
                seen_examples[id(student_input)] = student_input
                # Different tokenizers can split a long text into different numbers of windows.
                teacher_input = teacher_inputs[number * len(teacher_inputs) // count]
                if self.aligns_tokens:
                    teacher_input, student_input = add_states_input(teacher_input), add_states_input(student_input)
                yield TransferExample(teacher_input, student_input, gold[number] if len(gold) == count else None)


def _is_aligned(teacher: EncodedRecord, student: EncodedRecord) -> bool:
    return len(teacher.examples) == len(student.examples) and all(
        len(first) == len(second)
        and all(np.array_equal(first.head_inputs[head][0], rows[0]) for head, rows in second.head_inputs.items())
        for first, second in zip(teacher.examples, student.examples, strict=True)
    )
