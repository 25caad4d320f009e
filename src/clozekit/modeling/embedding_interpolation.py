"""Expresses each token of a new vocabulary as a weighted mean of the tokens of a source vocabulary."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

from clozekit.arrays import FloatArray, IntArray
from clozekit.modeling.cooccurrence import compute_cooccurrence_vectors
from clozekit.tokens.token_mapping import SourceIds

_NEIGHBOR_WEIGHT = 0.3  # the remainder goes to the token's own source tokens
_MIN_TOKEN_COUNT = 10  # a rarer token has no reliable co-occurrence vector
_VECTOR_SIZE, _WINDOW_SIZE = 200, 4
_CHUNK_SIZE = 512


def compute_interpolation_weights(
    mapping: Sequence[SourceIds], source_size: int, corpus_ids: IntArray
) -> sparse.csr_array:
    """Return a row of weights, which sum to 1, for each new token. A token with one source token copies it.

    Any other token combines its source tokens with the copied tokens that have similar contexts in `corpus_ids`, as
    in FOCUS (Dobler and de Melo, 2023). A token that has neither gets an empty row.
    """
    lengths = np.array(list(map(len, mapping)))
    rows, columns = np.arange(len(mapping)).repeat(lengths), np.fromiter(chain.from_iterable(mapping), np.int64)
    piece_weights = sparse.csr_array((1 / lengths[rows], (rows, columns)), (len(mapping), source_size))
    neighbor_weights = _compute_neighbor_weights(lengths == 1, corpus_ids) @ piece_weights
    weights = (1 - _NEIGHBOR_WEIGHT) * piece_weights + _NEIGHBOR_WEIGHT * neighbor_weights
    return sparse.csr_array(normalize(weights, "l1"), dtype=np.float32)


def interpolate_rows(weights: sparse.csr_array, matrix: FloatArray) -> FloatArray:
    """Apply `weights` to the rows of `matrix`. An empty row of `weights` gets the mean of `matrix`."""
    rows: FloatArray = weights @ matrix
    rows[np.diff(weights.indptr) == 0] = matrix.mean(0)
    return rows


def _compute_neighbor_weights(is_copied: np.ndarray, corpus_ids: IntArray) -> sparse.csr_array:
    """Return each frequent new token's weights over the frequent copied tokens, by the ids of the new vocabulary."""
    vocab_size = len(is_copied)
    is_frequent = np.bincount(corpus_ids, minlength=vocab_size) >= _MIN_TOKEN_COUNT
    new_ids, copied_ids = np.flatnonzero(is_frequent & ~is_copied), np.flatnonzero(is_frequent & is_copied)
    if not (len(new_ids) and len(copied_ids)):
        return sparse.csr_array((vocab_size, vocab_size))
    vectors = normalize(compute_cooccurrence_vectors(corpus_ids, vocab_size, _VECTOR_SIZE, _WINDOW_SIZE))
    copied_vectors, chunks = vectors[copied_ids], np.array_split(new_ids, -(-len(new_ids) // _CHUNK_SIZE))
    blocks = [sparse.coo_array(_apply_sparsemax(vectors[chunk] @ copied_vectors.T)) for chunk in chunks]
    weights = sparse.vstack(blocks, "coo")
    return sparse.csr_array((weights.data, (new_ids[weights.row], copied_ids[weights.col])), (vocab_size, vocab_size))


def _apply_sparsemax(scores: FloatArray) -> FloatArray:
    """Project each row onto the probability simplex, which sets all but its highest scores to zero."""
    cumulative_sums = np.sort(scores)[:, ::-1].cumsum(1)
    thresholds = ((cumulative_sums - 1) / np.arange(1, scores.shape[1] + 1)).max(1, keepdims=True)
    return np.asarray((scores - thresholds).clip(min=0), np.float32)
