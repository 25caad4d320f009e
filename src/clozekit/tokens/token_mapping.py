"""Maps each token of a target tokenizer to the source tokenizer's tokens for the same text.

The mapping compares text instead of pieces, so it is independent of word markers, byte alphabets and normalization.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from tokenizers import decoders, pre_tokenizers

from clozekit.tokens.fast_model import FastSubwordModel
from clozekit.tokens.tokenizer import Tokenizer, TokenOffsets

SourceIds = tuple[int, ...]

_REPLACEMENT_CHARACTER = "\ufffd"
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")
# A byte-level alphabet spells printable bytes as themselves, and the others, in order, from U+0100.
_BYTE_LEVEL_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())
_BYTE_BY_CHARACTER = dict(
    zip(
        _BYTE_LEVEL_ALPHABET,
        sorted(range(256), key=lambda byte: chr(byte) not in _BYTE_LEVEL_ALPHABET),
        strict=True,
    )
)
# A token is encoded after one of these, which seldom merge with it, so that it does not start the text.
_PREFIX_CANDIDATES = "qzxjж0"


def map_tokens(source: Tokenizer, target: Tokenizer, texts: Sequence[str]) -> list[SourceIds]:
    """Return the source ids of each target id. They are empty if `source` cannot encode any part of the token.

    A token that occurs in `texts` gets its most frequent source tokens there, because those can depend on the context:
    multilingual BERT has `の` after a kanji and `##の` after a kana, and an uncased token can stand for a name.
    """
    special_ids, aligned_ids = _map_special_tokens(source, target), _align_tokens(source, target, texts)
    encoder = _FragmentEncoder(source)

    def map_token(token_id: int) -> SourceIds:
        if token_id in special_ids:
            return special_ids[token_id]
        data = _get_token_bytes(target, token_id)
        text = data.decode(errors="replace")
        if _REPLACEMENT_CHARACTER in text or not text.strip():
            return encoder.encode_bytes(data) or aligned_ids.get(token_id, ())
        return aligned_ids.get(token_id) or encoder.encode_text(text)

    return list(map(map_token, range(target.vocab_size)))


def has_same_vocabulary(first: Tokenizer, second: Tokenizer) -> bool:
    """Return whether each id has the same piece in both, whatever their normalization and segmentation."""
    return first.vocab_size == second.vocab_size and all(
        first.subword_model.id_to_piece(token_id) == second.subword_model.id_to_piece(token_id)
        for token_id in range(first.vocab_size)
    )


def _map_special_tokens(source: Tokenizer, target: Tokenizer) -> dict[int, SourceIds]:
    """Match special tokens by role, and those without a common role by spelling."""
    pieces = {token_id: target.subword_model.id_to_piece(token_id) for token_id in target.special_token_ids}
    for role in sorted(target.special_tokens.keys() & source.special_tokens.keys()):
        pieces[target.get_special_token_id(role)] = source.special_tokens[role]
    source_ids = {token_id: source.subword_model.piece_to_id(piece) for token_id, piece in pieces.items()}
    return {token_id: () if source_id is None else (source_id,) for token_id, source_id in source_ids.items()}


def _align_tokens(source: Tokenizer, target: Tokenizer, texts: Sequence[str]) -> dict[int, SourceIds]:
    counts: dict[int, Counter[SourceIds]] = defaultdict(Counter)
    for source_tokens, target_tokens in zip(source.locate(texts), target.locate(texts), strict=True):
        for token_id, source_ids in _iter_aligned_tokens(source_tokens, target_tokens):
            if source.unknown_id not in source_ids:
                counts[token_id][source_ids] += 1
    return {token_id: counter.most_common(1)[0][0] for token_id, counter in counts.items()}


def _iter_aligned_tokens(source: TokenOffsets, target: TokenOffsets) -> Iterator[tuple[int, SourceIds]]:
    """Yield the target tokens whose two boundaries are also boundaries of source tokens."""
    source_ids, source_starts, source_ends = (column.tolist() for column in source)
    previous_end, start_index = -1, 0
    end_indices = np.searchsorted(source.ends, target.ends, "right").tolist()
    for token_id, end, end_index in zip(target.ids.tolist(), target.ends.tolist(), end_indices, strict=True):
        if start_index < end_index and source_starts[start_index] >= previous_end and source_ends[end_index - 1] == end:
            yield token_id, tuple(source_ids[start_index:end_index])
        previous_end, start_index = end, end_index


def _get_token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """Return a token in UTF-8, with a leading space if it starts a word. It can include part of a character."""
    text, model = tokenizer.decode_token(token_id), tokenizer.subword_model
    piece = model.id_to_piece(token_id)
    if match := _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(match[1])
    is_byte_level = isinstance(model, FastSubwordModel) and isinstance(model.backend.decoder, decoders.ByteLevel)
    if is_byte_level and _REPLACEMENT_CHARACTER in text and _BYTE_BY_CHARACTER.keys() >= set(piece):
        return bytes(map(_BYTE_BY_CHARACTER.__getitem__, piece))
    return text.encode()


class _FragmentEncoder:
    """Encodes a part of a text, which continues a word unless it starts with a space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        candidates = zip(_PREFIX_CANDIDATES, tokenizer.encode_to_ids(list(_PREFIX_CANDIDATES)), strict=True)
        self._prefixes = [(prefix, ids) for prefix, ids in candidates if tokenizer.unknown_id not in ids]

    @cached_property
    def _id_by_bytes(self) -> dict[bytes, int]:
        tokenizer = self._tokenizer
        ids = sorted(set(range(tokenizer.vocab_size)).difference(tokenizer.special_token_ids))
        return {_get_token_bytes(tokenizer, token_id): token_id for token_id in ids}

    def encode_text(self, text: str) -> SourceIds:
        """Omit the characters that the vocabulary lacks."""
        ids = self._encode_in_context(text)
        if len(ids) == 1 and self._tokenizer.unknown_id not in ids:
            return ids
        if (token_id := self._id_by_bytes.get(text.encode())) is not None:
            return (token_id,)
        if self._tokenizer.unknown_id in ids:  # WordPiece has one unknown token for the whole word
            ids = sum(map(self._encode_in_context, re.findall(" ?[^ ]", text)), ())
        return tuple(token_id for token_id in ids if token_id != self._tokenizer.unknown_id)

    def encode_bytes(self, data: bytes) -> SourceIds:
        """Match the longest tokens first. Return no ids unless they cover all of `data`."""
        ids = []
        while data:
            size = next((size for size in range(len(data), 0, -1) if data[:size] in self._id_by_bytes), 0)
            if not size:
                return ()
            ids.append(self._id_by_bytes[data[:size]])
            data = data[size:]
        return tuple(ids)

    def _encode_in_context(self, text: str) -> SourceIds:
        for prefix, prefix_ids in self._prefixes:
            (ids,) = self._tokenizer.encode_to_ids([prefix + text])
            if ids[: len(prefix_ids)] == prefix_ids:
                return tuple(ids[len(prefix_ids) :])
        return tuple(self._tokenizer.encode_to_ids([text])[0])
