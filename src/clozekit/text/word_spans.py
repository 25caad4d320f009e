"""Finds the words of a text in any script without a segmenter, and joins a subset of them into a new text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

from clozekit.schemas.records import Span
from clozekit.text.scripts import CHINESE_AND_JAPANESE, KHMER, MYANMAR, THAI_AND_LAO

UNSPACED_CHARACTER = re.compile(f"[{CHINESE_AND_JAPANESE}{THAI_AND_LAO}{KHMER}{MYANMAR}]")
_HALF_WIDTH_VOICING_MARKS = "\uff9e\uff9f"  # Unicode classifies them as letters
_MAX_WORD_LENGTH = 100
# Matches the character classes of `_classify_character`. `U` is a `u` at the start of a token.
_WORD = re.compile(r"w(?:[wm]|'w)*|[Uu][um]*|[^ ][p'm]*")


def find_words(text: str, token_starts: Iterable[int] = (), boundaries: Iterable[int] = ()) -> list[Span]:
    """Return the runs of letters and digits, and the runs of other symbols. They cover all but the whitespace.

    In a script that has no spaces, a word also starts at each of `token_starts`. No word crosses one of `boundaries`.
    """
    classes = list(map(_classify_character, text))
    for start in token_starts:
        if classes[start : start + 1] == ["u"]:
            classes[start] = "U"
    class_text = "".join(classes)
    return [
        Span(start, min(start + _MAX_WORD_LENGTH, match.end()))
        for bounds in pairwise(sorted({0, *boundaries, len(text)}))
        for match in _WORD.finditer(class_text, *bounds)
        for start in range(*match.span(), _MAX_WORD_LENGTH)
    ]


@lru_cache(2**14)
def _classify_character(character: str) -> str:
    """Return a space, an apostrophe, `m` for a mark or joiner, `w` or unspaced `u` for a letter or digit, or `p`."""
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if category[0] == "M" or category == "Cf" or character in _HALF_WIDTH_VOICING_MARKS:
        return "m"
    if category[0] in "LN":
        return "u" if UNSPACED_CHARACTER.match(character) else "w"
    return "'" if character in "'\u2019" else "p"


def join_words(text: str, words: Sequence[Span]) -> str:
    """Return `text` without its other words. One space replaces them, except inside a run of an unspaced script."""
    parts = [text[word.start : word.end] for word in words[:1]]
    for previous, word in pairwise(words):
        gap = text[previous.end : word.start]
        if gap.strip():
            is_unspaced = gap.split() == [gap] and UNSPACED_CHARACTER.match(text, word.start)
            gap = "" if is_unspaced else " "
        parts += [gap, text[word.start : word.end]]
    return "".join(parts)
