"""Combines out-of-fold margins into the probability that a label is wrong, under a model of random label noise."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import Float64Array, FloatArray, IntArray

NOISE_RATE = 0.05  # the prior probability that a label is wrong

_WEIGHT_PRIOR_MEAN, _WEIGHT_PRIOR_STD, _BIAS_PRIOR_STD = 3.0, 10.0, 0.3


class NoiseEstimate(NamedTuple):
    predicted_ids: IntArray  # the most probable class, disregarding the sample's label
    error_probabilities: Float64Array
    null_probabilities: Float64Array  # the posterior probability of class 0


def assume_label_noise(label_ids: IntArray) -> NoiseEstimate:
    """Return the estimate without evidence: each sample keeps its label, with the prior `NOISE_RATE`."""
    return NoiseEstimate(label_ids.copy(), np.full(len(label_ids), NOISE_RATE), np.zeros(len(label_ids)))


def estimate_label_noise(
    margins: FloatArray, label_ids: IntArray, is_verifiable: NDArray[np.bool_], has_null_class: bool = False
) -> NoiseEstimate:
    """Fit a softmax over the weighted sum of `margins` [classifiers, samples, classes], and apply Bayes' rule.

    A sample that is not `is_verifiable` keeps its prior. With `has_null_class`, class 0 is the absence of a label.
    """
    likelihoods = _compute_label_likelihoods(label_ids, margins.shape[2], has_null_class)[is_verifiable]
    probabilities = _fit_class_probabilities(margins[:, is_verifiable], likelihoods)
    posteriors = probabilities * likelihoods
    posteriors /= posteriors.sum(axis=1, keepdims=True)
    estimate = assume_label_noise(label_ids)
    estimate.predicted_ids[is_verifiable] = probabilities.argmax(axis=1)
    estimate.error_probabilities[is_verifiable] = 1 - posteriors[np.arange(len(posteriors)), label_ids[is_verifiable]]
    estimate.null_probabilities[is_verifiable] = posteriors[:, 0]
    return estimate


def _compute_label_likelihoods(label_ids: IntArray, class_count: int, has_null_class: bool) -> Float64Array:
    """Return the probability of each sample's label given each true class."""
    noise_rates = np.full(class_count, NOISE_RATE)
    if has_null_class:  # as many labels are spurious as are missing
        null_count = np.count_nonzero(label_ids == 0)
        noise_rates[0] *= min((len(label_ids) - null_count + 1) / (null_count + 1) / (class_count - 1), 1)
    is_label = label_ids[:, None] == np.arange(class_count)
    return np.where(is_label, 1 - noise_rates, noise_rates / (class_count - 1))


def _fit_class_probabilities(margins: FloatArray, likelihoods: Float64Array) -> Float64Array:
    """Return the true classes' probabilities, at the MAP estimate of a weight per classifier and a bias per class."""
    from scipy.optimize import minimize
    from scipy.special import softmax

    classifier_count, _, class_count = margins.shape
    prior_means = np.repeat([_WEIGHT_PRIOR_MEAN, 0], [classifier_count, class_count])
    prior_stds = np.repeat([_WEIGHT_PRIOR_STD, _BIAS_PRIOR_STD], [classifier_count, class_count])

    def compute_probabilities(z_scores: Float64Array) -> Float64Array:
        weights, biases = np.split(prior_means + prior_stds * z_scores, [classifier_count])
        return np.asarray(softmax(np.tensordot(weights, margins, 1) + biases, axis=1))

    def compute_loss_and_gradient(z_scores: Float64Array) -> tuple[float, Float64Array]:
        probabilities = compute_probabilities(z_scores)
        joint = probabilities * likelihoods
        evidence = joint.sum(axis=1, keepdims=True)
        logit_gradient = probabilities - joint / evidence
        gradient = np.concatenate([np.tensordot(margins, logit_gradient, 2), logit_gradient.sum(axis=0)])
        return z_scores @ z_scores / 2 - np.log(evidence).sum(), z_scores + prior_stds * gradient

    result = minimize(compute_loss_and_gradient, np.zeros(len(prior_means)), jac=True, method="L-BFGS-B", tol=1e-6)
    return compute_probabilities(result.x)
