"""Splits token sequences into overlapping windows within a model's maximum length."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from clozekit.arrays import IntArray
from clozekit.batching.batch import Batch, HeadInput
from clozekit.errors import ClozekitError
from clozekit.tokens.tokenizer import Tokenizer

IndexRange = tuple[int, int]
TokenIds = Sequence[int] | IntArray

_DEFAULT_STRIDE = 128
_TAG_MULTIPLIER = 2**32


def pack_entity_tags(ids: IntArray, tags: IntArray) -> IntArray:
    """Store each token's entity tag in the upper bits of its id, so that slicing and joining keep them aligned."""
    return ids + tags * _TAG_MULTIPLIER


def get_default_stride(max_length: int) -> int:
    return min(_DEFAULT_STRIDE, max_length // 3)


@dataclass(frozen=True)
class WindowBuilder:
    tokenizer: Tokenizer
    max_length: int
    stride: int  # number of tokens by which adjacent windows overlap
    has_entities: bool = False  # the ids come from `pack_entity_tags`
    truncates: bool = False  # whether a text has only one window, as in other libraries

    def __post_init__(self) -> None:
        if self.stride >= self.max_length:
            raise ClozekitError(
                f"--stride {self.stride} must be less than the window length of {self.max_length} tokens. "
                "Decrease it, or increase --max-length."
            )

    def get_token_capacity(self, is_pair: bool = False) -> int:
        """Return the number of tokens in a window, excluding special tokens."""
        prefix, separator, suffix, *_ = self.tokenizer.template
        return self.max_length - len(prefix) - len(suffix) - is_pair * len(separator)

    def compute_ranges(self, token_count: int, capacity: int) -> list[IndexRange]:
        """Cover `token_count` tokens with the minimum number of windows, of equal size so that none lacks context."""
        if token_count <= capacity or self.truncates:
            return [(0, min(token_count, capacity))]
        overlap = min(self.stride, capacity * 3 // 4)
        window_count = -(-(token_count - overlap) // (capacity - overlap))
        starts = [(token_count - overlap) * index // window_count for index in range(window_count + 1)]
        return [(start, next_start + overlap) for start, next_start in pairwise(starts)]

    def get_text_offset(self, first_text: TokenIds | None = None) -> int:
        """Return the position in a window of its only text, or of the text that follows `first_text`."""
        prefix, separator, *_ = self.tokenizer.template
        return len(prefix) + (0 if first_text is None else len(first_text) + len(separator))

    def build_example(self, texts: Sequence[TokenIds], head_inputs: dict[str, HeadInput]) -> Batch:
        """Add special tokens to one text or a pair."""
        ids, segment_ids, _ = self.tokenizer.apply_template(texts)
        tokens = {"ids": ids, "segments": segment_ids}
        if self.has_entities:
            tokens["entities"], tokens["ids"] = np.divmod(ids, _TAG_MULTIPLIER)
        return Batch(tokens, np.array([len(ids)]), head_inputs)

    def split_texts(self, texts: Sequence[TokenIds]) -> list[list[TokenIds]]:
        """Return windows that cover one text or a pair. A short text of a pair is repeated in every window."""
        capacity = self.get_token_capacity(is_pair=len(texts) == 2)
        if sum(map(len, texts)) <= capacity:
            return [list(texts)]
        limits = [capacity]
        if len(texts) == 2:
            shorter = min(*map(len, texts), capacity // 2)
            limits = [shorter, capacity - shorter] if len(texts[0]) < len(texts[1]) else [capacity - shorter, shorter]
        chunks_by_text = [
            [ids[start:end] for start, end in self.compute_ranges(len(ids), limit)]
            for ids, limit in zip(texts, limits, strict=True)
        ]
        count = max(map(len, chunks_by_text))
        return [[chunks[index * len(chunks) // count] for chunks in chunks_by_text] for index in range(count)]


def compute_max_context_ranges(windows: Sequence[IndexRange]) -> list[IndexRange]:
    """Partition the tokens, assigning each to the window in which it has the most context."""
    midpoints = [(end + start) // 2 for (_, end), (start, _) in pairwise(windows)]
    return list(pairwise([windows[0][0], *midpoints, windows[-1][1]]))
