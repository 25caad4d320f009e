import numpy as np
import pytest
from sklearn.calibration import calibration_curve

from clozekit.metrics.calibration import compute_calibration_error, compute_coverage, compute_coverage_curve


def generate_scores(row_count):
    """Return the scores of an overconfident classifier, and whether each prediction is correct."""
    rng = np.random.default_rng(row_count)
    scores = rng.beta(3, 1, row_count)
    return scores, rng.random(row_count) < scores**2


@pytest.mark.parametrize("row_count", [1, 20, 5000])
def test_calibration_error_matches_the_calibration_curve_of_scikit_learn(row_count):
    scores, is_correct = generate_scores(row_count)
    accuracies, mean_scores = calibration_curve(is_correct, scores, n_bins=15, strategy="uniform")
    bin_sizes, _ = np.histogram(scores, 15, (0, 1))
    expected = np.average(np.abs(accuracies - mean_scores), weights=bin_sizes[bin_sizes > 0])
    assert compute_calibration_error(scores, is_correct) == pytest.approx(expected)


def test_a_bin_includes_its_upper_edge():
    scores, is_correct = np.array([0.55, 0.6, 0.95, 1.0]), np.array([True, False, True, False])
    assert compute_calibration_error(scores, is_correct) == pytest.approx((0.15 + 0.95) / 4)


@pytest.mark.parametrize(("min_score", "coverage", "accuracy"), [(0, 1, 0.5), (0.6, 0.75, 2 / 3), (1, 0, 0)])
def test_coverage_counts_the_scores_at_or_above_the_threshold(min_score, coverage, accuracy):
    point = compute_coverage(np.array([0.5, 0.6, 0.7, 0.9]), np.array([False, True, False, True]), min_score)
    assert point == {"min_score": min_score, "coverage": coverage, "answered_accuracy": pytest.approx(accuracy)}


def test_curve_reaches_each_coverage_with_a_threshold_of_four_decimals():
    scores, is_correct = generate_scores(1000)
    curve = compute_coverage_curve(scores, is_correct, [1, 0.8, 0.25])
    assert [point["coverage"] for point in curve] == pytest.approx([1, 0.8, 0.25], abs=0.003)
    assert curve == [compute_coverage(scores, is_correct, float(f"{point['min_score']:.4f}")) for point in curve]


def test_equal_scores_give_one_point():
    curve = compute_coverage_curve(np.ones(4), np.array([True, True, True, False]), [1, 0.5])
    assert curve == [{"min_score": 1, "coverage": 1, "answered_accuracy": 0.75}]
