"""Scores from a head with one output: for a pair of texts (a cross-encoder), or for a single text."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import FloatArray
from clozekit.baselines.interface import Baseline, BaselinePredictor
from clozekit.baselines.tfidf import fit_tfidf_cosine, fit_tfidf_ridge
from clozekit.data.parsers.scores import SCORED_TEXT_SCHEMA
from clozekit.errors import ClozekitError
from clozekit.metrics.correlation import (
    compute_binarized_f1,
    compute_pearson,
    compute_regression_metrics,
    compute_spearman,
)
from clozekit.schemas import predictions as schemas
from clozekit.schemas.manifest import ScoreActivation, TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.options import FinetuneOptions
from clozekit.schemas.records import Record
from clozekit.tasks.base import (
    EncodedRecord,
    ExplainedOutput,
    Logits,
    Outcomes,
    Prediction,
    RecordLogitPairs,
    Task,
    TrainingDefaults,
)
from clozekit.tasks.common.bootstrap_scorers import BootstrapScorer, build_index_scorer
from clozekit.tasks.common.examples import build_pair_rows
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.tasks.common.prediction_errors import Misprediction, describe_value_error
from clozekit.tasks.common.probabilities import sigmoid
from clozekit.tasks.sequence_base import SequenceTask

_SINGLE_TEXT_VARIANT = "single-text"
_UNIT_WEIGHT = np.ones(1, np.float32)
_SCORE_TOLERANCE = 0.05  # maximum difference between matching scores, as a fraction of the score range
_ACTIVATIONS: dict[ScoreActivation, Callable[[FloatArray], Any]] = {"sigmoid": sigmoid, "tanh": np.tanh}


@dataclass(frozen=True)
class SimilarityTask(SequenceTask):
    """A cross-encoder. It trains on targets that are normalized to [-2, 2], whatever the range of the data."""

    is_normalized: bool = False

    description = "A model that scores the similarity of two texts"
    pipeline_tag = "text-ranking"
    record_schema = SCORED_TEXT_SCHEMA
    option_names = frozenset({"siamese"})
    # sentence-transformers splits no text into windows, so a shorter length would give it other scores.
    defaults = TrainingDefaults(learning_rate=3e-5, saves_full_length=True)
    accepts_prompt = True
    is_explainable = True
    problem_type: ClassVar[str | None] = "regression"
    metric_names: ClassVar[tuple[str, ...]] = ("pearson", "spearman")
    # A passage is relevant to a reranker's query if any of its windows is.
    published_fields: ClassVar[Mapping[str, Any]] = {"uses_max_window": True}
    error_measure = "absolute error"
    render_expression = (
        "[prediction.embedding ? showNote(`An embedding with ${prediction.embedding.length} dimensions`)"
        ' : createElement("p", {}, `Score: ${prediction.score.toFixed(3)}`)]'
    )

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        scores = [record.score for record in train_records if record.score is not None]
        if min(scores) == max(scores):
            raise ClozekitError(
                f"{train_records[0].location} and every other training row have the score {scores[0]:g}, so the "
                "targets are constant. Add rows with other scores, or select the score column with --label."
            )
        variant = _SINGLE_TEXT_VARIANT if train_records[0].text2 is None else None
        spec = TaskSpec(task=options.task, variant=variant, labels=["score"], score_range=(min(scores), max(scores)))
        return cls.apply_variant_options(spec, options)

    @classmethod
    def apply_variant_options(cls, spec: TaskSpec, options: DatasetOptions) -> TaskSpec:
        if spec.variant == _SINGLE_TEXT_VARIANT:
            if options.siamese:
                raise ClozekitError(
                    "--siamese requires a pair of texts, but each training row has one. Select the second with "
                    "--text2, or omit --siamese to predict a score per text."
                )
            return spec
        variant, labels = ("siamese", []) if options.siamese else (None, ["score"])
        return spec.model_copy(update={"variant": variant, "labels": labels})

    def prepare_training(self, options: FinetuneOptions, train: Sequence[Record], dev: Sequence[Record]) -> Self:
        return replace(self, is_normalized=True)

    @property
    def output_transform(self) -> tuple[float, float] | None:
        return self._scale_and_shift

    @property
    def _scale_and_shift(self) -> tuple[float, float]:
        """The linear map from the head's output to a score."""
        if not (self.is_normalized and self.spec.score_range):
            return 1.0, 0.0
        low, high = self.spec.score_range
        return (high - low) / 4, (low + high) / 2

    def _build_target(self, record: Record) -> tuple[NDArray[Any], FloatArray]:
        assert record.score is not None
        scale, shift = self._scale_and_shift
        return np.array([(record.score - shift) / scale], np.float32), _UNIT_WEIGHT

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        scale, shift = self._scale_and_shift
        uses_max_window = self.spec.uses_max_window and encoded.record.text2 is not None
        logit = logits[self.head].max() if uses_max_window else logits[self.head].mean()
        output = _ACTIVATIONS[self.spec.score_activation](np.asarray(logit)) if self.spec.score_activation else logit
        return {"score": shift + scale * float(output)}

    def select_explained_output(self, encoded: EncodedRecord, logits: Logits) -> ExplainedOutput:
        if "score" not in self.decode_prediction(encoded, logits):
            raise ClozekitError(
                f"{encoded.record.location} has one text, whose embedding cannot be explained. Pass a pair of texts, "
                "or omit --explain."
            )
        return lambda *output: self.decode_prediction(*output)["score"]

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        outputs = list(outputs)
        gold = [float(encoded.record.score or 0) for encoded, _ in outputs]
        predicted = [self.decode_prediction(*output)["score"] for output in outputs]
        metrics = compute_regression_metrics(gold, predicted)
        if self.spec.score_range is None:  # a published model's scale may differ from the data's
            del metrics["rmse"]
        elif self.spec.score_range == (0, 5) and self.spec.variant != _SINGLE_TEXT_VARIANT:  # KLUE-STS's metric
            metrics["f1"] = compute_binarized_f1(gold, predicted, 3)
        is_constant = np.ptp(predicted) < 0.01 * self._scale_and_shift[0] and np.ptp(gold) > 0
        return MetricReport(metrics, {}, f"{predicted[0]:.3g}" if is_constant else None)

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        return {"TF-IDF cosine": self._fit_cosine_baseline}

    def _fit_cosine_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        compute_cosines, (low, high) = fit_tfidf_cosine(train), self.spec.score_range or (0, 1)
        return lambda records: [{"score": low + (high - low) * cosine} for cosine in compute_cosines(records)]

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        gold, predicted = np.array([(record.score, outcome["score"]) for record, outcome in outcomes]).T
        correlate = compute_pearson if self.main_metric == "pearson" else compute_spearman
        return build_index_scorer(lambda indices: correlate(gold[indices], predicted[indices]))

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        for record, outcome in outcomes:
            gold, predicted = record.score, outcome["score"]
            yield from describe_value_error(record, f"{gold:.2f}", f"{predicted:.2f}", abs(predicted - gold))

    def get_input_schema(self, columns: Collection[str]) -> type[schemas.InputSchema]:
        return schemas.PairInput if columns else schemas.TextOrPairInput  # a published model may score single texts

    @property
    def output_schema(self) -> type[schemas.OutputSchema]:
        return schemas.ScoreOutput

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        return build_pair_rows()

    def compute_agreement(self, expected: Sequence[Prediction], actual: Sequence[Prediction]) -> float:
        errors = [abs(first["score"] - second["score"]) for first, second in zip(expected, actual, strict=True)]
        return float(np.mean(np.array(errors) <= self._compute_score_tolerance(expected)))

    def _compute_score_tolerance(self, expected: Sequence[Prediction]) -> float:
        low, high = self.spec.score_range or (0, max(1.0, *(abs(row.get("score", 0)) for row in expected)))
        return _SCORE_TOLERANCE * (high - low)


class TextScoringTask(SimilarityTask):
    """Regression on single texts."""

    description = "A model that scores a text"
    pipeline_tag = "text-classification"

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        return {"TF-IDF ridge": self._fit_ridge_baseline}

    def _fit_ridge_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        compute_scores = fit_tfidf_ridge(train)
        return lambda records: [{"score": score} for score in compute_scores(records)]

    def get_input_schema(self, columns: Collection[str]) -> type[schemas.InputSchema]:
        return schemas.TextInput

    build_example_rows = Task.build_example_rows
