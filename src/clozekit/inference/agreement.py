"""Compares the logits of an exported model with those of the original."""

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.tasks.base import Logits


def compute_relative_error(expected: FloatArray, actual: FloatArray) -> float:
    """Return the relative L2 error, or infinity if it is not finite."""
    error = np.linalg.norm(expected - actual) / max(float(np.linalg.norm(expected)), 0.1 * expected.size**0.5)
    return float(error) if np.isfinite(error) else np.inf


def sample_logits(logits: Logits, max_count: int = 4096) -> FloatArray:
    """Return evenly spaced logits of the first head. The priors of the other heads would mask their errors."""
    values = next(iter(logits.values())).ravel()
    return values[:: 1 + len(values) // max_count].copy()


def estimate_worst_case_agreement(expected: FloatArray, actual: FloatArray, uses_softmax: bool) -> float:
    """Return the agreement that rows with these logits would have if a decision boundary passed through their mean.

    Rows far from every boundary agree whatever their error, but other data may be near one. If logits and errors are
    normally distributed, the fraction that changes sides is arctan(error / standard deviation) / pi.
    """
    if uses_softmax:  # it is invariant to a shift of a row's logits
        expected, actual = (logits - logits.mean(axis=1, keepdims=True) for logits in (expected, actual))
    error, deviation = np.linalg.norm(expected - actual), np.linalg.norm(expected - expected.mean(axis=0))
    return float(1 - np.arctan2(error, deviation) / np.pi)
