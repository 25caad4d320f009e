"""Problems in a record that reduce accuracy without preventing training, and the kinds that several tasks share."""

import math
from collections.abc import Sequence, Sized
from typing import NamedTuple


class IssueKind(NamedTuple):
    name: str  # the documented `kind` of a finding
    description: str  # completes "12 of 300 train rows ..."
    remedy: str
    serious_fraction: float = 0.0  # the fraction of affected rows from which the finding is serious


class DataIssue(NamedTuple):
    kind: IssueKind
    detail: str


MAX_LENGTH_REMEDY = "Increase --max-length if the model allows it, or choose a model with a longer context."
EXCEEDS_MAX_LENGTH = IssueKind(
    "past_length",
    "exceed the maximum length, so they are split into windows that do not attend to each other",
    MAX_LENGTH_REMEDY,
    math.inf,
)
TRUNCATED_TEXTS = IssueKind(
    "truncated_texts",
    "have a text that exceeds the maximum length, so it is truncated",
    "Increase --max-length if the model allows it, or pass --stride to average over windows.",
    0.1,
)
UNREACHABLE_SPANS = IssueKind(
    "unreachable_spans",
    "have a span whose boundaries the model cannot predict exactly; it is still scored",
    "Train with --exact-spans, or choose a model with shorter tokens.",
    0.01,
)


def find_length_issues(segments: Sequence[Sized], window_count: int) -> list[DataIssue]:
    if window_count <= 1:
        return []
    return [DataIssue(EXCEEDS_MAX_LENGTH, f"{sum(map(len, segments)):,} tokens in {window_count} windows")]
