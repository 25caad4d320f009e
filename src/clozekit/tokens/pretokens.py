"""Splits texts into pre-tokens: substrings whose token ids do not depend on context, and so can be cached.

The code works on byte arrays, because a Python string per word would cost more than all other work in `prepare`.
"""

import re
import threading
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import IntArray, concatenate_ranges

NON_UTF8_SEPARATOR = "\udcff"  # surrogateescape encodes it as 0xFF, which never occurs in UTF-8
IDEOGRAPHIC_FULL_STOP = "。"
_SPACE = 0x20
_MAY_START_WHITESPACE = np.isin(np.arange(256), [*range(_SPACE + 1), 0xC2, 0xE1, 0xE2, 0xE3])
_LOW_BYTE_MASKS = np.array([2 ** (8 * byte_count) - 1 for byte_count in range(9)], np.uint64)
_MAX_KEY_BYTES, _TABLE_BITS = 15, 19
_MAX_CACHE_BYTES, _ENTRY_BYTES = 64 << 20, 130


class PreTokens(NamedTuple):
    data: bytes  # the concatenated pre-tokens, in UTF-8
    bounds: IntArray  # offsets into `data`
    text_bounds: IntArray  # indices into `bounds`

    @classmethod
    def from_joined_words(cls, texts: Iterable[str], separator: str) -> "PreTokens":
        """Split each text at `separator`, which is a space or `NON_UTF8_SEPARATOR`, and drop the separators."""
        separator_byte = separator.encode(errors="surrogateescape")
        encoded_texts = [text.encode(errors="surrogateescape") for text in texts]
        joined_texts = b"".join(encoded_texts)
        separator_offsets = np.flatnonzero(np.frombuffer(joined_texts, np.uint8) == ord(separator_byte))
        text_offsets = np.cumsum([0, *map(len, encoded_texts)])
        text_offsets -= np.searchsorted(separator_offsets, text_offsets)
        data = joined_texts.replace(separator_byte, b"")
        is_boundary = np.zeros(len(data) + 1, bool)
        is_boundary[separator_offsets - np.arange(len(separator_offsets))] = True
        return cls._from_boundaries(data, is_boundary, text_offsets)

    @classmethod
    def from_raw_texts(cls, texts: Iterable[str], punctuation: str, has_unicode_spaces: bool = True) -> "PreTokens":
        """Split before spaces, never inside a run of whitespace, and before `punctuation` that ends a word.

        If `punctuation` includes `IDEOGRAPHIC_FULL_STOP`, which no space follows, also split after that character.
        With `has_unicode_spaces`, words stay joined if their bytes could be those of non-ASCII whitespace.
        """
        encoded_texts = [text.encode() for text in texts]
        data = b"".join(encoded_texts)
        padded = np.frombuffer(b" " + data + b"  ", np.uint8)
        space_offsets = np.flatnonzero(padded[1:-1] == _SPACE)
        previous_bytes, next_bytes = padded[space_offsets], padded[space_offsets + 2]
        can_split = previous_bytes > _SPACE
        if has_unicode_spaces:
            can_split &= (previous_bytes < 0x80) | ~_MAY_START_WHITESPACE[next_bytes]
        is_boundary = np.zeros(len(data) + 1, bool)
        is_boundary[space_offsets[can_split]] = True
        word_ends = space_offsets[np.isin(previous_bytes, list(punctuation.encode()))] - 1
        is_boundary[word_ends[(padded[word_ends] >= ord("a")) & (padded[word_ends] <= ord("z"))]] = True
        if IDEOGRAPHIC_FULL_STOP in punctuation:
            is_boundary[[match.end() for match in re.finditer(IDEOGRAPHIC_FULL_STOP.encode(), data)]] = True
        return cls._from_boundaries(data, is_boundary, np.cumsum([0, *map(len, encoded_texts)]))

    @classmethod
    def _from_boundaries(cls, data: bytes, is_boundary: NDArray[np.bool_], text_offsets: IntArray) -> "PreTokens":
        is_boundary[text_offsets] = True
        bounds = np.flatnonzero(is_boundary)
        return cls(data, bounds, np.searchsorted(bounds, text_offsets))


class PreTokenCache:
    """Token ids by pre-token: in a dict, and for short pre-tokens also in a hash table with vectorized lookup."""

    def __init__(self, encode_batch: Callable[[Sequence[str]], list[list[int]]]) -> None:
        self._encode_batch, self._lock = encode_batch, threading.Lock()
        self._clear_entries()

    def _clear_entries(self) -> None:
        self._ids = array("I")
        self._entries: dict[bytes, int] = {}  # each value is (offset into `_ids`) << 32 | (number of ids)
        self._table = np.zeros((2**_TABLE_BITS, 3), np.uint64)  # columns: low key word, high key word, entry
        self._size_bytes = 0

    def get_ids(self, pretokens: PreTokens) -> tuple[NDArray[np.uint32], IntArray]:
        """Return the concatenated ids, and the bounds of each pre-token's ids in them."""
        with self._lock:
            if self._size_bytes > _MAX_CACHE_BYTES:
                self._clear_entries()
            entries = self._get_entries(pretokens).view(np.int64)
            id_counts = entries & 0xFFFFFFFF
            bounds = np.concatenate([[0], np.cumsum(id_counts)])
            return np.frombuffer(self._ids, np.uint32)[concatenate_ranges(entries >> 32, id_counts)], bounds

    def _get_entries(self, pretokens: PreTokens) -> NDArray[np.uint64]:
        """Look up the table, then the dict. A table key is a pre-token's bytes and length, so a hit is exact."""
        data, starts, sizes = pretokens.data, pretokens.bounds[:-1], np.diff(pretokens.bounds)
        windows = np.ndarray(len(data) + 9, "<u8", data + bytes(16), strides=(1,))  # 8 bytes from every offset
        low = windows[starts] & _LOW_BYTE_MASKS[np.minimum(sizes, 8)]
        high = windows[starts + 8] & _LOW_BYTE_MASKS[np.clip(sizes - 8, 0, 7)] | sizes.astype(np.uint64) << np.uint64(
            56
        )
        hashes = (low * np.uint64(0x9E3779B97F4A7C15) ^ high) * np.uint64(0xBF58476D1CE4E5B9)
        slots = (hashes >> np.uint64(64 - _TABLE_BITS)).view(np.int64)
        stored_low, stored_high, entries = self._table.take(slots, axis=0).T
        misses = np.flatnonzero((stored_low != low) | (stored_high != high) | (sizes > _MAX_KEY_BYTES))

        spans = zip(starts[misses].tolist(), pretokens.bounds[misses + 1].tolist(), strict=True)
        keys = [data[start:end] for start, end in spans]
        self._add_entries(list(set(keys).difference(self._entries)))
        entries[misses] = list(map(self._entries.__getitem__, keys))
        short_misses = misses[sizes[misses] <= _MAX_KEY_BYTES]
        inserts = short_misses[np.unique(slots[short_misses], return_index=True)[1]]  # one per slot
        self._table[slots[inserts]] = np.stack([low[inserts], high[inserts], entries[inserts]], axis=1)
        return np.ascontiguousarray(entries)

    def _add_entries(self, keys: list[bytes]) -> None:
        id_lists = self._encode_batch([key.decode() for key in keys])
        starts = accumulate(map(len, id_lists), initial=len(self._ids))
        self._entries |= {key: start << 32 | len(ids) for key, ids, start in zip(keys, id_lists, starts, strict=False)}
        self._ids.extend(chain.from_iterable(id_lists))
        self._size_bytes += len(keys) * _ENTRY_BYTES + 3 * sum(map(len, keys))
