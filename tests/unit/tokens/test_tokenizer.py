"""`Tokenizer`: normalization, special tokens in input text, argument validation and the pre-token cache."""

import unicodedata
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.samples import UNICODE_EDGE_CASE_TEXT, assert_valid_offsets
from support.tokenizer_builders import (
    ALGORITHMS,
    MULTILINGUAL_TEXTS,
    encode_text,
    get_token_texts,
    train_small_tokenizer,
)

import clozekit
from clozekit import ClozekitError
from clozekit.tokens import pretokens
from clozekit.tokens.tokenizer import Tokenizer


@pytest.fixture(scope="module", params=list(product(ALGORITHMS, (False, True))), ids=str)
def tokenizer(request):
    algorithm, lowercase = request.param
    return train_small_tokenizer(algorithm=algorithm, lowercase=lowercase, segmenter="none")


@pytest.mark.parametrize(("with_mark", "without_mark"), [("año", "ano"), ("ガラス", "カラス")])
def test_combining_marks_change_ids(tokenizer, with_mark, without_mark):
    assert encode_text(tokenizer, with_mark) != encode_text(tokenizer, without_mark)


def test_nfc_and_nfd_text_have_equal_ids_and_equivalent_spans(tokenizer):
    nfc_text = "한국 año ガラス"
    nfd_text = unicodedata.normalize("NFD", nfc_text)
    assert encode_text(tokenizer, nfc_text) == encode_text(tokenizer, nfd_text)
    recomposed_texts = [unicodedata.normalize("NFC", text) for text in get_token_texts(tokenizer, nfd_text)]
    assert recomposed_texts == get_token_texts(tokenizer, nfc_text)


def test_input_text_never_produces_a_special_token(tokenizer: Tokenizer):
    assert not set(encode_text(tokenizer, MULTILINGUAL_TEXTS[4])) & set(tokenizer.special_token_ids)


@given(text=UNICODE_EDGE_CASE_TEXT)
def test_offsets_are_valid_without_a_segmenter(tokenizer, text):
    assert_valid_offsets(tokenizer, text)


@pytest.mark.parametrize("arguments", [("text",), ([("a", "b", "c")],), ([None],), (["a"], 1)])
def test_encode_rejects_invalid_arguments(tokenizer_directory, arguments):
    with pytest.raises(ClozekitError):
        clozekit.load_tokenizer(tokenizer_directory).encode(*arguments)


@given(texts=st.lists(UNICODE_EDGE_CASE_TEXT, max_size=6))
def test_cached_encoding_equals_uncached_encoding(tokenizer: Tokenizer, texts):
    assert tokenizer.encode_to_ids(texts) == tokenizer.subword_model.encode_batch(texts)


@given(words=st.lists(UNICODE_EDGE_CASE_TEXT, min_size=1, max_size=30))
def test_batched_words_equal_individually_encoded_words(tokenizer: Tokenizer, words):
    repeat_count = 40 // len(words) + 1  # over 200 words, since `encode_batch` concatenates them in groups of 100
    batch = [f" {word}{suffix}" for word in words for suffix in range(5)] * repeat_count + words
    expected_ids = {word: tokenizer.subword_model.encode_batch([word])[0] for word in set(batch)}
    assert tokenizer.subword_model.encode_batch(batch) == [expected_ids[word] for word in batch]


def test_cache_is_exact_under_collisions_and_eviction(corpus_path, monkeypatch):
    monkeypatch.setattr(pretokens, "_TABLE_BITS", 2)
    monkeypatch.setattr(pretokens, "_MAX_CACHE_BYTES", 3000)
    lines = [*corpus_path.read_text(encoding="utf-8").splitlines(), "a" * 15, "a" * 16, "a" * 271, "a\0", "a", "a\0\0"]
    tokenizer = train_small_tokenizer(lines, algorithm="byte-bpe")
    assert [encode_text(tokenizer, line) for line in lines] == tokenizer.subword_model.encode_batch(lines)
