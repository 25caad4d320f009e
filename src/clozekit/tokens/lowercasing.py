"""Normalizer steps that correct the library's `Lowercase`, which ignores the language and a letter's context."""

from typing import Any

# `Lowercase` maps İ to i and a combining dot, and a word-final Σ to σ.
_DOTTED_I_STEP = {"type": "Replace", "pattern": {"String": "İ"}, "content": "i"}
_FINAL_SIGMA_STEP = {"type": "Replace", "pattern": {"Regex": r"(?<=\p{L})Σ(?!\p{L})"}, "content": "ς"}
_DOTLESS_I_STEP = {"type": "Replace", "pattern": {"String": "I"}, "content": "ı"}
CASE_CORRECTION_STEPS = (_DOTTED_I_STEP, _FINAL_SIGMA_STEP, _DOTLESS_I_STEP)

_MIN_DOTLESS_I_RATIO = 0.25  # about 0.57 in Turkish, and 0.3 in a corpus that is half Turkish and half English


def uses_dotless_i(text: str) -> bool:
    """Return whether I is the capital of ı in `text`, as in Turkish and Azerbaijani."""
    return text.count("ı") + text.count("İ") > _MIN_DOTLESS_I_RATIO * (text.count("i") + text.count("I"))


def build_lowercase_steps(sample_text: str) -> list[dict[str, Any]]:
    """Return the steps, in the format of tokenizer.json, that lowercase NFC text in the language of `sample_text`."""
    language_steps = [_DOTLESS_I_STEP] if uses_dotless_i(sample_text) else []
    return [_DOTTED_I_STEP, _FINAL_SIGMA_STEP, *language_steps, {"type": "Lowercase"}]


def has_lowercase_step(steps: list[dict[str, Any]]) -> bool:
    return any(step["type"] == "Lowercase" or step.get("lowercase") for step in steps)
