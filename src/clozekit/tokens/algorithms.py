"""The six vocabulary training algorithms, configured so that only unseen characters become the unknown token."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, trainers

from clozekit.schemas.tokens import WordRules
from clozekit.tokens.word_counts import compute_count_cap, iter_repeated_words

# Scripts without spaces have long runs of letters. Limiting a pre-token's length bounds the work on each.
_LENGTH_LIMIT = "{1,48}"
# GPT-2's pattern, except that combining marks stay with their letters: Hindi and Thai vowels are marks.
_CHARACTER_CLASSES = (r"[\p{L}\p{M}]", r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]")
_BYTE_LEVEL_WORD = "|".join(f" ?{pattern}{_LENGTH_LIMIT}" for pattern in _CHARACTER_CLASSES) + r"|\s+(?!\S)|\s+"
_NON_SPACE = r"[^\s\x1c-\x1f]"  # the complement of str.isspace
WORD_PATTERN = rf"[\p{{L}}\p{{M}}\p{{N}}]{_LENGTH_LIMIT}|{_NON_SPACE}"


@dataclass(frozen=True)
class TrainingAlgorithm:
    name: str
    alphabet: list[str]  # pieces that the vocabulary must contain
    normalizer: normalizers.Normalizer | None
    pre_tokenizer: pre_tokenizers.PreTokenizer
    decoder: decoders.Decoder | None = None

    def train_backend(
        self, word_counts: Counter[str], initial_pieces: list[str], vocab_size: int, min_frequency: int, unk_token: str
    ) -> tokenizers.Tokenizer:
        """Train a vocabulary that starts with `initial_pieces` and has at most `vocab_size` pieces."""
        if self.name == "char":
            vocabulary = {piece: index for index, piece in enumerate(initial_pieces)}
            return self._build_backend(models.WordPiece(vocabulary, unk_token=unk_token))
        if self.name == "unigram":
            texts = iter_repeated_words(word_counts)
            return self._build_backend(self._train_unigram(texts, initial_pieces, vocab_size, unk_token))
        model, trainer_class = {
            "wordpiece": (models.WordPiece(unk_token=unk_token), trainers.WordPieceTrainer),
            "bpe": (models.BPE(unk_token=unk_token), trainers.BpeTrainer),
            "byte-bpe": (models.BPE(), trainers.BpeTrainer),
            "word": (models.WordLevel(unk_token=unk_token), trainers.WordLevelTrainer),
        }[self.name]
        # Ties between merges are broken by id, so fixing the alphabet's ids makes training deterministic.
        trainer = trainer_class(
            vocab_size=vocab_size, min_frequency=min_frequency, special_tokens=initial_pieces, show_progress=False
        )
        backend = self._build_backend(model)
        count_cap = compute_count_cap(word_counts, vocab_size - len(initial_pieces), min_frequency)
        backend.train_from_iterator(iter_repeated_words(word_counts, count_cap), trainer)
        return self._build_backend(backend.model)  # drops the added tokens that the trainer registered

    def _train_unigram(
        self, texts: Iterable[str], initial_pieces: list[str], vocab_size: int, unk_token: str
    ) -> models.Unigram:
        backend = self._build_backend(models.Unigram())
        backend.train_from_iterator(texts, trainers.UnigramTrainer(vocab_size=vocab_size, show_progress=False))
        scores = dict(json.loads(backend.to_str())["model"]["vocab"])
        min_score = min(scores.values(), default=0.0)
        learned_pieces = sorted(scores.keys() - set(initial_pieces), key=lambda piece: (-scores[piece], piece))
        vocabulary = [(piece, scores.get(piece, min_score)) for piece in initial_pieces + learned_pieces]
        return models.Unigram(vocabulary[:vocab_size], initial_pieces.index(unk_token))

    def _build_backend(self, model: models.Model) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer(model)
        backend.normalizer, backend.pre_tokenizer, backend.decoder = self.normalizer, self.pre_tokenizer, self.decoder
        return backend


def build_algorithm(
    name: str, characters: list[str], rules: WordRules, normalizer: normalizers.Normalizer | None, is_portable: bool
) -> TrainingAlgorithm:
    """Configure the algorithm `name` for a corpus whose sorted non-space characters are `characters`."""
    if name == "byte-bpe":
        steps = [
            build_regex_pre_tokenizer(_BYTE_LEVEL_WORD),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
        if rules.segmenter != "none":  # give every word a leading space, as in space-separated text
            steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(" "), *steps]
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        return TrainingAlgorithm(name, alphabet, normalizer, pre_tokenizers.Sequence(steps), decoders.ByteLevel())
    if name in ("bpe", "unigram"):
        steps = [
            pre_tokenizers.WhitespaceSplit(),
            pre_tokenizers.Metaspace(),
            build_regex_pre_tokenizer(f"▁?(?:{WORD_PATTERN})"),
        ]
        alphabet = ["▁", *characters]
        return TrainingAlgorithm(name, alphabet, normalizer, pre_tokenizers.Sequence(steps), decoders.Metaspace())
    if name == "word":
        return TrainingAlgorithm(name, [], normalizer, build_regex_pre_tokenizer(WORD_PATTERN))

    # WordPiece maps an entire word to the unknown token if one piece is missing. So each letter also gets a `##`
    # piece, and an unseen character is a separate pre-token, which BertJapaneseTokenizer cannot express.
    letters = [character for character in characters if is_portable or unicodedata.category(character)[0] in "LMN"]
    pattern = r"\S+" if is_portable else (f"[{''.join(letters)}]{_LENGTH_LIMIT}|" if letters else "") + _NON_SPACE
    alphabet = [*characters, *(f"##{letter}" for letter in letters)]
    return TrainingAlgorithm(name, alphabet, normalizer, build_regex_pre_tokenizer(pattern))


def build_regex_pre_tokenizer(pattern: str) -> pre_tokenizers.PreTokenizer:
    """Return a pre-tokenizer that keeps the matches of `pattern` and drops all other text."""
    return pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
