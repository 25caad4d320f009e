import gzip
import json

import pandas
import pytest

from clozekit import ClozekitError
from clozekit.data.corpus import MAX_PASSAGE_LENGTH, TextCorpus


def read_documents(path):
    documents = []
    for passage in TextCorpus.from_patterns([path], "utf-8"):
        if passage.starts_document:
            documents.append([])
        documents[-1].append(passage.text)
    return documents


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\nb\n\nc\n", [["a", "b"], ["c"]]),
        ("a\nb\nc", [["a"], ["b"], ["c"]]),
        ("\n\na\nb\n\n\n", [["a"], ["b"]]),
        ("\ufeffa\r\nb\r\n \t\r\n\r\nc\r\n", [["a", "b"], ["c"]]),
        ("a\u2028b\nc\n", [["a\u2028b"], ["c"]]),
        ("東京\0大阪\n\x01\nc\n\nd", [["東京 大阪", "c"], ["d"]]),
    ],
)
def test_document_boundaries(tmp_path, text, expected):
    (tmp_path / "a.txt").write_bytes(text.encode())
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode()))
    assert read_documents(tmp_path / "a.txt") == read_documents(tmp_path / "a.txt.gz") == expected


@pytest.mark.parametrize("phrase", ["piña gol ", "東京大学。", "x1"])
def test_long_line_is_split_into_passages_losslessly(tmp_path, phrase):
    line = (phrase * 40_000).strip()
    (tmp_path / "a.txt").write_text(line, encoding="utf-8")
    (passages,) = read_documents(tmp_path / "a.txt")
    assert "".join(passages) == line
    assert max(map(len, passages)) <= MAX_PASSAGE_LENGTH


def test_terminal_escape_sequences_are_removed(write_file):
    content = "\033[32mAna\033[0m \033[1;38;5;9mva\033(B\033[m\n\033]8;;http://a\033\\Lima\033]8;;\a\033[K\n\033[0m"
    assert read_documents(write_file("a.txt", content)) == [["Ana va"], ["Lima"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet", "a.csv", "a.tsv"])
@pytest.mark.parametrize("column", ["text", "content"])
def test_each_row_is_a_document(tmp_path, write_file, name, column):
    frame, path = pandas.DataFrame({"id": range(4), column: ["a\r\n\nb", None, "\nc", "d"]}), tmp_path / name
    if name == "a.parquet":
        frame.to_parquet(path)
    elif name in ("a.csv", "a.tsv"):
        frame.to_csv(path, sep="," if name == "a.csv" else "\t")
    else:
        frame.to_json(path, orient="records", lines=name == "a.jsonl")
    write_file("LICENSE", "MIT")
    assert read_documents(path) == read_documents(tmp_path) == [["a", "b"], ["c"], ["d"]]


def test_rows_need_a_text_column_or_a_pair(write_file):
    path = write_file("a.jsonl", json.dumps({"sentence1": "a\tb", "sentence2": "c"}))
    assert [passage.text for passage in TextCorpus([path], has_pairs=True)] == ["a b", "c"]
    with pytest.raises(ClozekitError, match=r"line 1: .*'text'.*'sentence1'"):
        read_documents(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'sentence1,sentence2\n"a, b",c\n'),
        ("a.tsv", "id\tsentence1\tsentence2\tlabel\n1\ta, b\tc\t0\n"),
        ("a.tsv", "sentence1\tsentence2\na, b\tc\n"),
        ("a.tsv", "a, b\tc\n"),
    ],
)
def test_delimited_pairs_are_read_with_pairs_option(write_file, name, content):
    path = write_file(name, content)
    assert [passage.text for passage in TextCorpus([path], has_pairs=True)] == ["a, b", "c"]
    with pytest.raises(ClozekitError, match="pass --pairs"):
        read_documents(path)


def test_tables_beside_text_files_are_not_part_of_the_corpus(write_file, tmp_path):
    write_file("a.txt", "a\n")
    write_file("sources.csv", "text\nb\n")
    assert read_documents(tmp_path) == [["a"]]


def test_zstandard_files_are_decompressed(write_file):
    zstd = pytest.importorskip("compression.zstd")
    for name, content in (("a.txt.zst", b"a\nb\n"), ("a.jsonl.zst", b'{"text": "a"}\n{"text": "b"}\n')):
        assert read_documents(write_file(name, zstd.compress(content))) == [["a"], ["b"]]
        for invalid_content in (content, zstd.compress(content)[:-3]):
            with pytest.raises(ClozekitError, match="cannot be read"):
                read_documents(write_file(name, invalid_content))
