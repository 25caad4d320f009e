"""Token vectors from a corpus's co-occurrence counts (Levy and Goldberg, 2014), and the weights that start from them.

Counting takes seconds, whereas masked language modeling needs most of a short run to learn the same statistics.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from clozekit.arrays import FloatArray, IntArray
from clozekit.modeling.config import EncoderConfig
from clozekit.modeling.network import Network
from clozekit.modeling.vocabulary import compute_log_frequencies

_CONTEXT_SMOOTHING = 0.75
_EMBEDDING_WINDOW_SIZE = 2
_MIN_TOKEN_COUNT = 3  # a rarer token keeps only its random embedding
_EMBEDDING_NORM = 1.8  # also the standard deviation of the initial logits, whose input is normalized


class CorpusWeights(NamedTuple):
    embeddings: FloatArray
    output_bias: FloatArray


def compute_cooccurrence_vectors(corpus_ids: IntArray, vocab_size: int, dimension: int, window_size: int) -> FloatArray:
    """Factorize the positive PMI of each token with its left and right contexts, into `dimension` columns."""
    # Only the tokens that occur are factorized. The appended id keeps the matrix of an empty corpus valid.
    token_ids = np.union1d(corpus_ids, [0])
    indices, counts = token_ids.searchsorted(corpus_ids), sparse.csr_array((len(token_ids),) * 2, dtype=np.float32)
    for distance in range(1, window_size + 1):
        pairs = indices[:-distance], indices[distance:]
        counts += sparse.csr_array((np.full(len(pairs[0]), 1 / distance, np.float32), pairs), counts.shape)
    matrix = sparse.hstack([counts, counts.T], "coo")
    token_totals, context_totals = matrix.sum(1), matrix.sum(0) ** _CONTEXT_SMOOTHING
    expected_counts = token_totals[matrix.row] * context_totals[matrix.col] / context_totals.sum()
    matrix.data = np.log(matrix.data / expected_counts).clip(min=0)
    matrix.eliminate_zeros()
    with threadpool_limits(torch.get_num_threads(), user_api="blas"):
        left_vectors, singular_values, _ = randomized_svd(matrix.tocsr(), dimension, n_iter=2, random_state=0)
    vectors = np.zeros((vocab_size, dimension), np.float32)
    vectors[token_ids, : len(singular_values)] = left_vectors * np.sqrt(singular_values)
    return vectors


def compute_corpus_weights(corpus_ids: IntArray, config: EncoderConfig, seed: int) -> CorpusWeights:
    vocab_size, dimension = config.vocab_size, config.embedding_dim
    # The first component is common to all tokens, and only reflects their frequency.
    vectors = normalize(
        compute_cooccurrence_vectors(corpus_ids, vocab_size, dimension + 1, _EMBEDDING_WINDOW_SIZE)[:, 1:]
    )
    vectors[np.bincount(corpus_ids, minlength=vocab_size) < _MIN_TOKEN_COUNT] = 0
    # The rotation gives all dimensions about the same variance, as layer norms and Adam assume.
    rotation = torch.empty(dimension, dimension)
    torch.nn.init.orthogonal_(rotation, _EMBEDDING_NORM, torch.Generator().manual_seed(seed))
    return CorpusWeights(vectors @ rotation.numpy(), compute_log_frequencies(corpus_ids, vocab_size))


@torch.no_grad()
def add_corpus_weights(network: Network, head_name: str, weights: CorpusWeights) -> None:
    """Add `weights` to the random word embeddings and to the output projection, which may be untied or have no bias."""
    embeddings, bias = map(torch.from_numpy, weights)
    network.encoder.embeddings.words.weight.add_(embeddings)
    for name, parameter in network.get_output_projection(head_name).items():
        parameter.add_(bias if name == "bias" else embeddings)
