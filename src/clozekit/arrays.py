"""Array type aliases, and operations that NumPy lacks."""

import numpy as np
from numpy.typing import NDArray

IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float32]
Float64Array = NDArray[np.float64]


def compute_tied_ranks(values: np.ndarray) -> np.ndarray:
    """Return 1-based ranks. Equal values get the mean of their ranks, as in `scipy.stats.rankdata`."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts.cumsum() - (counts - 1) / 2)[inverse]


def concatenate_ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + size)` for each start and size."""
    indices: np.ndarray = np.repeat(starts - sizes.cumsum() + sizes, sizes)
    indices += np.arange(len(indices))
    return indices
