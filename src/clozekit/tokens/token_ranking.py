"""Estimates which tokens of a vocabulary the languages of a corpus use, including tokens that the corpus lacks."""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import Float64Array, FloatArray, IntArray
from clozekit.parallel import iter_blocks
from clozekit.tokens.tokenizer import Tokenizer, validate_texts

_MAX_NGRAM_LENGTH = 5
_L2_PENALTY = 10.0
_COVARIANCE_SHRINKAGE = 3  # relative to the mean variance


def count_tokens(tokenizer: Tokenizer, texts: Iterable[str]) -> IntArray:
    """Return the number of occurrences in `texts` by token id. That of a special token is 0."""
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for block in iter_blocks(texts, len):
        validate_texts(block)
        counts += np.bincount(tokenizer.encode_flat(block).ids, minlength=len(counts))
    counts[tokenizer.special_token_ids] = 0
    return counts


def detect_token_scripts(tokenizer: Tokenizer) -> list[frozenset[str]]:
    """Return the scripts of each token's letters, as the first word of their Unicode names, such as LATIN or CJK."""
    texts = (tokenizer.subword_model.decode([token_id]) for token_id in range(tokenizer.vocab_size))
    get_script = cache(lambda letter: unicodedata.name(letter, "").replace("-", " ").partition(" ")[0])
    return [frozenset(map(get_script, filter(str.isalpha, text))) for text in texts]


def rank_unseen_tokens(
    candidate_ids: Sequence[int],
    pieces: Sequence[str],
    scripts: Sequence[frozenset[str]],
    counts: IntArray,
    word_embeddings: FloatArray | None,
) -> list[int]:
    """Return the `candidate_ids` whose count is 0, the most probable first. They must be ordered by prior frequency.

    A logistic regression predicts whether a token is in the corpus, from its prior rank, scripts, character n-grams
    and embedding. The prior alone does not distinguish the languages that share a script.
    """
    # Deferred, because the import is slow and a serving install has neither package.
    from scipy import sparse
    from sklearn.feature_extraction import FeatureHasher
    from sklearn.linear_model import LogisticRegression

    ids = np.array(candidate_ids, np.int64)
    is_seen = counts[ids] > 0
    if is_seen.all() or not is_seen.any():
        return list(ids[~is_seen].tolist())
    names = ([*scripts[token_id], *_list_ngrams(f"{pieces[token_id]} ")] for token_id in candidate_ids)
    log_ranks = np.log1p(np.arange(len(ids)))[:, None]
    spelling = FeatureHasher(2**18, input_type="string", alternate_sign=False).transform(names)
    columns = [spelling, log_ranks - log_ranks.mean()]
    if word_embeddings is not None:
        columns.append(_compute_discriminant(word_embeddings[ids], is_seen)[:, None])
    features = sparse.hstack(columns, format="csr")
    classifier = LogisticRegression(alpha=_L2_PENALTY, solver="newton-cg").fit(features, is_seen)
    order = np.argsort(-classifier.decision_function(features), kind="stable")
    return list(ids[order[~is_seen[order]]].tolist())


def _compute_discriminant(embeddings: FloatArray, is_seen: NDArray[np.bool_]) -> Float64Array:
    """Return the standardized projection of `embeddings` on the linear discriminant of the seen tokens."""
    centered = embeddings - embeddings.mean(axis=0)
    covariance = centered.T @ centered / len(centered)
    shrinkage = _COVARIANCE_SHRINKAGE * float(covariance.diagonal().mean()) + 1e-12
    direction = np.linalg.solve(covariance + shrinkage * np.eye(len(covariance)), centered[is_seen].mean(axis=0))
    scores: Float64Array = (centered @ direction.astype(centered.dtype)).astype(np.float64)
    return scores / (float(scores.std()) or 1)


def _list_ngrams(text: str) -> list[str]:
    lengths = range(1, _MAX_NGRAM_LENGTH + 1)
    return [text[start : start + length] for length in lengths for start in range(len(text) - length + 1)]
