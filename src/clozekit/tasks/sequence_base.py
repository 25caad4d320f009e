"""Encoding for tasks that predict one value per text or pair, by pooling the outputs of its windows."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import FloatArray
from clozekit.batching.batch import Batch, HeadInput
from clozekit.batching.windows import TokenIds
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Task
from clozekit.tasks.common.issues import find_length_issues

FIRST_TOKEN = HeadInput(np.zeros(1, np.int64))
_MAX_BAG_TOKENS = 4096  # bounds the memory of a training step on one long document


class SequenceTask(Task):
    head = "classes"

    def _build_target(self, record: Record) -> tuple[NDArray[Any], FloatArray]:
        """Return the record's target and its loss weights."""
        raise NotImplementedError

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        for record, segments in zip(records, self._tokenize_segments(records), strict=True):
            windows = self._build_windows(segments)
            examples = self._build_training_examples(record, windows) if with_targets else windows
            yield EncodedRecord(record, examples, issues=find_length_issues(segments, len(windows)))

    def _tokenize_segments(self, records: Sequence[Record]) -> Iterator[list[list[int]]]:
        """Yield the ids of each record's one or two texts."""
        record_texts = list(map(self._get_input_texts, records))
        ids = iter(self.tokenize_texts(list(chain.from_iterable(record_texts))))
        return ([next(ids) for _ in texts] for texts in record_texts)

    def _get_input_texts(self, record: Record) -> list[str]:
        first_text = self.spec.prompt + record.text
        return [first_text] if record.text2 is None else [first_text, record.text2]

    def _build_windows(self, segments: Sequence[TokenIds]) -> list[Batch]:
        return list(map(self._build_window, self.window_builder.split_texts(segments)))

    def _build_window(self, segments: Sequence[TokenIds]) -> Batch:
        return self.window_builder.build_example(segments, {self.head: FIRST_TOKEN})

    def _split_into_bags(self, windows: list[Batch]) -> list[list[Batch]]:
        """Group the windows whose outputs are pooled in training. Only a very long document has several bags."""
        count = -(-len(windows) // max(1, _MAX_BAG_TOKENS // self.window_builder.max_length))
        return [windows[index * len(windows) // count : (index + 1) * len(windows) // count] for index in range(count)]

    def _build_training_examples(self, record: Record, windows: list[Batch]) -> list[Batch]:
        return [self._build_training_example(record, [bag]) for bag in self._split_into_bags(windows)]

    def _build_training_example(self, record: Record, bags: Sequence[list[Batch]]) -> Batch:
        """Concatenate `bags` into one example. Each bag's outputs are pooled, and only the last has a loss weight."""
        windows, (target, weights) = list(chain.from_iterable(bags)), self._build_target(record)
        batch = Batch.concatenate(windows) if len(windows) > 1 else windows[0]
        follows = np.array([index > 0 for bag in bags for index in range(len(bag))], np.int8)
        row_weights = np.zeros((len(windows), len(weights)), np.float32)
        row_weights[-len(bags[-1])] = weights
        positions, targets = batch.head_inputs[self.head].positions, np.repeat(target[None], len(windows), axis=0)
        head_input = HeadInput(positions, targets, {"follows": follows, "weights": row_weights})
        return Batch(batch.tokens, batch.lengths, {self.head: head_input})
