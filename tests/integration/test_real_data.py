"""The readers and the tokenizer on the public datasets."""

import unicodedata

import numpy as np
import pytest

import clozekit
from clozekit.data.columns import ColumnSelection
from clozekit.data.corpus import TextCorpus
from clozekit.data.reader import load_records
from clozekit.tasks.classify import ClassificationTask
from clozekit.tokens.serialization import load_tokenizer

JSICK_COLUMNS = {"text": "sentence_A_Ja", "text2": "sentence_B_Ja", "label": "entailment_label_Ja"}


@pytest.mark.parametrize(
    ("path", "columns", "row_count", "class_count", "is_pair"),
    [
        *((f"{language}/sib200/train.tsv", {}, 701, 7, False) for language in ("ja", "ko", "es", "en")),
        ("ko/nsmc/train.tsv.gz", {}, 50_000, 2, False),
        ("en/banking77/train.csv", {}, 10_003, 77, False),
        ("ko/kornli/xnli.dev.ko.tsv", {}, 2490, 3, True),
        ("ko/klue-nli/split/train.json", {}, 2400, 3, True),
        ("ja/jnli/valid-v1.3.json", {}, 2434, 3, True),
        ("ja/jsick/train.tsv", JSICK_COLUMNS, 5000, 3, True),
        ("es/inferes/inferes_train.csv", {}, 6444, 3, True),
    ],
)
def test_reader_returns_all_rows_and_classes(data_directory, path, columns, row_count, class_count, is_pair):
    records = load_records(
        ClassificationTask.record_schema, data_directory / path, "utf-8", ColumnSelection(columns)
    ).rows
    assert len(records) == row_count
    assert len({record.label for record in records}) == class_count
    assert (records[0].text2 is not None) == is_pair


def test_quoted_tsv_matches_pandas(data_directory):
    path = data_directory / "en/sib200/train.tsv"
    expected = pytest.importorskip("pandas").read_csv(path, sep="\t")["text"].tolist()
    assert [
        record.text for record in load_records(ClassificationTask.record_schema, path, "utf-8", ColumnSelection()).rows
    ] == expected


def test_cp949_corpus_equals_utf8_original(data_directory):
    utf8_lines, cp949_lines = (
        list(TextCorpus([data_directory / f"ko/cp949-sample/unsu-joeun-nal.{encoding}.txt"], encoding))
        for encoding in ("utf8", "cp949")
    )
    assert len(utf8_lines) > 50
    assert cp949_lines == utf8_lines


@pytest.mark.parametrize("corpus_name", ["ja/raw-aozora", "ko/raw-petitions", "es/raw-eltec"])
def test_tokenizer_round_trips_its_training_corpus(data_directory, corpus_name, tmp_path):
    corpus_directory = data_directory / corpus_name
    clozekit.tokenizer(corpus_directory, out=tmp_path / "tokenizer", limit=20)
    result = clozekit.prepare(corpus_directory, tokenizer=tmp_path / "tokenizer", out=tmp_path / "out", limit=20)
    assert (result["documents"], result["unknown_tokens"]) == (20, 0)
    tokenizer = load_tokenizer(tmp_path / "out")
    decoded = tokenizer.subword_model.decode(np.fromfile(tmp_path / "out/ids.bin", "<u2").tolist())
    text = " ".join(line.text for line in TextCorpus.from_patterns([corpus_directory], "utf-8", 20))
    expected = unicodedata.normalize("NFKC" if corpus_name.startswith("ja/") else "NFC", text)
    assert "".join(decoded.split()) == "".join(expected.split())
