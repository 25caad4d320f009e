"""Ranking of pairs by hardness, and selection from the ranked lists."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import zip_longest

import numpy as np

from clozekit.arrays import compute_tied_ranks


def rank_by_hardness(overlaps: np.ndarray, cosines: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the pair indices, hardest first. `labels` has similarities on any scale, and NaN for unlabelled pairs.

    A labelled pair is hard if both scores contradict its label. An unlabelled pair is hard if only one score is high.
    All three inputs are compared by rank, because a model may produce only cosines between 0.9 and 1.
    """
    overlaps, cosines = _compute_normalized_ranks(overlaps), _compute_normalized_ranks(cosines)
    hardness = np.maximum(overlaps, cosines)
    hardness += abs(overlaps - cosines)
    is_labelled = np.isfinite(labels)
    if is_labelled.any() and np.ptp(labels[is_labelled]):
        label_ranks = _compute_normalized_ranks(labels[is_labelled])
        hardness[is_labelled] = sum(abs(label_ranks - scores[is_labelled]) for scores in (overlaps, cosines))
    return np.argsort(-hardness, kind="stable")


def select_round_robin(
    pairs: np.ndarray, queues: Iterable[np.ndarray], max_pairs_per_text: int | None
) -> Iterator[int]:
    """Yield a pair index from each queue in turn, skipping pairs with a text that has reached `max_pairs_per_text`."""
    pair_counts: Counter[int] = Counter()

    def iter_eligible(queue: np.ndarray) -> Iterator[int]:
        for index in queue:
            text_ids = set(pairs[index].tolist())
            if max_pairs_per_text is None or all(pair_counts[text_id] < max_pairs_per_text for text_id in text_ids):
                pair_counts.update(text_ids)
                yield int(index)

    return (index for indices in zip_longest(*map(iter_eligible, queues)) for index in indices if index is not None)


def _compute_normalized_ranks(values: np.ndarray) -> np.ndarray:
    """Return ranks scaled to [0, 1]. Equal values have equal ranks."""
    ranks = compute_tied_ranks(values)
    return np.asarray((ranks - ranks.min()) / (np.ptp(ranks) or 1))
