"""Corrections to an imported `tokenizers.Tokenizer`. They are part of tokenizer.json when it is saved."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, pre_tokenizers

from clozekit.errors import ClozekitError
from clozekit.tokens.fast_model import FastSubwordModel, get_normalizer_steps, set_normalizer_steps
from clozekit.tokens.special_tokens import build_split_pattern


def restore_added_tokens(backend: tokenizers.Tokenizer, tokens_by_id: Mapping[int, Any], directory: Path) -> None:
    for token_id, token in sorted(tokens_by_id.items()):
        if backend.id_to_token(token_id) is None:
            backend.add_tokens([AddedToken(**{key: value for key, value in token.items() if key != "__type"})])
            if backend.token_to_id(token["content"]) != token_id:
                raise ClozekitError(f"{directory}: added token {token['content']!r} cannot have the id {token_id}.")


def fix_precompiled_normalizer(backend: tokenizers.Tokenizer) -> None:
    """Apply NFC before and after the library's port of SentencePiece's normalizer.

    The port drops the second combining mark of a decomposed ế, and leaves ｶﾞ as カ and a combining mark.
    """
    steps = get_normalizer_steps(backend)
    step_types = [step["type"] for step in steps]
    if "Precompiled" not in step_types:
        return
    index = step_types.index("Precompiled")
    if step_types[index - 1 : index] != ["NFC"]:
        steps.insert(index, {"type": "NFC"})
    set_normalizer_steps(backend, steps if step_types[-1] == "NFC" else [*steps, {"type": "NFC"}])


def split_special_tokens(model: FastSubwordModel, tokens: Collection[str]) -> None:
    """Split `tokens` in input text if the model has them as ordinary pieces, and so would match `<s>` there."""
    if any(model.piece_to_id(token) in model.encode_batch([token])[0] for token in tokens):
        split_step = pre_tokenizers.Split(Regex(build_split_pattern(tokens)), "merged_with_previous")
        model.backend.pre_tokenizer = pre_tokenizers.Sequence(
            [*filter(None, [model.backend.pre_tokenizer]), split_step]
        )


def drop_tokens_without_embeddings(
    model: FastSubwordModel, embedding_count: object, required_tokens: Collection[str]
) -> FastSubwordModel:
    """Drop special tokens whose ids exceed the embedding matrix, such as LUKE's. Input text never produces them."""
    if not isinstance(embedding_count, int) or model.vocab_size <= embedding_count:
        return model
    state = json.loads(model.serialized)
    state["added_tokens"] = [
        token
        for token in state["added_tokens"]
        if token["id"] < embedding_count or not token["special"] or token["content"] in required_tokens
    ]
    return FastSubwordModel(tokenizers.Tokenizer.from_str(json.dumps(state)))
