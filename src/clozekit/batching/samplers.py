"""Assigns examples to optimizer steps and micro-batches, given a seed and the number of consumed examples."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from clozekit.arrays import IntArray
from clozekit.batching.batch import Dataset
from clozekit.batching.counter_rng import slice_permutation


class BatchCapacity(NamedTuple):
    """The size limit of one forward pass."""

    max_tokens: int
    is_padded: bool = False  # every example then counts as many tokens as the longest one
    max_examples: int | None = None  # overrides `max_tokens`
    concurrency: int = 1  # with several concurrent batches, their sizes are balanced and `max_tokens` limits their mean


def count_steps_per_epoch(example_count: int, batch_size: int) -> int:
    return -(-example_count // batch_size)


def sample_batch_indices(example_count: int, consumed_count: int, batch_size: int, seed: int) -> tuple[IntArray, int]:
    """Return the indices and the epoch of the batch after `consumed_count` examples. A batch never spans epochs."""
    epoch, start = divmod(consumed_count, example_count)
    return slice_permutation(example_count, slice(start, start + batch_size), seed, epoch), epoch


def split_by_capacity(dataset: Dataset, indices: IntArray, capacity: BatchCapacity) -> Iterator[IntArray]:
    """Yield groups of `indices` within `capacity`, longest examples first. An oversized example is its own group."""
    if len(indices) == 1:
        yield indices
        return
    token_counts = dataset.get_token_counts(indices)
    order = np.argsort(-token_counts, kind="stable")
    indices, token_counts = indices[order], token_counts[order]
    ends = np.cumsum(token_counts)
    if capacity.concurrency > 1 and len(indices):
        group_count = capacity.concurrency * -(-int(ends[-1]) // (capacity.concurrency * capacity.max_tokens))
        split_points = np.searchsorted(ends - token_counts / 2, ends[-1] * np.arange(1, group_count) / group_count)
        yield from (group for group in np.split(indices, split_points) if len(group))
        return
    start = 0
    while start < len(indices):
        if capacity.max_examples or capacity.is_padded:
            end = start + (capacity.max_examples or capacity.max_tokens // int(token_counts[start]))
        else:
            end = int(np.searchsorted(ends, ends[start] - token_counts[start] + capacity.max_tokens, side="right"))
        end = max(end, start + 1)
        yield indices[start:end]
        start = end
