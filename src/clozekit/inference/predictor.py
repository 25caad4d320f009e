"""Runs encoded records through a backend in batches of similar length, and reassembles each record's logits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, tee
from typing import NamedTuple, Protocol

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.batching.batch import Batch, InMemoryDataset
from clozekit.batching.samplers import BatchCapacity, split_by_capacity
from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Logits, Prediction, RecordLogitPairs, Task

IndexedLogits = Iterator[tuple[int, Logits]]  # in any order

_CHUNK_RECORDS_PER_THREAD = 64


class _Window(NamedTuple):
    example: Batch
    uses: list[tuple[int, int, int]]  # a record's index, the window's index in it, and its window count


class Backend(Protocol):
    """Runs a model's forward pass on NumPy arrays."""

    @property
    def capacity(self) -> BatchCapacity: ...

    def compute_logits(self, batch: Batch) -> dict[str, FloatArray]:
        """Return, by head, one row of logits per input position of that head."""

    def iter_logits(self, batches: Iterable[Batch]) -> Iterator[dict[str, FloatArray]]:
        """Yield the logits of each batch in order. Batches may run concurrently."""

    def compute_losses(self, batch: Batch) -> dict[str, float]:
        """Return, by head, the loss summed over the targets."""


def predict_records(backend: Backend, task: Task, records: Sequence[Record]) -> list[Prediction | ClozekitError]:
    """Return each record's prediction, or the error with which the task rejected it.

    If the backend has its own threads, they run one chunk of records while this thread encodes the next.
    """
    concurrency = backend.capacity.concurrency
    chunk_size = _CHUNK_RECORDS_PER_THREAD * concurrency if concurrency > 1 else max(len(records), 1)
    order = sorted(range(len(records)), key=lambda index: -len(records[index].text))
    encoded_records: dict[int, EncodedRecord] = {}
    results: dict[int, Prediction | ClozekitError] = {}

    def encode_chunk(indices: Sequence[int]) -> dict[int, EncodedRecord]:
        chunk = dict(zip(indices, try_encode_records(task, [records[index] for index in indices]), strict=True))
        results.update({index: error for index, error in chunk.items() if isinstance(error, ClozekitError)})
        accepted = {index: encoded for index, encoded in chunk.items() if isinstance(encoded, EncodedRecord)}
        encoded_records.update(accepted)
        return accepted

    chunks = (encode_chunk(sorted(indices)) for indices in batched(order, chunk_size))
    for index, logits in _iter_chunk_logits(backend, chunks):
        results[index] = task.decode_prediction(encoded_records.pop(index), logits)
    return [results[index] for index in range(len(records))]


def try_encode_records(task: Task, records: Sequence[Record]) -> list[EncodedRecord | ClozekitError]:
    try:
        return list(task.encode_records(records))
    except ClozekitError as error:
        if len(records) == 1:
            return [error]
        return [result for record in records for result in try_encode_records(task, [record])]


def predict_encoded_records(backend: Backend, task: Task, encoded_records: Sequence[EncodedRecord]) -> list[Prediction]:
    predictions = {
        index: task.decode_prediction(encoded_records[index], logits)
        for index, logits in iter_record_logits(backend, encoded_records)
    }
    return [predictions[index] for index in range(len(encoded_records))]


def iter_record_outputs(backend: Backend, encoded_records: Sequence[EncodedRecord]) -> RecordLogitPairs:
    return ((encoded_records[index], logits) for index, logits in iter_record_logits(backend, encoded_records))


def sort_outputs(encoded_records: Sequence[EncodedRecord], logits: IndexedLogits) -> list[tuple[EncodedRecord, Logits]]:
    """Return each record with its logits, in the order of the records."""
    logits_by_index = dict(logits)
    return [(encoded, logits_by_index[index]) for index, encoded in enumerate(encoded_records)]


def iter_record_logits(backend: Backend, encoded_records: Sequence[EncodedRecord]) -> IndexedLogits:
    """Yield each record's index and logits as soon as all of its windows have run."""
    return _iter_chunk_logits(backend, [dict(enumerate(encoded_records))])


def _iter_chunk_logits(backend: Backend, chunks: Iterable[Mapping[int, EncodedRecord]]) -> IndexedLogits:
    """Each chunk has encoded records by index. It is consumed only when the backend requests its first batch."""
    window_groups, submitted_groups = tee(
        group for chunk in chunks for group in _group_windows(chunk, backend.capacity)
    )
    batches = (Batch.concatenate([example for example, _ in group]) for group in submitted_groups)
    pending_windows: dict[int, dict[int, Logits]] = defaultdict(dict)
    for batch_logits, group in zip(backend.iter_logits(batches), window_groups, strict=True):
        starts = dict.fromkeys(batch_logits, 0)
        for example, uses in group:
            logits = {}
            for head, start in starts.items():
                starts[head] = end = start + len(example.head_inputs[head].positions)
                logits[head] = batch_logits[head][start:end]
            for record_index, window_index, window_count in uses:
                if window_count == 1:
                    yield record_index, logits
                    continue
                pending_windows[record_index][window_index] = logits
                if len(pending_windows[record_index]) == window_count:
                    windows = [window for _, window in sorted(pending_windows.pop(record_index).items())]
                    yield record_index, {head: np.concatenate([window[head] for window in windows]) for head in logits}


def _group_windows(chunk: Mapping[int, EncodedRecord], capacity: BatchCapacity) -> Iterator[list[_Window]]:
    """Yield the windows of each batch. An example object that several records share runs once."""
    # A pretrained model uses the MLM head for some examples and the NSP head for others, and a batch cannot mix them.
    windows_by_heads: dict[tuple[str, ...], dict[int, _Window]] = defaultdict(dict)
    for record_index, encoded in chunk.items():
        for window_index, example in enumerate(encoded.examples):
            window = windows_by_heads[tuple(example.head_inputs)].setdefault(id(example), _Window(example, []))
            window.uses.append((record_index, window_index, len(encoded.examples)))
    for windows in (list(windows.values()) for windows in windows_by_heads.values()):
        dataset = InMemoryDataset([window.example for window in windows])
        for indices in split_by_capacity(dataset, np.arange(len(windows)), capacity):
            yield [windows[index] for index in indices.tolist()]
