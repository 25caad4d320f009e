"""Selects prediction targets by token, word or entity, and applies BERT's 80/10/10 replacement to them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import IntArray
from clozekit.batching.corpus import PreparedCorpus
from clozekit.batching.counter_rng import derive_keys, draw_integers, draw_uniform
from clozekit.linking.linker import is_begin_tag
from clozekit.schemas.option_types import MaskUnit
from clozekit.tokens.tokenizer import Tokenizer

BoolArray = NDArray[np.bool_]

_ENTITY_PRIORITY_PROBABILITY = 0.5  # at 1, the input would never contain an entity or its tag


@dataclass(frozen=True)
class MaskingConfig:
    """Evaluation uses the defaults, so that losses are comparable across runs. The manifest stores the field names."""

    unit: MaskUnit = "token"
    first_rate: float = 0.15  # masking probability at the start of the run
    last_rate: float = 0.15  # masking probability at the end of the run
    seed: int = 0


class MaskedTokens(NamedTuple):
    input_ids: IntArray
    positions: IntArray  # indices of the targets; at least one per example
    targets: IntArray
    entity_tags: IntArray | None


class Masker:
    """The mask of an example depends on the seed and the epoch, but not on the other examples in its batch."""

    def __init__(self, corpus: PreparedCorpus, tokenizer: Tokenizer, config: MaskingConfig) -> None:
        self._corpus, self._config = corpus, config
        self._mask_id = tokenizer.get_special_token_id("mask")
        self._non_special_ids = np.delete(np.arange(tokenizer.vocab_size), tokenizer.special_token_ids)

    def __call__(
        self, token_indices: IntArray, example_indices: IntArray, is_chunk_start: BoolArray, epoch: int, progress: float
    ) -> MaskedTokens:
        """Mask the corpus tokens at `token_indices`. Each array argument has one element per token."""
        config, corpus = self._config, self._corpus
        selection_key, action_key, replacement_key = derive_keys(3, config.seed, epoch)
        mask_rate = config.first_rate + (config.last_rate - config.first_rate) * progress
        tags = corpus.get_entity_tags(token_indices)

        is_start = is_chunk_start | (True if config.unit == "token" else corpus.word_starts[token_indices])
        if config.unit == "entity":
            assert tags is not None
            is_start = np.where(tags > 0, is_begin_tag(tags) | is_chunk_start, is_start | (np.roll(tags, 1) > 0))
        unit_starts = np.flatnonzero(is_start)
        unit_lengths, unit_examples = np.diff(unit_starts, append=len(token_indices)), example_indices[unit_starts]
        draws = draw_uniform(token_indices[unit_starts], selection_key)
        if config.unit == "entity":
            assert tags is not None
            draws -= (tags[unit_starts] > 0) & (draws < _ENTITY_PRIORITY_PROBABILITY)
            is_selected = _select_lowest_fraction(draws, unit_lengths, unit_examples, mask_rate)
        else:
            is_selected = draws < mask_rate
        positions = np.flatnonzero(np.repeat(is_selected | _select_minimum(draws, unit_examples), unit_lengths))

        input_ids = corpus.ids[token_indices].astype(np.int64)
        targets, counters = input_ids[positions], token_indices[positions]
        actions = draw_uniform(counters, action_key)
        random_ids = self._non_special_ids[draw_integers(len(self._non_special_ids), counters, replacement_key)]
        unmasked_ids = np.where(actions < 0.9, random_ids, targets)
        input_ids[positions] = np.where(actions < 0.8, self._mask_id, unmasked_ids)
        tags = None if tags is None else _clear_leaking_tags(tags, positions, is_chunk_start)
        return MaskedTokens(input_ids, positions, targets, tags)


def _select_minimum(draws: NDArray[np.float64], example_indices: IntArray) -> BoolArray:
    """Select the unit with the lowest draw in each example."""
    starts = np.flatnonzero(np.diff(example_indices, prepend=-1))
    return np.asarray(draws == np.repeat(np.minimum.reduceat(draws, starts), np.diff(starts, append=len(draws))))


def _select_lowest_fraction(
    draws: NDArray[np.float64], lengths: IntArray, example_indices: IntArray, fraction: float
) -> BoolArray:
    """Select the units with the lowest draws in each example, until they cover `fraction` of its tokens."""
    order, totals = np.lexsort((draws, example_indices)), np.bincount(example_indices, lengths)
    midpoints = np.cumsum(lengths[order]) - lengths[order] / 2 - (np.cumsum(totals) - totals)[example_indices]
    is_selected = np.empty(len(draws), bool)
    is_selected[order] = midpoints <= fraction * totals[example_indices]
    return is_selected


def _clear_leaking_tags(tags: IntArray, positions: IntArray, is_chunk_start: BoolArray) -> IntArray:
    """Clear all tags of each entity that contains a target or directly follows one.

    Those tags would leak the target. For example, a capitalized word is tagged only if no period precedes it.
    """
    entity_indices = np.cumsum(is_begin_tag(tags) | (tags == 0) | is_chunk_start)
    next_positions = positions[~np.append(is_chunk_start, True)[positions + 1]] + 1
    return np.where(np.isin(entity_indices, entity_indices[np.append(positions, next_positions)]), 0, tags)
