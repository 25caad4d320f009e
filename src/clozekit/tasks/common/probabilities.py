"""Converts logits to probabilities, in float64."""

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import FloatArray

Probabilities = NDArray[np.float64]

MIN_PROBABILITY = 1e-300  # keeps a log loss finite


def softmax(logits: FloatArray) -> Probabilities:
    weights = np.exp(logits.astype(np.float64) - logits.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def sigmoid(logits: FloatArray) -> Probabilities:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))
