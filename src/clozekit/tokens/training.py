"""Trains a tokenizer: selects its word rules, and passes the words and the alphabet to a training algorithm."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from tokenizers import AddedToken
from tokenizers.normalizers import Normalizer, Sequence

from clozekit.errors import ClozekitError
from clozekit.parallel import iter_blocks, map_blocks
from clozekit.schemas import option_groups
from clozekit.schemas.tokens import SegmenterName, WordRules
from clozekit.tokens import bert_japanese
from clozekit.tokens.algorithms import TrainingAlgorithm, build_algorithm
from clozekit.tokens.fast_model import FastSubwordModel, build_normalizer
from clozekit.tokens.lowercasing import build_lowercase_steps
from clozekit.tokens.morpheme_vocabulary import MorphemeUnigramAlgorithm
from clozekit.tokens.sampling import CorpusSample
from clozekit.tokens.segmenters import load_segmenter, resolve_dictionary
from clozekit.tokens.special_tokens import DEFAULT_SPECIAL_TOKENS, register_special_tokens
from clozekit.tokens.tokenizer import Tokenizer
from clozekit.tokens.word_counts import count_words
from clozekit.tokens.words import format_segmenter, insert_word_spaces, normalize_text

log = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 32_000
_SEGMENTER_BY_SCRIPT: dict[str | None, SegmenterName] = {
    "Japanese": "mecab",
    "Korean": "mecab",
    "Chinese": "jieba",
    "Thai": "pythainlp",
}
_SPLIT_KANJI_STEP = {
    "type": "BertNormalizer",
    "clean_text": False,
    "handle_chinese_chars": True,
    "strip_accents": False,
    "lowercase": False,
}


def select_word_rules(options: option_groups.SegmentationOptions, script: str | None) -> WordRules:
    """Return the rules that segment the training text. Without a segmenter or --full-width, they are empty."""
    segmenter = options.segmenter or ("mecab" if options.dictionary else _SEGMENTER_BY_SCRIPT.get(script, "none"))
    dictionary = resolve_dictionary(segmenter, options.dictionary, script)
    if segmenter == "none" and not options.full_width:
        return WordRules()
    # Japanese dictionaries need NFKC for half-width kana. Elsewhere it is lossy: it composes the Korean ㅋㅠ into 큐.
    is_japanese = segmenter in ("mecab", "sudachi", "jumanpp") and dictionary != "ko-dic" and script != "Korean"
    return WordRules(
        normal_form="NFKC" if is_japanese else "NFC",
        full_width=bool(options.full_width),
        segmenter=segmenter,
        dictionary=dictionary,
        lowercase=bool(options.lowercase),
        split_kanji=bool(options.split_kanji),
    )


def build_segmentation_rules(rules: WordRules, script: str | None) -> WordRules:
    """Return rules that segment without normalizing: the segmenter of `rules`, or else the default for `script`."""
    if rules.segmenter in ("none", "basic"):
        rules = select_word_rules(option_groups.SegmentationOptions(), script)
    return WordRules(segmenter=rules.segmenter, dictionary=rules.dictionary, sudachi_mode=rules.sudachi_mode)


def is_segmenter_training_only(options: option_groups.VocabularyOptions, script: str | None) -> bool:
    """Return whether the vocabulary is learned on the morphemes of `script`, and then applied to raw text."""
    requests_word_rules = (
        options.segmenter or options.dictionary or options.portable or options.full_width or options.split_kanji
    )
    return script is not None and options.algorithm in (None, "unigram") and not requests_word_rules


def select_algorithm(
    options: option_groups.VocabularyOptions, script: str | None, default_algorithm: str = "wordpiece"
) -> str:
    return "unigram" if is_segmenter_training_only(options, script) else options.algorithm or default_algorithm


def train_tokenizer(
    sample: CorpusSample,
    options: option_groups.VocabularyOptions,
    default_size: int = DEFAULT_VOCAB_SIZE,
    worker_count: int | None = None,
    default_algorithm: str = "wordpiece",
) -> Tokenizer:
    """Train on `sample`. Without `options.vocab_size`, `default_size` applies, and grows to fit a large alphabet."""
    algorithm_name = select_algorithm(options, sample.script, default_algorithm)
    rules = select_word_rules(options, sample.script)
    is_training_only = is_segmenter_training_only(options, sample.script)
    reason = f", since the text is {sample.script}" if sample.script and not options.segmenter else ""
    note = " Only training needs it." if is_training_only else ""
    log.info(f"Training a {algorithm_name} tokenizer. Segmenter: {format_segmenter(rules)}{reason}.{note}")
    if rules.segmenter != "none":
        load_segmenter(rules)  # reports a missing optional dependency here rather than in a worker
    is_byte_level = algorithm_name == "byte-bpe"
    special_tokens = {
        role: next((token for token in options.special_tokens if token in spellings), spellings[is_byte_level])
        for role, spellings in DEFAULT_SPECIAL_TOKENS.items()
    }
    added_tokens = [token for token in options.special_tokens if token not in special_tokens.values()]
    is_portable = options.portable and rules != WordRules()
    is_wordpiece = algorithm_name in ("wordpiece", "char")
    if is_portable and (added_tokens or not is_wordpiece or not bert_japanese.build_config(rules, "wordpiece")):
        raise ClozekitError(
            "--portable requires --algorithm wordpiece or char; MeCab (unidic or ipadic), Sudachi or Juman++; and no "
            "custom --special-tokens, --full-width or --split-kanji. Change those options, or omit --portable: the "
            "default tokenizer also runs in transformers."
        )

    inference_rules = WordRules() if is_training_only else rules
    normalizer = _build_normalizer(sample, options, rules) if inference_rules == WordRules() else None
    characters = _build_alphabet(sample, rules, normalizer)
    algorithm: MorphemeUnigramAlgorithm | TrainingAlgorithm
    segment_text: Callable[[str], str]
    if normalizer and is_training_only:
        segmentation_rules = build_segmentation_rules(rules, sample.script)
        algorithm = MorphemeUnigramAlgorithm(characters, normalizer, segmentation_rules, sample.script == "Korean")
        segment_text = algorithm.segment_text
    else:
        algorithm = build_algorithm(algorithm_name, characters, rules, normalizer, is_portable)
        segment_text = partial(insert_word_spaces, rules=rules)
    initial_pieces = list(dict.fromkeys([*options.special_tokens, *special_tokens.values(), *algorithm.alphabet]))
    vocab_size = options.vocab_size or max(default_size, len(initial_pieces) + default_size // 2)
    if vocab_size < len(initial_pieces):
        raise ClozekitError(
            f"--vocab-size {vocab_size:,} is too small: the alphabet and the special tokens need "
            f"{len(initial_pieces):,}. Increase it{'' if is_byte_level else ', or use --algorithm byte-bpe'}."
        )
    # Each worker process would load a separate 0.9 GB Kiwi model.
    worker_count = 1 if rules.segmenter in ("none", "kiwi") else worker_count
    blocks = iter_blocks([] if algorithm_name == "char" else sample.texts, len)  # `char` needs only the alphabet
    word_counts = count_words(map_blocks(partial(_segment_block, segment_text), blocks, worker_count))
    backend = algorithm.train_backend(
        word_counts, initial_pieces, vocab_size, options.min_frequency, special_tokens["unk"]
    )
    if is_portable:
        backend = bert_japanese.build_backend("wordpiece", backend.get_vocab(), special_tokens)
    else:
        register_special_tokens(backend, special_tokens)
        backend.add_tokens([AddedToken(token, normalized=False) for token in added_tokens])
    return Tokenizer(FastSubwordModel(backend), special_tokens, inference_rules)


def _build_normalizer(sample: CorpusSample, options: option_groups.SegmentationOptions, rules: WordRules) -> Normalizer:
    """Return the normalizer of a tokenizer that has no word rules at inference."""
    steps: list[dict[str, Any]] = [{"type": rules.normal_form or "NFC"}]
    if options.split_kanji:
        steps.append(_SPLIT_KANJI_STEP)
    if options.lowercase:
        steps += build_lowercase_steps("".join(sample.texts))
    return Sequence([build_normalizer([step]) for step in steps])


def _build_alphabet(sample: CorpusSample, rules: WordRules, normalizer: Normalizer | None) -> list[str]:
    """Return the characters of the corpus after `normalizer` or, without one, after `rules`."""
    characters = sample.characters[rules.normal_form or "NFC"]
    if normalizer:  # its Unicode version is older than Python's, so its NFKC leaves a few characters unchanged
        characters = characters | sample.characters["NFC"]
    text = "\n".join(characters) + "\nΣΣ" * ("Σ" in characters)  # a word-final Σ is lowercased to ς
    if normalizer:
        text = normalizer.normalize_str(text)
    else:
        text = normalize_text(text, rules).lower() if rules.lowercase else normalize_text(text, rules)
    return sorted({character for character in text if not character.isspace()})


def _segment_block(segment_text: Callable[[str], str], texts: list[str]) -> list[str]:
    return list(map(segment_text, texts))
