import pytest
from hypothesis import given
from hypothesis import strategies as st

from clozekit.text.word_spans import find_words, join_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I can't  pay (twice)!", ["I", "can't", "pay", "(", "twice", ")!"]),
        ("an\u0303o 👩\u200d🔬 👍🏽", ["an\u0303o", "👩\u200d🔬", "👍🏽"]),
        ("हिन्दी भाषा مَرْحَبًا", ["हिन्दी", "भाषा", "مَرْحَبًا"]),
        ("한국어 문장", ["한국어", "문장"]),
        ("東京でiPhone。ｶﾞ", ["東", "京", "で", "iPhone", "。", "ｶﾞ"]),
        ("ที่นี่", ["ที่", "นี่"]),
        ("a" * 150, ["a" * 100, "a" * 50]),
        (" \n", []),
    ],
)
def test_token_starts_split_only_unspaced_scripts_and_never_detach_a_mark(text, expected):
    assert [text[start:end] for start, end, _ in find_words(text, range(len(text) + 1))] == expected


def test_words_end_at_tokens_and_boundaries():
    text = "東京大学 비틀즈가"
    assert [text[start:end] for start, end, _ in find_words(text, [0, 2], [8])] == ["東京", "大学", "비틀즈", "가"]


@given(st.text(), st.sets(st.integers(0, 20)))
def test_words_cover_everything_but_whitespace(text, token_starts):
    words = find_words(text, token_starts)
    assert "".join(text[start:end] for start, end, _ in words) == "".join(text.split())
    assert join_words(text, words) == text.strip()


@pytest.mark.parametrize(
    ("text", "expected"), [("a b c\n d", "a c\n d"), ("top-up", "top up"), ("東京都", "東都"), ("東 x 都", "東 都")]
)
def test_deleting_a_word_neither_merges_its_neighbors_nor_adds_spaces(text, expected):
    first, _, *others = find_words(text, range(len(text)))
    assert join_words(text, [first, *others]) == expected
