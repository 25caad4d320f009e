"""Word counts, and the texts that are generated from them for a trainer."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tokenizer_builders import encode_text, train_small_tokenizer

from clozekit.schemas.tokens import WordRules
from clozekit.tokens import pretokens, word_counts
from clozekit.tokens.algorithms import build_algorithm


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe", "byte-bpe", "word"])
@given(
    texts=st.lists(st.text("aé東1,.  ", max_size=20), min_size=1, max_size=6), repeat_count=st.sampled_from([1, 230])
)
def test_generated_texts_have_the_pre_tokens_of_the_corpus(algorithm, texts, repeat_count):
    pre_tokenizer = build_algorithm(algorithm, list("aé東1"), WordRules(), None, False).pre_tokenizer

    def count_pre_tokens(texts):
        return Counter(pre_token for text in texts for pre_token, _ in pre_tokenizer.pre_tokenize_str(text))

    counts = word_counts.count_words([texts * repeat_count, texts[:1]])
    expected = count_pre_tokens(texts * repeat_count + texts[:1])
    assert count_pre_tokens(word_counts.iter_repeated_words(counts)) == expected


@pytest.mark.parametrize("text", ["私 は これ を 読む 。", "▁나 는 ▁학교 에", "ეს არის წიგნი", "dijo « sí » …"])
def test_words_of_any_script_are_counted_separately(text):
    assert [word.strip() for word in sorted(word_counts.count_words([[text]]), key=str.strip)] == sorted(text.split())


def test_counts_survive_clearing_the_cache(monkeypatch):
    monkeypatch.setattr(pretokens, "_MAX_CACHE_BYTES", 0)
    monkeypatch.setattr(word_counts, "MAX_DISTINCT_WORD_BYTES", 3)
    assert word_counts.count_words([["a b b"], ["c b"], ["a c"]]) == {"a": 2, " b": 3, "c": 1, " c": 1}


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe", "byte-bpe"])
def test_capped_words_are_single_tokens_and_the_token_count_is_stable(monkeypatch, algorithm):
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijkl", k=rng.randint(2, 5))) for _ in range(3000)]
    text = " ".join(rng.choices(words, [1 / rank for rank in range(1, 3001)], k=20_000))
    exact = train_small_tokenizer([text], algorithm=algorithm, segmenter="none", vocab_size=1000)
    monkeypatch.setattr(word_counts, "MIN_WORD_COUNT_FOR_CAP", 0)
    monkeypatch.setattr(word_counts, "MIN_MERGE_COUNT_FOR_CAP", 0)
    capped = train_small_tokenizer([text], algorithm=algorithm, segmenter="none", vocab_size=1000)
    assert encode_text(capped, text) != encode_text(exact, text)
    assert len(encode_text(capped, text)) == pytest.approx(len(encode_text(exact, text)), rel=0.02)
    assert len(encode_text(capped, "".join(f" {word}" for word in words[:50]))) == 50


def test_cap_is_at_least_the_minimum_frequency():
    counts = Counter({f" {index}": 200 for index in range(10_000)})
    assert word_counts.compute_count_cap(counts, 30_000, min_frequency=2) == 200
    assert word_counts.compute_count_cap(counts, 30_000, min_frequency=500) == 500
    assert word_counts.compute_count_cap(counts, 8000, min_frequency=2) is None
