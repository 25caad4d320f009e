"""Tokenizer training: the algorithms, the alphabet, sampling and special tokens."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import UNICODE_EDGE_CASE_TEXT
from support.tokenizer_builders import ALGORITHMS, encode_text, get_token_texts, train_small_tokenizer

from clozekit import ClozekitError, parallel
from clozekit.tokens import sampling, word_counts


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe", "byte-bpe", "word"])
@pytest.mark.parametrize("word", ["한국", "東京大学", "año", "हिन्दी", "ㅋㅠ"])
def test_frequent_word_becomes_one_unmodified_token(algorithm, word):
    tokenizer = train_small_tokenizer([word] * 3, algorithm=algorithm, segmenter="none")
    assert [tokenizer.decode_token(token_id).strip() for token_id in encode_text(tokenizer, word)] == [word]


@pytest.mark.parametrize("segmenter", ["none", "mecab"])
def test_lowercase_split_kanji_and_full_width_are_off_by_default(segmenter):
    default = train_small_tokenizer(segmenter=segmenter)
    enabled = train_small_tokenizer(segmenter=segmenter, lowercase=True, split_kanji=True, full_width=True)
    assert encode_text(default, "Año") != encode_text(default, "año")
    assert "".join(map(enabled.decode_token, encode_text(enabled, "PRESS"))).replace(" ", "") == "ｐｒｅｓｓ"
    assert get_token_texts(default, "東京大学") != get_token_texts(enabled, "東京大学") == list("東京大学")
    assert get_token_texts(train_small_tokenizer(segmenter=segmenter, split_kanji=True), "東京大学") == list("東京大学")


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe", "unigram", "char"])
@pytest.mark.parametrize("segmenter", ["none", "mecab"])
def test_only_unseen_characters_are_unknown(algorithm, segmenter):
    tokenizer = train_small_tokenizer(algorithm=algorithm, segmenter=segmenter)
    for text, expected in [
        ("감사합니다😀", "감사합니다?"),
        ("한국뷁한국", "한국?한국"),
        ("東北", "東?"),
        ("나가", "나가"),
        ("あ" * 101, "あ" * 101),
    ]:
        assert "".join(get_token_texts(tokenizer, text)) == expected


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe", "unigram", "char"])
def test_large_alphabet_is_never_truncated(algorithm):
    syllables = [chr(0xAC00 + index) for index in range(2000)]
    assert "?" not in get_token_texts(train_small_tokenizer(syllables, algorithm=algorithm), "".join(syllables))
    with pytest.raises(ClozekitError, match=r"need [24],00[56]"):
        train_small_tokenizer(syllables, algorithm=algorithm, vocab_size=1500)


@given(
    st.lists(st.text(min_size=1) | UNICODE_EDGE_CASE_TEXT, min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from(["none", "mecab"]),
)
def test_wordpiece_covers_every_training_character(texts, lowercase, segmenter):
    tokenizer = train_small_tokenizer(texts, lowercase=lowercase, segmenter=segmenter)
    for text in texts:
        assert tokenizer.unknown_id not in encode_text(tokenizer, text)


@given(st.text())
def test_byte_bpe_round_trips_any_text(text):
    tokenizer = train_small_tokenizer(algorithm="byte-bpe", segmenter="none")
    decoded_text = tokenizer.subword_model.decode(encode_text(tokenizer, text))
    assert unicodedata.normalize("NFC", decoded_text) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize(
    ("algorithm", "vocab_size"), [("wordpiece", 150), ("bpe", 100), ("byte-bpe", 300), ("word", 20)]
)
def test_training_is_deterministic_and_reaches_vocab_size(corpus_path, algorithm, vocab_size):
    lines = corpus_path.read_text(encoding="utf-8").splitlines()
    tokenizers = [train_small_tokenizer(lines, algorithm=algorithm, vocab_size=vocab_size) for _ in range(3)]
    assert len({tokenizer.digest for tokenizer in tokenizers}) == 1
    assert tokenizers[0].vocab_size == vocab_size


def test_unigram_does_not_exceed_vocab_size(corpus_path):
    lines = corpus_path.read_text(encoding="utf-8").splitlines()
    assert 60 < train_small_tokenizer(lines, algorithm="unigram", vocab_size=70).vocab_size <= 70


def test_sample_spans_the_corpus_and_retains_its_alphabet(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_SAMPLE_BYTES", 4000)
    texts = ["primero"] * 2000 + ["ゑ"] + ["último"] * 2000
    assert len(sampling.draw_corpus_sample(texts, seed=0).texts) < 110
    assert get_token_texts(train_small_tokenizer(texts), "primero último ゑ") == ["primero", "último", "ゑ"]


def test_trainer_input_is_limited_by_distinct_word_bytes(monkeypatch):
    monkeypatch.setattr(word_counts, "MAX_DISTINCT_WORD_BYTES", 1000)
    monkeypatch.setattr(parallel, "BLOCK_CHARS", 100)
    lines = ["".join(chr(0x4E00 + (row * 7 + column) % 900) for column in range(10)) for row in range(300)]
    assert 30 < train_small_tokenizer(lines, algorithm="word", segmenter="none", min_frequency=1).vocab_size < 50


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("segmenter", ["none", "mecab"])
def test_special_tokens_get_the_first_ids_and_are_not_split(algorithm, segmenter):
    special_tokens = ["<s>", "</s>", "[URL]", "<pad>"]
    tokenizer = train_small_tokenizer(algorithm=algorithm, segmenter=segmenter, special_tokens=special_tokens)
    assert [tokenizer.get_special_token_id(role) for role in ("cls", "sep", "pad")] == [0, 1, 3]
    assert encode_text(tokenizer, "año[URL]").count(2) == 1
    assert get_token_texts(tokenizer, "año[URL]")[-1] == "[URL]"
