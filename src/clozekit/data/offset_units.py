"""Converts offsets that an annotation tool counted in another unit to code points of the unmodified text."""

import unicodedata
from collections.abc import Callable, Iterator
from itertools import accumulate, product

OffsetMap = dict[int, int]  # from the tool's offset to the code point offset; no key is inside a character

# The length of a character in code points, UTF-16 code units (JavaScript, Java) and UTF-8 bytes.
_LENGTH_FUNCTIONS: tuple[Callable[[str], int], ...] = (
    len,
    lambda character: 1 + (character > "\uffff"),
    lambda character: len(character.encode()),
)


def iter_offset_maps(text: str) -> Iterator[OffsetMap]:
    """Yield one map per distinct way of counting `text`, except in code points. The likeliest comes first."""
    # The tool may have seen LF where `text` has CRLF, or the reverse.
    newline_corrections = (0, -1) if "\r\n" in text else (0, 1)
    seen_lengths = [[1] * len(text)]
    for get_length, correction in product(_LENGTH_FUNCTIONS, newline_corrections):
        lengths = [
            get_length(character) + correction * text.startswith("\r\n" if correction < 0 else "\n", index)
            for index, character in enumerate(text)
        ]
        if lengths not in seen_lengths:
            seen_lengths.append(lengths)
            offset_map: OffsetMap = {}
            for index, offset in enumerate(accumulate(lengths, initial=0)):
                offset_map.setdefault(offset, index)
            yield offset_map
    if not unicodedata.is_normalized("NFC", text):
        yield _build_composed_offset_map(text)


def _build_composed_offset_map(text: str) -> OffsetMap:
    """Map the offsets of the NFC form of `text`, for a text that was decomposed after annotation."""
    offset_map, offset, last_character = {0: 0}, 0, ""
    for end, character in enumerate(text, 1):
        composed = unicodedata.normalize("NFC", last_character + character)
        offset, last_character = offset + len(composed) - len(last_character), composed[-1]
        offset_map[offset] = end
    return offset_map
