"""Logistic regression on dense features, with its regularization selected by cross-validation."""

from collections.abc import Callable
from typing import Any

import numpy as np

from clozekit.arrays import FloatArray, IntArray

_ALPHAS = (10.0, 1.0, 0.1, 0.01)  # for features with a mean squared norm of 1
_FOLD_COUNT = 5
_MIN_VALIDATION_ROWS = 2000  # no further fold is evaluated once this many rows are
_PADDING_WEIGHT = 0.01


def fit_logistic_regression(
    features: FloatArray, targets: IntArray, class_count: int, folds: IntArray
) -> Callable[[FloatArray], FloatArray]:
    """Return a function from features to log-probabilities of shape [rows, outputs, classes].

    `targets` has the class ids of independent outputs, in shape [rows, outputs]. They share one regularization.
    """
    mean = features.mean(axis=0)
    scale = float(np.sqrt(features.var(axis=0).sum())) or 1.0
    features = (features - mean) / scale
    alpha = _select_alpha(features, targets, class_count, folds % _FOLD_COUNT)
    classifiers = _fit_classifiers(features, targets, class_count, alpha)
    return lambda new_features: _predict_log_probabilities(classifiers, (new_features - mean) / scale)


def _select_alpha(features: FloatArray, targets: IntArray, class_count: int, folds: IntArray) -> float:
    """Return the regularization with the fewest cross-validated errors. The log loss breaks ties."""
    masks = [folds == fold for fold in np.unique(folds) if (folds < fold).sum() < _MIN_VALIDATION_ROWS]
    held_out_targets = np.concatenate([targets[mask] for mask in masks])

    def predict_fold(alpha: float, is_held_out: np.ndarray) -> FloatArray:
        classifiers = _fit_classifiers(features[~is_held_out], targets[~is_held_out], class_count, alpha)
        return _predict_log_probabilities(classifiers, features[is_held_out])

    def compute_errors_and_loss(alpha: float) -> tuple[int, float]:
        log_probabilities = np.concatenate([predict_fold(alpha, mask) for mask in masks])
        loss = -np.take_along_axis(log_probabilities, held_out_targets[..., None], axis=2).sum()
        return int((log_probabilities.argmax(axis=2) != held_out_targets).sum()), float(loss)

    return min(_ALPHAS, key=compute_errors_and_loss)


def _fit_classifiers(features: FloatArray, targets: IntArray, class_count: int, alpha: float) -> list[Any]:
    from sklearn.linear_model import LogisticRegression

    # A zero row with a small weight for each class defines the classes that `targets` lacks.
    padded_features = np.pad(features, ((0, class_count), (0, 0)))
    weights = np.pad(np.ones(len(features)), (0, class_count), constant_values=_PADDING_WEIGHT)
    return [
        LogisticRegression(alpha=alpha, max_iter=300).fit(padded_features, [*class_ids, *range(class_count)], weights)
        for class_ids in targets.T
    ]


def _predict_log_probabilities(classifiers: list[Any], features: FloatArray) -> FloatArray:
    probabilities = np.stack([classifier.predict_proba(features) for classifier in classifiers], axis=1)
    return np.asarray(np.log(np.maximum(probabilities, np.finfo(np.float32).tiny)))
