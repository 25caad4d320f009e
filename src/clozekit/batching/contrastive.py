"""Pairs of a query and a relevant passage, for a loss in which each query ranks all passages of its optimizer step."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import batched, chain
from typing import NamedTuple

import numpy as np

from clozekit.arrays import IntArray
from clozekit.batching.batch import Batch, InMemoryDataset

MAX_SHARED_QUERIES = 8  # pairs of one passage that are kept together
_CLUSTER_SIZE = 4  # similar passages that are kept together
_MAX_NEGATIVES = 4  # per pair and step; successive epochs use the next ones


class TrainingPair(NamedTuple):
    """Indices of texts. Equal texts have the same index."""

    query: int
    passage: int
    negatives: Sequence[int] = ()


class ContrastiveStep(NamedTuple):
    texts: InMemoryDataset  # the step's distinct texts
    queries: IntArray  # by pair, an index into `texts`
    passage_count: int  # the first `texts` are the passages
    targets: IntArray  # by pair, the index of its passage
    excluded: list[list[int]]  # by pair, the other passages that must not count as negatives


class ContrastiveDataset:
    """An epoch's order keeps the pairs of a passage together, so that a step encodes that passage only once.

    It also keeps each passage near its `neighbors`, which then are hard negatives without any further encoding.
    """

    def __init__(self, texts: Sequence[Batch], pairs: Sequence[TrainingPair], neighbors: dict[int, list[int]]) -> None:
        self._texts, self._pairs, self._neighbors = InMemoryDataset(texts), pairs, neighbors
        self._pairs_by_passage: dict[int, list[int]] = defaultdict(list)
        self._positives: dict[int, set[int]] = defaultdict(set)  # by query
        for index, (query, passage, _) in enumerate(pairs):
            self._pairs_by_passage[passage].append(index)
            self._positives[query] |= {passage, query}  # a query's own text can be the passage of another pair

    def __len__(self) -> int:
        return len(self._pairs)

    @property
    def pairs_per_passage(self) -> float:
        """The mean number of pairs that share one encoding of a passage."""
        return len(self) / sum(-(-len(indices) // MAX_SHARED_QUERIES) for indices in self._pairs_by_passage.values())

    def get_token_counts(self, indices: IntArray) -> IntArray:
        return np.array([self._texts.get_token_counts(np.array(self._pairs[index][:2])).sum() for index in indices])

    def build_batch(self, indices: IntArray, epoch: int = 0, progress: float = 0.0) -> Batch:
        return Batch.concatenate(self.build_step(indices, epoch).texts.examples)

    def get_unique_token_ids(self) -> IntArray:
        return self._texts.get_unique_token_ids()

    def compute_order(self, seed: int, epoch: int, batch_size: int) -> IntArray:
        """Return a permutation of the pairs, in which no passage fills more than a quarter of a batch."""
        rng, chunk_size = np.random.default_rng([seed, epoch]), min(max(batch_size // 4, 1), MAX_SHARED_QUERIES)
        pending = {
            passage: list(batched(rng.permutation(indices).tolist(), chunk_size))
            for passage, indices in self._pairs_by_passage.items()
        }
        clusters = []
        for passage in rng.permutation([key for key, chunks in pending.items() for _ in chunks]).tolist():
            if pending[passage]:
                neighbors = (other for other in self._neighbors.get(passage, ()) if pending[other])
                clusters.append([pending[member].pop() for member in [passage, *neighbors][:_CLUSTER_SIZE]])
        # The last clusters are the smallest, because their neighbors are used up.
        return np.array([*chain.from_iterable(chain(*clusters[index]) for index in rng.permutation(len(clusters)))])

    def build_step(self, indices: IntArray, epoch: int) -> ContrastiveStep:
        pairs = [self._pairs[index] for index in indices]
        negatives = (
            pair.negatives[(epoch * _MAX_NEGATIVES + offset) % len(pair.negatives)]
            for pair in pairs
            for offset in range(min(len(pair.negatives), _MAX_NEGATIVES))
        )
        columns = {
            text: column for column, text in enumerate(dict.fromkeys([*(pair.passage for pair in pairs), *negatives]))
        }
        rows = {text: row for row, text in enumerate(dict.fromkeys([*columns, *(pair.query for pair in pairs)]))}
        return ContrastiveStep(
            InMemoryDataset([self._texts.examples[text] for text in rows]),
            queries=np.array([rows[pair.query] for pair in pairs]),
            passage_count=len(columns),
            targets=np.array([columns[pair.passage] for pair in pairs]),
            excluded=[
                [columns[text] for text in self._positives[query] if text in columns and text != passage]
                for query, passage, _ in pairs
            ],
        )
