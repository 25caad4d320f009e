"""Written pairs round-trip through the reader, and contain no spreadsheet formulas."""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.mining_samples import generate_sentences, mine_rows

from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.classes import CLASSIFICATION_SCHEMA
from clozekit.data.reader import load_records
from clozekit.errors import ClozekitError
from clozekit.mining.pair_writer import validate_pairs_writable, write_pairs
from clozekit.schemas.records import Record

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv"]
CELLS = st.text("ab \t\n\r\",;|'\\=-é東\u2028\x85\ufeff", min_size=1, max_size=8).filter(str.strip)


def is_writable(record, output_path):
    with suppress(ClozekitError):
        validate_pairs_writable([record], output_path)
        return True
    return False


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(st.lists(st.tuples(CELLS, CELLS, st.sampled_from(["4.20", "-2", "NA", 'a "b"'])), max_size=4))
def test_written_pairs_read_back_unchanged(tmp_path, suffix, pairs):
    output_path = tmp_path / "new" / f"pairs{suffix}"
    records = [Record(*pair) for pair in [("text", "text2", "1"), ("007", " x", "a"), *pairs]]  # NA is then a class
    records = [record for record in records if is_writable(record, output_path)]
    rows = mine_rows(records)
    write_pairs(rows, output_path)
    loaded_records = load_records(CLASSIFICATION_SCHEMA, output_path, "utf-8", ColumnSelection()).rows
    assert [record[:3] for record in loaded_records] == [(row["text"], row["text2"], row["label"]) for row in rows]
    assert list(output_path.parent.iterdir()) == [output_path]


@pytest.mark.parametrize(
    ("labels", "header"),
    [
        ([None] * 4, "text text2 overlap cosine"),
        ("aabb", "text text2 label overlap cosine text_class text2_class"),
    ],
)
def test_empty_columns_are_omitted(tmp_path, labels, header):
    output_path = tmp_path / "pairs.CSV"
    write_pairs(
        mine_rows([Record(text, label=label) for text, label in zip(generate_sentences(4), labels, strict=True)]),
        output_path,
    )
    assert output_path.read_text().replace('"', "").splitlines()[0].split(",") == header.split()
    loaded_records = load_records(
        CLASSIFICATION_SCHEMA, output_path, "utf-8", ColumnSelection(labelled="label" in header)
    ).rows
    assert {record.label for record in loaded_records} == ({"0", "1"} if "label" in header else {None})


@pytest.mark.parametrize("cell", ["=1+1", "+A1", "- Hola", "@ana hi", "\t=A1", "＝A1", "-1+A1", "a\r\nb"])
def test_formulas_are_rejected_for_delimited_output_but_not_for_json(tmp_path, cell):
    safe_records = [Record("a = b", "-3.5", "-1"), Record("x", "y", "+")]
    unsafe_records = [Record(cell, "b", location="line 3"), Record("a", cell), Record("a", "b", cell)]
    validate_pairs_writable(safe_records + unsafe_records, tmp_path / "out.jsonl")
    validate_pairs_writable(safe_records, tmp_path / "out.csv")
    with pytest.raises(ClozekitError, match=r"3 of 5 rows, first at line 3.*\.jsonl"):
        validate_pairs_writable(safe_records + unsafe_records, tmp_path / "out.tsv")


def test_failed_write_preserves_existing_file(tmp_path):
    output_path = tmp_path / "pairs.jsonl"
    output_path.write_text("previous")
    with pytest.raises(TypeError):
        write_pairs([{"text": "a"}, {"text": object()}], output_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]
