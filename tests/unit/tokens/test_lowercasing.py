"""Lowercasing that depends on the language and on a letter's context."""

import unicodedata

import pytest
import transformers
from support.tokenizer_builders import encode_text, run_tokenizer_command, train_small_tokenizer

import clozekit

TURKISH_TEXTS = ["İstanbul kırları ılık ve sıcaktı", "kır kir istanbul ışık"] * 3


@pytest.mark.parametrize("algorithm", ["wordpiece", "byte-bpe"])
@pytest.mark.parametrize(
    ("texts", "text", "expected"),
    [
        (TURKISH_TEXTS, "KIR KİR İstanbul", "kır kir istanbul"),
        (TURKISH_TEXTS, unicodedata.normalize("NFD", "KİR IŞIK"), "kir ışık"),
        (["KIR İSTANBUL"] * 3, "KIR", "kır"),
        (["I think it is in İstanbul, Işık said in his interview"] * 3, "I İstanbul", "i istanbul"),
        (["ΟΔΟΣ ΣΟΛΩΝΟΣ"] * 3, "ΟΔΟΣ ΣΟΛΩΝΟΣ", "οδος σολωνος"),
    ],
    ids=["turkish", "turkish-nfd", "turkish-capitals", "english", "greek"],
)
def test_lowercasing_follows_the_language_of_the_corpus(algorithm, texts, text, expected):
    tokenizer = train_small_tokenizer(texts, algorithm=algorithm, lowercase=True)
    ids = encode_text(tokenizer, text)
    assert "".join(map(tokenizer.decode_token, ids)).strip() == expected
    assert [text[token.start : token.end] for token in tokenizer.tokenize(text)][-1] in text.split()[-1]


def test_turkish_lowercasing_runs_in_transformers(tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(
        run_tokenizer_command(tmp_path, TURKISH_TEXTS, lowercase=True)
    )
    assert reference.tokenize("KIR İstanbul") == ["kır", "istanbul"]


@pytest.mark.parametrize("trains_lowercase", [False, True])
def test_lowercase_override_follows_a_turkish_vocabulary(trains_lowercase, tmp_path):
    directory = run_tokenizer_command(tmp_path, TURKISH_TEXTS, lowercase=trains_lowercase)
    assert clozekit.load_tokenizer(directory, lowercase=True).normalize_text("KIRİ") == "kıri"
    assert clozekit.load_tokenizer(directory, lowercase=False).normalize_text("KIRİ") == "KIRİ"
