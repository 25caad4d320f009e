"""Fits a classifier's output projection to frozen features, as the starting point of fine-tuning.

Linear discriminant analysis gives a first solution, with class means that are shrunk toward the embeddings of the label
names. Logistic regression then corrects it, under a penalty on the correction.
"""

from typing import NamedTuple, Self

import numpy as np

from clozekit.arrays import Float64Array, IntArray
from clozekit.metrics.calibration import compute_log_loss

_LOGIT_SCALE = 17.0  # the norm of a class's weights, for features at unit distance from their mean
_CORRECTION_PENALTY = 0.25
_MAX_ITERATIONS = 50
_MAX_LOGIT_EVALUATIONS = 10**8  # iterations * rows * classes: bounds the time with hundreds of classes
_COVARIANCE_PRIOR_ROWS = 4  # per dimension: the weight of an isotropic covariance, as a number of rows
_NAME_GAIN = 1.5  # a name's embedding is a noisy regressor, so least squares underestimates its coefficient
_EPSILON = 1e-12


class HeadSamples(NamedTuple):
    features: Float64Array  # [rows, dimensions]
    targets: Float64Array  # [rows, classes]: probabilities
    weights: Float64Array  # [rows, classes] for multiple labels, otherwise [rows, 1]

    def select_rows(self, rows: IntArray) -> "HeadSamples":
        return HeadSamples(self.features[rows], self.targets[rows], self.weights[rows])


class LinearHead(NamedTuple):
    weight: Float64Array  # [classes, dimensions]
    bias: Float64Array

    def compute_logits(self, features: Float64Array) -> Float64Array:
        return np.asarray(features @ self.weight.T + self.bias)


class HeadPrior(NamedTuple):
    class_bias: Float64Array  # the log-frequency of each class or, for multiple labels, its log-odds
    name_features: Float64Array | None  # [classes, dimensions]
    is_multi_label: bool

    @classmethod
    def from_counts(cls, target_counts: Float64Array, name_features: Float64Array | None, is_multi_label: bool) -> Self:
        positives, negatives = target_counts + 0.5
        return cls(
            np.log(positives / (negatives if is_multi_label else positives.mean())), name_features, is_multi_label
        )


def count_targets(targets: Float64Array, weights: Float64Array) -> Float64Array:
    """Return each class's weighted counts of positive and of negative rows, with shape [2, classes]."""
    return np.array([(values * weights).sum(axis=0) for values in (targets, 1 - targets)])


def fit_linear_head(samples: HeadSamples, prior: HeadPrior) -> LinearHead:
    center = samples.features.mean(axis=0)
    centered = samples.features - center
    radius = np.linalg.norm(centered) / len(centered) ** 0.5 or 1.0
    samples = samples._replace(features=centered / radius)
    weight, bias = _correct_head(_fit_discriminant(samples, prior), samples, prior.is_multi_label)
    return LinearHead(weight / radius, bias - weight @ center / radius)


def predict_out_of_fold(samples: HeadSamples, prior: HeadPrior, folds: IntArray) -> Float64Array:
    """Return each row's logits from a head that was fitted on the other folds. They are 0 if there is only one fold."""
    logits = np.zeros_like(samples.targets)
    for fold in np.unique(folds):
        if len(rows := np.flatnonzero(folds != fold)):
            head = fit_linear_head(samples.select_rows(rows), prior)
            logits[folds == fold] = head.compute_logits(samples.features[folds == fold])
    return logits


def _fit_discriminant(samples: HeadSamples, prior: HeadPrior) -> LinearHead:
    features, targets = samples.features, samples.targets
    counts, size = targets.sum(axis=0), features.shape[1]
    means = targets.T @ features / counts.clip(min=_EPSILON)[:, None]
    residuals = features - targets @ means / targets.sum(axis=1, keepdims=True).clip(min=1)
    degrees_of_freedom = max(len(features) - int(np.count_nonzero(counts)), 1)
    # The features have a total variance of 1, which is the prior for classes that have one row each.
    variance = (np.vdot(residuals, residuals) + 1) / (degrees_of_freedom + 1)
    center = np.zeros(size) if prior.is_multi_label else means[counts > 0].mean(axis=0)
    means = _shrink_means(means - center, counts / variance, prior.name_features)
    scatter = residuals.T @ residuals + np.eye(size) * _COVARIANCE_PRIOR_ROWS * variance
    weight = np.linalg.solve(scatter, means.T).T
    weight /= np.sqrt(np.vecdot(weight, means))[:, None] + _EPSILON
    weight *= _LOGIT_SCALE / (np.linalg.norm(weight, axis=1).mean() + _EPSILON)
    bias = prior.class_bias - weight @ center
    if prior.is_multi_label:  # the threshold is halfway between the means of the rows with and without the class
        ratios = counts / (len(features) - counts).clip(min=1)
        bias -= np.vecdot(weight, means) * (1 - ratios) / 2
    return LinearHead(weight, bias)


def _shrink_means(means: Float64Array, precisions: Float64Array, name_features: Float64Array | None) -> Float64Array:
    """Return the posterior class means, by empirical Bayes. Names that do not predict the means get no weight."""
    has_rows, predicted = precisions > 0, np.zeros_like(means)
    if not has_rows.any():  # in multi-label data, no row of a fold's training set may have a label
        return predicted
    if name_features is not None:
        names = name_features - name_features.mean(axis=0)
        slope = np.vdot(names[has_rows], means[has_rows]) / (np.vdot(names[has_rows], names[has_rows]) + _EPSILON)
        predicted = names * max(slope, 0)
    errors, sampling_variance = (means - predicted)[has_rows], np.median(1 / precisions[has_rows])
    class_variance = np.vdot(errors, errors) / max(len(errors) - 1, 1) - sampling_variance
    evidence = precisions[:, None] * max(class_variance, sampling_variance / 20)
    return np.asarray((_NAME_GAIN * predicted + evidence * means) / (1 + evidence))


def _correct_head(head: LinearHead, samples: HeadSamples, is_multi_label: bool) -> LinearHead:
    from scipy.optimize import minimize

    initial_logits, inputs = head.compute_logits(samples.features), np.pad(samples.features, ((0, 0), (0, 1)))
    inputs[:, -1] = 1
    shape = len(head.bias), inputs.shape[1]

    def compute_objective(correction: Float64Array) -> tuple[float, Float64Array]:
        logits = initial_logits + inputs @ correction.reshape(shape).T
        loss, gradient = compute_log_loss(logits, samples.targets, samples.weights, is_multi_label)
        penalty = _CORRECTION_PENALTY * correction
        return loss + float(penalty @ correction) / 2, (gradient.T @ inputs).ravel() + penalty

    options = {"maxiter": min(_MAX_ITERATIONS, _MAX_LOGIT_EVALUATIONS // samples.targets.size)}
    result = minimize(compute_objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
    correction = result.x.reshape(shape)
    return LinearHead(head.weight + correction[:, :-1], head.bias + correction[:, -1])
