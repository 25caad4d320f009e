"""Relates a classifier's scores to its accuracy: temperature scaling, calibration error and coverage.

`scores` has the probability of each row's predicted class, and `is_correct` whether that class is correct.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import Float64Array
from clozekit.metrics.label_counts import compute_mean, divide_or_zero
from clozekit.schemas.results import CoveragePoint

Scores = NDArray[np.float64]
Correctness = NDArray[np.bool_]

_BIN_COUNT = 15
_THRESHOLD_SCALE = 10**4  # thresholds have four decimals, as they do when printed
# The priors of the scale's logarithm and of the shift are Student's t distributions of these widths. Their heavy tails
# let a few confident errors override them.
_PRIOR_WIDTHS, _PRIOR_EXPONENT = np.array([0.35, 3.0]), 1.5


class Calibration(NamedTuple):
    """Calibrated logits are `scale * logits + shift`."""

    scale: float = 1.0
    shift: float = 0.0


def compute_log_loss(
    logits: Float64Array, targets: Float64Array, weights: Float64Array, is_multi_label: bool
) -> tuple[float, Float64Array]:
    """Return the weighted sum of the cross-entropies, and its gradient with respect to `logits`."""
    from scipy.special import expit, log_softmax

    if is_multi_label:
        losses, gradient = np.logaddexp(0, logits) - targets * logits, expit(logits) - targets
    else:
        log_probabilities = log_softmax(logits, axis=1)
        losses = -targets * log_probabilities
        gradient = np.exp(log_probabilities) * targets.sum(axis=1, keepdims=True) - targets
    return float((losses * weights).sum()), gradient * weights


def fit_calibration(
    logits: Float64Array, targets: Float64Array, weights: Float64Array, is_multi_label: bool
) -> Calibration:
    """Minimize the log loss of held-out rows. A prior keeps the result of a few rows near the identity.

    Only multiple labels get a shift, since it does not change a softmax.
    """
    from scipy.optimize import minimize

    mean_weight = divide_or_zero(float(weights.sum()), int(np.count_nonzero(weights)))
    weights = weights / (mean_weight or 1)  # class weights add no evidence

    def compute_objective(parameters: Float64Array) -> tuple[float, Float64Array]:
        scaled_logits = np.exp(parameters[0]) * logits
        loss, gradient = compute_log_loss(scaled_logits + parameters[1], targets, weights, is_multi_label)
        derivatives = np.array([np.vdot(gradient, scaled_logits), gradient.sum()])
        squares = _PRIOR_WIDTHS**2 + parameters**2
        penalty = _PRIOR_EXPONENT * float(np.log(squares).sum())
        return loss + penalty, derivatives + 2 * _PRIOR_EXPONENT * parameters / squares

    log_scale, shift = minimize(compute_objective, np.zeros(2), jac=True, method="L-BFGS-B").x
    return Calibration(float(np.exp(log_scale)), float(shift) if is_multi_label else 0.0)


def compute_calibration_error(scores: Scores, is_correct: Correctness) -> float:
    """Return the expected calibration error over 15 bins of equal width, each of which includes its upper edge."""
    bin_indices = np.digitize(scores, np.arange(1, _BIN_COUNT) / _BIN_COUNT, right=True)
    return float(np.abs(np.bincount(bin_indices, weights=scores - is_correct)).sum() / len(scores))


def compute_coverage(scores: Scores, is_correct: Correctness, min_score: float) -> CoveragePoint:
    """Return the fraction of rows with a score of at least `min_score`, and their accuracy, which is 0 for no rows."""
    is_answered = scores >= min_score
    accuracy = compute_mean(is_correct[is_answered].tolist())
    return CoveragePoint(min_score=min_score, coverage=float(is_answered.mean()), answered_accuracy=accuracy)


def compute_coverage_curve(scores: Scores, is_correct: Correctness, coverages: Iterable[float]) -> list[CoveragePoint]:
    """Return a point for each distinct threshold that reaches one of `coverages`, the lowest threshold first."""
    quantiles = np.quantile(scores, [1 - coverage for coverage in coverages], method="lower")
    thresholds = np.unique(np.floor(quantiles * _THRESHOLD_SCALE) / _THRESHOLD_SCALE)
    return [compute_coverage(scores, is_correct, threshold) for threshold in thresholds.tolist()]
