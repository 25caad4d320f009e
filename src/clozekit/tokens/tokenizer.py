"""The tokenizer: converts raw text to token ids and offsets. Input text never produces a special token."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from clozekit.arrays import IntArray
from clozekit.errors import ClozekitError
from clozekit.parallel import iter_blocks
from clozekit.schemas.tokens import WordRules
from clozekit.text.combining_marks import MAX_COMBINING_MARKS, validate_combining_marks
from clozekit.text.line_reader import has_surrogate
from clozekit.tokens.alignment import (
    NormalizedSpans,
    build_character_map,
    compute_original_offsets,
    index_spans,
    remove_whitespace,
)
from clozekit.tokens.fast_model import FastSubwordModel, disable_text_prefix
from clozekit.tokens.pretokens import NON_UTF8_SEPARATOR, PreTokenCache, PreTokens
from clozekit.tokens.special_tokens import DEFAULT_SPECIAL_TOKENS
from clozekit.tokens.subwords import SequenceTemplate, SubwordModel, Tokenization
from clozekit.tokens.words import has_whitespace_free_words, insert_word_spaces, split_into_words

_EMPTY_RULES = WordRules()


class Token(NamedTuple):
    id: int
    piece: str
    start: int  # character offset into the original text
    end: int


class TokenOffsets(NamedTuple):
    """A text's token ids, without special tokens, and their character offsets in the original text."""

    ids: IntArray
    starts: IntArray
    ends: IntArray


class EncodedSequence(NamedTuple):
    ids: IntArray
    segments: IntArray
    is_truncated: bool = False


class FlatEncoding(NamedTuple):
    """The concatenated token ids of several texts."""

    pretokens: PreTokens
    ids: NDArray[np.uint32]
    pretoken_bounds: IntArray  # indices into `ids`

    @property
    def text_bounds(self) -> IntArray:
        """The index in `ids` at which each text starts, followed by `len(ids)`."""
        return self.pretoken_bounds[self.pretokens.text_bounds]


class Tokenizer:
    """Applies word rules (normalization and segmentation), then a subword model."""

    def __init__(
        self,
        subword_model: SubwordModel,
        special_tokens: Mapping[str, str],
        rules: WordRules = _EMPTY_RULES,
        uses_segments: bool = True,
    ) -> None:
        self.subword_model, self.special_tokens = subword_model, dict(special_tokens)
        self.rules, self.has_rules, self.uses_segments = rules, rules != _EMPTY_RULES, uses_segments
        self._cache = PreTokenCache(subword_model.encode_batch)
        # `normalize_text` and `_decode_piece` return text without whitespace.
        self.normalize_text = lru_cache(2**16)(
            lambda text: remove_whitespace(self._tokenize_words(text).normalized_text)
        )
        self._decode_piece = cache(
            lambda token_id: remove_whitespace(subword_model.decode([token_id])).removeprefix("##")
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.subword_model, self.special_tokens, self.rules, self.uses_segments)

    @property
    def vocab_size(self) -> int:
        return self.subword_model.vocab_size

    @property
    def model_identity(self) -> bytes:
        """The serialized subword model, without the NFC step that `fix_precompiled_normalizer` inserts first.

        Earlier versions imported the same files without that step, and their runs and prepared corpora remain valid.
        """
        return self.subword_model.serialized.replace(b'{"type":"NFC"},{"type":"Precompiled"', b'{"type":"Precompiled"')

    @property
    def digest(self) -> str:
        serialized_rules = self.rules.model_dump_json(exclude_defaults=True).encode()
        return hashlib.sha256(self.model_identity + serialized_rules).hexdigest()

    def compute_digest(self, texts: Iterable[str]) -> str:
        """Return `digest`, with a suffix if the step that `model_identity` omits changes the ids of any of `texts`."""
        if self.model_identity == self.subword_model.serialized:
            return self.digest
        if not (decomposed_texts := [text for text in texts if not unicodedata.is_normalized("NFC", text)]):
            return self.digest
        earlier_model = FastSubwordModel(tokenizers.Tokenizer.from_buffer(self.model_identity))
        has_same_ids = earlier_model.encode_batch(decomposed_texts) == self.subword_model.encode_batch(decomposed_texts)
        return self.digest if has_same_ids else f"{self.digest}-nfc"

    @cached_property
    def special_token_ids(self) -> list[int]:
        return sorted({*self.subword_model.special_token_ids, *map(self.get_special_token_id, self.special_tokens)})

    @cached_property
    def unknown_id(self) -> int:
        """The id of the unknown token, or -1 if there is none."""
        return self.get_special_token_id("unk") if "unk" in self.special_tokens else -1

    @cached_property
    def continuation_tokenizer(self) -> "Tokenizer":
        """The tokenizer for a fragment that follows a special token, and so does not start its text."""
        model = disable_text_prefix(self.subword_model)
        return self if model is self.subword_model else Tokenizer(model, self.special_tokens, self.rules)

    def get_special_token_id(self, role: str) -> int:
        token_id = self.subword_model.piece_to_id(self.special_tokens[role]) if role in self.special_tokens else None
        if token_id is None:
            example = DEFAULT_SPECIAL_TOKENS[role][0]
            raise ClozekitError(f"The tokenizer has no {role} token, such as {example}. Use a BERT-style tokenizer.")
        return token_id

    def tokenize(self, text: str) -> list[Token]:
        """Return the tokens of `text` with their character offsets, without special tokens."""
        ids, starts, ends = (column.tolist() for column in self.locate([text])[0])
        return list(map(Token, ids, map(self.subword_model.id_to_piece, ids), starts, ends))

    def locate(self, texts: Sequence[str]) -> list[TokenOffsets]:
        """Return the ids and offsets of `tokenize` as arrays. One call for many texts is much faster than one each."""
        if isinstance(texts, str):
            raise ClozekitError("locate expects a list of texts, not a string. Call locate([text]).")
        validate_texts(texts)
        return [tokens for block in iter_blocks(texts, len) for tokens in self._locate_block(block)]

    def encode(self, texts: Sequence[str | tuple[str, str]], max_length: int | None = None) -> list[EncodedSequence]:
        """Encode texts or pairs as model inputs: with special tokens, and truncated to `max_length`."""
        if isinstance(texts, str):
            raise ClozekitError("encode expects a list of texts or pairs, not a string. Call encode([text]).")
        rows = [(text,) if isinstance(text, str) else text for text in texts]
        if not all(isinstance(row, tuple | list) and len(row) in (1, 2) for row in rows):
            raise ClozekitError("encode expects every element of texts to be a string or a pair of strings.")
        text_ids = iter(self.encode_to_ids(list(chain.from_iterable(rows))))
        return [self.apply_template([next(text_ids) for _ in row], max_length) for row in rows]

    def encode_to_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's token ids, without special tokens or truncation."""
        validate_texts(texts)
        encoding = self.encode_flat(texts)
        return [encoding.ids[start:end].tolist() for start, end in pairwise(encoding.text_bounds)]

    def encode_flat(self, texts: Sequence[str]) -> FlatEncoding:
        if not self.has_rules and self.subword_model.separable_punctuation is not None:
            pretokens = PreTokens.from_raw_texts(texts, self.subword_model.separable_punctuation)
        elif has_whitespace_free_words(self.rules) and not self._added_token_pattern:
            pretokens = PreTokens.from_joined_words((insert_word_spaces(text, self.rules) for text in texts), " ")
        else:
            joined_words = map(NON_UTF8_SEPARATOR.join, map(self._split_words, texts))
            pretokens = PreTokens.from_joined_words(joined_words, NON_UTF8_SEPARATOR)
        return FlatEncoding(pretokens, *self._cache.get_ids(pretokens))

    def decode_token(self, token_id: int) -> str:
        """Return a token as text, with a leading space if it starts a word."""
        prefix_id = self.get_special_token_id("sep") if "sep" in self.special_tokens else token_id
        return self.subword_model.decode([prefix_id, token_id]).removeprefix(self.subword_model.decode([prefix_id]))

    def _locate_block(self, texts: Sequence[str]) -> list[TokenOffsets]:
        """Derive offsets from piece lengths, which needs only cached ids, if the pieces concatenate to the text."""
        encoding = self.encode_flat(texts)
        flat_ids, pieces = encoding.ids.astype(np.int64), list(map(self._decode_piece, encoding.ids.tolist()))
        text_bounds, piece_lengths = encoding.text_bounds, np.fromiter(map(len, pieces), np.int64)
        piece_bounds = np.concatenate([[0], piece_lengths.cumsum()])
        piece_ends = piece_bounds[1:] - piece_bounds[text_bounds[:-1]].repeat(np.diff(text_bounds))
        piece_starts = piece_ends - piece_lengths
        ids_by_text, spans_by_text = [], []
        for text, (start, end) in zip(texts, pairwise(text_bounds.tolist()), strict=True):
            decoded_text = "".join(pieces[start:end])
            character_map = build_character_map(text, decoded_text, self.normalize_text)
            if character_map.visible_text == decoded_text:
                ids_by_text.append(flat_ids[start:end])
                spans_by_text.append(NormalizedSpans(character_map, piece_starts[start:end], piece_ends[start:end]))
            else:  # an unknown token, a character split into byte tokens, or context-dependent normalization
                ids, normalized_text, spans = self._tokenize_words(text)
                ids_by_text.append(np.array(ids, np.int64))
                spans_by_text.append(index_spans(text, normalized_text, self.normalize_text, spans))
        starts, ends = compute_original_offsets(spans_by_text)
        ranges = zip(ids_by_text, pairwise(accumulate(map(len, ids_by_text), initial=0)), strict=True)
        return [TokenOffsets(text_ids, starts[start:end], ends[start:end]) for text_ids, (start, end) in ranges]

    def _split_words(self, text: str) -> list[str]:
        if not self.has_rules:
            return [text]
        if not self._added_token_pattern:
            return split_into_words(text, self.rules)
        chunks = enumerate(self._added_token_pattern.split(text))  # added tokens have the odd indices
        return [
            word for index, chunk in chunks for word in ([chunk] if index % 2 else split_into_words(chunk, self.rules))
        ]

    @cached_property
    def _added_token_pattern(self) -> re.Pattern[str] | None:
        tokens = sorted(
            (token for token in self.subword_model.added_tokens if not token.isspace()), key=len, reverse=True
        )
        return re.compile(f"({'|'.join(map(re.escape, tokens))})") if tokens else None

    def _tokenize_words(self, text: str) -> Tokenization:
        """Tokenize each word with the subword model's offsets, bypassing the cache, and concatenate the results."""
        ids, normalized_words, spans, offset = [], [], [], 0
        for word_ids, normalized_word, word_spans in map(self.subword_model.tokenize_text, self._split_words(text)):
            ids += word_ids
            normalized_words.append(normalized_word)
            spans += [(offset + start, offset + end) for start, end in word_spans]
            offset += len(normalized_word)
        return Tokenization(ids, "".join(normalized_words), spans)

    @cached_property
    def template(self) -> SequenceTemplate:
        if template := self.subword_model.infer_template():
            return template
        cls_id, sep_id = map(self.get_special_token_id, ("cls", "sep"))
        return SequenceTemplate([cls_id], [sep_id], [sep_id])

    def apply_template(
        self, text_ids: Sequence[Sequence[int] | IntArray], max_length: int | None = None
    ) -> EncodedSequence:
        """Add special tokens to the ids of one text or a pair, truncating the result to `max_length`."""
        prefix, separator, suffix, second_segment_id, prefix_segment_id = self.template
        is_pair, length = len(text_ids) == 2, sum(map(len, text_ids))
        capacity = length if max_length is None else max_length - len(prefix) - len(suffix) - is_pair * len(separator)
        if capacity < 0:
            raise ClozekitError(f"max_length={max_length} is too small for the special tokens. Increase it.")
        if length > capacity:
            # The longer text of a pair is truncated first, as in transformers.
            shorter_length = min(*map(len, text_ids), capacity // 2) if is_pair else 0
            limits = [capacity - shorter_length, shorter_length]
            if is_pair and len(text_ids[0]) <= len(text_ids[1]):
                limits.reverse()
            text_ids = [ids[:limit] for ids, limit in zip(text_ids, limits, strict=False)]
        chunks = [prefix, text_ids[0], separator, text_ids[1], suffix] if is_pair else [prefix, text_ids[0], suffix]
        ids = np.concatenate(chunks, dtype=np.int64, casting="unsafe")
        segments = np.zeros(len(ids), np.int64)
        segments[: len(prefix)] = prefix_segment_id * self.uses_segments
        if is_pair and self.uses_segments:
            segments[len(prefix) + len(text_ids[0]) + bool(separator) :] = second_segment_id
        return EncodedSequence(ids, segments, length > capacity)


def validate_texts(texts: Sequence[str]) -> None:
    for text_number, text in enumerate(texts, 1):
        if has_surrogate(text):
            raise ClozekitError(f"Text {text_number} contains an unpaired surrogate code point. Remove it.")
        if len(text) > MAX_COMBINING_MARKS:
            validate_combining_marks(f"Text {text_number}", text)
