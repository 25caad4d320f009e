"""Assesses labels that apply to a whole row: a class, a set of classes, or a relation."""

import json
from collections.abc import Sequence
from itertools import compress

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.baselines.label_noise import NoiseEstimate, assume_label_noise, estimate_label_noise
from clozekit.baselines.out_of_fold import Samples, find_trained_classes, predict_out_of_fold
from clozekit.schemas.records import Record, Span
from clozekit.tasks.label_errors.interface import LabelAssessment, SpanEmbedder


def embed_texts_or_pairs(records: Sequence[Record], embed_spans: SpanEmbedder) -> FloatArray:
    """Return each text's embedding or, for pairs, the difference and the product of the two embeddings."""
    texts = [record.text for record in records]
    if has_pairs := any(record.text2 for record in records):
        texts += [record.text2 or "" for record in records]
    embeddings = embed_spans(texts, [[Span(0, len(text))] for text in texts])
    if not has_pairs:
        return embeddings
    first, second = np.split(embeddings, 2)
    return np.hstack([first, second, abs(first - second), first * second])


def embed_relations(records: Sequence[Record], embed_spans: SpanEmbedder) -> FloatArray:
    """Concatenate the embeddings of the subject, the object, and the text from the first argument to the last."""
    arguments = [record.arguments or () for record in records]
    spans = [[*pair, Span(min(span.start for span in pair), max(span.end for span in pair))] for pair in arguments]
    return embed_spans([record.text for record in records], spans).reshape(len(records), -1)


def estimate_class_noise(samples: Samples, has_null_class: bool = False) -> NoiseEstimate:
    """Estimate the noise of samples that have exactly one class each."""
    label_ids = samples.indicators.argmax(axis=1)
    is_verifiable = find_trained_classes(samples)[np.arange(len(label_ids)), label_ids]
    if samples.indicators.shape[1] < 2 or not is_verifiable.any():
        return assume_label_noise(label_ids)
    margins = predict_out_of_fold(samples, with_similarities=not has_null_class)
    return estimate_label_noise(margins, label_ids, is_verifiable, has_null_class)


def assess_single_labels(samples: Samples, labels: Sequence[str]) -> list[LabelAssessment]:
    predicted_ids, scores, _ = estimate_class_noise(samples)
    rows = zip(samples.indicators.argmax(axis=1), predicted_ids, scores, strict=True)
    return [LabelAssessment(labels[gold], labels[predicted], float(score)) for gold, predicted, score in rows]


def assess_label_sets(samples: Samples, labels: Sequence[str]) -> list[LabelAssessment]:
    """Treat each class of each row as a binary label. A row's score is that of its least probable one."""
    margins, is_present = predict_out_of_fold(samples, with_similarities=False) - 0.5, samples.indicators > 0
    binary_margins = np.stack([-margins, margins], axis=-1).reshape(len(margins), -1, 2)
    is_verifiable = find_trained_classes(samples) | ~is_present
    estimate = estimate_label_noise(
        binary_margins, is_present.ravel().astype(np.int64), is_verifiable.ravel(), has_null_class=True
    )
    predicted, scores, _ = (values.reshape(is_present.shape) for values in estimate)

    def format_labels(mask: np.ndarray) -> str:
        return json.dumps(list(compress(labels, mask)), ensure_ascii=False)

    return list(
        map(LabelAssessment, map(format_labels, is_present), map(format_labels, predicted), scores.max(axis=1).tolist())
    )
