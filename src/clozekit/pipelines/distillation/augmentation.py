"""Generates new inputs from existing ones. They need not keep their meaning, because the teacher labels them."""

import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.schemas.records import Record, Span
from clozekit.tokens.token_ranking import detect_token_scripts
from clozekit.tokens.tokenizer import Tokenizer

_TEXT_FIELDS = ("text", "text2", "question")
_SUBSTITUTION_RATE, _DELETION_RATE, _SPLICE_RATE = 0.15, 0.05, 0.5
_SHARED_SUBSTITUTION_RATE = 0.7  # how often a token that recurs in a record gets the same substitute
_NEIGHBOR_COUNT = 12


class _SplitText(NamedTuple):
    """A text as consecutive slices, one per token, each with its leading whitespace."""

    pieces: list[str]
    token_ids: list[int]


class _NeighborIndex:
    """Finds similar tokens of the same scripts. In a multilingual model, most others are translations."""

    def __init__(self, tokenizer: Tokenizer, word_embeddings: FloatArray | None) -> None:
        self._decode_token, self._scripts = cache(tokenizer.decode_token), detect_token_scripts(tokenizer)
        ids_by_scripts = defaultdict(list)
        for token_id in sorted(set(range(tokenizer.vocab_size)).difference(tokenizer.special_token_ids)):
            ids_by_scripts[frozenset(self._scripts[token_id])].append(token_id)
        self._groups = {}
        if word_embeddings is not None:
            centered = word_embeddings - word_embeddings.mean(axis=0)
            self._vectors = centered / np.linalg.norm(centered, axis=1, keepdims=True).clip(min=1e-12)
            self._groups = {scripts: (np.array(ids), self._vectors[ids]) for scripts, ids in ids_by_scripts.items()}

    def find_neighbors(self, token_id: int) -> list[str]:
        if not (group := self._groups.get(frozenset(self._scripts[token_id]))):
            return []
        ids, vectors = group
        count = min(_NEIGHBOR_COUNT, len(ids) - 1)
        neighbor_ids = ids[np.sort(np.argpartition(-(vectors @ self._vectors[token_id]), count)[:count])].tolist()
        texts = (self._decode_token(neighbor_id).strip() for neighbor_id in neighbor_ids)
        return [
            text for text in texts if text not in ("", self._decode_token(token_id).strip()) and "\ufffd" not in text
        ]


class Augmenter:
    """Substitutes tokens by their neighbors in the embedding space, deletes tokens, and splices two records."""

    def __init__(self, tokenizer: Tokenizer, word_embeddings: FloatArray | None, seed: int) -> None:
        self._tokenizer, self._rng = tokenizer, random.Random(seed)
        self._find_substitutes = cache(_NeighborIndex(tokenizer, word_embeddings).find_neighbors)

    def iter_records(self, records: Sequence[Record], count: int) -> Iterator[Record]:
        """Yield `count` unlabelled records. Each of `records` is the source of an equal number of them."""
        split_records = self._split_records(records)
        order = self._rng.sample(range(len(records)), len(records))
        for index in (order[number % len(order)] for number in range(count)):
            donor_index = self._rng.randrange(len(records))
            record = self._augment_record(records[index], split_records[index], split_records[donor_index])
            if choices := records[index].choices:  # about half of them stay, and the donor has a further one
                kept_choices = self._rng.sample(choices, (len(choices) + 1) // 2)
                record = record._replace(choices=(*kept_choices, self._rng.choice(records[donor_index].choices or ())))
            yield record

    def _split_records(self, records: Sequence[Record]) -> list[dict[str, _SplitText]]:
        record_texts = [{name: text for name in _TEXT_FIELDS if (text := getattr(row, name))} for row in records]
        unique_texts = list(dict.fromkeys(text for texts in record_texts for text in texts.values()))
        split_texts = {}
        for text, tokens in zip(unique_texts, self._tokenizer.locate(unique_texts), strict=True):
            ends = [*np.maximum.accumulate(tokens.ends[:-1]).tolist(), len(text)]
            pieces = [text[start:end] for start, end in pairwise([0, *ends])]
            split_texts[text] = _SplitText(pieces, tokens.ids.tolist() or [self._tokenizer.unknown_id])
        return [{name: split_texts[text] for name, text in texts.items()} for texts in record_texts]

    def _augment_record(
        self, record: Record, texts: Mapping[str, _SplitText], donor_texts: Mapping[str, _SplitText]
    ) -> Record:
        """All texts of a record are spliced at the same relative positions, so that the texts of a pair still match."""
        rng, substitutes = self._rng, dict[int, str | None]()
        splice_range = sorted(rng.choice([0, 1, rng.random()]) for _ in range(2)) if rng.random() < _SPLICE_RATE else []
        if splice_range in ([0, 0], [1, 1], [0, 1]):
            splice_range = rng.choice([[0, rng.random()], [rng.random(), 1]])
        fields = {name: getattr(record, name) for name in (*_TEXT_FIELDS, "arguments")}
        for name, text in texts.items():
            pieces = self._edit_tokens(text, substitutes)
            if splice_range and name in donor_texts:
                donor_pieces = self._edit_tokens(donor_texts[name], substitutes)
                start, end = (round(fraction * len(pieces)) for fraction in splice_range)
                inserted = donor_pieces[slice(*(round(fraction * len(donor_pieces)) for fraction in splice_range))]
                pieces[start:end] = ["".join(inserted), *[""] * (end - start)][: end - start]
            if name == "text" and record.arguments:
                fields["arguments"] = _restore_arguments(record.arguments, text.pieces, pieces)
            if (joined := "".join(pieces)).strip():
                fields[name] = joined
        return Record(location=record.location, **fields)

    def _edit_tokens(self, text: _SplitText, substitutes: dict[int, str | None]) -> list[str]:
        """Return a string for each piece of `text`. `substitutes` stores the decisions for the current record."""
        rng, pieces = self._rng, []
        for piece, token_id in zip(*text, strict=True):
            if token_id not in substitutes or rng.random() > _SHARED_SUBSTITUTION_RATE:
                candidates = self._find_substitutes(token_id) if rng.random() < _SUBSTITUTION_RATE else []
                substitutes[token_id] = rng.choice(candidates) if candidates else None
            indentation, substitute = piece[: len(piece) - len(piece.lstrip())], substitutes[token_id]
            if rng.random() < _DELETION_RATE:
                pieces.append(indentation)
            else:
                pieces.append(indentation + substitute if substitute and piece.strip() else piece)
        return pieces


def _restore_arguments(arguments: Sequence[Span], original_pieces: list[str], pieces: list[str]) -> tuple[Span, ...]:
    """Undo the edits of the pieces that overlap an argument, in place, and return the arguments' new offsets."""
    original_starts = np.array([0, *accumulate(map(len, original_pieces))])
    ranges = [
        slice(int(original_starts.searchsorted(span.start, "right")) - 1, int(original_starts.searchsorted(span.end)))
        for span in arguments
    ]
    for piece_range in ranges:
        pieces[piece_range] = original_pieces[piece_range]
    shifts = (np.array([0, *accumulate(map(len, pieces))]) - original_starts).tolist()
    return tuple(
        span._replace(start=span.start + shifts[piece_range.start], end=span.end + shifts[piece_range.start])
        for span, piece_range in zip(arguments, ranges, strict=True)
    )
