import json
from functools import cache

import numpy as np
import pytest
import tokenizers
import transformers
from support.samples import generate_corpus_text
from support.tokenizer_builders import encode_text, train_small_tokenizer, write_tokenizer_files
from tokenizers import models, pre_tokenizers, processors

from clozekit import ClozekitError
from clozekit.tokens.fast_model import FastSubwordModel
from clozekit.tokens.pruning import prune_tokenizer
from clozekit.tokens.serialization import load_tokenizer, save_tokenizer
from clozekit.tokens.tokenizer import Tokenizer

TEXTS = list(filter(None, generate_corpus_text(20).splitlines()))
CORPUS = ["el fútbol de hoy.", "el arroz de otoño"]


@cache
def train_tokenizer(algorithm):
    return train_small_tokenizer(TEXTS, algorithm=algorithm, vocab_size=400)


def get_pieces(tokenizer):
    return list(map(tokenizer.subword_model.id_to_piece, range(tokenizer.vocab_size)))


def load_wordpiece(directory, pieces):
    return load_tokenizer(write_tokenizer_files(directory, pieces, do_lower_case=False))


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe", "byte-bpe", "unigram"])
@pytest.mark.parametrize("vocab_size", [0, 30_000])
def test_kept_tokens_are_unchanged_and_no_token_becomes_unknown(algorithm, vocab_size, tmp_path):
    original = train_tokenizer(algorithm)
    pruned, original_ids = prune_tokenizer(original, CORPUS, vocab_size=vocab_size)
    assert pruned.vocab_size == len(original_ids) <= max(vocab_size, original.vocab_size - 1)
    assert (np.diff(original_ids) > 0).all()
    texts = [*CORPUS, *TEXTS, *sorted({word for text in TEXTS for word in text.split()}), "☃ pan"]
    for text, expected, actual in zip(texts, original.encode_to_ids(texts), pruned.encode_to_ids(texts), strict=True):
        is_kept = np.isin(expected, original_ids).all()
        assert is_kept or text not in CORPUS
        assert (original_ids[actual].tolist() == expected) == is_kept
        assert actual.count(pruned.unknown_id) == expected.count(original.unknown_id)

    save_tokenizer(pruned, tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    pairs = list(zip(texts, reversed(texts), strict=True))
    assert reference(texts, texts[::-1])["input_ids"] == [sequence.ids.tolist() for sequence in pruned.encode(pairs)]


def test_unseen_tokens_are_selected_by_script_and_spelling(tmp_path):
    letters = "abcdefghijklmnopq"
    alphabet = [prefix + letter for letter in f"{letters}xyzда" for prefix in ("", "##")]
    foreign_words, words = ([letter + suffix for letter in letters] for suffix in ("zyx", "ado"))
    interleaved_words = [word for pair in zip(foreign_words, words, strict=True) for word in pair]
    original = load_wordpiece(tmp_path, [*alphabet, "да", *interleaved_words])
    corpus, base_size = [" ".join(words[::2])], 5 + len(alphabet)
    assert get_pieces(prune_tokenizer(original, corpus, vocab_size=base_size + len(words))[0])[base_size:] == words
    assert get_pieces(prune_tokenizer(original, corpus)[0])[base_size:] == interleaved_words


def test_unseen_tokens_are_selected_by_their_embeddings(tmp_path):
    words = [first + second for first in "abcdefgh" for second in "abcdefgh"]
    original = load_wordpiece(tmp_path, [*"abcdefgh", *(f"##{letter}" for letter in "abcdefgh"), *words])
    rng, base_size = np.random.default_rng(0), original.vocab_size - len(words)
    language_ids = base_size + rng.permutation(len(words))[:32]
    word_embeddings = rng.normal(size=(original.vocab_size, 4)).astype(np.float32)
    word_embeddings[language_ids, 0] += 20
    corpus = [words[token_id - base_size] for token_id in language_ids[:24]]
    _, original_ids = prune_tokenizer(original, corpus, vocab_size=base_size + 32, word_embeddings=word_embeddings)
    assert original_ids[base_size:].tolist() == sorted(language_ids)


def test_rare_tokens_of_a_large_corpus_do_not_exceed_vocab_size(tmp_path):
    original = load_wordpiece(tmp_path, ["a", "b", "##a", "##b", "aa", "ab", "bb"])
    pruned, _ = prune_tokenizer(original, ["aa ab"] * 1000 + ["bb"], vocab_size=0)
    assert get_pieces(pruned)[9:] == ["aa", "ab"]


def test_wordpiece_keeps_indivisible_pieces_and_drops_unreachable_ones(tmp_path):
    original = load_wordpiece(tmp_path, ["a", "b", "##a", "東", "##東", "aa", "ab", "ca", "##ba"])
    pruned, _ = prune_tokenizer(original, ["a"], vocab_size=0)
    assert get_pieces(pruned)[5:] == ["a", "b", "##a", "東", "ab", "ca", "##ba"]


@pytest.mark.parametrize("processor_type", [processors.RobertaProcessing, processors.BertProcessing])
def test_special_added_and_byte_tokens_after_removed_tokens_get_new_ids(processor_type):
    pieces = ["a", "b", "ab", "bb", "abb", "aa", "<0x63>", "<s>"]
    merges = [("b", "b"), ("a", "b"), ("ab", "b"), ("a", "bb"), ("a", "a")]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["[new]"])
    backend.post_processor = processors.Sequence([processor_type(("</s>", 8), ("<s>", 7))])
    original = Tokenizer(FastSubwordModel(backend), {"cls": "<s>", "sep": "</s>"})
    pruned, original_ids = prune_tokenizer(original, ["abb"], vocab_size=0)
    assert original_ids.tolist() == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert len(json.loads(pruned.subword_model.serialized)["model"]["merges"]) == 4
    assert pruned.encode(["abb aa c [new]"])[0].ids.tolist() == [6, 4, 0, 0, 5, 8, 7]


def test_required_ids_are_kept():
    original = train_tokenizer("bpe")
    required_ids = encode_text(original, "한국 김치")
    pruned, original_ids = prune_tokenizer(original, CORPUS, required_ids, vocab_size=0)
    assert original_ids[encode_text(pruned, "한국 김치")].tolist() == required_ids


def test_word_level_model_and_corpus_without_known_tokens_are_rejected():
    with pytest.raises(ClozekitError, match="cannot be pruned: it is a WordLevel model"):
        prune_tokenizer(train_tokenizer("word"), CORPUS)
    with pytest.raises(ClozekitError, match="has no known token"):
        prune_tokenizer(train_tokenizer("wordpiece"), ["☃", ""])
