"""Applies --segmenter, --dictionary, --lowercase, --full-width and --split-kanji to a loaded tokenizer."""

import logging
from functools import cache
from typing import Any

import tokenizers

from clozekit.errors import ClozekitError
from clozekit.schemas.option_groups import SegmentationOptions
from clozekit.schemas.tokens import WordRules
from clozekit.tokens import bert_japanese
from clozekit.tokens.fast_model import FastSubwordModel, get_normalizer_steps, is_wordpiece, set_normalizer_steps
from clozekit.tokens.lowercasing import CASE_CORRECTION_STEPS, build_lowercase_steps, has_lowercase_step, uses_dotless_i
from clozekit.tokens.segmenters import resolve_dictionary
from clozekit.tokens.tokenizer import Tokenizer
from clozekit.tokens.transformers_classes import PythonSubwordModel
from clozekit.tokens.vocabulary_traits import BERT_FLAGS, infer_traits

log = logging.getLogger(__name__)


def apply_overrides(tokenizer: Tokenizer, options: SegmentationOptions) -> Tokenizer:
    """Return the tokenizer with `options` applied. They take precedence over stored and inferred settings."""
    rule_updates = options.model_dump(include={"lowercase", "full_width", "split_kanji"}, exclude_none=True)
    if not (rule_updates or options.segmenter or options.dictionary):
        return tokenizer
    if isinstance(tokenizer.subword_model, PythonSubwordModel):
        raise ClozekitError(
            "This model's tokenizer runs in transformers, with its stored settings. Omit --segmenter, --dictionary, "
            "--lowercase, --full-width and --split-kanji."
        )
    if options.split_kanji and not is_wordpiece(tokenizer.subword_model):
        raise ClozekitError("--split-kanji requires WordPiece: this model would encode a space before each kanji.")
    if options.segmenter or options.dictionary:
        tokenizer = _replace_segmenter(tokenizer, options)
    rules, model = tokenizer.rules, tokenizer.subword_model
    if isinstance(model, FastSubwordModel):
        steps = get_normalizer_steps(model.backend)
        if options.lowercase and not has_lowercase_step(steps):
            vocabulary_text = "".join(model.backend.get_vocab())
            steps += build_lowercase_steps(vocabulary_text) if uses_dotless_i(vocabulary_text) else []
        if options.lowercase and any(step in CASE_CORRECTION_STEPS for step in steps):
            # The steps already lowercase, and any other lowercasing would precede their corrections.
            options, rule_updates["lowercase"] = options.model_copy(update={"lowercase": None}), False
        rule_updates |= _update_normalizer(steps, options, has_segmenter=rules.segmenter != "none")
        if steps != get_normalizer_steps(model.backend):
            set_normalizer_steps(model.backend, steps)
            model = FastSubwordModel(model.backend)
    return Tokenizer(model, tokenizer.special_tokens, rules.model_copy(update=rule_updates), tokenizer.uses_segments)


def _replace_segmenter(tokenizer: Tokenizer, options: SegmentationOptions) -> Tokenizer:
    rules, model, old_segmenter = tokenizer.rules, tokenizer.subword_model, tokenizer.rules.segmenter
    get_traits = cache(lambda: infer_traits(tokenizer.subword_model))  # lazy, because it reads every piece
    segmenter = options.segmenter or (old_segmenter if rules.dictionary else "mecab")
    if segmenter != old_segmenter:
        # Reset only the segmenter's settings. The vocabulary was trained with the other rules.
        reset_fields = {"sudachi_mode", "sudachi_projection", *["blanks"] * (segmenter == "none")}
        rules = WordRules(**rules.model_dump(exclude=reset_fields) | {"segmenter": segmenter})
    if options.dictionary or segmenter != old_segmenter:
        script = get_traits().script if segmenter == "mecab" and not options.dictionary else None
        rules = rules.model_copy(update={"dictionary": resolve_dictionary(segmenter, options.dictionary, script)})
    if old_segmenter != "none" or segmenter == "none":
        return Tokenizer(model, tokenizer.special_tokens, rules, tokenizer.uses_segments)

    joined_ids, first_ids, second_ids = model.encode_batch(["a b", "a", "b"])
    if joined_ids != first_ids + second_ids:
        raise ClozekitError("This model's pieces encode spaces, which a segmenter would drop. Pass --segmenter none.")
    traits = get_traits()
    if traits.script == "Japanese" and traits.is_nfkc and not (rules.full_width or options.full_width):
        log.info("The vocabulary has no full-width forms, so text is normalized to NFKC before segmentation.")
        rules = rules.model_copy(update={"normal_form": "NFKC"})
    if isinstance(model, FastSubwordModel) and is_wordpiece(model) and traits.has_inner_punctuation:
        log.info("The vocabulary has punctuation inside words, so only the segmenter splits words.")
        backend, needs_lowercase_rule = _disable_pre_tokenization(model.backend, tokenizer.special_tokens)
        model = FastSubwordModel(backend)
        rules = rules.model_copy(update={"lowercase": rules.lowercase or needs_lowercase_rule})
    return Tokenizer(model, tokenizer.special_tokens, rules, tokenizer.uses_segments)


def _disable_pre_tokenization(
    backend: tokenizers.Tokenizer, special_tokens: dict[str, str]
) -> tuple[tokenizers.Tokenizer, bool]:
    """Return a WordPiece backend that splits only at whitespace, and whether the word rules must lowercase for it."""
    steps = get_normalizer_steps(backend)
    japanese_backend = bert_japanese.build_backend("wordpiece", backend.get_vocab(), special_tokens)
    added_tokens = {token.content for token in backend.get_added_tokens_decoder().values()}
    if added_tokens <= set(special_tokens.values()) and all(step.get("strip_accents") is False for step in steps):
        # BertJapaneseTokenizer's backend is equivalent here, and lets the result be saved for that class.
        return japanese_backend, any(step["lowercase"] for step in steps)
    for step in steps:
        if step["type"] == "BertNormalizer":
            step["handle_chinese_chars"] = False
    set_normalizer_steps(backend, steps)
    backend.pre_tokenizer = japanese_backend.pre_tokenizer
    return backend, False


def _update_normalizer(
    steps: list[dict[str, Any]], options: SegmentationOptions, has_segmenter: bool
) -> dict[str, bool]:
    """Apply `options` to `steps` in place, so that transformers runs them too. Return the word rules to disable."""
    if options.lowercase is False:
        steps[:] = [step for step in steps if step["type"] != "Lowercase" and step not in CASE_CORRECTION_STEPS]
    bert_step = next((step for step in steps if step["type"] == "BertNormalizer"), None)
    if bert_step is None:
        if has_segmenter or not (options.lowercase or options.split_kanji):
            return {}
        bert_step = {"type": "BertNormalizer", "clean_text": False, **dict.fromkeys(BERT_FLAGS, False)}
        steps.insert(0, bert_step)
    disabled_rules = {}
    for option, flag in (("lowercase", "lowercase"), ("split_kanji", "handle_chinese_chars")):
        if (value := getattr(options, option)) is not None:
            bert_step[flag], disabled_rules[option] = value, False
    if options.lowercase is False:
        bert_step["strip_accents"] = False
    return disabled_rules
