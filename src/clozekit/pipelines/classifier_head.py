"""Fits a classifier's head to the frozen encoder before fine-tuning, and calibrates it afterwards."""

import logging
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import Float64Array, IntArray
from clozekit.baselines.out_of_fold import assign_folds, find_classes_in_other_folds, sample_rare_targets_first
from clozekit.batching.batch import Batch
from clozekit.evaluation.result_store import EvaluatedRun
from clozekit.inference.predictor import IndexedLogits
from clozekit.metrics.calibration import Calibration, fit_calibration
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.pooled_head import center_features, output_features, set_output_projection
from clozekit.modeling.serialization.saving import rescale_outputs
from clozekit.pipelines.leakage import compute_duplicate_keys
from clozekit.schemas.record_serialization import serialize_record
from clozekit.schemas.records import Record
from clozekit.storage.fingerprint import compute_digest
from clozekit.tasks.base import EncodedRecord, Logits, Task
from clozekit.text.label_names import match_label_names, split_label_words
from clozekit.training.config import TrainingConfig
from clozekit.training.distributed import ProcessGroup
from clozekit.training.linear_head import HeadPrior, HeadSamples, count_targets, fit_linear_head, predict_out_of_fold

log = logging.getLogger(__name__)

Outputs = Sequence[tuple[EncodedRecord, Logits]]
FeatureCache = dict[str, Float64Array]  # by digest of the rows; valid for one encoder, tokenization and seed

MAX_CLASS_COUNT = 2500  # the fit has several float64 arrays of shape [sampled rows, classes]

# The sample includes every row if `Task.has_few_rows`, as the dev estimate requires.
_MIN_SAMPLE_SIZE, _MAX_SAMPLE_SIZE, _SAMPLE_ROWS_PER_CLASS = 2000, 10_000, 64
_SHORT_RUN_SAMPLE_FRACTION = 1 / 4  # the smallest sample, as a fraction of the usual size
_TARGET_CHUNK_SIZE = 1000
_FOLD_COUNT = 10
_CENTERING_TOKENS = 1024
_SPREAD_SAMPLE_SIZE = 128
_HALF_SPREAD_ROWS = 2.5  # rows per class at which unseen rows get half of the spread, on a logarithmic scale


def has_stored_head(source_config: ModelConfig, config: ModelConfig) -> bool:
    """Return whether the base model is a classifier that has all the classes of `config`, which then keeps its head."""
    if (source_config.task_head, source_config.problem_type) != (config.task_head, config.problem_type):
        return False
    if source_config.has_pooled_head and not source_config.shares_pooled_head(config.with_pooled_head(True)):
        return False
    return set(match_label_names(config.labels, source_config.labels).values()) <= set(source_config.labels)


def _compute_training_scale(class_count: int) -> float:
    """Return the factor that softens the head, which already fits the training rows and would leave no gradient."""
    return 0.165 * math.log(class_count + 1)


def _compute_sample_size(class_count: int, config: TrainingConfig) -> int:
    """Sample no more rows than the run trains on, since encoding them would otherwise dominate a short run."""
    max_size = min(max(_MIN_SAMPLE_SIZE, _SAMPLE_ROWS_PER_CLASS * class_count), _MAX_SAMPLE_SIZE)
    trained_count = config.steps * config.batch_size if config.steps else max_size
    return min(max(trained_count, round(_SHORT_RUN_SAMPLE_FRACTION * max_size)), max_size)


@dataclass
class ClassifierHead:
    task: Task
    backend: TorchBackend
    process_group: ProcessGroup
    iter_logits: Callable[[list[EncodedRecord]], IndexedLogits]
    feature_cache: FeatureCache
    out_of_fold_outputs: Outputs = ()  # the calibrated logits of linear heads, for the rows that `fit` sampled
    _linear_calibration: Calibration = field(default_factory=Calibration)
    _linear_spread: float = 0.0
    _has_untrained_folds: bool = False  # whether most rows' classes have no row in another fold

    def fit(self, records: Sequence[Record], config: TrainingConfig) -> None:
        """Set the output projection. The result depends only on the arguments, so a resumed run repeats it."""
        task, seed = self.task, config.seed
        indicators, target_counts = self._summarize_targets(records)
        sample_size = _compute_sample_size(len(task.spec.labels), config)
        rows, row_weights = sample_rare_targets_first(indicators, sample_size, seed)
        sample = task.encode_records([records[row] for row in rows])
        targets, weights = task.build_class_targets([encoded.record for encoded in sample])
        labels = task.spec.labels if records[0].is_single_text else []
        names = task.encode_records([Record(split_label_words(label)) for label in labels])
        self._center_features(sample, seed)
        key = compute_digest([serialize_record(encoded.record) for encoded in (*sample, *names)])
        if (features := self.feature_cache.get(key)) is None:
            features = self.feature_cache[key] = self._compute_features([*sample, *names])
        samples = HeadSamples(features[: len(rows)], targets, weights * row_weights[:, None])
        prior = HeadPrior.from_counts(target_counts, features[len(rows) :] if names else None, task.is_multi_label)
        folds = self._assign_folds([encoded.record for encoded in sample], seed)
        head, logits = self.process_group.run_on_main_process(
            lambda: (fit_linear_head(samples, prior), predict_out_of_fold(samples, prior, folds))
        )
        training_scale = _compute_training_scale(len(task.spec.labels))
        set_output_projection(self.backend.network, head.weight * training_scale, head.bias * training_scale)
        calibration_weights = samples.weights
        is_untrained = ~find_classes_in_other_folds(targets > 0, folds)[np.arange(len(rows)), targets.argmax(axis=1)]
        self._has_untrained_folds = not task.is_multi_label and bool(is_untrained.mean() > 0.5)
        if self._has_untrained_folds:  # the errors of these rows would flatten all scores
            calibration_weights = samples.weights * ~is_untrained[:, None]
        scale, shift = fit_calibration(logits, samples.targets, calibration_weights, task.is_multi_label)
        self._linear_calibration = Calibration(scale / training_scale, shift)
        self._linear_spread = self._compute_spread(logits) * training_scale
        row_logits = (scale * logits + shift).astype(np.float32)[:, None]
        self.out_of_fold_outputs = [
            (encoded, {task.head: values}) for encoded, values in zip(sample, row_logits, strict=True)
        ]

    def log_estimate_issues(self) -> None:
        if self._has_untrained_folds:
            log.warning(
                "Most classes have only one distinct text or group, which cannot be both trained on and held out. The "
                "dev estimate is therefore too low, and the scores are barely calibrated. Add rows, or pass --test."
            )

    def summarize_estimate(self) -> dict[str, Any]:
        """Return the `SplitResult` of `out_of_fold_outputs`."""
        records = [encoded.record for encoded, _ in self.out_of_fold_outputs]
        metrics, details, _ = self.task.compute_metrics(self.out_of_fold_outputs)
        summary = {"rows": len(records), "is_estimate": True, "metrics": metrics, **details}
        return summary | self.task.compute_reference_scores(records, records)

    def build_estimated_run(self, seed: int) -> EvaluatedRun:
        outcomes = [self.task.decode_outcome(*output) for output in self.out_of_fold_outputs]
        return EvaluatedRun(
            seed=seed, metrics=self.summarize_estimate()["metrics"], outcomes=outcomes, flags=["estimate"]
        )

    def transfer_calibration(self) -> None:
        """Give the fine-tuned head the calibration of the linear head, if `fit` was called.

        Fine-tuning spreads the logits of the training rows, and those of unseen rows less, if there are few rows.
        """
        if not self._linear_spread:
            return
        sample = [encoded for encoded, _ in self.out_of_fold_outputs]
        sample = random.Random(0).sample(sample, min(len(sample), _SPREAD_SAMPLE_SIZE))
        spread = self._compute_spread(self._pool_logits(logits for _, logits in self.iter_logits(sample)))
        rows_per_class = len(self.out_of_fold_outputs) / len(self.task.spec.labels)
        exponent = rows_per_class / (rows_per_class + _HALF_SPREAD_ROWS)
        factor = (self._linear_spread / (spread or self._linear_spread)) ** exponent
        rescale_outputs(self.backend.network, self.task.head, *(factor * value for value in self._linear_calibration))

    def calibrate(self, outputs: Outputs) -> Outputs:
        """Calibrate the head on the outputs of rows that did not train it, and return their calibrated logits."""
        task, pooled_logits = self.task, self._pool_logits(logits for _, logits in outputs)
        targets, weights = task.build_class_targets([encoded.record for encoded, _ in outputs])
        scale, shift = fit_calibration(pooled_logits, targets, weights, task.is_multi_label)
        rescale_outputs(self.backend.network, task.head, scale, shift)
        return [(encoded, {task.head: scale * logits[task.head] + shift}) for encoded, logits in outputs]

    def _summarize_targets(self, records: Sequence[Record]) -> tuple[NDArray[np.bool_], Float64Array]:
        """Return each record's class indicators and the sum of `count_targets`, in chunks to limit peak memory."""
        indicators, counts = [], np.zeros((2, len(self.task.spec.labels)))
        for targets, weights in map(self.task.build_class_targets, batched(records, _TARGET_CHUNK_SIZE)):
            indicators.append(targets > 0)
            counts += count_targets(targets, weights)
        return np.concatenate(indicators), counts

    def _pool_logits(self, record_logits: Iterable[Logits]) -> Float64Array:
        return np.array(list(map(self.task.pool_windows, record_logits)), np.float64)

    def _compute_spread(self, logits: Float64Array) -> float:
        """Return the standard deviation over the rows, without the component that a softmax ignores."""
        deviations = logits - logits.mean(axis=0)
        return float(np.std(deviations if self.task.is_multi_label else deviations - deviations.mean(axis=1)[:, None]))

    def _center_features(self, sample: Sequence[EncodedRecord], seed: int) -> None:
        windows = random.Random(seed).sample([encoded.examples[0] for encoded in sample], len(sample))
        window_count = int(np.cumsum(list(map(len, windows))).searchsorted(_CENTERING_TOKENS)) + 1
        for bias in center_features(self.backend, Batch.concatenate(windows[:window_count])):
            self.process_group.broadcast_tensor(bias)  # GPU kernels are not deterministic

    def _compute_features(self, encoded_records: list[EncodedRecord]) -> Float64Array:
        """Return the mean over each record's windows."""
        with output_features(self.backend.network):
            means = {index: logits[self.task.head].mean(axis=0) for index, logits in self.iter_logits(encoded_records)}
        return np.array([means[index] for index in range(len(means))], np.float64)

    def _assign_folds(self, records: Sequence[Record], seed: int) -> IntArray:
        keys = zip(records, compute_duplicate_keys(self.task.tokenizer, records), strict=True)
        strata = [sorted(self.task.get_gold_labels(record)) for record in records]
        return assign_folds([record.group or key for record, key in keys], strata, seed) % _FOLD_COUNT
