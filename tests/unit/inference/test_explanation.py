import numpy as np
import pytest

import clozekit
from clozekit.batching.samplers import BatchCapacity
from clozekit.inference.explanation import explain_records
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.records import Record
from clozekit.tasks.registry import build_task


class KeywordBackend:
    """A classifier whose log-odds are 3 for each occurrence of one token."""

    def __init__(self, token_id, capacity):
        self.token_id, self.capacity = token_id, capacity

    def iter_logits(self, batches):
        for batch in batches:
            sequences = np.split(batch.tokens["ids"], np.cumsum(batch.lengths)[:-1])
            yield {"classes": np.array([[0, 3 * (ids == self.token_id).sum()] for ids in sequences], np.float32)}


@pytest.mark.parametrize("filler_count", [2, 1000])
def test_the_only_relevant_word_gets_the_whole_effect(filler_count, tokenizer_directory):
    tokenizer = clozekit.load_tokenizer(tokenizer_directory)
    task = build_task(TaskSpec(task="classify", labels=["a", "b"], max_length=512), tokenizer)
    backend = KeywordBackend(tokenizer.encode_to_ids(["arroz"])[0][-1], BatchCapacity(4096))
    filler = "el año de hoy " * filler_count
    (prediction,) = explain_records(backend, task, [Record(f"{filler}arroz {filler}")])
    assert [word for word in prediction["attributions"] if word["score"]] == [
        {"start": len(filler), "end": len(filler) + 5, "text": "arroz", "score": 3}
    ]
