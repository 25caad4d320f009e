"""Confidence intervals and statistical ties from a paired bootstrap: every model is scored on the same resamples."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from clozekit.arrays import Float64Array

RESAMPLE_COUNT = 1000
_TAIL_PROBABILITY, _NORMAL_CRITICAL_VALUE = 0.025, 1.96  # for a two-sided 95% interval
_MIN_GROUP_COUNT = 20  # with fewer groups, a cluster bootstrap is too coarse
_MAX_BLOCK_ELEMENTS = 2**22


class ScoreEstimate(NamedTuple):
    mean: float
    errors: Float64Array  # for each resample, the deviation from `mean` due to the sampling of rows and seeds
    seed_count: int = 1
    seed_mean_variance: float = 0.0  # the sample variance between seeds, divided by `seed_count`

    @classmethod
    def from_resamples(cls, scores: Float64Array, resampled_scores: Float64Array, model_index: int) -> Self:
        """Combine `scores`, of shape (seeds,), and `resampled_scores`, of shape (seeds, resamples).

        `model_index` seeds the simulated between-seed noise, which must be independent across models.
        """
        seed_count, errors = len(scores), resampled_scores - resampled_scores.mean(axis=1, keepdims=True)
        row_errors = errors.mean(axis=0)
        if seed_count == 1:
            return cls(float(scores[0]), row_errors)
        # The resamples already include the seed-by-row interaction, so subtract it from the between-seed variance.
        seed_variance = float(scores.var(ddof=1))
        interaction_variance = (errors - row_errors).var(axis=1).sum() / (seed_count - 1)
        standard_error = (max(seed_variance - interaction_variance, 0) / seed_count) ** 0.5
        seed_errors = np.random.default_rng([1, model_index]).normal(0, standard_error, len(row_errors))
        return cls(float(scores.mean()), row_errors + seed_errors, seed_count, seed_variance / seed_count)

    def compute_confidence_interval(self, row_count: int, min_score: float) -> tuple[float, float]:
        """Return the 95% confidence interval, within [`min_score`, 1].

        Each half is at least 3 / `row_count` wide (the rule of three), since resamples contain only observed errors.
        """
        from scipy.special import expit, logit

        correction = _compute_t_correction([self], self.errors.var(), _NORMAL_CRITICAL_VALUE)
        offsets = correction * np.quantile(self.errors, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY])
        bounds = [*(self.mean + offsets), self.mean - 3 / row_count, self.mean + 3 / row_count]
        # A bounded score varies less near its bounds, so the same interval on the logit scale is included too.
        if 0 < (fraction := (self.mean - min_score) / (1 - min_score)) < 1:
            logit_offsets = offsets / ((1 - min_score) * fraction * (1 - fraction))
            bounds.extend(min_score + (1 - min_score) * expit(logit(fraction) + logit_offsets))
        return max(float(min(bounds)), min_score), min(float(max(bounds)), 1.0)


class ScoreGap(NamedTuple):
    """The difference between the highest mean score and a model's mean score, and its margin of error."""

    difference: float
    margin: float

    @property
    def is_tie(self) -> bool:
        return self.difference <= self.margin


def iter_resample_counts(groups: Sequence[Hashable | None]) -> Iterator[Float64Array]:
    """Yield blocks of shape (resamples, rows) with the number of times that each resample includes each row.

    `groups` has one key per row. Rows with the same key, such as those of one article, are resampled together.
    """
    ids_by_group = {group: group_id for group_id, group in enumerate(dict.fromkeys(groups))}
    group_ids = np.array([ids_by_group[group] for group in groups])
    if None in ids_by_group or len(ids_by_group) < _MIN_GROUP_COUNT:
        group_ids = np.arange(len(groups))
    group_count, block_size = int(group_ids.max()) + 1, max(1, _MAX_BLOCK_ELEMENTS // len(groups))
    rng = np.random.default_rng(0)
    for start in range(0, RESAMPLE_COUNT, block_size):
        resamples = rng.integers(group_count, size=(min(block_size, RESAMPLE_COUNT - start), group_count))
        yield np.array([np.bincount(resample, minlength=group_count)[group_ids] for resample in resamples], np.float64)


def compute_difference_interval(difference: float, resampled: Float64Array, row_count: int) -> tuple[float, float]:
    """Return the 95% confidence interval of the difference between two models' scores on the same rows."""
    low, high = np.quantile(resampled, [_TAIL_PROBABILITY, 1 - _TAIL_PROBABILITY]).tolist()
    return min(low, difference - 3 / row_count), max(high, difference + 3 / row_count)  # the rule of three


def compute_score_gaps(estimates: Sequence[ScoreEstimate], row_count: int) -> list[ScoreGap]:
    """Compare each model with the best one. Margins correct for its selection, as in Hsu's multiple comparisons."""
    errors = np.array([estimate.errors for estimate in estimates])
    best_index = int(np.argmax([estimate.mean for estimate in estimates]))
    best, score_gaps = estimates[best_index], []
    for estimate in estimates:
        differences = errors - estimate.errors
        standard_errors = np.maximum(differences.std(axis=1), 1e-12)
        max_statistics = (differences / standard_errors[:, None]).max(axis=0)
        critical_value = max(float(np.quantile(max_statistics, 1 - _TAIL_PROBABILITY)), _NORMAL_CRITICAL_VALUE)
        correction = _compute_t_correction([best, estimate], standard_errors[best_index] ** 2, critical_value)
        margin = critical_value * standard_errors[best_index] * correction
        score_gaps.append(ScoreGap(best.mean - estimate.mean, max(float(margin), 3 / row_count)))
    return score_gaps


def _compute_t_correction(estimates: Sequence[ScoreEstimate], variance: float, critical_value: float) -> float:
    """Return the factor that widens a normal margin, because few seeds estimate the between-seed part of `variance`.

    That part has its own t quantile, as in Banerjee's interval. Welch's degrees of freedom for the total variance
    would be too high whenever a few seeds agree by chance.
    """
    from scipy.special import ndtr, stdtrit

    if not (seed_variance := sum(estimate.seed_mean_variance for estimate in estimates)):
        return 1.0
    degrees_of_freedom = seed_variance**2 / sum(
        estimate.seed_mean_variance**2 / max(estimate.seed_count - 1, 1) for estimate in estimates
    )
    t_ratio = stdtrit(degrees_of_freedom, ndtr(critical_value)) / critical_value
    return float(np.sqrt(1 + (t_ratio**2 - 1) * seed_variance / max(variance, 1e-24)))
