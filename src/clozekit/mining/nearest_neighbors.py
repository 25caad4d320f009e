"""Exact nearest-neighbor search over unit vectors, one tile of the similarity matrix at a time."""

from itertools import combinations_with_replacement

import numpy as np

_TILE_SIZE = 2048


def compute_cosine_similarities(vectors: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    scores = np.zeros(len(pairs))
    for start in range(0, len(pairs), _TILE_SIZE):
        first_indices, second_indices = pairs[start : start + _TILE_SIZE].T
        first_vectors, second_vectors = vectors[first_indices], vectors[second_indices]
        scores[start : start + _TILE_SIZE] = np.vecdot(first_vectors, second_vectors)
    return scores


def find_nearest_neighbors(vectors: np.ndarray, groups: np.ndarray, top_k: int) -> np.ndarray:
    """Return index pairs of each vector with its `top_k` nearest neighbors inside its group, and `top_k` outside it."""
    order = np.argsort(groups, kind="stable")
    group_indices = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    if len(group_indices) == 1:
        return _find_cross_group_neighbors(vectors, np.arange(len(vectors)), top_k)
    within_group_pairs = [
        indices[_find_cross_group_neighbors(vectors[indices], np.arange(len(indices)), top_k)]
        for indices in group_indices
        if len(indices) > 1
    ]
    return np.concatenate([_find_cross_group_neighbors(vectors, groups, top_k), *within_group_pairs])


def _find_cross_group_neighbors(vectors: np.ndarray, groups: np.ndarray, top_k: int) -> np.ndarray:
    scores = np.full((len(vectors), min(top_k, len(vectors))), -np.inf, np.float32)
    neighbors = np.zeros(scores.shape, int)
    blocks = [slice(start, start + _TILE_SIZE) for start in range(0, len(vectors), _TILE_SIZE)]
    # The matrix is symmetric, so each tile updates the vectors of both its rows and its columns.
    for rows, columns in combinations_with_replacement(blocks, 2):
        tile = vectors[rows] @ vectors[columns].T
        if np.isin(groups[rows], groups[columns]).any():
            np.putmask(tile, groups[rows, None] == groups[columns], -np.inf)
        _update_top_k(scores[rows], neighbors[rows], tile, columns.start)
        if rows != columns:
            _update_top_k(scores[columns], neighbors[columns], tile.T, rows.start)
    is_valid = scores > -np.inf
    return np.column_stack([is_valid.nonzero()[0], neighbors[is_valid]])


def _update_top_k(scores: np.ndarray, neighbors: np.ndarray, tile: np.ndarray, column_offset: int) -> None:
    # After a few tiles, most rows no longer improve, and a maximum is much cheaper than a partition.
    rows = np.flatnonzero(tile.max(axis=1) > scores.min(axis=1))
    top_k = scores.shape[1]
    candidate_scores = np.hstack([scores[rows], tile[rows]])
    top_columns = np.argpartition(candidate_scores, -top_k, axis=1)[:, -top_k:]
    previous_neighbors = np.take_along_axis(neighbors[rows], np.minimum(top_columns, top_k - 1), axis=1)
    neighbors[rows] = np.where(top_columns < top_k, previous_neighbors, top_columns - top_k + column_offset)
    scores[rows] = np.take_along_axis(candidate_scores, top_columns, axis=1)
