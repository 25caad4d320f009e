"""Ranking metrics, with the definitions of trec_eval. A tie ranks the relevant passage last."""

import math
from collections.abc import Mapping

import numpy as np

from clozekit.arrays import FloatArray

RETRIEVAL_METRICS = ("ndcg_at_10", "recall_at_1", "recall_at_10", "mrr")
_CUTOFF = 10


def rank_relevant_passages(scores: FloatArray, gains: Mapping[int, float]) -> dict[int, int]:
    """Return the rank, from 1, of each index in `gains`. `scores` has one query's score for every passage."""
    indices = sorted(gains, key=lambda index: (-scores[index], gains[index]))
    other_scores = np.delete(scores, indices)
    return {
        index: position + int(np.count_nonzero(other_scores >= scores[index]))
        for position, index in enumerate(indices, 1)
    }


def compute_query_metrics(gains_by_rank: Mapping[int, float]) -> dict[str, float]:
    """Score one query, given the rank and the relevance of each of its relevant passages."""
    ideal_gains = dict(enumerate(sorted(gains_by_rank.values(), reverse=True), 1))
    return {
        "ndcg_at_10": _compute_discounted_gain(gains_by_rank) / _compute_discounted_gain(ideal_gains),
        "recall_at_1": (1 in gains_by_rank) / len(gains_by_rank),
        "recall_at_10": sum(rank <= _CUTOFF for rank in gains_by_rank) / len(gains_by_rank),
        "mrr": 1 / min(gains_by_rank),
    }


def _compute_discounted_gain(gains_by_rank: Mapping[int, float]) -> float:
    return sum(gain / math.log2(rank + 1) for rank, gain in gains_by_rank.items() if rank <= _CUTOFF)
