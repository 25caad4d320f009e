"""Single-label classification of a text or a pair of texts, and the base class of multi-label classification."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import Float64Array, FloatArray
from clozekit.baselines.interface import MAJORITY_BASELINE, Baseline, BaselinePredictor
from clozekit.baselines.out_of_fold import Samples
from clozekit.baselines.tfidf import fit_tfidf_svm
from clozekit.batching.batch import Batch
from clozekit.data.parsers.classes import CLASSIFICATION_SCHEMA
from clozekit.metrics.calibration import compute_calibration_error, compute_coverage, compute_coverage_curve
from clozekit.metrics.classification import (
    compute_classification_metrics,
    compute_majority_accuracy,
)
from clozekit.metrics.label_counts import LabelCounts
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.options import FinetuneOptions
from clozekit.schemas.predictions import InputSchema, LabelOutput, OutputSchema, PairInput, TextInput
from clozekit.schemas.records import ClassProbabilities, Record
from clozekit.schemas.results import Label
from clozekit.tasks.base import (
    EncodedRecord,
    ExplainedOutput,
    Logits,
    Outcomes,
    Prediction,
    RecordLogitPairs,
)
from clozekit.tasks.common.bootstrap_scorers import (
    COUNT_METRICS,
    BootstrapScorer,
    build_count_scorer,
)
from clozekit.tasks.common.examples import build_pair_rows
from clozekit.tasks.common.labels import count_labels, infer_labels, parse_class_weights
from clozekit.tasks.common.metric_reports import MetricReport, build_label_report
from clozekit.tasks.common.prediction_errors import Misprediction, describe_value_error
from clozekit.tasks.common.probabilities import MIN_PROBABILITY, Probabilities, softmax
from clozekit.tasks.common.threshold_curves import ThresholdCurve, build_abstention_curves
from clozekit.tasks.label_errors.classes import assess_label_sets, assess_single_labels, embed_texts_or_pairs
from clozekit.tasks.label_errors.interface import AssessmentInput, LabelAssessment, SpanEmbedder
from clozekit.tasks.sequence_base import SequenceTask
from clozekit.text.label_names import convert_label_names, infer_label_type, match_label_names

_FEW_ROWS, _FEW_ROWS_PER_CLASS, _MAX_FEW_ROWS, _FEW_PAIR_ROWS = 500, 20, 10_000, 100
_REPORTED_COVERAGES = (1, 0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.25)


@dataclass(frozen=True)
class ClassificationTask(SequenceTask):
    """A long text's logits are the log-sum-exp of its windows' logits, so the highest-scoring window dominates."""

    class_weights: Mapping[str, float] = field(default_factory=dict)

    description = "A text classifier"
    pipeline_tag = "text-classification"
    record_schema = CLASSIFICATION_SCHEMA
    option_names = frozenset({"multi_label", "class_weights"})
    inference_option_names = frozenset({"min_score"})
    is_explainable = True
    problem_type = "single_label_classification"
    metric_names: ClassVar[tuple[str, ...]] = ("accuracy", "macro_f1", "matthews")
    predicts_classes = True
    render_expression = (
        '[...(prediction.label === null ? [showNote("No label: every score is below --min-score.")] : []),'
        " ...prediction.candidates.map(({ label, score }) => showScore(label, score))]"
    )

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        variant = None if train_records[0].labels is None else "multi-label"
        labels = infer_labels(train_records, cls.get_target_labels, min_count=1 if variant else 2)
        return TaskSpec(task=options.task, variant=variant, labels=labels, label_type=infer_label_type(labels))

    def prepare_training(self, options: FinetuneOptions, train: Sequence[Record], dev: Sequence[Record]) -> Self:
        if not options.class_weights:
            return self
        counts: dict[str, float] = defaultdict(float)
        for label, probability in chain.from_iterable(map(self._get_gold_probabilities, train)):
            counts[label] += probability
        if [value.lower() for value in options.class_weights] == ["balanced"]:
            weights = self._compute_balanced_weights(counts, len(train))
        else:
            weights = parse_class_weights(options.class_weights, counts)
        # Accuracy would select the epoch that is least affected by the weights.
        return replace(self, class_weights=weights).with_spec(metric="macro_f1")

    def has_few_rows(self, train: Sequence[Record]) -> bool:
        """Fine-tuning gains far more on pairs and relations, so their linear head soon underestimates the model."""
        if not train[0].is_single_text:
            return len(train) < _FEW_PAIR_ROWS
        return len(train) < min(max(_FEW_ROWS, _FEW_ROWS_PER_CLASS * len(self.spec.labels)), _MAX_FEW_ROWS)

    def _compute_balanced_weights(self, counts: Mapping[str, float], row_count: int) -> dict[str, float]:
        return {label: row_count / (len(counts) * max(count, 1)) for label, count in counts.items()}

    @staticmethod
    def get_gold_labels(record: Record) -> Iterable[str]:
        return record.labels or () if record.label is None else (record.label,)

    @classmethod
    def get_target_labels(cls, record: Record) -> Iterable[str]:
        return dict(cls._get_gold_probabilities(record))

    @classmethod
    def _get_gold_probabilities(cls, record: Record) -> ClassProbabilities:
        return record.probabilities or tuple((label, 1) for label in cls.get_gold_labels(record))

    def _build_gold_vector(self, record: Record) -> Probabilities:
        """Return the gold probability of each of the model's classes."""
        vector = np.zeros(len(self.spec.labels))
        for label, probability in self._get_gold_probabilities(record):
            if label in self.label_ids:
                vector[self.label_ids[label]] += probability
        return vector

    @cached_property
    def _class_weight_vector(self) -> Probabilities:
        return np.array([self.class_weights.get(label, 1.0) for label in self.spec.labels])

    def build_class_targets(self, records: Sequence[Record]) -> tuple[Float64Array, Float64Array]:
        targets = np.array([self._build_gold_vector(record) for record in records])
        weights = targets * self._class_weight_vector
        return targets, weights + (1 - targets) if self.is_multi_label else weights.sum(axis=1, keepdims=True)

    @cached_property
    def _label_values(self) -> list[Label]:
        return convert_label_names(self.spec.labels, self.spec.label_type)

    @property
    def known_labels(self) -> Collection[str]:
        return self.label_ids

    def assess_labels(self, data: AssessmentInput) -> list[LabelAssessment]:
        gold_labels = (set(self.get_gold_labels(record)) for record in data.records)
        indicators = np.array([[label in gold for label in self.spec.labels] for gold in gold_labels], np.float32)
        texts = list(map(self._get_baseline_texts, data.records))
        samples = Samples(self._embed_records(data.records, data.embed_spans), texts, indicators, data.folds)
        return (assess_label_sets if self.is_multi_label else assess_single_labels)(samples, self.spec.labels)

    def _embed_records(self, records: Sequence[Record], embed_spans: SpanEmbedder) -> FloatArray:
        return embed_texts_or_pairs(records, embed_spans)

    def _build_target(self, record: Record) -> tuple[NDArray[Any], FloatArray]:
        if record.probabilities:
            weighted_probabilities = self._build_gold_vector(record) * self._class_weight_vector
            return weighted_probabilities.astype(np.float32), np.ones(1, np.float32)
        label = str(record.label)
        return np.array(self.label_ids[label]), np.array([self.class_weights.get(label, 1)], np.float32)

    def select_explained_output(self, encoded: EncodedRecord, logits: Logits) -> ExplainedOutput:
        """Explain the most probable class by its log-odds, which do not saturate as its probability does."""
        class_index = int(self.pool_windows(logits).argmax())
        return lambda _, modified_logits: self._compute_log_odds(self.pool_windows(modified_logits), class_index)

    def _compute_log_odds(self, class_logits: FloatArray, class_index: int) -> float:
        return float(class_logits[class_index] - np.logaddexp.reduce(np.delete(class_logits, class_index)))

    def pool_windows(self, logits: Logits) -> FloatArray:
        return np.asarray(np.logaddexp.reduce(logits[self.head], axis=0))

    def join_pooled_windows(self, windows: list[Batch]) -> list[Batch]:
        return windows if self.is_multi_label else list(map(Batch.concatenate, self._split_into_bags(windows)))

    def _compute_probabilities(self, logits: Logits) -> Probabilities:
        return softmax(self.pool_windows(logits))

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        prediction = self._decode_logits(encoded, logits, self._label_values)
        abstains = self.spec.min_score and prediction["score"] < self.spec.min_score
        return prediction | {"label": None} if abstains else prediction

    def decode_outcome(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        """An outcome has the names of the classes, as a record does, and never abstains."""
        return self._decode_logits(encoded, logits, self.spec.labels)

    def _decode_logits(self, encoded: EncodedRecord, logits: Logits, labels: Sequence[Label]) -> Prediction:
        candidates = rank_labels(labels, self._compute_probabilities(logits), self.top_k or 1)
        return candidates[0] | {"candidates": candidates} if self.top_k else candidates[0]

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        encoded_records, record_logits = zip(*outputs, strict=True)
        gold = [str(encoded.record.label) for encoded in encoded_records]
        probabilities = np.array([self._compute_probabilities(logits) for logits in record_logits])
        predicted = [self.spec.labels[index] for index in probabilities.argmax(axis=1)]
        targets = np.array([self._build_gold_vector(encoded.record) for encoded in encoded_records])
        loss = float(compute_log_losses(targets, probabilities).sum() / (targets.sum() or 1))
        scores, is_correct = probabilities.max(axis=1), np.array(gold) == np.array(predicted)
        metrics = self._score_labels(gold, predicted, probabilities)
        metrics |= {"loss": loss, "ece": compute_calibration_error(scores, is_correct)}
        details: dict[str, Any] = {"coverage_curve": compute_coverage_curve(scores, is_correct, _REPORTED_COVERAGES)}
        if self.reports_coverage:
            point = compute_coverage(scores, is_correct, self.spec.min_score)
            metrics |= {"coverage": point["coverage"], "answered_accuracy": point["answered_accuracy"]}
            details["min_score"] = self.spec.min_score
        report = build_label_report(metrics, gold, predicted)
        return report._replace(details=report.details | details)

    def _score_labels(self, gold: list[str], predicted: list[str], probabilities: Probabilities) -> dict[str, float]:
        metrics = compute_classification_metrics(gold, predicted)
        if list(match_label_names(("0", "1"), self.spec.labels).values()) == self.spec.labels:
            # GLUE's metric for MRPC and QQP
            metrics["positive_f1"] = LabelCounts.from_labels(gold, predicted).compute_f1(self.spec.labels[1])
        return metrics

    def compute_reference_scores(self, train: Sequence[Record], records: Sequence[Record]) -> dict[str, float]:
        train_labels, gold = ([str(record.label) for record in split] for split in (train, records))
        return {"majority_accuracy": compute_majority_accuracy(train_labels, gold)}

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        return {MAJORITY_BASELINE: self._fit_majority_baseline, "TF-IDF SVM": self._fit_svm_baseline}

    def _fit_majority_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        ((label, _),) = count_labels(train, self.get_gold_labels).most_common(1)
        outcome = self._decode_margins(np.zeros(len(self.spec.labels))) | {"label": label}
        return lambda records: [outcome] * len(records)

    def _fit_svm_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        targets = map(self.get_gold_labels, train)
        compute_margins = fit_tfidf_svm(list(map(self._get_baseline_texts, train)), targets, self.spec.labels)
        return lambda records: list(map(self._decode_margins, compute_margins(map(self._get_baseline_texts, records))))

    def _get_baseline_texts(self, record: Record) -> list[str]:
        return [record.text] if record.text2 is None else [record.text, record.text2]

    def _decode_margins(self, margins: np.ndarray) -> Prediction:
        return {"label": self.spec.labels[margins.argmax()]}

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        counts = [LabelCounts.from_labels([str(record.label)], [outcome["label"]]) for record, outcome in outcomes]
        return build_count_scorer(counts, COUNT_METRICS[self.main_metric])

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        for record, outcome in outcomes:
            yield from describe_value_error(record, str(record.label), outcome["label"], outcome.get("score", 1.0))

    def iter_label_pairs(self, record: Record, outcome: Prediction) -> Iterable[tuple[str, str]]:
        return [(str(record.label), outcome["label"])]

    def compute_threshold_curves(self, outcomes: Outcomes) -> list[ThresholdCurve]:
        is_correct = np.array([outcome["label"] == record.label for record, outcome in outcomes])
        return build_abstention_curves(np.array([outcome.get("score", 1.0) for _, outcome in outcomes]), is_correct)

    def get_input_schema(self, columns: Collection[str]) -> type[InputSchema]:
        return PairInput if "text2" in columns else TextInput

    @property
    def output_schema(self) -> type[OutputSchema]:
        return LabelOutput

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        return build_pair_rows() if "text2" in columns else super().build_example_rows(columns)

    def _is_same_prediction(self, expected: Prediction, actual: Prediction) -> bool:
        return bool(expected["label"] == actual["label"])


def rank_labels(labels: Sequence[Label], probabilities: Probabilities, count: int) -> list[Prediction]:
    indices = np.argsort(-probabilities, kind="stable")[:count]
    return [{"label": labels[index], "score": float(probabilities[index])} for index in indices]


def compute_log_losses(targets: Probabilities, probabilities: Probabilities) -> Probabilities:
    return np.asarray(-targets * np.log(np.maximum(probabilities, MIN_PROBABILITY)))
