"""Extractive question answering: the answer is a span of the passage, or null."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from clozekit.arrays import FloatArray, IntArray
from clozekit.baselines.interface import MAJORITY_BASELINE, Baseline
from clozekit.batching.batch import Batch, HeadInput
from clozekit.batching.spans import BOUNDARY_HEAD, END, START, SpanAlignment
from clozekit.batching.windows import IndexRange
from clozekit.data.parsers.questions import QUESTION_SCHEMA
from clozekit.metrics.answers import ANSWER_METRICS, compute_answer_scores, find_best_threshold, select_answer_metric
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.options import FinetuneOptions
from clozekit.schemas.predictions import AnswerOutput, InputSchema, OutputSchema, QuestionInput
from clozekit.schemas.records import Record, Span
from clozekit.tasks.base import (
    EncodedRecord,
    Logits,
    Outcomes,
    Prediction,
    RecordLogitPairs,
    Task,
    TrainingDefaults,
    resolve_metric,
)
from clozekit.tasks.common.bootstrap_scorers import BootstrapScorer, build_mean_scorer
from clozekit.tasks.common.examples import EXAMPLE_SENTENCES
from clozekit.tasks.common.issues import MAX_LENGTH_REMEDY, UNREACHABLE_SPANS, DataIssue, IssueKind, find_length_issues
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.tasks.common.prediction_errors import NO_LABEL, Fragment, Misprediction, build_excerpt
from clozekit.tasks.common.threshold_curves import ThresholdCurve

_COVERED_ANSWER_FRACTION = 0.99  # of the training answers, by the default length limit
_EXTRA_CANDIDATES = 4  # overlapping windows and character boundaries can produce the same span twice
_TRUNCATED_QUESTIONS = IssueKind(
    "cut_questions", "have a question that is truncated to fit beside the passage", MAX_LENGTH_REMEDY
)
_RELOCATED_ANSWERS = IssueKind(
    "moved_answers",
    "have an answer that is not at its answer_start; it was found elsewhere in the passage",
    "Correct the offsets: they count characters of the context, from 0.",
)
_MISSING_ANSWERS = IssueKind(
    "lost_answers",
    "have an answer that cannot be located in the passage: they are excluded from training, and still scored",
    "Correct the answer's text or its answer_start.",
)
_UNCOVERED_ANSWERS = IssueKind(
    "unheld_answers",
    "have an answer that no window fully contains: they are excluded from training, and still scored",
    "Increase --stride or --max-length.",
)
_LONG_ANSWERS = IssueKind("long_answers", "have an answer over the length limit", "Increase --max-answer-length.", 0.02)


class AnswerCandidate(NamedTuple):
    logit: float
    start: int
    end: int


class AnswerScores(NamedTuple):
    """The scores of each question's best span, from which the metrics at any null threshold follow."""

    null_margins: np.ndarray  # the null logit minus the best span's logit
    span_scores: np.ndarray  # exact match and F1, of shape [questions, 2]
    is_unanswerable: np.ndarray

    def apply_threshold(self, threshold: float) -> np.ndarray:
        predicts_null, null_scores = (self.null_margins > threshold)[:, None], self.is_unanswerable[:, None]
        return np.where(predicts_null, null_scores, self.span_scores)


class QuestionAnsweringTask(Task):
    """In each window, the head scores the passage tokens and the first token, which represents the null answer."""

    description = "A model that extracts the answer to a question from a passage"
    pipeline_tag = "question-answering"
    record_schema = QUESTION_SCHEMA
    option_names = frozenset({"max_answer_length", "null_threshold", "exact_spans"})
    # Published models were trained at a length of 384. Longer windows are slower and barely more accurate.
    defaults = TrainingDefaults(learning_rate=5e-5, min_steps=200, min_epochs=2, max_length=384)
    head = "answers"
    character_head = BOUNDARY_HEAD
    metric_names = ("f1", "exact_match")
    fitted_fields = ("null_threshold",)
    published_fields: ClassVar[Mapping[str, Any]] = {"null_threshold": 0.0}
    min_int8_agreement = 0.9  # alternative boundaries of one span often have nearly equal logits
    reads_all_tokens = True
    render_expression = (
        "[highlightSpans(row.context, prediction.start === null ? [] : [prediction]),"
        ' showScore(prediction.answer || "No answer", prediction.score)]'
    )

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        return TaskSpec(task=options.task, exact_spans=True)

    @classmethod
    def get_metric_choices(cls) -> Sequence[str]:
        return [*cls.metric_names, *ANSWER_METRICS]

    def with_metric(self, metric: str | None, records: Sequence[Record]) -> Self:
        """`metric` may also name a benchmark, whose answer normalization is then used."""
        name = metric and resolve_metric(metric, self.get_metric_choices())
        if name in ANSWER_METRICS:
            return self.with_spec(answer_rules=name)
        answer_rules = self.spec.answer_rules or select_answer_metric([record.text for record in records])
        return self.with_spec(metric=name or self.spec.metric, answer_rules=answer_rules)

    def fit_limits(self, options: DatasetOptions, train: Sequence[Record]) -> Self:
        if options.max_answer_length:
            return self
        answers = [record.answers[0] for record in train if record.answers]
        lengths = [0, *map(len, self.tokenizer.encode_to_ids(answers))]
        required_length = int(np.quantile(lengths, _COVERED_ANSWER_FRACTION, method="higher"))
        return self.with_spec(max_answer_length=max(self.spec.max_answer_length, required_length))

    def prepare_training(self, options: FinetuneOptions, train: Sequence[Record], dev: Sequence[Record]) -> Self:
        if options.null_threshold is not None:
            return self
        task = replace(self, fits_decoding=_has_unanswerable(dev))
        return task.with_spec(null_threshold=0.0 if _has_unanswerable(train) else None)

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        passages = list(dict.fromkeys(record.text for record in records))
        alignments = {
            text: SpanAlignment(text, tokens, merge_words=not self.is_third_party)
            for text, tokens in zip(passages, self.tokenize_with_offsets(passages), strict=True)
        }
        questions = self.tokenize_texts([(record.question or "").strip() for record in records])
        for record, full_question in zip(records, questions, strict=True):
            alignment = alignments[record.text]
            passage = alignment.tokens.ids
            capacity = self.window_builder.get_token_capacity(is_pair=True)
            if len(full_question) > _get_question_capacity(capacity, len(passage)):
                capacity = self.get_max_capacity(with_targets, is_pair=True)
            question = full_question[: _get_question_capacity(capacity, len(passage))]
            windows = self.window_builder.compute_ranges(len(passage), capacity - len(question))
            issues = find_length_issues([question, passage], len(windows))
            issues += self._find_answer_issues(record, alignment, windows)
            if len(question) < len(full_question):
                issues.append(
                    DataIssue(_TRUNCATED_QUESTIONS, f"{len(full_question)} tokens, of which {len(question)} fit")
                )
            if with_targets:
                yield EncodedRecord(
                    record, self._build_training_examples(record, question, alignment, windows), None, issues
                )
            else:
                examples = [self._build_inference_example(question, alignment, window) for window in windows]
                yield EncodedRecord(record, examples, (alignment, windows), issues)

    def _find_answer_issues(
        self, record: Record, alignment: SpanAlignment, windows: list[IndexRange]
    ) -> Iterator[DataIssue]:
        if not record.answers:
            return
        if not record.answer_spans:
            yield DataIssue(_MISSING_ANSWERS, repr(record.answers[0][:40]))
            return
        span = alignment.strip_span(record.answer_spans[0])
        excerpt, units = alignment.format_span(span), alignment.find_overlapping_units(span)
        if record.answer_was_moved:
            yield DataIssue(_RELOCATED_ANSWERS, f"{excerpt} is at {span.start}")
        if not units or not any(_contains_span(alignment, window, span) for window in windows):
            yield DataIssue(_UNCOVERED_ANSWERS, excerpt)
            return
        token_count = alignment.last_tokens[units[1]] - alignment.first_tokens[units[0]] + 1
        if token_count > self.spec.max_answer_length:
            yield DataIssue(_LONG_ANSWERS, f"{excerpt} has {token_count} tokens")
        elif not alignment.can_represent(span, *units, self.spec.exact_spans):
            nearest = alignment.format_span(Span(*alignment.decode_span(*units)))
            yield DataIssue(UNREACHABLE_SPANS, f"{excerpt} can only be predicted as {nearest}")

    def _get_head_positions(self, question: list[int], window: IndexRange) -> tuple[IntArray, int]:
        """Return the positions of the first token and of the passage, and the start position of the passage."""
        passage_start = self.window_builder.get_text_offset(question)
        positions = np.arange(passage_start - 1, passage_start + window[1] - window[0])
        positions[0] = 0
        return positions, passage_start

    def _build_inference_example(self, question: list[int], alignment: SpanAlignment, window: IndexRange) -> Batch:
        positions, passage_start = self._get_head_positions(question, window)
        head_inputs = {self.head: HeadInput(positions)}
        if self.spec.exact_spans:
            head_inputs[BOUNDARY_HEAD] = alignment.build_boundary_input(
                alignment.get_unit_characters(window), window, passage_start
            )
        return self.window_builder.build_example([question, alignment.tokens.ids[slice(*window)]], head_inputs)

    def _build_training_examples(
        self, record: Record, question: list[int], alignment: SpanAlignment, windows: list[IndexRange]
    ) -> list[Batch]:
        span = alignment.strip_span(record.answer_spans[0]) if record.answer_spans else Span(0, 0)
        has_answer = [_contains_span(alignment, window, span) for window in windows]
        if record.answers and not any(has_answer):  # every window would have an incorrect null target
            return []
        examples = []
        for window, is_positive in zip(windows, has_answer, strict=True):
            positions, passage_start = self._get_head_positions(question, window)
            targets, follows = np.zeros((len(positions), 2), np.int8), np.ones(len(positions), np.int8)
            follows[0], boundaries = 0, []
            if is_positive and (units := alignment.find_overlapping_units(span)):
                targets[1 + alignment.first_tokens[units[0]] - window[0], START] = 1
                targets[1 + alignment.last_tokens[units[1]] - window[0], END] = 1
                boundaries = [(units[0], START, span.start), (units[1], END, span.end - 1)]
            else:
                targets[0] = 1
            weights = np.broadcast_to(np.float32(0.5), (len(positions), 1))  # averages the start and end losses
            head_inputs = {self.head: HeadInput(positions, targets, {"follows": follows, "weights": weights})}
            if self.spec.exact_spans:
                head_inputs[BOUNDARY_HEAD] = alignment.build_boundary_targets(boundaries, window, passage_start)
            examples.append(
                self.window_builder.build_example([question, alignment.tokens.ids[slice(*window)]], head_inputs)
            )
        return examples

    def _decode_spans(self, encoded: EncodedRecord, logits: Logits, count: int) -> tuple[list[AnswerCandidate], float]:
        """Return the best `count` spans, and the minimum null logit over all windows."""
        alignment, windows = encoded.decoding_context
        candidates, null_logits, token_row, character_row = [], [], 0, 0
        for window, example in zip(windows, encoded.examples, strict=True):
            window_logits = logits[self.head][token_row : token_row + 1 + window[1] - window[0]]
            token_row += len(window_logits)
            null_logits.append(float(window_logits[0].sum()))
            offset = alignment.get_unit_characters(window).start - character_row
            for logit, first, last in self._find_best_unit_ranges(alignment, window, window_logits[1:], count):
                candidates.append(
                    AnswerCandidate(logit, *alignment.decode_span(first, last, logits.get(BOUNDARY_HEAD), offset))
                )
            character_row += len(example.head_inputs[BOUNDARY_HEAD].positions) if BOUNDARY_HEAD in logits else 0
        unique_candidates: dict[IndexRange, AnswerCandidate] = {}
        for candidate in sorted(candidates, key=lambda candidate: -candidate.logit):
            unique_candidates.setdefault(candidate[1:], candidate)
        return list(unique_candidates.values())[:count], min(null_logits)

    def _find_best_unit_ranges(
        self, alignment: SpanAlignment, window: IndexRange, logits: FloatArray, count: int
    ) -> Iterator[tuple[float, int, int]]:
        """Yield the logit, first unit and last unit of the window's best spans."""
        start, end = alignment.find_contained_units(window)
        if start >= end:
            return
        first_tokens, last_tokens = alignment.first_tokens[start:end], alignment.last_tokens[start:end]
        # Entry [i, j] describes the span from unit i to unit i + j.
        last_units = np.arange(end - start)[:, None] + np.arange(min(self.spec.max_answer_length, end - start))
        limits = np.maximum(last_tokens.searchsorted(first_tokens + self.spec.max_answer_length), last_units[:, 0] + 1)
        start_logits = logits[first_tokens - window[0], START][:, None]
        end_logits = logits[last_tokens - window[0], END].take(last_units, mode="clip")
        sums = np.where(last_units < limits[:, None], start_logits + end_logits, -np.inf).ravel()
        for index in [sums.argmax()] if count == 1 else np.argsort(-sums, kind="stable")[: count + _EXTRA_CANDIDATES]:
            if sums[index] > -np.inf:
                first_unit, extent = divmod(int(index), last_units.shape[1])
                yield float(sums[index]), start + first_unit, start + first_unit + extent

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        spans, null_logit = self._decode_spans(encoded, logits, self.top_k or 1)
        # Starts and ends are normalized over all windows, so that scores have the same order as logits.
        normalizer = float(np.logaddexp.reduce(logits[self.head].astype(np.float64), axis=0).sum())
        text, threshold = encoded.record.text, self.spec.null_threshold
        candidates = [
            {"answer": text[start:end], "start": start, "end": end, "score": float(np.exp(logit - normalizer))}
            for logit, start, end in spans
        ]
        prediction: Prediction = {
            "answer": "",
            "start": None,
            "end": None,
            "score": float(np.exp(null_logit - normalizer)),
        }
        if spans and (threshold is None or null_logit - spans[0].logit <= threshold):
            prediction = candidates[0]
        if self.top_k:
            prediction = prediction | {"candidates": candidates}
        return prediction | encoded.get_truncation_flag(_TRUNCATED_QUESTIONS)

    def _decode_best_span(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        """Return the best span and its null margin, which do not depend on the threshold."""
        spans, null_logit = self._decode_spans(encoded, logits, 1)
        return {"guess": spans[0][1:], "margin": null_logit - spans[0].logit} if spans else {}

    def decode_outcome(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        outcome = self.decode_prediction(encoded, logits) | self._decode_best_span(encoded, logits)
        if self.spec.null_threshold is None:
            outcome.pop("margin", None)  # an outcome without a margin is never scored as the null answer
        return outcome

    def _score_best_span(self, record: Record, outcome: Prediction) -> list[float]:
        """Return the exact match and F1. A redacted outcome stores them."""
        answer, rules = record.text[slice(*outcome.get("guess", (0, 0)))], str(self.spec.answer_rules)
        return outcome.get("span_scores") or list(compute_answer_scores(rules, answer, record.answers or ()))

    def _score_outcomes(self, outcomes: Iterable[tuple[Record, Prediction]]) -> AnswerScores:
        rows = [
            (outcome.get("margin", 0.0), self._score_best_span(record, outcome), not record.answers)
            for record, outcome in outcomes
        ]
        return AnswerScores(*map(np.array, zip(*rows, strict=True)))

    def _score_outputs(self, outputs: RecordLogitPairs) -> AnswerScores:
        return self._score_outcomes(
            (encoded.record, self._decode_best_span(encoded, logits)) for encoded, logits in outputs
        )

    def _get_stored_threshold(self, scores: AnswerScores) -> float:
        """Return the threshold for stored outcomes. Baselines and earlier versions store margins but no threshold."""
        if self.spec.null_threshold is not None:
            return self.spec.null_threshold
        return 0.0 if scores.is_unanswerable.any() else np.inf

    def _get_main_scores(self, scores: AnswerScores, threshold: float) -> np.ndarray:
        return scores.apply_threshold(threshold)[:, int(self.main_metric == "f1")]

    def fit_decoding(self, dev_outputs: RecordLogitPairs) -> Self:
        margins, span_scores, is_unanswerable = self._score_outputs(dev_outputs)
        return self.with_spec(
            null_threshold=find_best_threshold(margins, span_scores[:, 1], is_unanswerable.astype(float))
        )

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        scores = self._score_outputs(outputs)
        threshold = np.inf if self.spec.null_threshold is None else self.spec.null_threshold
        is_unanswerable = scores.is_unanswerable
        exact_match, f1 = scores.apply_threshold(threshold).T
        metrics = {"exact_match": fmean(exact_match), "f1": fmean(f1)}
        if threshold == np.inf:
            return MetricReport(metrics, {"metric": self.spec.answer_rules})
        unfitted_exact_match, unfitted_f1 = scores.apply_threshold(0).mean(axis=0).tolist()
        metrics |= {"exact_match_without_threshold": unfitted_exact_match, "f1_without_threshold": unfitted_f1}
        if 0 < is_unanswerable.sum() < len(is_unanswerable):
            metrics |= {
                "answerable_f1": fmean(f1[~is_unanswerable]),
                "unanswerable_accuracy": fmean(f1[is_unanswerable]),
            }
        is_constant = (scores.null_margins > threshold).mean() > 0.98 and not is_unanswerable.all()
        details = {"metric": self.spec.answer_rules, "null_threshold": threshold}
        return MetricReport(metrics, details, "no answer" if is_constant else None)

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        if not _has_unanswerable(records):
            return {}
        return {MAJORITY_BASELINE: lambda train: lambda records: [{"margin": 1}] * len(records)}

    def redact_record(self, record: Record) -> Record:
        return Record("", answers=("",) if record.answers else ())

    def redact_outcome(self, record: Record, outcome: Prediction) -> Prediction:
        numeric_fields = {key: outcome[key] for key in ("guess", "margin", "score") if key in outcome}
        return numeric_fields | {"span_scores": self._score_best_span(record, outcome)}

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        scores = self._score_outcomes(outcomes)
        return build_mean_scorer(self._get_main_scores(scores, self._get_stored_threshold(scores)))

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        scores = self._score_outcomes(outcomes)
        threshold = self._get_stored_threshold(scores)
        for index in np.flatnonzero(self._get_main_scores(scores, threshold) < 0.5).tolist():
            record, outcome = outcomes[index]
            gold, gold_text = record.answer_spans[:1], next(iter(record.answers or ()), NO_LABEL)
            is_answered = "guess" in outcome and scores.null_margins[index] <= threshold
            predicted = [Span(*outcome["guess"])] if is_answered else []
            lines = [
                ("question", build_excerpt(record.question or "")),
                ("gold", build_excerpt(record.text, gold, gold) if gold else [Fragment(gold_text)]),
                ("predicted", build_excerpt(record.text, predicted, predicted) if predicted else [Fragment(NO_LABEL)]),
            ]
            yield Misprediction(outcome.get("score", 1.0), record.location, lines)

    def compute_threshold_curves(self, outcomes: Outcomes) -> list[ThresholdCurve]:
        has_margins = any("margin" in outcome for _, outcome in outcomes)
        if not (has_margins and _has_unanswerable(record for record, _ in outcomes)):
            return []
        scores = self._score_outcomes(outcomes)
        selected = self._get_stored_threshold(scores)
        grid = np.linspace(min(*scores.null_margins, selected) - 0.5, max(*scores.null_margins, selected) + 0.5, 80)
        points = {value: self._get_main_scores(scores, value).mean() for value in sorted([*grid, selected])}
        caption = "The marker is the threshold that was fitted on dev. A higher threshold answers more questions."
        title, selected_point = "The no-answer threshold", (selected, points[selected])
        return [ThresholdCurve(title, caption, "threshold", self.main_metric, list(points.items()), selected_point)]

    def get_input_schema(self, columns: Collection[str]) -> type[InputSchema]:
        return QuestionInput

    @property
    def output_schema(self) -> type[OutputSchema]:
        return AnswerOutput

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        return [{"question": example.question, "context": example.text} for example in EXAMPLE_SENTENCES]

    def _is_same_prediction(self, expected: Prediction, actual: Prediction) -> bool:
        return bool(expected["answer"] == actual["answer"])


def _get_question_capacity(capacity: int, passage_length: int) -> int:
    """Return the maximum question length, which leaves a quarter of `capacity` for the passage."""
    return capacity - min(passage_length, max(capacity // 4, 1))


def _has_unanswerable(records: Iterable[Record]) -> bool:
    return not all(record.answers for record in records)


def _contains_span(alignment: SpanAlignment, window: IndexRange, span: Span) -> bool:
    units = alignment.find_overlapping_units(span) if span.end > span.start else None
    return bool(units and window[0] <= alignment.first_tokens[units[0]] and alignment.last_tokens[units[1]] < window[1])
