"""Named entity recognition. BIO tags on tokens find the entities, and a character head predicts their boundaries."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import ClassVar, Self

import numpy as np

from clozekit.arrays import FloatArray, IntArray
from clozekit.baselines.interface import MAJORITY_BASELINE, Baseline, BaselinePredictor
from clozekit.baselines.word_windows import WORD_WINDOW_BASELINE, fit_word_window_svm, split_words
from clozekit.batching.batch import HeadInput
from clozekit.batching.spans import BOUNDARY_HEAD, END, START, SpanAlignment
from clozekit.batching.windows import IndexRange
from clozekit.data.spans import get_reading_order, has_overlap, select_outermost
from clozekit.metrics.entities import (
    compute_character_macro_f1,
    compute_entity_metrics,
    compute_per_class_entity_metrics,
    count_character_tags,
    count_entity_matches,
)
from clozekit.metrics.label_counts import LabelCounts
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.options import FinetuneOptions
from clozekit.schemas.records import Record, Span
from clozekit.tasks.base import CheckpointSignature, EncodedRecord, Logits, Outcomes, Prediction, RecordLogitPairs
from clozekit.tasks.common.bootstrap_scorers import COUNT_METRICS, BootstrapScorer, build_count_scorer
from clozekit.tasks.common.issues import UNREACHABLE_SPANS, DataIssue, IssueKind
from clozekit.tasks.common.labels import infer_labels
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.tasks.common.prediction_errors import (
    NO_LABEL,
    Misprediction,
    describe_span_error,
    get_character_offsets,
)
from clozekit.tasks.common.probabilities import Probabilities, softmax
from clozekit.tasks.label_errors.entities import assess_entities
from clozekit.tasks.label_errors.interface import AssessmentInput, LabelAssessment
from clozekit.tasks.tagging_base import TokenTaggingTask, get_word_tags, has_word_tags, serialize_span
from clozekit.text.tag_schemes import TagScheme, are_entity_tags, build_bio_tags, build_word_tags, decode_valid_bio_tags
from clozekit.tokens.tokenizer import TokenOffsets

AlignedEntity = tuple[Span, int, int]  # the span, and the indices of its first and last unit
ScoredEntity = tuple[Span, float]  # the span, and the joint probability of its tags

_BOUNDARY_MISMATCH = "(other boundaries)"
_OVERLAPPING_ENTITIES = IssueKind(
    "overlapping_entities",
    "have overlapping entities, and this model predicts none that overlap; all are scored",
    "Train on data that has such entities.",
)


class EntityTaggingTask(TokenTaggingTask):
    description = "A model that finds entities"
    character_head = BOUNDARY_HEAD
    metric_names = ("f1", "macro_f1", "character_macro_f1", "precision", "recall")
    fitted_fields = ("min_score",)
    min_int8_agreement = 0.9  # alternative boundaries of one span often have nearly equal logits
    predicts_entities = True
    boundary_layer_count: ClassVar[int] = 1  # the character head has a start and an end column for each

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        variant: str | None
        if has_word_tags(train_records):
            variant, labels = "words", infer_labels(train_records, get_word_tags, min_count=2)
        else:
            variant = "nested" if any(has_overlap(record.entities or ()) for record in train_records) else None
            labels = build_bio_tags(infer_labels(train_records, cls.get_gold_labels, min_count=1))
        return TaskSpec(task=options.task, variant=variant, labels=labels, exact_spans=True)

    @classmethod
    def matches_checkpoint(cls, signature: CheckpointSignature) -> bool:
        return super().matches_checkpoint(signature) and are_entity_tags(signature.labels)

    def prepare_training(self, options: FinetuneOptions, train: Sequence[Record], dev: Sequence[Record]) -> Self:
        return replace(self, fits_decoding=options.min_score is None)

    @staticmethod
    def get_gold_labels(record: Record) -> Iterable[str]:
        return [entity.label for entity in record.entities or ()]

    @cached_property
    def _scheme(self) -> TagScheme:
        return TagScheme(self.spec.labels)

    @property
    def known_labels(self) -> Collection[str]:
        return dict.fromkeys(filter(None, self._scheme.types))

    def assess_labels(self, data: AssessmentInput) -> list[LabelAssessment]:
        return assess_entities(data, self.known_labels)

    def _encode_record(self, record: Record, tokens: TokenOffsets, with_targets: bool) -> EncodedRecord:
        alignment, layer_count = self._build_alignment(record, tokens), self.boundary_layer_count
        layers, issues = self._assign_layers(alignment, record.entities or ())
        boundaries = [
            boundary
            for index, entities in enumerate(layers)
            for span, first, last in entities
            for boundary in ((first, 2 * index + START, span.start), (last, 2 * index + END, span.end - 1))
        ]
        boundaries.sort(key=itemgetter(0))
        boundary_tokens = [alignment.first_tokens[unit] for unit, _, _ in boundaries] if with_targets else []

        def build_boundary_input(tagged_range: IndexRange, window: IndexRange, text_offset: int) -> HeadInput:
            if not with_targets:
                characters = alignment.get_token_characters(tagged_range)
                return alignment.build_boundary_input(characters, window, text_offset, layer_count)
            start, end = (bisect_left(boundary_tokens, token_index) for token_index in tagged_range)
            return alignment.build_boundary_targets(boundaries[start:end], window, text_offset, layer_count)

        targets = [self._build_targets(alignment, entities) for entities in layers] if with_targets else None
        encoded = self._encode_windows(record, alignment, targets, build_boundary_input)
        encoded.issues[:0] = issues
        return encoded

    def _build_alignment(self, record: Record, tokens: TokenOffsets) -> SpanAlignment:
        return SpanAlignment(record.text, tokens, merge_words=not self.decodes_tokens, words=record.words)

    def _assign_layers(
        self, alignment: SpanAlignment, entities: Sequence[Span]
    ) -> tuple[list[list[AlignedEntity]], list[DataIssue]]:
        """Return the entities of each of `tag_heads`. Of two that overlap, the earlier or else the longer is kept."""
        aligned: list[AlignedEntity] = []
        issues = []
        for entity in sorted(entities, key=get_reading_order):
            span = alignment.strip_span(entity)
            if aligned and span.start < aligned[-1][0].end:
                detail = f"{alignment.format_span(entity)} overlaps {alignment.format_span(aligned[-1][0])}"
                issues.append(DataIssue(_OVERLAPPING_ENTITIES, detail))
            else:
                aligned += self._align_entity(alignment, entity, issues, aligned[-1][2] + 1 if aligned else 0)
        return [aligned], issues

    def _align_entity(
        self, alignment: SpanAlignment, entity: Span, issues: list[DataIssue], min_unit: int = 0
    ) -> Iterator[AlignedEntity]:
        """Yield `entity` if it has a unit from `min_unit` on. Add to `issues` if it cannot be predicted exactly."""
        excerpt, span = alignment.format_span(entity), alignment.strip_span(entity)
        first, last = alignment.find_overlapping_units(span) or (0, -1)
        if (first := max(first, min_unit)) > last:
            issues.append(DataIssue(UNREACHABLE_SPANS, f"{excerpt} has no unassigned token"))
            return
        if span != entity or not alignment.can_represent(span, first, last, self.spec.exact_spans):
            nearest = alignment.format_span(Span(*alignment.decode_span(first, last)))
            issues.append(DataIssue(UNREACHABLE_SPANS, f"{excerpt} can only be predicted as {nearest}"))
        yield span, first, last

    def _build_targets(self, alignment: SpanAlignment, entities: Sequence[AlignedEntity]) -> IntArray:
        tags = np.zeros(len(alignment.tokens.ids), np.int64)
        for span, first, last in entities:
            tags[alignment.first_tokens[first] : alignment.last_tokens[last] + 1] = self.label_ids[f"I-{span.label}"]
            tags[alignment.first_tokens[first]] = self.label_ids[f"B-{span.label}"]
        return tags

    def _decode_entities(self, encoded: EncodedRecord, logits: Logits, min_score: float) -> list[ScoredEntity]:
        entities = self._decode_layer(encoded, logits[self.head], logits.get(BOUNDARY_HEAD))
        return [(span, score) for span, score in entities if score >= min_score]

    def _decode_layer(
        self, encoded: EncodedRecord, tag_logits: FloatArray, boundary_logits: FloatArray | None
    ) -> list[ScoredEntity]:
        alignment: SpanAlignment = encoded.decoding_context
        unit_logits = tag_logits[alignment.first_tokens]
        # A published model may start an entity with an I- tag, as in IOB1.
        tags = unit_logits.argmax(axis=1) if self.is_third_party else decode_valid_bio_tags(unit_logits)
        if not (unit_ranges := list(self._scheme.iter_entities(tags))):
            return []
        probabilities = softmax(unit_logits)
        scores = probabilities[np.arange(len(tags)), tags].tolist()
        entities = [
            (
                Span(*alignment.decode_span(first, last, boundary_logits), label),
                math.prod(scores[first : last + 1]) * self._compute_end_probability(probabilities[last + 1 :], label),
            )
            for first, last, label in unit_ranges
        ]
        return _extend_to_word_boundaries(entities, encoded.record.words) if encoded.record.words else entities

    def _compute_end_probability(self, next_probabilities: Probabilities, label: str) -> float:
        """Return the factor of an entity's score for the units after it. A flat model's score has only its own tags."""
        return 1.0

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        record, entities = encoded.record, self._decode_entities(encoded, logits, self.spec.min_score)
        prediction = {"entities": [serialize_span(span, record.text) | {"score": score} for span, score in entities]}
        if record.words is None:
            return prediction
        return prediction | {"tags": build_word_tags(record.words, select_outermost(span for span, _ in entities))}

    def _decode_outputs(self, outputs: RecordLogitPairs, min_score: float) -> tuple[list[Record], list[list[Span]]]:
        records, predicted = [], []
        for encoded, logits in outputs:
            records.append(encoded.record)
            predicted.append([span for span, _ in self._decode_entities(encoded, logits, min_score)])
        return records, predicted

    def fit_decoding(self, dev_outputs: RecordLogitPairs) -> Self:
        records, predicted = self._decode_outputs(dev_outputs, min_score=0)
        f1 = compute_entity_metrics([record.entities or () for record in records], predicted)["f1"]
        # An entity increases the expected F1 only if its probability exceeds half of that F1.
        return self.with_spec(min_score=round(f1 / 2, 2))

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        records, predicted = self._decode_outputs(outputs, self.spec.min_score)
        gold = [record.entities or () for record in records]
        metrics = compute_entity_metrics(gold, predicted)
        metrics["character_macro_f1"] = compute_character_macro_f1([record.text for record in records], gold, predicted)
        details = {"classes": compute_per_class_entity_metrics(gold, predicted), "min_score": self.spec.min_score}
        return MetricReport(metrics, details, "no entity" if any(gold) and not any(predicted) else None)

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        return {
            MAJORITY_BASELINE: lambda train: lambda records: [{"entities": []}] * len(records),
            WORD_WINDOW_BASELINE: self._fit_svm_baseline,
        }

    def _fit_svm_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        tags = (tag for row in train for tag in build_word_tags(split_words(row), select_outermost(row.entities or ())))
        compute_margins = fit_word_window_svm(train, [self.label_ids[tag] for tag in tags], len(self.label_ids))

        def decode_margins(words: Sequence[Span], margins: np.ndarray) -> Prediction:
            unit_ranges = self._scheme.iter_entities(decode_valid_bio_tags(margins)) if words else ()
            spans = (Span(words[first].start, words[last].end, label) for first, last, label in unit_ranges)
            return {"entities": [span._asdict() for span in spans]}

        return lambda records: list(map(decode_margins, map(split_words, records), compute_margins(records)))

    def redact_record(self, record: Record) -> Record:
        masked_text = re.sub("[^ ]", "x", record.text)  # `character_macro_f1` skips spaces
        return Record(masked_text, entities=record.entities)

    def redact_outcome(self, record: Record, outcome: Prediction) -> Prediction:
        return {"entities": [{key: span[key] for key in span if key != "text"} for span in outcome["entities"]]}

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        def count_matches(record: Record, outcome: Prediction) -> LabelCounts:
            spans = [record.entities or ()], [self.get_entities(outcome)]
            by_character = self.main_metric == "character_macro_f1"
            return count_character_tags([record.text], *spans) if by_character else count_entity_matches(*spans)

        return build_count_scorer([count_matches(*pair) for pair in outcomes], COUNT_METRICS[self.main_metric])

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        for record, outcome in outcomes:
            scores = (entity.get("score", 1.0) for entity in outcome["entities"])
            predicted = dict(zip(self.get_entities(outcome), scores, strict=True))
            yield from describe_span_error(record, record.entities or (), predicted)

    def iter_label_pairs(self, record: Record, outcome: Prediction) -> Iterable[tuple[str, str]]:
        gold, predicted = record.entities or (), self.get_entities(outcome)
        predicted_labels = {span[:2]: span.label for span in sorted(set(predicted).difference(gold))}
        gold_offsets, predicted_offsets = get_character_offsets(gold), get_character_offsets(predicted)
        for span in gold:
            fallback = _BOUNDARY_MISMATCH if get_character_offsets([span]) & predicted_offsets else NO_LABEL
            yield span.label, span.label if span in predicted else predicted_labels.get(span[:2], fallback)
        yield from ((NO_LABEL, span.label) for span in predicted if not get_character_offsets([span]) & gold_offsets)


def _extend_to_word_boundaries(entities: list[ScoredEntity], words: Sequence[Span]) -> list[ScoredEntity]:
    """Extend entities to word boundaries, and assign each word to at most one entity."""
    word_starts = [word.start for word in words]
    snapped: list[ScoredEntity] = []
    next_word = 0
    for span, score in entities:
        first, last = max(bisect_right(word_starts, span.start) - 1, next_word), bisect_left(word_starts, span.end) - 1
        if first <= last:
            snapped.append((Span(words[first].start, words[last].end, span.label), score))
            next_word = last + 1
    return snapped
