"""Subsets of a corpus, such as its training and holdout splits, whose memory use is independent of the corpus size."""

from functools import cached_property

import numpy as np

from clozekit.arrays import IntArray
from clozekit.batching.corpus import PreparedCorpus
from clozekit.batching.counter_rng import slice_permutation

_DRAW_BLOCK_SIZE = 64
_MAX_OVERSIZED_DOCUMENTS = 10_000


class CorpusSubset:
    """Ranges of units (documents, lines or sentences). Unit indices count only the selected units, from 0."""

    def __init__(self, corpus: PreparedCorpus, offsets: IntArray, unit_starts: IntArray, unit_ends: IntArray) -> None:
        self.corpus, self._offsets = corpus, offsets
        is_nonempty = unit_ends > unit_starts
        self._unit_starts, unit_ends = unit_starts[is_nonempty], unit_ends[is_nonempty]
        self._token_starts = corpus.read_in_chunks(offsets.take, self._unit_starts)
        self._token_ends = corpus.read_in_chunks(offsets.take, unit_ends)
        self._cumulative_units = np.concatenate([[0], np.cumsum(unit_ends - self._unit_starts)])
        self._cumulative_tokens = np.concatenate([[0], np.cumsum(self._token_ends - self._token_starts)])
        self.token_count = int(self._cumulative_tokens[-1])

    @classmethod
    def from_corpus(cls, corpus: PreparedCorpus, limit: int | None = None) -> "CorpusSubset":
        """Select the first `limit` documents, or all of them."""
        document_count = len(corpus.documents) - 1
        return cls(corpus, corpus.documents, np.array([0]), np.array([min(document_count, limit or document_count)]))

    def __len__(self) -> int:
        return int(self._cumulative_units[-1])

    @cached_property
    def lines(self) -> "CorpusSubset":
        return self._convert_units(self.corpus.lines)

    @cached_property
    def sentences(self) -> "CorpusSubset":
        return self._convert_units(self.corpus.sentences)

    def _convert_units(self, offsets: IntArray) -> "CorpusSubset":
        unit_starts = self.corpus.read_in_chunks(offsets.searchsorted, self._token_starts)
        unit_ends = self.corpus.read_in_chunks(offsets.searchsorted, self._token_ends)
        return CorpusSubset(self.corpus, offsets, unit_starts, unit_ends)

    def _locate_units(self, unit_indices: IntArray) -> tuple[IntArray, IntArray]:
        """Return the index of each unit's range, and the unit's index in the full corpus."""
        ranges = self._cumulative_units.searchsorted(unit_indices, "right") - 1
        return ranges, self._unit_starts[ranges] + unit_indices - self._cumulative_units[ranges]

    def without_units(self, unit_indices: IntArray) -> "CorpusSubset":
        _, corpus_units = self._locate_units(unit_indices)
        unit_starts = np.sort(np.append(self._unit_starts, corpus_units + 1))
        unit_ends = np.sort(np.append(self._unit_starts + np.diff(self._cumulative_units), corpus_units))
        return CorpusSubset(self.corpus, self._offsets, unit_starts, unit_ends)

    def get_bounds(self, unit_indices: IntArray) -> tuple[IntArray, IntArray]:
        """Return the start and end token offsets of the units in the corpus."""
        _, corpus_units = self._locate_units(unit_indices)
        return self._offsets[corpus_units], self._offsets[corpus_units + 1]

    def count_preceding_tokens(self, unit_indices: IntArray) -> IntArray:
        ranges, corpus_units = self._locate_units(unit_indices)
        return np.asarray(self._cumulative_tokens[ranges] + self._offsets[corpus_units] - self._token_starts[ranges])

    def find_units(self, token_indices: IntArray) -> IntArray:
        """Return the index of the unit that contains each corpus token. The tokens must be in this subset."""
        ranges = self._token_starts.searchsorted(token_indices, "right") - 1
        corpus_units: IntArray = self._offsets.searchsorted(token_indices, "right") - 1
        return np.asarray(self._cumulative_units[ranges] + corpus_units - self._unit_starts[ranges])

    def sample_token_ids(self, max_tokens: int) -> IntArray:
        """Return up to `max_tokens` token ids, from evenly spaced blocks."""
        block_size = min(256, self.token_count)
        block_count = min(max_tokens, self.token_count) // block_size
        block_starts = np.linspace(0, self.token_count - block_size, block_count).astype(np.int64)
        positions = (block_starts[:, None] + np.arange(block_size)).ravel()
        ranges = self._cumulative_tokens.searchsorted(positions, "right") - 1
        token_indices = self._token_starts[ranges] + positions - self._cumulative_tokens[ranges]
        return self.corpus.read_in_chunks(self.corpus.ids.take, token_indices)


def hold_out_documents(
    subset: CorpusSubset, target_tokens: float, seed: int, min_documents: int = 1
) -> tuple[CorpusSubset, CorpusSubset]:
    """Return a training split and a holdout split of about `target_tokens`, each with at least `min_documents`."""
    corpus, document_count = subset.corpus, len(subset)
    holdout: list[int] = []
    oversized: list[tuple[int, int]] = []  # longer than `target_tokens`; used only to reach `min_documents`
    holdout_tokens, is_full = 0, False
    for start in range(0, document_count, _DRAW_BLOCK_SIZE):
        documents = slice_permutation(document_count, slice(start, start + _DRAW_BLOCK_SIZE), seed)
        starts, ends = (corpus.read_in_chunks(corpus.documents.take, documents + shift) for shift in (0, 1))
        for document, length in zip(documents.tolist(), (ends - starts).tolist(), strict=True):
            if length > target_tokens:
                oversized.append((length, document))
                continue
            reaches_target = holdout_tokens + length / 2 > target_tokens and len(holdout) >= min_documents
            is_full = is_full or reaches_target or len(holdout) >= document_count - min_documents
            if not is_full:
                holdout.append(document)
                holdout_tokens += length
        if is_full or len(oversized) > _MAX_OVERSIZED_DOCUMENTS:
            break
    holdout += [document for _, document in sorted(oversized)[: max(min_documents - len(holdout), 0)]]
    return split_documents(subset, np.sort(holdout))


def split_documents(subset: CorpusSubset, indices: IntArray) -> tuple[CorpusSubset, CorpusSubset]:
    """Return the documents that are not at the sorted `indices`, and those that are. `subset` is a corpus prefix."""
    corpus = subset.corpus
    train = CorpusSubset(corpus, corpus.documents, np.append(0, indices + 1), np.append(indices, len(subset)))
    return train, CorpusSubset(corpus, corpus.documents, indices, indices + 1)
