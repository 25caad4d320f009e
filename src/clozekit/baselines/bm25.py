"""BM25 through bm25s, on words. In scripts without spaces, and in Korean, it uses character bigrams instead."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.text import scripts

_BIGRAM_SCRIPTS = (
    f"{scripts.KANA}{scripts.HAN}{scripts.HAN_ITERATION_MARK}{scripts.HANGUL_SYLLABLES}{scripts.THAI_AND_LAO}"
    f"{scripts.KHMER}{scripts.MYANMAR}"
)
_INDIC_BLOCKS = "\u0900-\u0963\u0966-\u0dff"  # `\w` omits their vowel signs
_TERM = re.compile(rf"([{_BIGRAM_SCRIPTS}]+)|((?:[^\W{_BIGRAM_SCRIPTS}]|[{_INDIC_BLOCKS}])+)")


def iter_bm25_scores(queries: Iterable[str], passages: Sequence[str]) -> Iterator[FloatArray]:
    """Yield each query's score for every passage."""
    from bm25s import BM25

    term_ids: dict[str, int] = {}
    documents = [[term_ids.setdefault(term, len(term_ids)) for term in _split_terms(text)] for text in passages]
    index = BM25()
    if term_ids:
        index.index((documents, term_ids), create_empty_token=False, show_progress=False)
    for query in queries:
        ids = [term_ids[term] for term in _split_terms(query) if term in term_ids]
        yield index.get_scores(ids) if ids else np.zeros(len(passages), np.float32)


def _split_terms(text: str) -> Iterator[str]:
    for run, word in _TERM.findall(unicodedata.normalize("NFKC", text).casefold()):
        yield from map("".join, pairwise(run)) if len(run) > 1 else [run or word]
