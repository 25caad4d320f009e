"""Applies `do_lower_case` of sentence-transformers' Transformer module, which overrides the tokenizer's settings."""

from pathlib import Path

import tokenizers

from clozekit.schemas.parsing import read_settings
from clozekit.storage.model_files import find_transformer_module_config
from clozekit.tokens.fast_model import FastSubwordModel, get_normalizer_steps, set_normalizer_steps
from clozekit.tokens.lowercasing import has_lowercase_step
from clozekit.tokens.tokenizer import Tokenizer


def apply_module_lowercasing(tokenizer: Tokenizer, directory: Path) -> Tokenizer:
    """Unlike the tokenizer's own `do_lower_case`, this setting strips no accents."""
    path = find_transformer_module_config(directory)
    if not (path.is_file() and read_settings(path).get("do_lower_case")):
        return tokenizer
    model, rules = tokenizer.subword_model, tokenizer.rules
    if isinstance(model, FastSubwordModel):
        steps = get_normalizer_steps(model.backend)
        if has_lowercase_step(steps):
            return tokenizer
        backend = tokenizers.Tokenizer.from_str(model.serialized.decode())
        set_normalizer_steps(backend, [{"type": "Lowercase"}, *steps])  # it is saved, so transformers also runs it
        model = FastSubwordModel(backend)
    else:
        rules = rules.model_copy(update={"lowercase": True})
    return Tokenizer(model, tokenizer.special_tokens, rules, tokenizer.uses_segments)
