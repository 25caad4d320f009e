"""Embeds many texts into one matrix."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.inference.model import LoadedModel
from clozekit.inference.predictor import IndexedLogits, iter_record_logits
from clozekit.schemas.records import Record
from clozekit.tasks.bi_encoder import compute_embeddings, normalize_vector
from clozekit.tasks.common.issues import TRUNCATED_TEXTS

log = logging.getLogger(__name__)


def embed_texts(
    model: LoadedModel, texts: Sequence[str], track_progress: Callable[[IndexedLogits], IndexedLogits]
) -> FloatArray:
    """Return one unit-norm row per text. `track_progress` wraps the iterator over the model's outputs."""
    encoded_records = model.task.encode_records([Record(text) for text in texts])
    if truncated_count := sum(bool(encoded.get_truncation_flag(TRUNCATED_TEXTS)) for encoded in encoded_records):
        log.info(f"{truncated_count:,} of {len(texts):,} texts are truncated to {model.task.spec.max_length} tokens.")
    embeddings = np.empty((0, 0), np.float32)
    for index, logits in track_progress(iter_record_logits(model.backend, encoded_records)):
        (embedding,) = compute_embeddings(encoded_records[index], logits, model.task.spec)
        if not embeddings.size:
            embeddings = np.empty((len(texts), len(embedding)), np.float32)
        embeddings[index] = normalize_vector(embedding)
    return embeddings
