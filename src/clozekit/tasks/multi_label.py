"""Multi-label classification of a text or a pair of texts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import FloatArray
from clozekit.baselines.interface import BaselinePredictor
from clozekit.metrics.classification import (
    compute_multilabel_metrics,
    compute_per_class_metrics,
    count_label_sets,
)
from clozekit.schemas.predictions import MultiLabelOutput, OutputSchema
from clozekit.schemas.records import Record
from clozekit.schemas.results import Label
from clozekit.tasks.base import (
    EncodedRecord,
    Logits,
    Outcomes,
    Prediction,
    RecordLogitPairs,
    TrainingDefaults,
)
from clozekit.tasks.classify import ClassificationTask, compute_log_losses, rank_labels
from clozekit.tasks.common.bootstrap_scorers import (
    COUNT_METRICS,
    BootstrapScorer,
    build_count_scorer,
    build_mean_scorer,
)
from clozekit.tasks.common.labels import count_labels
from clozekit.tasks.common.metric_reports import MetricReport, find_constant_prediction
from clozekit.tasks.common.prediction_errors import NO_LABEL, Misprediction, describe_value_error
from clozekit.tasks.common.probabilities import Probabilities, sigmoid
from clozekit.tasks.common.threshold_curves import ThresholdCurve


class MultiLabelTask(ClassificationTask):
    """One binary classifier per class. A long text has a class if any of its windows does."""

    defaults = TrainingDefaults(learning_rate=4e-5, min_steps=600)
    problem_type = "multi_label_classification"
    metric_names = ("f1", "macro_f1", "accuracy")
    is_multi_label = True
    render_expression = (
        '[showNote(prediction.labels.length ? `Labels: ${prediction.labels.join(", ")}` : "No label"),'
        " ...prediction.candidates.map(({ label, score }) => showScore(label, score))]"
    )

    def _compute_balanced_weights(self, counts: Mapping[str, float], row_count: int) -> dict[str, float]:
        """Return the weight of each class's positive rows, relative to its negative rows."""
        return {label: max(row_count - count, 1) / max(count, 1) for label, count in counts.items()}

    def _build_target(self, record: Record) -> tuple[NDArray[Any], FloatArray]:
        """A class weight scales only the positive term of the loss, as `pos_weight` does in PyTorch."""
        probabilities = self._build_gold_vector(record)
        positive_weights = probabilities * self._class_weight_vector
        weights = positive_weights + (1 - probabilities)
        return (positive_weights / weights).astype(np.float32), weights.astype(np.float32)

    def _compute_log_odds(self, class_logits: FloatArray, class_index: int) -> float:
        return float(class_logits[class_index])

    def pool_windows(self, logits: Logits) -> FloatArray:
        return np.asarray(logits[self.head].max(axis=0))

    def _compute_probabilities(self, logits: Logits) -> Probabilities:
        return sigmoid(self.pool_windows(logits))

    def _decode_logits(self, encoded: EncodedRecord, logits: Logits, labels: Sequence[Label]) -> Prediction:
        probabilities = self._compute_probabilities(logits)
        positives = rank_labels(labels, probabilities, int((probabilities > 0.5).sum()))
        prediction = {f"{key}s": [positive[key] for positive in positives] for key in ("label", "score")}
        return prediction | {"candidates": rank_labels(labels, probabilities, self.top_k)} if self.top_k else prediction

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        outputs = list(outputs)
        gold = [frozenset(self.get_gold_labels(encoded.record)) for encoded, _ in outputs]
        predicted = [frozenset(self.decode_outcome(*output)["labels"]) for output in outputs]
        probabilities = np.array([self._compute_probabilities(logits) for _, logits in outputs])
        targets = np.array([self._build_gold_vector(encoded.record) for encoded, _ in outputs])
        losses = compute_log_losses(targets, probabilities) + compute_log_losses(1 - targets, 1 - probabilities)
        constant = find_constant_prediction(gold, (", ".join(sorted(labels)) or "no label" for labels in predicted))
        metrics = compute_multilabel_metrics(gold, predicted) | {"loss": float(losses.mean())}
        return MetricReport(metrics, {"classes": compute_per_class_metrics(gold, predicted)}, constant)

    def compute_reference_scores(self, train: Sequence[Record], records: Sequence[Record]) -> dict[str, float]:
        return {}

    def _fit_majority_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        counts = count_labels(train, self.get_gold_labels)
        outcome = {"labels": [label for label, count in counts.items() if 2 * count > len(train)]}
        return lambda records: [outcome] * len(records)

    def _decode_margins(self, margins: np.ndarray) -> Prediction:
        return {"labels": [self.spec.labels[index] for index in np.flatnonzero(margins > 0)]}

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        pairs = [(record.labels or (), outcome["labels"]) for record, outcome in outcomes]
        if self.main_metric == "accuracy":
            return build_mean_scorer(np.array([set(gold) == set(predicted) for gold, predicted in pairs], float))
        counts = [count_label_sets([gold], [predicted]) for gold, predicted in pairs]
        return build_count_scorer(counts, COUNT_METRICS[self.main_metric])

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        for record, outcome in outcomes:
            gold, scores = record.labels or (), zip(outcome["labels"], outcome.get("scores", ()), strict=False)
            confidence = max((score for label, score in scores if label not in gold), default=0.5)
            gold_text, predicted_text = (", ".join(sorted(labels)) or NO_LABEL for labels in (gold, outcome["labels"]))
            yield from describe_value_error(record, gold_text, predicted_text, confidence)

    def iter_label_pairs(self, record: Record, outcome: Prediction) -> Iterable[tuple[str, str]]:
        return ()

    def compute_threshold_curves(self, outcomes: Outcomes) -> list[ThresholdCurve]:
        return []

    @property
    def output_schema(self) -> type[OutputSchema]:
        return MultiLabelOutput

    def _is_same_prediction(self, expected: Prediction, actual: Prediction) -> bool:
        return set(expected["labels"]) == set(actual["labels"])
