"""Counts the words of a corpus, and expands the counts to texts for the trainers, which accept no counts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, repeat

import numpy as np

from clozekit.tokens.pretokens import PreTokenCache, PreTokens

# A trainer's memory grows with its distinct words, and in text without spaces nearly all words are distinct.
MAX_DISTINCT_WORD_BYTES = 5_000_000
MIN_WORD_COUNT_FOR_CAP = 1_000_000  # a trainer reads fewer words in about a second
MIN_MERGE_COUNT_FOR_CAP = 20_000  # with fewer merges, the cap can increase the token count by over 0.3%
_MERGES_PER_CAPPED_WORD = 4
_WORDS_PER_TEXT = 100  # a trainer has an overhead per text, and takes memory per word of a text


def count_words(text_blocks: Iterable[list[str]]) -> Counter[str]:
    """Count words, each with its leading spaces, until the distinct ones exceed `MAX_DISTINCT_WORD_BYTES`.

    The only whitespace in the texts is the ASCII space. The result is sorted, so it does not depend on the hash seed.
    """
    indices: dict[str, int] = {}
    counts, total_bytes = np.zeros(0, np.int64), 0

    def index_words(words: Sequence[str]) -> list[list[int]]:
        nonlocal total_bytes
        total_bytes += len("".join(word for word in words if word not in indices).replace(" ", "").encode())
        return [[indices.setdefault(word, len(indices))] for word in words]

    cache = PreTokenCache(index_words)
    for block in text_blocks:
        block_indices, _ = cache.get_ids(PreTokens.from_raw_texts(block, punctuation="", has_unicode_spaces=False))
        counts = np.bincount(block_indices, minlength=len(indices)) + np.pad(counts, (0, len(indices) - len(counts)))
        if total_bytes > MAX_DISTINCT_WORD_BYTES:
            break
    return Counter({word: int(counts[indices[word]]) for word in sorted(indices)})


def compute_count_cap(word_counts: Counter[str], merge_count: int, min_frequency: int) -> int | None:
    """Return a count that makes a word one token within `merge_count` merges, or None for exact counts.

    Further occurrences of such a word change only the order of the merges, and are most of a trainer's input.
    """
    rank = merge_count // _MERGES_PER_CAPPED_WORD
    if (
        merge_count < MIN_MERGE_COUNT_FOR_CAP
        or word_counts.total() < MIN_WORD_COUNT_FOR_CAP
        or rank >= len(word_counts)
    ):
        return None
    return max(sorted(word_counts.values(), reverse=True)[rank], min_frequency)


def iter_repeated_words(word_counts: Counter[str], count_cap: int | None = None) -> Iterator[str]:
    """Yield texts in which each word has its count, up to `count_cap`."""
    for items in batched(word_counts.items(), _WORDS_PER_TEXT):
        remainders = []
        for word, count in items:
            is_joinable = word.startswith(" ") and not word.endswith(" ")
            text_length = _WORDS_PER_TEXT if is_joinable else 1
            text_count, remainder = divmod(min(count, count_cap or count), text_length)
            if text_count:
                yield from repeat(word * text_length, text_count)
            remainders.append(word * remainder)
        yield "".join(remainders)
