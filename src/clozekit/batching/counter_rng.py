"""Counter-based random numbers: each value is a function of a key and a counter, independent of earlier draws."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import IntArray

_MAX_CACHED_PERMUTATION_SIZE = 2**16
_FEISTEL_ROUNDS = 4


@lru_cache(8)
def derive_keys(count: int, *seeds: int) -> NDArray[np.uint64]:
    return np.asarray(np.random.SeedSequence(seeds).generate_state(count, np.uint64), np.uint64)


def draw_uniform(counters: IntArray, key: np.uint64) -> NDArray[np.float64]:
    return np.asarray(hash_counters(counters.astype(np.uint64), key) >> np.uint64(11), np.float64) / 2**53


def draw_integers(upper_bounds: IntArray | int, counters: IntArray, key: np.uint64) -> IntArray:
    """Return one integer in `[0, upper_bound)` per counter."""
    return (draw_uniform(counters, key) * upper_bounds).astype(np.int64)


def slice_permutation(size: int, positions: slice, *seeds: int) -> IntArray:
    """Return a slice of a permutation of `range(size)`. A Feistel network avoids materializing a large one."""
    if size <= _MAX_CACHED_PERMUTATION_SIZE:
        return _build_permutation(size, *seeds)[positions]
    half_bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    low_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = np.arange(*positions.indices(size), dtype=np.uint64)
    pending = np.arange(len(values))
    while len(pending):  # cycle walking: the domain is a power of 4, so values >= `size` are permuted again
        left, right = values[pending] >> half_bits, values[pending] & low_mask
        for key in derive_keys(_FEISTEL_ROUNDS, *seeds):
            left, right = right, left ^ (hash_counters(right, key) & low_mask)
        values[pending] = left << half_bits | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


@lru_cache(2)
def _build_permutation(size: int, *seeds: int) -> IntArray:
    return np.random.default_rng(seeds).permutation(size)


def hash_counters(counters: NDArray[np.uint64], key: np.uint64) -> NDArray[np.uint64]:
    """Apply SplitMix64. NumPy's generators draw only sequentially, and one generator per row is slow."""
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + key
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))
