"""Tokenizers with each word segmenter."""

from itertools import pairwise

import pytest
from hypothesis import given
from support.samples import UNICODE_EDGE_CASE_TEXT, assert_valid_offsets
from support.tokenizer_builders import (
    JAPANESE_TEXTS,
    KOREAN_TEXTS,
    SEGMENTER_OPTIONS,
    encode_text,
    get_token_texts,
    train_small_tokenizer,
)

from clozekit import ClozekitError


@pytest.mark.parametrize("options", SEGMENTER_OPTIONS, ids=lambda options: "-".join(options.values()))
class TestEachSegmenter:
    def test_offsets_are_valid(self, options, jumanpp_on_path):
        tokenizer = train_small_tokenizer(JAPANESE_TEXTS, algorithm="bpe", lowercase=True, **options)
        given(UNICODE_EDGE_CASE_TEXT)(lambda text: assert_valid_offsets(tokenizer, text))()

    def test_nul_and_long_lines_lose_no_text(self, options, jumanpp_on_path):
        tokenizer = train_small_tokenizer([*JAPANESE_TEXTS, "x1#㍿"], **options)
        assert "".join(get_token_texts(tokenizer, "#東京\0大阪へ行く")) == "#東京大阪へ行く"
        long_line = "x1" * (150_000 if options["segmenter"] in ("mecab", "sudachi", "jieba") else 5000)
        assert "".join(map(tokenizer.decode_token, encode_text(tokenizer, long_line))).replace(" ", "") == long_line
        with pytest.raises(ClozekitError, match="surrogate"):
            tokenizer.encode(["a\ud800"])


def test_kiwi_tokens_are_non_overlapping_substrings():
    tokenizer = train_small_tokenizer(KOREAN_TEXTS, segmenter="kiwi")
    assert get_token_texts(tokenizer, "학교에 갔다") == ["학교", "에", "갔", "다"]
    assert all(left.end <= right.start for left, right in pairwise(tokenizer.tokenize(KOREAN_TEXTS[1])))


def test_span_covers_the_entire_nfkc_normalized_character():
    tokenizer = train_small_tokenizer(["ガイド x 株式会社の山田です"] * 3, segmenter="mecab")
    assert get_token_texts(tokenizer, "ｶﾞｲﾄﾞ x") == ["ｶﾞｲﾄﾞ", "x"]
    assert get_token_texts(tokenizer, "㍿山田") == ["㍿", "㍿", "山田"]


def test_jumandic_entries_with_invalid_utf8_are_handled():
    tokenizer = train_small_tokenizer(["それでしてね、まあ、そうでして"] * 2, dictionary="jumandic")
    assert "".join(get_token_texts(tokenizer, "出る所でしてね")).endswith("でしてね")
