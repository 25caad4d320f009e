"""Adapts bootstrap estimates to out-of-fold predictions.

A bootstrap over rows treats their errors as independent. They are not, because the folds' training sets overlap.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from clozekit.arrays import Float64Array
from clozekit.metrics.bootstrap import ScoreEstimate
from clozekit.tasks.common.bootstrap_scorers import BootstrapScorer

_MIN_VARIANCE = 1e-12  # below this, the resamples differ only by rounding


def compute_fold_scores(scorer: BootstrapScorer, fold_indices: Sequence[int], row_count: int) -> Float64Array:
    """Return the score of each fold. Without `fold_indices`, all rows are one fold."""
    indices = np.array(fold_indices or [0] * row_count)
    return scorer((np.unique(indices)[:, None] == indices).astype(np.float64))


def correct_for_overlap(estimate: ScoreEstimate, fold_count: int) -> ScoreEstimate:
    return estimate._replace(errors=estimate.errors * _compute_overlap_factor(fold_count) ** 0.5)


def compute_fold_interval(
    estimate: ScoreEstimate, run_fold_scores: Sequence[Float64Array], row_count: int, min_score: float
) -> tuple[float, float]:
    """Widen the 95% confidence interval of an uncorrected `estimate` for the overlap of the folds.

    The variance between folds replaces that of the bootstrap if it is larger, as it is when training is unstable.
    """
    low, high = estimate.compute_confidence_interval(row_count, min_score)
    fold_variances = [scores.var(ddof=1) / len(scores) for scores in run_fold_scores if len(scores) > 1]
    if not fold_variances:
        return low, high
    variance = float(estimate.errors.var())
    variance_ratio = max(fmean(fold_variances) / variance, 1) if variance > _MIN_VARIANCE else 1
    scale, mean = (variance_ratio * _compute_overlap_factor(len(run_fold_scores[0]))) ** 0.5, estimate.mean
    return max(mean - scale * (mean - low), min_score), min(mean + scale * (high - mean), 1.0)


def _compute_overlap_factor(fold_count: int) -> float:
    """Return Nadeau and Bengio's correction, which replaces the variance's factor 1 / K with 1 / K + 1 / (K - 1)."""
    return 1 + fold_count / (fold_count - 1) if fold_count > 1 else 1
