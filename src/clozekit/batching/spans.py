"""Aligns character spans with tokens. The model predicts a span boundary as a token and a character within it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import FloatArray, IntArray
from clozekit.batching.batch import HeadInput
from clozekit.batching.character_features import DIGIT, SPACE, UPPER, classify_characters, compute_character_features
from clozekit.batching.windows import IndexRange
from clozekit.data.spans import strip_span
from clozekit.schemas.records import Span
from clozekit.tokens.tokenizer import TokenOffsets

BOUNDARY_HEAD = "edges"
START, END = 0, 1  # output columns of the boundary head
LAYER_BOUNDARY_HEAD, MAX_ENTITY_LAYERS = "layer_edges", 8  # has those two columns for each layer of nested entities

_BOUNDARY_PRIOR = 3.0  # logit bias, so that an untrained head predicts token boundaries


class SpanAlignment:
    """Groups the tokens of a text into units: consecutive tokens that a span includes or excludes together.

    Tokens that share a character form one unit. So do the tokens of each of `words` or, with `merge_words`, of each
    word in a space-delimited script. A whitespace token does not start a unit.
    """

    def __init__(self, text: str, tokens: TokenOffsets, merge_words: bool, words: Sequence[Span] | None = None) -> None:
        self.text, self.tokens = text, tokens
        self.character_classes = classify_characters(text + " ")
        visible_tokens = ((tokens.ends > tokens.starts) & (self.character_classes[tokens.starts] != SPACE)).nonzero()[0]
        starts, ends = tokens.starts[visible_tokens], tokens.ends[visible_tokens]
        is_boundary = np.ones(len(visible_tokens) + 1, bool)
        is_boundary[1:-1] = starts[1:] >= ends[:-1]
        if words is not None:
            word_starts = np.array([word.start for word in words], np.int64)
            is_boundary[1:-1] &= word_starts.searchsorted(ends[1:]) > word_starts.searchsorted(ends[:-1])
        elif merge_words:
            is_in_word = (self.character_classes >= DIGIT) & (self.character_classes <= UPPER)
            is_boundary[1:-1] &= ~((starts[1:] == ends[:-1]) & is_in_word[starts[1:]] & is_in_word[starts[1:] - 1])
        is_first, is_last = is_boundary[:-1], is_boundary[1:]
        self.first_tokens, self.last_tokens = visible_tokens[is_first], visible_tokens[is_last]
        self.starts, self.ends = starts[is_first], ends[is_last]

    def __len__(self) -> int:
        return len(self.starts)

    def format_span(self, span: Span) -> str:
        text = self.text[span.start : span.end]
        return repr(text if len(text) <= 40 else f"{text[:40]}…")

    def strip_span(self, span: Span) -> Span:
        """Remove leading and trailing whitespace. A span of only whitespace becomes empty, so it has no tokens."""
        is_blank = self.text[span.start : span.end].isspace()
        return span._replace(start=span.end) if is_blank else strip_span(self.text, span)

    def find_overlapping_units(self, span: Span) -> IndexRange | None:
        """Return the indices of the first and the last unit that overlap `span`."""
        first, last = int(self.ends.searchsorted(span.start, "right")), int(self.starts.searchsorted(span.end)) - 1
        return (first, last) if first <= last else None

    def find_contained_units(self, token_range: IndexRange) -> IndexRange:
        """Return the half-open range of the units that are entirely within `token_range`."""
        return int(self.first_tokens.searchsorted(token_range[0])), int(self.last_tokens.searchsorted(token_range[1]))

    def get_unit_characters(self, token_range: IndexRange) -> slice:
        """Return the character range of the units that are entirely within `token_range`."""
        start, end = self.find_contained_units(token_range)
        return slice(int(self.starts[start]), int(self.ends[end - 1])) if start < end else slice(0, 0)

    def can_represent(self, span: Span, first_unit: int, last_unit: int, exact_spans: bool) -> bool:
        """Return whether the units match the boundaries of `span` or, with `exact_spans`, contain it."""
        start, end = self.starts[first_unit], self.ends[last_unit]
        return bool(start <= span.start and span.end <= end if exact_spans else (start, end) == span[:2])

    def decode_span(
        self, first_unit: int, last_unit: int, logits: FloatArray | None = None, offset: int = 0
    ) -> IndexRange:
        """Return the units' character range, refined by boundary head `logits` that start at character `offset`."""
        start, end = int(self.starts[first_unit]), int(self.ends[last_unit])
        if logits is None:
            return start, end
        start_logits = logits[start - offset : self.ends[first_unit] - offset, START]
        end_logits = logits[self.starts[last_unit] - offset : end - offset, END]
        if first_unit == last_unit:
            end_logits = end_logits + np.maximum.accumulate(start_logits)
            start_logits = start_logits[: end_logits.argmax() + 1]
        return start + int(start_logits.argmax()), int(self.starts[last_unit] + end_logits.argmax()) + 1

    @cached_property
    def token_indices(self) -> IntArray:
        """For each character, the index of the first token that contains it, or else of the next token."""
        ends = np.maximum.accumulate(self.tokens.ends[:-1])
        return ends.searchsorted(np.arange(len(self.text)), "right")

    @cached_property
    def features(self) -> NDArray[np.int16]:
        offsets = np.arange(len(self.text))
        if not len(self.tokens.ids):
            return compute_character_features(self.text, offsets, offsets)
        start_distances = (offsets - self.tokens.starts[self.token_indices]).clip(min=-1)
        end_distances = (self.tokens.ends[self.token_indices] - 1 - offsets).clip(min=-1)
        return compute_character_features(self.text, start_distances, end_distances)

    @cached_property
    def _priors(self) -> FloatArray:
        priors = np.zeros((len(self.text), 2), np.float32)
        priors[self.starts, START] = priors[self.ends - 1, END] = _BOUNDARY_PRIOR
        return priors

    def get_token_characters(self, token_range: IndexRange) -> slice:
        """Return the characters whose token is in `token_range`. Adjacent token ranges give adjacent slices."""
        start, end = self.token_indices.searchsorted((token_range[0], max(token_range[1], 1))).tolist()
        return slice(start, end)

    def build_character_input(self, characters: slice | IntArray, window: IndexRange, text_offset: int) -> HeadInput:
        """Return the input of a character head. The first token of `window` is at `text_offset` in the sequence."""
        positions = (self.token_indices[characters] - window[0]).clip(0, max(window[1] - window[0] - 1, 0))
        return HeadInput(positions + text_offset, None, {"features": self.features[characters]})

    def build_boundary_input(
        self, characters: slice | IntArray, window: IndexRange, text_offset: int, layer_count: int = 1
    ) -> HeadInput:
        positions, _, extras = self.build_character_input(characters, window, text_offset)
        priors = self._priors[characters]
        return HeadInput(
            positions, None, {**extras, "priors": np.tile(priors, layer_count) if layer_count > 1 else priors}
        )

    def build_boundary_targets(
        self, boundaries: Sequence[tuple[int, int, int]], window: IndexRange, text_offset: int, layer_count: int = 1
    ) -> HeadInput:
        """Return one softmax group over a unit's characters per (unit index, output column, target character)."""
        groups = [np.arange(self.starts[unit], self.ends[unit]) for unit, _, _ in boundaries]
        characters = np.concatenate([np.zeros(0, np.int64), *groups])
        targets, follows = np.zeros((len(characters), 2 * layer_count), np.int8), np.ones(len(characters), np.int8)
        row = 0
        for group, (_, column, character) in zip(groups, boundaries, strict=True):
            follows[row] = 0
            targets[row + min(max(character - group[0], 0), len(group) - 1), column] = 1
            row += len(group)
        positions, _, extras = self.build_boundary_input(characters, window, text_offset, layer_count)
        return HeadInput(positions, targets, {**extras, "follows": follows, "weights": np.ones((row, 1), np.float32)})
