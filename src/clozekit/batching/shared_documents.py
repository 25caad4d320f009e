"""Removes the training documents that are also in the dev split."""

from collections.abc import Iterator

import numpy as np

from clozekit.arrays import IntArray
from clozekit.batching.corpus_subset import CorpusSubset

_DOCUMENTS_PER_BLOCK = 100_000
_SAMPLED_FRACTIONS = (0, 0.3, 0.5, 0.7, 1)  # the positions of the tokens in a document's signature
_SIGNATURE_MULTIPLIER = 1_000_003


def remove_shared_documents(train: CorpusSubset, dev: CorpusSubset) -> CorpusSubset:
    """Return `train` without the documents that have the token ids of a document in `dev`.

    Only documents with the length and the sampled tokens of a dev document are read in full.
    """
    dev_starts, dev_ends = dev.get_bounds(np.arange(len(dev)))
    dev_documents = set(_iter_token_hashes(dev, dev_starts, dev_ends))
    dev_signatures, shared_indices = _compute_signatures(dev, dev_starts, dev_ends), []
    for first in range(0, len(train), _DOCUMENTS_PER_BLOCK):
        indices = np.arange(first, min(first + _DOCUMENTS_PER_BLOCK, len(train)))
        starts, ends = train.get_bounds(indices)
        indices = indices[np.isin(ends - starts, dev_ends - dev_starts)]
        indices = indices[np.isin(_compute_signatures(train, *train.get_bounds(indices)), dev_signatures)]
        token_hashes = zip(indices.tolist(), _iter_token_hashes(train, *train.get_bounds(indices)), strict=True)
        shared_indices += [index for index, token_hash in token_hashes if token_hash in dev_documents]
        train.corpus.release_pages()
    return train.without_units(np.array(shared_indices)) if shared_indices else train


def _compute_signatures(subset: CorpusSubset, starts: IntArray, ends: IntArray) -> IntArray:
    positions = starts[:, None] + ((ends - starts - 1)[:, None] * _SAMPLED_FRACTIONS).astype(np.int64)
    signatures = ends - starts
    if len(starts):
        for ids in subset.corpus.read_in_chunks(subset.corpus.ids.take, positions).T:
            signatures = signatures * _SIGNATURE_MULTIPLIER + ids
    return signatures


def _iter_token_hashes(subset: CorpusSubset, starts: IntArray, ends: IntArray) -> Iterator[int]:
    return (hash(subset.corpus.ids[start:end].tobytes()) for start, end in zip(starts, ends, strict=True))
