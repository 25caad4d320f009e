"""The subword model that the tokenizers library runs, and access to its normalizer."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import batched, chain, compress, count, pairwise
from typing import Any, cast

import tokenizers

from clozekit.tokens.pretokens import IDEOGRAPHIC_FULL_STOP
from clozekit.tokens.subwords import SequenceTemplate, SubwordModel, Tokenization

_WORDS_PER_TEXT = 100
_SPACE_PREFIXED_WORD = re.compile(r" \S+")
_TEXT_PREFIX_SETTING = b'"prepend_scheme":"first"'
# The characters of `str.isspace` other than the space. JavaScript and Oniguruma disagree on `\s`.
_OTHER_WHITESPACE = "[\t-\r\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
WHITESPACE_TO_SPACE_STEP = {"type": "Replace", "pattern": {"Regex": _OTHER_WHITESPACE}, "content": " "}


class FastSubwordModel:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # encodes special tokens in the input as ordinary text
        if isinstance(backend.model, tokenizers.models.BPE) and backend.model.dropout:
            backend.model.dropout = None  # BPE dropout would skip merges at random, also during inference
        self.backend = backend

    def __reduce__(self) -> tuple[Any, ...]:
        return FastSubwordModel, (self.backend,)

    @cached_property
    def vocab_size(self) -> int:
        added_ids = self.backend.get_added_tokens_decoder()
        return max([self.backend.get_vocab_size(with_added_tokens=False), *(token_id + 1 for token_id in added_ids)])

    @cached_property
    def serialized(self) -> bytes:
        return str(self.backend.to_str()).encode()

    @cached_property
    def special_token_ids(self) -> list[int]:
        return [token_id for token_id, token in self.backend.get_added_tokens_decoder().items() if token.special]

    @cached_property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values() if not token.special]

    @cached_property
    def separable_punctuation(self) -> str | None:
        added_tokens = [token for token in self.backend.get_added_tokens_decoder().values() if not token.special]
        pre_tokenizer = self.backend.pre_tokenizer
        if pre_tokenizer is None or any(token.rstrip or re.search(r"\S ", token.content) for token in added_tokens):
            return None

        def split(text: str) -> list[str]:
            return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]

        steps = get_normalizer_steps(self.backend)
        step_types, words = {step["type"] for step in steps}, split("a b")
        drops_spaces = len(words) == 2 and words == split(" a  b ") and not step_types & {"Replace", "Prepend"}
        is_gpt2_style = words in (["a", "Ġb"], ["Ġa", "Ġb"]) and step_types <= {"NFC", "Lowercase"}
        is_morpheme_unigram = WHITESPACE_TO_SPACE_STEP in steps  # the signature of `MorphemeUnigramAlgorithm`
        if not (drops_spaces or is_gpt2_style or is_morpheme_unigram):
            return None
        candidates = ",.;:!?" + IDEOGRAPHIC_FULL_STOP * is_morpheme_unigram
        marks = [mark for mark in candidates if not any(mark in token.content for token in added_tokens)]
        return "".join(mark for mark in marks if split(f" ab{mark} c") == split(" ab") + split(mark) + split(" c"))

    def infer_template(self) -> SequenceTemplate | None:
        encoding = self.backend.encode("a", "a")
        ids, type_ids, sequence_ids = encoding.ids, encoding.type_ids, list(encoding.sequence_ids)
        if not {0, 1, None} <= set(sequence_ids):
            return None
        first_start, second_start = sequence_ids.index(0), sequence_ids.index(1)
        first_end, second_end = first_start + sequence_ids.count(0), second_start + sequence_ids.count(1)
        return SequenceTemplate(
            ids[:first_start], ids[first_end:second_start], ids[second_end:], type_ids[second_start], type_ids[0]
        )

    def piece_to_id(self, piece: str) -> int | None:
        return self.backend.token_to_id(piece)

    def id_to_piece(self, token_id: int) -> str:
        return self.backend.id_to_token(token_id) or ""

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        if len(texts) < _WORDS_PER_TEXT or not self._word_start_ids:
            return self._encode_each(texts)
        # Words encode twice as fast when concatenated. Each " word" yields exactly one token that starts with a space.
        word_mask = [bool(_SPACE_PREFIXED_WORD.fullmatch(text)) for text in texts]
        words = list(compress(texts, word_mask))
        flat_ids = list(chain.from_iterable(self._encode_each(list(map("".join, batched(words, _WORDS_PER_TEXT))))))
        starts = list(compress(count(), map(self._word_start_ids.__contains__, flat_ids)))
        if len(starts) != len(words):
            return self._encode_each(texts)
        word_ids = (flat_ids[start:end] for start, end in pairwise([*starts, len(flat_ids)]))
        other_texts = [text for text, is_word in zip(texts, word_mask, strict=True) if not is_word]
        other_ids = iter(self._encode_each(other_texts))
        return [next(word_ids if is_word else other_ids) for is_word in word_mask]

    def _encode_each(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    @cached_property
    def _word_start_ids(self) -> set[int]:
        """The ids of byte-level tokens that start with a space."""
        if self.separable_punctuation is None or not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return set()
        return {token_id for piece, token_id in self.backend.get_vocab().items() if piece.startswith("Ġ")}

    def tokenize_text(self, text: str) -> Tokenization:
        encoding = self.backend.encode(text, add_special_tokens=False)
        normalized_text = self.backend.normalizer.normalize_str(text) if self.backend.normalizer else text
        if normalized_text != text:
            # The library's offsets are wrong where a normalizer drops or merges characters, but not in normalized text.
            normalized_encoding = self.backend.encode(normalized_text, add_special_tokens=False)
            if normalized_encoding.ids == encoding.ids:
                encoding, text = normalized_encoding, normalized_text
        # An inserted prefix space has the offsets of the word's first character. Give it an empty span instead.
        spans = [
            (start, start) if token in ("▁", "Ġ") and text[start:end] != token else (start, end)
            for token, (start, end) in zip(encoding.tokens, encoding.offsets, strict=True)
        ]
        return Tokenization(encoding.ids, text, spans)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))


def is_wordpiece(model: SubwordModel) -> bool:
    return isinstance(model, FastSubwordModel) and isinstance(model.backend.model, tokenizers.models.WordPiece)


def is_unigram(model: SubwordModel) -> bool:
    return isinstance(model, FastSubwordModel) and isinstance(model.backend.model, tokenizers.models.Unigram)


def disable_text_prefix(model: SubwordModel) -> SubwordModel:
    """Return a model for the continuation of a text, if `model` adds a space marker only at the start of a text."""
    if not isinstance(model, FastSubwordModel) or _TEXT_PREFIX_SETTING not in model.serialized:
        return model
    serialized = model.serialized.replace(_TEXT_PREFIX_SETTING, b'"prepend_scheme":"never"')
    return FastSubwordModel(tokenizers.Tokenizer.from_buffer(serialized))


def get_normalizer_steps(backend: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    """Return the normalizer as a flat list of steps, in the format of tokenizer.json."""
    return _flatten_steps(json.loads(backend.normalizer.__getstate__())) if backend.normalizer else []


def _flatten_steps(step: dict[str, Any]) -> list[dict[str, Any]]:
    return list(chain(*map(_flatten_steps, step["normalizers"]))) if step["type"] == "Sequence" else [step]


def set_normalizer_steps(backend: tokenizers.Tokenizer, steps: list[dict[str, Any]]) -> None:
    backend.normalizer = build_normalizer(steps)


def build_normalizer(steps: list[dict[str, Any]]) -> tokenizers.normalizers.Normalizer:
    normalizer = {"type": "Sequence", "normalizers": steps} if len(steps) != 1 else steps[0]
    empty_tokenizer = {"normalizer": normalizer, "model": {"type": "BPE", "vocab": {}, "merges": []}}
    return cast(
        tokenizers.normalizers.Normalizer, tokenizers.Tokenizer.from_str(json.dumps(empty_tokenizer)).normalizer
    )
