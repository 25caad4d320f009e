"""The input and output of `Task.assess_labels`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from clozekit.arrays import FloatArray, IntArray
from clozekit.schemas.records import Record, Span

LIKELY_ERROR_SCORE = 0.5

# Takes texts and the spans of each. Returns one unit-norm row per span, in order.
SpanEmbedder = Callable[[Sequence[str], Sequence[Sequence[Span]]], FloatArray]


class AssessmentInput(NamedTuple):
    records: Sequence[Record]
    folds: IntArray  # one per record
    embed_spans: SpanEmbedder


class LabelAssessment(NamedTuple):
    label: str
    suggested_label: str  # equals `label` if the out-of-fold prediction agrees with it
    score: float  # the probability that `label` is wrong
