"""Tokenizes a stream of passages into a prepared corpus."""

import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import accumulate, chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sentencex
from numpy.typing import NDArray

from clozekit.arrays import IntArray
from clozekit.batching.corpus import OFFSET_ARRAYS, get_array_dtypes
from clozekit.data.corpus import Passage
from clozekit.errors import ClozekitError
from clozekit.linking.linker import Linker, is_begin_tag
from clozekit.parallel import iter_blocks, map_blocks
from clozekit.schemas.tokens import WordRules
from clozekit.text.chunking import iter_text_chunks
from clozekit.tokens.alignment import align_spans
from clozekit.tokens.tokenizer import FlatEncoding, Tokenizer, TokenOffsets
from clozekit.tokens.words import count_word_bytes, find_word_ends, split_into_words

_MAX_SPLIT_CHARS = 4000  # sentencex takes quadratic time in the length of non-ASCII text
_UNCLASSIFIED, _CONTINUATION, _WORD_START, _PUNCTUATION, _WHITESPACE = range(5)


class CorpusAnnotations(NamedTuple):
    """The annotations that a prepared corpus stores in addition to token ids."""

    has_pairs: bool = False
    linker: Linker | None = None
    word_rules: WordRules | None = None  # segments words if the tokenizer's tokens do not mark word boundaries


def write_corpus(
    passages: Iterable[Passage],
    tokenizer: Tokenizer,
    annotations: CorpusAnnotations,
    directory: Path,
    worker_count: int | None,
) -> dict[str, int]:
    """Write the corpus arrays to `directory`, and return the counts of documents, lines, sentences and tokens."""
    linker = annotations.linker
    dtypes = get_array_dtypes(tokenizer, has_entities=bool(linker))
    worker_count = worker_count if not linker or linker.runs_in_workers else 1
    counts = dict.fromkeys(["documents", "lines", "sentences", "words", "tokens", "unknown_tokens"], 0)
    last_offsets = dict.fromkeys(OFFSET_ARRAYS, -1)
    # Columns pickle much faster than a list of tuples.
    blocks = (tuple(zip(*block, strict=True)) for block in iter_blocks(passages, lambda passage: len(passage.text)))
    with ExitStack() as stack:
        files = {name: stack.enter_context((directory / f"{name}.bin").open("wb")) for name in dtypes}

        def append_values(name: str, values: NDArray[Any]) -> None:
            if name in OFFSET_ARRAYS:
                # Removing duplicate offsets drops sentences, lines and documents that have no tokens.
                values = np.unique(values + counts["tokens"])
                values = values[values > last_offsets[name]]
                last_offsets[name] = values[-1] if len(values) else last_offsets[name]
                counts[name] += len(values)
            files[name].write(values.astype(dtypes[name]).tobytes())

        for arrays in map_blocks(_BlockTokenizer(tokenizer, annotations), blocks, worker_count):
            for name, values in arrays.items():
                append_values(name, values)
            counts["tokens"] += len(arrays["ids"])
            counts["words"] += int(arrays["word_starts"].sum())
            counts["unknown_tokens"] += int((arrays["ids"] == tokenizer.unknown_id).sum())
            if linker:
                counts["entities"] = counts.get("entities", 0) + int(is_begin_tag(arrays["entities"]).sum())
        for name in OFFSET_ARRAYS:
            append_values(name, np.zeros(1, np.int64))
            counts[name] -= 1
    if not counts["tokens"]:
        raise ClozekitError("Tokenizing the corpus produced no tokens. Pass a file that contains text.")
    return counts


class _BlockTokenizer:
    def __init__(self, tokenizer: Tokenizer, annotations: CorpusAnnotations) -> None:
        self._tokenizer, self._annotations = tokenizer, annotations
        self._token_classes = np.full(tokenizer.vocab_size, _UNCLASSIFIED, np.int8)

    def __call__(self, block: tuple[tuple[Any, ...], ...]) -> dict[str, NDArray[Any]]:
        texts, starts_line, starts_document = block
        encoded = self._tokenizer.encode_flat(texts)
        starts = encoded.text_bounds[:-1]
        lines = starts[np.array(starts_line)]
        holds_pairs, linker, word_rules = self._annotations
        offsets = self._tokenizer.locate(texts) if linker or word_rules else []
        return ({"entities": np.concatenate(linker.compute_tags(texts, offsets))} if linker else {}) | {
            "ids": encoded.ids,
            "word_starts": _segment_words(texts, offsets, word_rules)
            if word_rules
            else self._find_word_starts(encoded),
            "sentences": starts if holds_pairs else np.concatenate([lines, self._find_sentences(texts, encoded)]),
            "lines": lines,
            "documents": starts[np.array(starts_document)],
        }

    def _find_word_starts(self, encoded: FlatEncoding) -> NDArray[np.bool_]:
        """Return whether each token starts a word: at a pre-token boundary, after a space, or around punctuation."""
        for token_id in np.unique(encoded.ids[self._token_classes[encoded.ids] == _UNCLASSIFIED]).tolist():
            self._token_classes[token_id] = self._classify_token(self._tokenizer.decode_token(token_id))
        classes = self._token_classes[encoded.ids]
        is_start = np.append(classes != _CONTINUATION, False)
        is_start[encoded.pretoken_bounds] = True
        is_start[1:] |= classes == _PUNCTUATION
        is_start[1:] &= classes != _WHITESPACE  # a whitespace token belongs to the following word
        is_start[encoded.text_bounds] = True
        return is_start[:-1]

    def _classify_token(self, surface: str) -> int:
        if not surface.strip():
            return _WHITESPACE
        # U+FFFD is the surface form of an incomplete UTF-8 sequence.
        if not any(unicodedata.category(character)[0] in "LMN" or character == "\ufffd" for character in surface):
            return _PUNCTUATION
        return _WORD_START if surface[0].isspace() and self._tokenizer.rules.segmenter == "none" else _CONTINUATION

    def _find_sentences(self, texts: tuple[str, ...], encoded: FlatEncoding) -> IntArray:
        """Return the start token of every sentence but the first of each text, from byte offsets of pre-tokens."""
        rules, (pretoken_bytes, byte_bounds, text_bounds) = self._tokenizer.rules, encoded.pretokens
        sentences_by_text = [_split_sentences(text)[:-1] for text in texts]
        sentences = list(chain.from_iterable(sentences_by_text))
        counts = np.array(list(map(len, sentences_by_text)))
        if self._tokenizer.has_rules:
            byte_sizes = [count_word_bytes(sentence, rules) for sentence in sentences]
        else:
            byte_sizes = list(map(len, map(str.encode, sentences)))
        ends = np.cumsum([0, *byte_sizes])
        first_indices = np.cumsum(counts) - counts
        shifts = byte_bounds[text_bounds[:-1]] - ends[first_indices]
        offsets = ends[1:] + np.repeat(shifts, counts)
        offsets = offsets[offsets < np.repeat(byte_bounds[text_bounds[1:]], counts)]
        offsets -= np.frombuffer(pretoken_bytes, np.uint8)[offsets - 1] == ord(" ")  # a leading space of a pre-token

        pretokens = np.searchsorted(byte_bounds, offsets, side="right") - 1
        token_indices: IntArray = encoded.pretoken_bounds[pretokens]
        relative_offsets = offsets - byte_bounds[pretokens]
        for pretoken, group in groupby(np.flatnonzero(relative_offsets).tolist(), key=lambda index: pretokens[index]):
            indices = list(group)
            token_ends = self._find_token_ends(
                pretoken_bytes[byte_bounds[pretoken] : byte_bounds[pretoken + 1]].decode()
            )
            token_indices[indices] += np.searchsorted(token_ends, relative_offsets[indices], side="right")
        return token_indices

    def _find_token_ends(self, pretoken: str) -> list[int]:
        """Return the byte offset at which each token of `pretoken` ends."""
        subwords = self._tokenizer.subword_model
        _, normalized, spans = subwords.tokenize_text(pretoken)
        byte_offsets = list(accumulate(map(len, map(str.encode, pretoken)), initial=0))
        return [
            byte_offsets[end]
            for _, end in align_spans(
                pretoken, normalized, lambda text: subwords.tokenize_text(text).normalized_text, spans
            )
        ]


def _segment_words(texts: Sequence[str], token_offsets: Sequence[TokenOffsets], rules: WordRules) -> NDArray[np.bool_]:
    """Return whether each token starts a word that the previous token does not overlap. A space joins the next word."""
    is_start = []
    for text, (_, starts, ends) in zip(texts, token_offsets, strict=True):
        word_ends = np.array(find_word_ends(split_into_words(text, rules), text))
        first_words = word_ends.searchsorted(starts, "right")
        last_words = word_ends.searchsorted(np.maximum(ends - 1, starts), "right")
        is_start.append(first_words > np.append(-1, last_words)[:-1])
    return np.concatenate(is_start)


def _split_sentences(text: str) -> list[str]:
    """Split with the English rules, which cover every script. Other languages only add abbreviations."""
    if len(text) <= _MAX_SPLIT_CHARS:
        sentences: list[str] = sentencex.segment("en", text)
        return sentences
    sentences = [""]
    for continuation, *new_sentences in filter(None, map(_split_sentences, iter_text_chunks(text, _MAX_SPLIT_CHARS))):
        sentences[-1:] = [sentences[-1] + continuation, *new_sentences]
    return sentences
