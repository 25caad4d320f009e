"""Assesses entities with two classifiers: one for missing and spurious entities, and one for the types."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.baselines.label_noise import NoiseEstimate
from clozekit.baselines.out_of_fold import Samples
from clozekit.baselines.word_windows import split_words
from clozekit.schemas.records import Record, Span
from clozekit.tasks.label_errors.classes import estimate_class_noise
from clozekit.tasks.label_errors.interface import LIKELY_ERROR_SCORE, AssessmentInput, LabelAssessment, SpanEmbedder

_OUTSIDE = ""  # the label of a word outside all entities
_CONTEXT_LENGTH = 8  # characters on each side of a span, for the n-grams
_CONTEXT_SPAN_COUNT = 16  # spans on each side of an entity, for the embedding of its context


class _AssessedSpan(NamedTuple):
    span: Span
    suggested_label: str
    score: float


def assess_entities(data: AssessmentInput, entity_types: Iterable[str]) -> list[LabelAssessment]:
    labels, record_spans = [_OUTSIDE, *entity_types], list(map(_list_spans, data.records))
    spans = [(record, span) for record, spans in zip(data.records, record_spans, strict=True) for span in spans]
    samples = Samples(
        data.embed_spans([record.text for record in data.records], record_spans),
        [_get_span_texts(record.text, span) for record, span in spans],
        np.eye(len(labels), dtype=np.float32)[[labels.index(span.label) for _, span in spans]],
        np.repeat(data.folds, list(map(len, record_spans))),
    )
    predicted_ids, scores, outside_probabilities = estimate_class_noise(samples, has_null_class=True)

    rows = [row for row, (record, span) in enumerate(spans) if span.label and span in (record.entities or ())]
    type_ids, type_scores, _ = _estimate_type_noise(samples, rows, data.embed_spans)
    spurious_scores = outside_probabilities[rows]
    wrong_type_scores = (1 - spurious_scores) * type_scores * (len(labels) > 2)  # a single type cannot be confused
    is_spurious = (predicted_ids[rows] == 0) & (spurious_scores > wrong_type_scores)
    predicted_ids[rows], scores[rows] = np.where(is_spurious, 0, type_ids + 1), spurious_scores + wrong_type_scores

    results = zip((labels[index] for index in predicted_ids), scores.tolist(), strict=True)
    return [
        _summarize_spans(record, [_AssessedSpan(span, *next(results)) for span in spans])
        for record, spans in zip(data.records, record_spans, strict=True)
    ]


def _estimate_type_noise(samples: Samples, entity_rows: list[int], embed_spans: SpanEmbedder) -> NoiseEstimate:
    """Classify the entities alone, by the embeddings of each one in its text, of its context, and without context."""

    def embed_context(row: int) -> FloatArray:
        window = slice(max(row - _CONTEXT_SPAN_COUNT, 0), row + _CONTEXT_SPAN_COUNT + 1)
        return np.asarray(samples.embeddings[window][samples.folds[window] == samples.folds[row]].mean(axis=0))

    texts = [samples.texts[row] for row in entity_rows]
    names = [fields[0] for fields in texts]
    name_embeddings = embed_spans(names, [[Span(0, len(name))] for name in names])
    embeddings = np.hstack([samples.embeddings[entity_rows], list(map(embed_context, entity_rows)), name_embeddings])
    return estimate_class_noise(
        Samples(embeddings, texts, samples.indicators[entity_rows, 1:], samples.folds[entity_rows])
    )


def _list_spans(record: Record) -> list[Span]:
    """Return the entities, and each word with the type of an entity that it overlaps.

    Without the words inside entities, the classifiers would learn that a short span is never an entity.
    """
    entities, character_types = record.entities or (), [_OUTSIDE] * len(record.text)
    for start, end, label in entities:
        character_types[start:end] = [label] * (end - start)
    words = (
        Span(start, end, max(character_types[start:end], default=_OUTSIDE)) for start, end, _ in split_words(record)
    )
    return sorted({*entities, *words})


def _get_span_texts(text: str, span: Span) -> tuple[str, ...]:
    """Return the span's text, its left and right context, and its capitalization, which the n-grams omit."""
    span_text = text[span.start : span.end]
    left_context, right_context = (
        text[max(span.start - _CONTEXT_LENGTH, 0) : span.start],
        text[span.end : span.end + _CONTEXT_LENGTH],
    )
    capitalization = "".join("u" if character.isupper() else "l" for character in span_text[:2])
    return f" {span_text} ", left_context, right_context, capitalization


def _summarize_spans(record: Record, assessed_spans: Sequence[_AssessedSpan]) -> LabelAssessment:
    """List the row's likely errors or, if it has none, its span with the highest score."""
    entities = set(record.entities or ())
    candidates = _merge_missing_words(item for item in assessed_spans if item.span in entities or not item.span.label)
    if not candidates:
        return LabelAssessment("", "", 0.0)
    max_score = max(item.score for item in candidates)
    listed = [item for item in candidates if item.score >= min(max_score, LIKELY_ERROR_SCORE)]

    def format_spans(labels: Iterable[str]) -> str:
        return "; ".join(
            f"{label or 'O'}: {record.text[start:end]} ({start}-{end})"
            for label, ((start, end, _), _, _) in zip(labels, listed, strict=True)
        )

    return LabelAssessment(
        format_spans(item.span.label for item in listed),
        format_spans(item.suggested_label for item in listed),
        max_score,
    )


def _merge_missing_words(assessed_spans: Iterable[_AssessedSpan]) -> list[_AssessedSpan]:
    """Merge consecutive words outside the entities that have the same suggested entity type."""
    merged: list[_AssessedSpan] = []
    for item in assessed_spans:
        is_missing = item.suggested_label and not item.span.label
        if (
            is_missing
            and merged
            and (merged[-1].span.label, merged[-1].suggested_label) == (_OUTSIDE, item.suggested_label)
        ):
            previous = merged.pop()
            item = item._replace(span=Span(previous.span.start, item.span.end), score=max(previous.score, item.score))
        merged.append(item)
    return merged
