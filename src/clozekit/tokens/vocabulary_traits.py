"""Infers from a vocabulary's pieces how its training text was normalized and segmented."""

import logging
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

from clozekit.text.scripts import KANA_WITHOUT_KOTO, KANJI, detect_script
from clozekit.tokens.fast_model import is_unigram, is_wordpiece
from clozekit.tokens.subwords import SubwordModel

log = logging.getLogger(__name__)

# The flags of BertNormalizer, and their descriptions in messages.
BERT_FLAGS = {
    "lowercase": "lowercasing",
    "strip_accents": "accent stripping",
    "handle_chinese_chars": "kanji splitting",
}
_MAX_SAMPLED_PIECES, _MIN_JAPANESE_WORDS = 4000, 20
_JAPANESE_WORD = re.compile(f"(##|▁)?[{KANA_WITHOUT_KOTO}{KANJI}]{{2,}}")
_KANJI_WORD = re.compile(f"[{KANJI}].|.[{KANJI}]")
_INNER_PUNCTUATION = re.compile(r"[)」』。、.!?]{2,}|\w+[・.-]\w*")


class VocabularyTraits(NamedTuple):
    has_uppercase: bool
    has_marks: bool  # accents, voicing marks or Hangul syllables, all of which accent stripping would remove
    has_kanji_words: bool
    is_full_width: bool
    is_nfkc: bool
    has_inner_punctuation: bool  # BertPreTokenizer never leaves punctuation inside a word
    script: str | None


def infer_traits(subword_model: SubwordModel, step: int = 1) -> VocabularyTraits:
    """Inspect every `step`-th piece. A trait must occur in more than a few outliers to count."""
    pieces = _get_learned_pieces(subword_model, step)
    words = [word for piece in pieces if (word := piece.removeprefix("##").removeprefix("▁")).isalnum()]
    max_outliers = len(words) / 2000
    full_width_count = sum(bool(re.match("[０-９Ａ-Ｚａ-ｚ]", word)) for word in words)
    ascii_count = sum(bool(re.match("[0-9A-Za-z]", word)) for word in words)
    return VocabularyTraits(
        has_uppercase=sum(word != word.lower() for word in words) > max_outliers,
        has_marks=sum(not unicodedata.is_normalized("NFD", word) for word in words) > max_outliers,
        has_kanji_words=sum(bool(_KANJI_WORD.search(word)) for word in words) > max_outliers,
        is_full_width=full_width_count > max_outliers >= ascii_count,
        is_nfkc=full_width_count <= max_outliers and not {"（", "！", "？"} & set(pieces),
        has_inner_punctuation=sum(bool(_INNER_PUNCTUATION.fullmatch(piece)) for piece in pieces) > max_outliers / 4,
        script=detect_script("".join(words)),
    )


def infer_unigram_script(subword_model: SubwordModel) -> str | None:
    """Return the script of a unigram vocabulary, if that script requires a word segmenter."""
    step = subword_model.vocab_size // _MAX_SAMPLED_PIECES + 1
    return infer_traits(subword_model, step).script if is_unigram(subword_model) else None


def is_segmenter_required(subword_model: SubwordModel) -> bool:
    """Return whether the vocabulary was trained on segmented Japanese, so that raw text would match few pieces.

    With segmented training text, at least 44% of the pieces start a word, and almost none contains the particle を.
    With raw training text, at most 20% start a word, and about 3% or more contain を.
    """
    step = subword_model.vocab_size // _MAX_SAMPLED_PIECES + 1
    words = list(filter(_JAPANESE_WORD.fullmatch, _get_learned_pieces(subword_model, step)))
    uses_metaspace = not is_wordpiece(subword_model) and subword_model.piece_to_id("▁") is not None
    word_start_count = sum(word[0] == "▁" if uses_metaspace else word[0] != "#" for word in words)
    particle_count = sum("を" in word for word in words)
    if len(words) < _MIN_JAPANESE_WORDS or word_start_count <= len(words) / 5 or particle_count > len(words) / 100:
        return False
    traits = infer_traits(subword_model, step)
    return traits.script == "Japanese" and traits.has_kanji_words


def _get_learned_pieces(subword_model: SubwordModel, step: int) -> list[str]:
    added_tokens, ids = set(subword_model.added_tokens), range(0, subword_model.vocab_size, step)
    return [piece for piece in map(subword_model.id_to_piece, ids) if piece not in added_tokens]


def infer_bert_normalizer(
    configured: dict[str, Any], traits: VocabularyTraits, directory: Path, has_task_head: bool
) -> dict[str, Any]:
    """Return the `configured` BertNormalizer step. Infer missing flags, and disable any that contradict `traits`."""
    has_config = "lowercase" in configured
    if has_task_head and has_config:
        traits = traits._replace(has_uppercase=False, has_marks=False, has_kanji_words=False)
    step: dict[str, Any] = {"type": "BertNormalizer", "clean_text": configured.get("clean_text", True)}
    conflicts = (traits.has_uppercase, traits.has_marks, traits.has_kanji_words)
    for (flag, description), has_conflict in zip(BERT_FLAGS.items(), conflicts, strict=True):
        is_requested = configured.get(flag)
        if is_requested is None:  # `strip_accents` defaults to `lowercase`, and the other flags to True
            is_requested = flag != "strip_accents" or (not traits.has_uppercase and configured.get("lowercase", True))
        step[flag] = is_requested and not has_conflict
        if is_requested and has_conflict and has_config:
            warn_flag_disabled(directory, description)
    if not has_config:
        summary = ", ".join(f"{label} {'on' if step[flag] else 'off'}" for flag, label in BERT_FLAGS.items())
        log.warning(f"{directory} has no tokenizer settings. Inferred from its vocabulary: {summary}.")
    return step


def warn_flag_disabled(directory: Path, description: str) -> None:
    log.warning(f"{directory}: its settings enable {description}, which its vocabulary contradicts. Disabled it.")
