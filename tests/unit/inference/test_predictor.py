from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

import clozekit
from clozekit.batching.samplers import BatchCapacity
from clozekit.errors import ClozekitError
from clozekit.inference.predictor import predict_records
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.records import Record
from clozekit.tasks.registry import build_task


@dataclass
class TokenSumBackend:
    """A classifier whose log-odds are proportional to the sum of a window's token ids."""

    capacity: BatchCapacity
    batch_count: int = 0

    def iter_logits(self, batches):
        for batch in batches:
            self.batch_count += 1
            sums = np.add.reduceat(batch.tokens["ids"], batch.lengths.cumsum() - batch.lengths)
            yield {"classes": np.stack([0 * sums, sums / 1e4], axis=1, dtype=np.float32)}


def test_chunked_encoding_keeps_the_order_of_predictions_and_errors(tokenizer_directory):
    spec = TaskSpec(task="classify", labels=["a", "b"], max_length=16)
    task = build_task(spec, clozekit.load_tokenizer(tokenizer_directory))
    records = [Record("el pan de hoy " * (index * 7 % 11 + 1)) for index in range(300)]  # most have several windows
    records[5] = Record("\ud800")
    expected = [predict_records(TokenSumBackend(BatchCapacity(64)), task, [record])[0] for record in records]
    backend, encode_records, batch_counts = TokenSumBackend(BatchCapacity(64, concurrency=2)), task.encode_records, []

    def record_batch_count(_, chunk):
        batch_counts.append(backend.batch_count)
        return encode_records(chunk)

    with patch.object(type(task), "encode_records", record_batch_count):
        actual = predict_records(backend, task, records)
    assert isinstance(expected.pop(5), ClozekitError)
    assert isinstance(actual.pop(5), ClozekitError)
    assert actual == expected
    assert batch_counts[-1] > 0  # the first chunk ran before the last was encoded
