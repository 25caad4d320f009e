"""Confidence intervals and ties, in simulations with known true scores."""

import numpy as np
import pytest
from scipy import stats

from clozekit.metrics.bootstrap import RESAMPLE_COUNT, ScoreEstimate, compute_score_gaps, iter_resample_counts

ROW_COUNT, SIMULATION_COUNT = 200, 300


def build_resample_counts(groups):
    return np.concatenate(list(iter_resample_counts(groups)))


def estimate_accuracy(is_correct, counts, model_index=0):
    return ScoreEstimate.from_resamples(
        is_correct.mean(axis=1), is_correct @ counts.T / counts.sum(axis=1), model_index
    )


def simulate_correctness(rng, ability, row_effects, seed_count, seed_std):
    """Sample a probit model with effects for the row, the model and row, the seed, and the seed and row."""
    noise = 0.4 * rng.standard_normal(ROW_COUNT) + 0.5 * rng.standard_normal((seed_count, ROW_COUNT))
    return (ability + seed_std * rng.standard_normal((seed_count, 1)) + row_effects + noise > 0).astype(float)


@pytest.mark.parametrize(("seed_count", "seed_std"), [(1, 0), (3, 0), (3, 0.2), (5, 0.2)])
def test_intervals_cover_true_score_and_equal_models_are_tied(seed_count, seed_std):
    rng, counts = np.random.default_rng(0), build_resample_counts([None] * ROW_COUNT)
    true_score = stats.norm.cdf(1 / np.sqrt(1 + 0.4**2 + 0.5**2 + seed_std**2))
    covered_count = tied_count = significant_count = 0
    for _ in range(SIMULATION_COUNT):
        row_effects = rng.standard_normal(ROW_COUNT)
        estimates = [
            estimate_accuracy(simulate_correctness(rng, ability, row_effects, seed_count, seed_std), counts, index)
            for index, ability in enumerate([1, 1, 1, 1, 0])
        ]
        low, high = estimates[0].compute_confidence_interval(ROW_COUNT, 0)
        equal_model_gap, *_, worse_model_gap = compute_score_gaps(estimates, ROW_COUNT)
        covered_count += low <= true_score <= high
        tied_count += equal_model_gap.is_tie
        significant_count += not worse_model_gap.is_tie
    assert covered_count / SIMULATION_COUNT >= 0.935
    assert tied_count / SIMULATION_COUNT >= 0.95
    assert significant_count / SIMULATION_COUNT >= 0.85


@pytest.mark.parametrize(("seed_count", "seed_std"), [(1, 0), (2, 0.5), (3, 0), (3, 0.2), (3, 0.5), (3, 1), (5, 0.5)])
def test_interval_coverage_is_at_least_nominal_for_any_seed_variance(seed_count, seed_std):
    rng, counts = np.random.default_rng(1), build_resample_counts([None] * ROW_COUNT)
    true_score, is_covered = stats.norm.cdf(1 / np.sqrt(1 + 0.4**2 + 0.5**2 + seed_std**2)), []
    for _ in range(1000):
        is_correct = simulate_correctness(rng, 1, rng.standard_normal(ROW_COUNT), seed_count, seed_std)
        low, high = estimate_accuracy(is_correct, counts).compute_confidence_interval(ROW_COUNT, 0)
        is_covered.append(low <= true_score <= high)
    assert 0.936 <= np.mean(is_covered) <= 0.99  # the lower bound is two standard errors below 0.95


@pytest.mark.parametrize("seed_std", [0.2, 0.5])
def test_model_with_unstable_seeds_is_tied_with_an_equally_good_baseline(seed_std):
    rng, counts, is_tied = np.random.default_rng(2), build_resample_counts([None] * ROW_COUNT), []
    baseline_ability = np.sqrt((1 + 0.4**2 + 0.5**2) / (1 + 0.4**2 + 0.5**2 + seed_std**2))
    for _ in range(1000):
        row_effects = rng.standard_normal(ROW_COUNT)
        model = estimate_accuracy(simulate_correctness(rng, 1, row_effects, 3, seed_std), counts)
        baseline = estimate_accuracy(simulate_correctness(rng, baseline_ability, row_effects, 1, 0), counts, 1)
        is_tied.append(all(gap.is_tie for gap in compute_score_gaps([model, baseline], ROW_COUNT)))
    assert np.mean(is_tied) >= 0.936


def test_cluster_bootstrap_has_correct_coverage_for_correlated_rows():
    rng, groups = np.random.default_rng(0), np.arange(ROW_COUNT) // 5
    counts_by_unit = {"group": build_resample_counts(groups.tolist()), "row": build_resample_counts([None] * ROW_COUNT)}
    covered_counts = dict.fromkeys(counts_by_unit, 0)
    for _ in range(SIMULATION_COUNT):
        is_correct = (rng.random(ROW_COUNT // 5) < 0.6)[groups][None].astype(float)
        for unit, counts in counts_by_unit.items():
            low, high = estimate_accuracy(is_correct, counts).compute_confidence_interval(ROW_COUNT, 0)
            covered_counts[unit] += low <= 0.6 <= high
    assert covered_counts["group"] / SIMULATION_COUNT >= 0.915 > 0.75 > covered_counts["row"] / SIMULATION_COUNT


def test_paired_comparison_distinguishes_models_with_overlapping_intervals():
    counts, indices = build_resample_counts([None] * ROW_COUNT), np.arange(ROW_COUNT)
    is_correct = (indices < 140)[None].astype(float)
    estimates = [estimate_accuracy(is_correct, counts), estimate_accuracy(is_correct * (indices >= 10), counts)]
    assert estimates[1].compute_confidence_interval(ROW_COUNT, 0)[1] > estimates[0].mean
    assert [gap.is_tie for gap in compute_score_gaps(estimates, ROW_COUNT)] == [True, False]


def test_confidence_interval_matches_scipy():
    is_correct = (np.random.default_rng(0).random(500) < 0.8).astype(float)
    expected = stats.bootstrap((is_correct,), np.mean, method="percentile", rng=0).confidence_interval
    estimate = estimate_accuracy(is_correct[None], build_resample_counts([None] * 500))
    assert estimate.compute_confidence_interval(500, 0) == pytest.approx(expected, abs=0.005)


def test_perfect_score_interval_follows_rule_of_three():
    assert estimate_accuracy(np.ones((1, 20)), build_resample_counts([None] * 20)).compute_confidence_interval(
        20, 0
    ) == (0.85, 1)


def test_large_input_is_resampled_in_blocks():
    block_sizes = [len(block) for block in iter_resample_counts([None] * 20_000)]
    assert sum(block_sizes) == RESAMPLE_COUNT
    assert max(block_sizes) < RESAMPLE_COUNT / 4
