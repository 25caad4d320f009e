"""The sequence plan for next-sentence prediction."""

import numpy as np

from clozekit.arrays import IntArray
from clozekit.batching.corpus_subset import CorpusSubset
from clozekit.batching.counter_rng import derive_keys, draw_integers, draw_uniform
from clozekit.batching.packing import Chunks

_SINGLE_SENTENCE_PROBABILITY = 0.2  # per segment; inputs at prediction time are usually single sentences
_RNG_STREAM = 1  # makes the keys differ from those of masking
_MAX_ATTEMPTS = 16
_MIN_SENTENCES_PER_DOCUMENT = 1.5  # lower bound on the mean over all documents


class SentencePairPlan:
    """Pairs of segments. The second continues the first, or with probability 0.5 comes from another document.

    In both classes it starts inside a document, and its length limit is independent of the class, so neither lengths
    nor titles leak the label. A document with one sentence produces an example without a second segment.
    """

    def __init__(self, subset: CorpusSubset, max_length: int, special_token_count: int, seed: int) -> None:
        self.subset, self._max_length, self._seed = subset, max_length, seed
        self._capacity = max_length - special_token_count
        self._sentences, self._contexts = subset.sentences, subset.lines if subset.corpus.has_pairs else subset
        # The stride is the expected number of sentences per example, so that an epoch covers the corpus about once.
        expected_tokens = min(0.7 * self._capacity, subset.token_count / len(self._contexts))
        expected_sentences = round(expected_tokens * len(self._sentences) / subset.token_count)
        self._stride = 2 if subset.corpus.has_pairs else max(1, expected_sentences)

    @staticmethod
    def get_unsupported_reason(subset: CorpusSubset) -> str | None:
        """Return the reason why pairs cannot be sampled from `subset`, or None if they can."""
        if len(subset) < 2:
            return "it is a single document, and negative pairs require at least two"
        has_few_sentences = len(subset.sentences) < _MIN_SENTENCES_PER_DOCUMENT * len(subset)
        return "too few of its documents have two or more sentences" if has_few_sentences else None

    def __len__(self) -> int:
        return -(-len(self._sentences) // self._stride)

    def get_token_counts(self, indices: IntArray) -> IntArray:
        return np.full(len(indices), self._max_length)

    def get_chunks(self, indices: IntArray, epoch: int) -> Chunks:
        keys = derive_keys(5 + _MAX_ATTEMPTS, self._seed, epoch, _RNG_STREAM)
        anchor_key, length_key, first_single_key, second_single_key, label_key, *attempt_keys = keys
        anchors = indices * self._stride
        anchors += draw_integers(np.minimum(self._stride, len(self._sentences) - anchors), indices, anchor_key)
        context_start, first_end, context_end = self._find_boundaries(anchors)
        is_pair = first_end < context_end

        offsets = self.subset.corpus.sentences
        first_limit = 1 + ((0.2 + 0.6 * draw_uniform(indices, length_key)) * (self._capacity - 1)).astype(np.int64)
        single_start = offsets[offsets.searchsorted(first_end) - 1]
        min_start = np.maximum(first_end - first_limit, context_start)
        is_single = draw_uniform(indices, first_single_key) < _SINGLE_SENTENCE_PROBABILITY
        first_start = np.where(
            is_single, single_start, np.minimum(offsets[offsets.searchsorted(min_start)], single_start)
        )

        random_start, random_context_end = self._draw_negatives(indices, first_end - 1, attempt_keys)
        is_random = draw_uniform(indices, label_key) < 0.5
        second_start = np.where(is_random, random_start, first_end)
        context_end = np.where(is_random, random_context_end, context_end)
        single_end = offsets[np.minimum(offsets.searchsorted(second_start) + 1, len(offsets) - 1)]
        max_end = np.minimum(second_start + self._capacity - first_limit, context_end)
        second_end = np.maximum(offsets[offsets.searchsorted(max_end, "right") - 1], single_end)
        is_single = draw_uniform(indices, second_single_key) < _SINGLE_SENTENCE_PROBABILITY
        second_end = np.where(is_single, single_end, second_end)

        # Truncate the start of the first segment and the end of the second, the longer segment first.
        second_length = (second_end - second_start) * is_pair
        max_first_length = np.maximum(self._capacity - second_length, self._capacity // 2)
        first_length = np.minimum(first_end - first_start, max_first_length)
        lengths = np.stack([first_length, np.minimum(second_length, self._capacity - first_length)], 1).ravel()
        starts = np.stack([first_end - first_length, second_start], 1).ravel()
        nonempty = np.flatnonzero(lengths)
        labels = is_random[is_pair].astype(np.int64)
        return Chunks(starts[nonempty], lengths[nonempty], nonempty // 2, nonempty % 2, labels)

    def _find_boundaries(self, sentence_indices: IntArray) -> tuple[IntArray, IntArray, IntArray]:
        """Return each sentence's context start, split point and context end. A context is a document or a pair's line.

        The split point is the end of the sentence, or its start if it is the last of several in its context.
        """
        starts, ends = self._sentences.get_bounds(sentence_indices)
        context_starts, context_ends = self._contexts.get_bounds(self._contexts.find_units(starts))
        return context_starts, np.where((ends == context_ends) & (starts > context_starts), starts, ends), context_ends

    def _draw_negatives(
        self, counters: IntArray, token_indices: IntArray, keys: list[np.uint64]
    ) -> tuple[IntArray, IntArray]:
        """Return a random split point outside the document of each token, and the end of that point's context."""
        starts, ends = self.subset.get_bounds(self.subset.find_units(token_indices))
        excluded_start = self._sentences.find_units(starts)
        excluded_count = self._sentences.find_units(ends - 1) + 1 - excluded_start
        boundaries = np.zeros((3, len(counters)), np.int64)
        for key in keys:
            if not len(pending := np.flatnonzero(boundaries[1] == boundaries[2])):
                break
            draws = draw_integers(len(self._sentences) - excluded_count[pending], counters[pending], key)
            draws += excluded_count[pending] * (draws >= excluded_start[pending])
            boundaries[:, pending] = self._find_boundaries(draws)
        context_starts, split_points, context_ends = boundaries
        return np.where(split_points < context_ends, split_points, context_starts), context_ends
