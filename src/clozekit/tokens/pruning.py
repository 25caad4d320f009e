"""Removes tokens from a tokenizer. Text whose tokens are all kept has the same tokens as before, with new ids."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from clozekit.arrays import FloatArray, IntArray
from clozekit.errors import ClozekitError
from clozekit.tokens.fast_model import FastSubwordModel
from clozekit.tokens.sentencepiece_model import SentencePieceModel
from clozekit.tokens.token_ranking import count_tokens, detect_token_scripts, rank_unseen_tokens
from clozekit.tokens.tokenizer import Tokenizer

DEFAULT_VOCAB_SIZE = 32_000  # with a hidden size of 384, these int8 embeddings take 12 MB
_MIN_COVERAGE = 0.999  # of the corpus's token occurrences; it takes precedence over `vocab_size`
_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")


class PrunedTokenizer(NamedTuple):
    tokenizer: Tokenizer
    original_ids: IntArray  # by new id, and increasing, so that the ids do not reveal the corpus's frequencies


def prune_tokenizer(
    tokenizer: Tokenizer,
    texts: Iterable[str],
    required_ids: Iterable[int] = (),
    vocab_size: int = DEFAULT_VOCAB_SIZE,
    word_embeddings: FloatArray | None = None,
) -> PrunedTokenizer:
    """Keep the tokens that the languages of `texts` need, and `required_ids`.

    Special tokens, added tokens and the characters of every script are kept first, so that no text gets a new unknown
    token. Then come the tokens of `texts` by frequency, and the most probable other tokens of their scripts and of the
    Latin script, until there are `vocab_size` tokens. The model's `word_embeddings` improve that estimate.
    """
    _validate_prunable_tokenizer(tokenizer)
    vocabulary, counts = _Vocabulary(tokenizer), count_tokens(tokenizer, texts)
    if not counts.any():
        raise ClozekitError("The corpus for vocabulary pruning has no known token. Pass text in the model's languages.")
    token_scripts = detect_token_scripts(tokenizer)
    seen_ids = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    corpus_scripts = {"LATIN"}.union(*(token_scripts[token_id] for token_id in seen_ids))
    frequent_count = int(np.searchsorted(counts[seen_ids].cumsum(), _MIN_COVERAGE * counts.sum())) + 1

    kept_ids: set[int] = set()
    for token_id in (
        *vocabulary.reserved_ids,
        *required_ids,
        *vocabulary.find_alphabet_ids(),
        *seen_ids[:frequent_count],
    ):
        vocabulary.add_with_merge_parts(token_id, kept_ids)
    candidate_ids = [index for index in vocabulary.ids_by_frequency if token_scripts[index] <= corpus_scripts]
    unseen_ids = rank_unseen_tokens(candidate_ids, vocabulary.pieces, token_scripts, counts, word_embeddings)
    for token_id in (*seen_ids, *unseen_ids):
        if len(kept_ids) >= vocab_size:
            break
        vocabulary.add_with_merge_parts(token_id, kept_ids)
    original_ids = sorted(kept_ids)
    model = vocabulary.build_subword_model(original_ids)
    pruned = Tokenizer(model, tokenizer.special_tokens, tokenizer.rules, tokenizer.uses_segments)
    return PrunedTokenizer(pruned, np.array(original_ids, np.int64))


def _validate_prunable_tokenizer(tokenizer: Tokenizer) -> None:
    model = tokenizer.subword_model
    if isinstance(model, SentencePieceModel):
        reason = "it is a SentencePiece .model file, not a tokenizer.json"
    elif not isinstance(model, FastSubwordModel):
        reason = "it is a Python class of transformers, not a tokenizer.json"
    elif isinstance(model.backend.model, tokenizers.models.WordLevel):
        reason = "it is a WordLevel model, in which every removed token would become the unknown token"
    else:
        return
    raise ClozekitError(
        f"The tokenizer's vocabulary cannot be pruned: {reason}. Use the model without pruning, or a model with a "
        "Unigram, WordPiece or BPE tokenizer.json."
    )


class _Vocabulary:
    """The contents of a tokenizer.json with a Unigram, WordPiece or BPE model."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert isinstance(tokenizer.subword_model, FastSubwordModel)
        self._normalizer = tokenizer.subword_model.backend.normalizer
        self._state = json.loads(tokenizer.subword_model.serialized)
        model = self._model = self._state["model"]
        self._continuation_prefix = model.get("continuing_subword_prefix") or ""
        self.pieces = list(map(tokenizer.subword_model.id_to_piece, range(tokenizer.vocab_size)))
        self.reserved_ids = [*tokenizer.special_token_ids, *(token["id"] for token in self._state["added_tokens"])]
        self.reserved_ids += [ids[index] for ids, index in _find_template_ids(self._state["post_processor"])]
        if model["type"] == "Unigram":
            self.ids_by_frequency = np.argsort([-score for _, score in model["vocab"]], kind="stable").tolist()
            unknown_id = model["unk_id"]
            self.reserved_ids.append(self.ids_by_frequency[-1])  # the unknown token's score derives from the minimum
        else:
            self.ids_by_frequency = sorted(model["vocab"].values())  # trainers number frequent tokens first
            unknown_id = model["vocab"].get(model["unk_token"])
        self.reserved_ids += [] if unknown_id is None else [unknown_id]
        self._merge_parts: defaultdict[int, list[int]] = defaultdict(list)
        for merge in model.get("merges", ()):
            *part_ids, merged_id = self._get_merge_ids(merge)
            self._merge_parts[merged_id] += part_ids

    def _get_merge_ids(self, merge: list[str]) -> list[int]:
        left, right = merge
        return [self._model["vocab"][piece] for piece in (left, right, left + right[len(self._continuation_prefix) :])]

    def find_alphabet_ids(self) -> list[int]:
        """Return the tokens that cannot be split: characters, bytes, and pieces with a character that has no token."""
        prefix, suffix = self._continuation_prefix, self._model.get("end_of_word_suffix") or ""
        pieces = set(self.pieces)
        inner_characters = {piece[-1] for piece in pieces if len(piece) == len(prefix) + 1 and piece.startswith(prefix)}

        def is_indivisible(piece: str) -> bool:
            text = piece.removeprefix(prefix).removesuffix(suffix)
            if len(text) == 1 and text != piece and prefix and self._normalizer:
                # BertNormalizer makes each ideograph a separate word, so its continuation piece never occurs.
                return not piece.startswith(prefix) or self._normalizer.normalize_str(text) != f" {text} "
            if len(text) <= 1 or _BYTE_PIECE.fullmatch(piece):
                return True
            first_piece = prefix * piece.startswith(prefix) + text[0]
            return first_piece not in pieces or not inner_characters.issuperset(text[1:])

        return [token_id for token_id in self.ids_by_frequency if is_indivisible(self.pieces[token_id])]

    def add_with_merge_parts(self, token_id: int, kept_ids: set[int]) -> None:
        """Add `token_id` to `kept_ids`, with every token from which BPE builds it."""
        pending_ids = [token_id]
        while pending_ids:
            if (pending_id := pending_ids.pop()) not in kept_ids:
                kept_ids.add(pending_id)
                pending_ids += self._merge_parts.get(pending_id, ())

    def build_subword_model(self, original_ids: list[int]) -> FastSubwordModel:
        new_ids = {original_id: new_id for new_id, original_id in enumerate(original_ids)}
        post_processor = deepcopy(self._state["post_processor"])
        for ids, index in _find_template_ids(post_processor):
            ids[index] = new_ids[ids[index]]
        state = self._state | {
            "added_tokens": [token | {"id": new_ids[token["id"]]} for token in self._state["added_tokens"]],
            "post_processor": post_processor,
            "model": self._model | self._prune_model(new_ids),
        }
        return FastSubwordModel(tokenizers.Tokenizer.from_str(json.dumps(state)))

    def _prune_model(self, new_ids: Mapping[int, int]) -> dict[str, Any]:
        model = self._model
        if model["type"] == "Unigram":
            entries = [entry for token_id, entry in enumerate(model["vocab"]) if token_id in new_ids]
            return {"vocab": entries, "unk_id": new_ids.get(model["unk_id"])}
        vocab = {piece: new_ids[token_id] for piece, token_id in model["vocab"].items() if token_id in new_ids}
        if model["type"] == "WordPiece":
            return {"vocab": vocab}
        merges = [merge for merge in model["merges"] if self._get_merge_ids(merge)[-1] in new_ids]
        return {"vocab": vocab, "merges": merges}


def _find_template_ids(processor: dict[str, Any] | None) -> list[tuple[list[Any], int]]:
    """Return the location of each token id in a post-processor, as a list and an index into it."""
    match processor:
        case {"processors": steps}:
            return [location for step in steps for location in _find_template_ids(step)]
        case {"special_tokens": tokens}:
            return [(token["ids"], index) for token in tokens.values() for index in range(len(token["ids"]))]
        case {"cls": cls_token, "sep": sep_token}:
            return [(cls_token, 1), (sep_token, 1)]
    return []
