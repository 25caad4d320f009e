"""Splits a corpus of sentence pairs so that no sentence of the dev split occurs in the training split."""

from dataclasses import replace

import numpy as np

from clozekit.arrays import IntArray, concatenate_ranges
from clozekit.batching.corpus_subset import CorpusSubset, hold_out_documents, split_documents
from clozekit.batching.counter_rng import derive_keys, hash_counters

_SENTENCES_PER_BLOCK = 10_000


def hold_out_pairs(
    subset: CorpusSubset, target_tokens: float, seed: int, min_documents: int
) -> tuple[CorpusSubset, CorpusSubset]:
    """Like `hold_out_documents`, but documents that share sentences are held out together.

    Only a group of over `target_tokens` is divided. `remove_shared_pairs` must then be applied to the training split.
    """
    from scipy.sparse import coo_array, csgraph

    document_count = len(subset)
    documents = subset.find_units(_get_all_bounds(subset.sentences)[0])
    _, sentences = np.unique(_hash_sentences(subset), return_inverse=True)
    graph = coo_array((np.ones(len(documents), bool), (documents, document_count + sentences))).tocsr()
    graph.resize(graph.shape[1], graph.shape[1])  # the nodes are the documents, then the distinct sentences
    group_count, node_groups = csgraph.connected_components(graph, directed=False)
    if group_count == document_count:
        return hold_out_documents(subset, target_tokens, seed, min_documents)

    starts, ends = _get_all_bounds(subset)
    groups, lengths = node_groups[:document_count], ends - starts
    is_oversized = np.bincount(groups, lengths)[groups] > target_tokens
    group_ranks = np.random.default_rng(seed).permutation(group_count)[groups]
    # Within a group, consecutive documents without a frequent sentence share the fewest sentences with the others.
    max_frequencies = np.zeros(document_count, np.int64)
    np.maximum.at(max_frequencies, documents, np.bincount(sentences)[sentences])
    order = np.lexsort((max_frequencies, group_ranks, is_oversized))
    holdout_count = max(min_documents, int(lengths[order].cumsum().searchsorted(target_tokens, "right")))
    if not is_oversized[last_document := order[holdout_count - 1]]:
        holdout_count = int(np.flatnonzero(groups[order] == groups[last_document])[-1]) + 1
    return split_documents(subset, np.sort(order[: min(holdout_count, document_count - min_documents)]))


def remove_shared_pairs(train: CorpusSubset, dev: CorpusSubset) -> CorpusSubset:
    """Return `train` without the lines that have a sentence of `dev`. Removing a line divides its document."""
    is_shared = np.isin(_hash_sentences(train), _hash_sentences(dev))
    if not is_shared.any():
        return train
    shared_lines = train.lines.find_units(_get_all_bounds(train.sentences)[0][is_shared])
    starts, ends = train.lines.get_bounds(np.setdiff1d(np.arange(len(train.lines)), shared_lines))
    range_starts, range_ends = np.setdiff1d(starts, ends), np.setdiff1d(ends, starts)  # merges adjacent lines
    offsets = np.unique(np.concatenate([train.corpus.documents, range_starts, range_ends]))
    corpus = replace(train.corpus, documents=offsets)
    return CorpusSubset(corpus, offsets, offsets.searchsorted(range_starts), offsets.searchsorted(range_ends))


def _get_all_bounds(subset: CorpusSubset) -> tuple[IntArray, IntArray]:
    return subset.get_bounds(np.arange(len(subset)))


def _hash_sentences(subset: CorpusSubset) -> IntArray:
    """Return a 64-bit hash of each sentence's token ids, so that sentences are compared as the model reads them."""
    starts, ends = _get_all_bounds(subset.sentences)
    hashes, (key,) = np.zeros(len(starts), np.uint64), derive_keys(1, 0)
    for first in range(0, len(starts), _SENTENCES_PER_BLOCK):
        block = slice(first, first + _SENTENCES_PER_BLOCK)
        lengths = ends[block] - starts[block]
        positions = concatenate_ranges(np.zeros_like(lengths), lengths)
        ids = subset.corpus.ids[starts[block].repeat(lengths) + positions]
        token_hashes = hash_counters((positions << 32 | ids).astype(np.uint64), key)
        hashes[block] = np.add.reduceat(token_hashes, lengths.cumsum() - lengths)
        subset.corpus.release_pages()
    return hashes.view(np.int64)
