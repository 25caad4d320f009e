import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

from clozekit.baselines.out_of_fold import sample_rare_targets_first
from clozekit.metrics.calibration import fit_calibration
from clozekit.training.linear_head import HeadPrior, HeadSamples, count_targets, fit_linear_head, predict_out_of_fold

CLASS_COUNT, SIZE = 8, 32
CENTERS = np.random.default_rng(0).normal(size=(CLASS_COUNT, SIZE))


def generate_samples(rows_per_class, seed):
    labels = np.repeat(np.arange(CLASS_COUNT), rows_per_class)
    features = CENTERS[labels] + 2.5 * np.random.default_rng(seed).normal(size=(len(labels), SIZE))
    return HeadSamples(features, np.eye(CLASS_COUNT)[labels], np.ones((len(labels), 1)))


def build_prior(samples, name_features=None, is_multi_label=False):
    return HeadPrior.from_counts(count_targets(samples.targets, samples.weights), name_features, is_multi_label)


def compute_accuracy(logits, samples):
    return (logits.argmax(axis=1) == samples.targets.argmax(axis=1)).mean()


def compute_mean_accuracy(rows_per_class, get_names=lambda seed: None):
    test, accuracies = generate_samples(100, seed=99), []
    for seed in range(8):
        samples = generate_samples(rows_per_class, seed)
        head = fit_linear_head(samples, build_prior(samples, get_names(seed)))
        accuracies.append(compute_accuracy(head.compute_logits(test.features), test))
    return np.mean(accuracies)


@pytest.mark.parametrize("rows_per_class", [2, 5, 50])
def test_head_is_as_accurate_as_logistic_regression(rows_per_class):
    test, accuracies = generate_samples(100, seed=99), []
    for seed in range(8):
        features, targets, _ = generate_samples(rows_per_class, seed)
        classifier = LogisticRegression(alpha=10).fit(features, targets.argmax(axis=1))
        accuracies.append(compute_accuracy(classifier.decision_function(test.features), test))
    assert compute_mean_accuracy(rows_per_class) > np.mean(accuracies) - 0.02


def test_informative_names_help_and_meaningless_names_do_not_hurt():
    def generate_noise(seed):
        return np.random.default_rng(seed + 50).normal(size=CENTERS.shape)

    without_names = compute_mean_accuracy(2)
    assert compute_mean_accuracy(2, lambda seed: CENTERS + generate_noise(seed)) > without_names + 0.1
    assert compute_mean_accuracy(2, generate_noise) > without_names - 0.02


def test_head_ignores_the_scale_and_the_origin_of_the_features():
    samples = generate_samples(4, seed=0)
    moved = samples._replace(features=samples.features / 100 + 7)
    expected, actual = (fit_linear_head(s, build_prior(s)).compute_logits(s.features) for s in (samples, moved))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("is_multi_label", [False, True])
@pytest.mark.parametrize("rows", [[0], [0, 1], [0, 2, 4], range(0, 16, 2)], ids=["row", "class", "absent", "one each"])
def test_degenerate_samples_give_finite_logits(rows, is_multi_label):
    samples = generate_samples(2, seed=0).select_rows(np.array(rows))
    prior = build_prior(samples, CENTERS, is_multi_label)
    assert np.isfinite(fit_linear_head(samples, prior).compute_logits(CENTERS)).all()
    assert np.isfinite(predict_out_of_fold(samples, prior, np.arange(len(rows)))).all()


def test_out_of_fold_logits_do_not_depend_on_the_labels_of_their_fold():
    samples, folds = generate_samples(4, seed=0), np.arange(4 * CLASS_COUNT) % 4
    changed = samples._replace(targets=np.where(folds[:, None] == 0, samples.targets[::-1], samples.targets))
    expected, actual = (predict_out_of_fold(s, build_prior(samples), folds) for s in (samples, changed))
    np.testing.assert_array_equal(actual[folds == 0], expected[folds == 0])
    assert not np.allclose(actual[folds == 1], expected[folds == 1])


def test_calibration_recovers_the_temperature():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(3000, 4))
    targets = rng.multinomial(1, softmax(logits, axis=1)).astype(float)
    assert fit_calibration(5 * logits, targets, np.ones((3000, 1)), False) == pytest.approx((0.2, 0), abs=0.015)
    targets = (rng.random(logits.shape) < expit(logits)).astype(float)
    assert fit_calibration(logits / 2 - 1, targets, np.ones_like(logits), True) == pytest.approx((2, 2), abs=0.1)


def test_calibration_of_a_few_correct_rows_is_bounded():
    assert 1 < fit_calibration(2 * np.eye(3), np.eye(3), np.ones((3, 1)), False).scale < 2
    assert 1 < fit_calibration(2 * np.eye(3), np.eye(3), np.full((3, 1), 100.0), False).scale < 2


def test_sample_keeps_rare_classes_and_its_weights_restore_their_frequency():
    indicators = np.eye(2, dtype=bool)[[0] * 990 + [1] * 10]
    rows, weights = sample_rare_targets_first(indicators, 100, seed=0)
    assert indicators[rows].sum(axis=0).tolist() == [90, 10]
    assert weights @ indicators[rows] == pytest.approx([99, 1])


def test_sample_smaller_than_the_number_of_label_sets_has_every_label():
    indicators = np.random.default_rng(0).random((4000, 20)) < 0.1
    rows, weights = sample_rare_targets_first(indicators, 500, seed=0)
    assert indicators[rows].sum(axis=0).min() > 40
    assert np.average(indicators[rows], axis=0, weights=weights) == pytest.approx(0.1, abs=0.07)
