"""Trains a unigram vocabulary on a segmenter's morphemes, for a backend that tokenizes raw text without the segmenter.

No piece is learned across a morpheme boundary, so the most probable segmentation of raw text seldom crosses one.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from clozekit.schemas.tokens import WordRules
from clozekit.tokens.algorithms import WORD_PATTERN, TrainingAlgorithm, build_regex_pre_tokenizer
from clozekit.tokens.fast_model import WHITESPACE_TO_SPACE_STEP, build_normalizer
from clozekit.tokens.words import find_word_ends, split_into_words

_SPACE_MARKER = "▁"
# A pre-token of unspaced text is a whole clause. The limit bounds the time of transformers.js, which is quadratic.
_PRE_TOKEN = rf"{_SPACE_MARKER}?(?:[\p{{L}}\p{{M}}\p{{N}}]{{1,500}}|[^{_SPACE_MARKER}])"
_COUNT_SMOOTHING = 0.5
# Multiples of 1/1024 add without rounding error, so every runtime has the same ties between segmentations.
_SCORE_RESOLUTION = 1024


@dataclass(frozen=True)
class MorphemeUnigramAlgorithm:
    """Selects the pieces with BPE, and scores them by frequency. Unlike `UnigramTrainer`, this is deterministic."""

    characters: list[str]
    normalizer: normalizers.Normalizer
    segmentation_rules: WordRules
    marks_first_word: bool  # as if it followed a space. That suits only a script with spaces between words

    @property
    def alphabet(self) -> list[str]:
        return [_SPACE_MARKER, *self.characters]

    def segment_text(self, text: str) -> str:
        """Return the normalized morphemes, joined by spaces. A morpheme that follows whitespace gets the marker."""
        text = " " * self.marks_first_word + self.normalizer.normalize_str(text)
        morphemes = split_into_words(text, self.segmentation_rules)
        starts = (end - len(morpheme) for morpheme, end in zip(morphemes, find_word_ends(morphemes, text), strict=True))
        return " ".join(
            _SPACE_MARKER + morpheme if start > 0 and text[start - 1].isspace() else morpheme
            for morpheme, start in zip(morphemes, starts, strict=True)
        )

    def train_backend(
        self, word_counts: Counter[str], initial_pieces: list[str], vocab_size: int, min_frequency: int, unk_token: str
    ) -> tokenizers.Tokenizer:
        """Train on the words of `segment_text`. The parameters are those of `TrainingAlgorithm.train_backend`."""
        bpe = TrainingAlgorithm("bpe", [], None, build_regex_pre_tokenizer(f"{_SPACE_MARKER}?(?:{WORD_PATTERN})"))
        bpe_backend = bpe.train_backend(word_counts, initial_pieces, vocab_size, min_frequency, unk_token)
        vocabulary = _score_pieces(bpe_backend, word_counts)

        backend = tokenizers.Tokenizer(models.Unigram(vocabulary, initial_pieces.index(unk_token)))
        backend.normalizer = normalizers.Sequence([self.normalizer, build_normalizer([WHITESPACE_TO_SPACE_STEP])])
        # With "always", the text after a mask token would also get the marker.
        prepend_scheme: Literal["first", "never"] = "first" if self.marks_first_word else "never"
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Metaspace(_SPACE_MARKER, prepend_scheme, split=False),
                build_regex_pre_tokenizer(_PRE_TOKEN),
            ]
        )
        backend.decoder = decoders.Metaspace(_SPACE_MARKER, prepend_scheme)
        return backend


def _score_pieces(backend: tokenizers.Tokenizer, morpheme_counts: Counter[str]) -> list[tuple[str, float]]:
    """Return each piece, in id order, with its log probability in the morphemes as `backend` tokenizes them."""
    counts = np.full(backend.get_vocab_size(), _COUNT_SMOOTHING)
    for encoding, count in zip(backend.encode_batch_fast(list(morpheme_counts)), morpheme_counts.values(), strict=True):
        np.add.at(counts, encoding.ids, count)
    scores = np.round(np.log(counts / counts.sum()) * _SCORE_RESOLUTION) / _SCORE_RESOLUTION
    return [(backend.id_to_token(token_id) or "", score) for token_id, score in enumerate(scores.tolist())]
