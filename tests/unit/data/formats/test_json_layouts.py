import json

import numpy as np
import pandas
import pytest
from support.data_readers import get_span_texts, read_input_rows, read_records

from clozekit import ClozekitError

ROWS = [{"text": f"text {index}", "label": "ab"[index % 2]} for index in range(12)]
FRAME = pandas.DataFrame(ROWS)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "document",
    [
        *(json.loads(FRAME.to_json(orient=orient)) for orient in ("columns", "index", "split", "table")),
        FRAME.to_dict("list"),
        {"version": 1, "data": ROWS},
        {"rows": ROWS},
    ],
)
def test_table_layouts_yield_equal_rows(write_file, document, indent):
    for source in (write_file("a.json", json.dumps(document, indent=indent)), document):
        assert [{"text": row.text, "label": row.label} for row in read_records("classify", source)] == ROWS
        assert [row.record.text for row in read_input_rows("classify", source)] == list(FRAME.text)


def test_split_names_assign_splits():
    records = read_records("classify", {"train": ROWS[:2], "validation": ROWS[2:3]})
    assert [record.split for record in records] == ["train", "train", "dev"]


def test_single_row_is_not_a_table(write_file):
    path = write_file("a.json", '{"tokens": ["Ana", "va"], "tags": ["B-PER", "O"]}')
    assert [record.text for record in read_records("tag", path)] == ["Ana va"]
    path = write_file("a.json", '{"text": {"en": "a", "es": "b"}, "label": {"en": "x", "es": "y"}}')
    assert len(read_records("classify", path, {"text": "text.en", "label": "label.en"})) == 1


def test_list_of_two_texts_is_a_pair(write_file):
    pairs = [["a", "b"], ["c", "d"]]
    paths = write_file("a.json", json.dumps(pairs)), write_file("a.jsonl", "\n".join(map(json.dumps, pairs)))
    for source in (pairs, np.array(pairs), *paths):
        assert [list(row.record[:2]) for row in read_input_rows("similarity", source)] == pairs


@pytest.mark.parametrize("separator", ["", "\n"])
def test_trailing_comma_has_a_specific_remedy(write_file, separator):
    path = write_file("a.json", separator.join(["{", '"data": [', '{"paragraphs": []},', "]}"]))
    with pytest.raises(ClozekitError, match=r"\)\. Remove the trailing comma\.$"):
        read_records("qa", path)


TOKENS = ["Ana", "Ruiz", "-LRB-", "Lima", "-RRB-", "."]
TACRED_ROW = {"token": TOKENS, "subj_start": 0, "subj_end": 1, "obj_start": 3, "obj_end": 3, "relation": "P1"}
DOCCANO_ENTITIES = [{"id": 4, "start_offset": 0, "end_offset": 8}, {"id": 5, "start_offset": 10, "end_offset": 14}]


@pytest.mark.parametrize(
    "document",
    [
        [TACRED_ROW],
        {"P1": [{"tokens": TOKENS, "h": ["ana ruiz", "Q1", [[0, 1]]], "t": ["lima", "Q2", [[3], [5]]]}]},
        {"token": TOKENS, "h": {"name": "ana ruiz", "pos": [0, 2]}, "t": {"pos": [3, 4]}, "relation": "P1"},
        {"tokens": TOKENS, "head": {"indices": [[0, 1]]}, "tail": {"indices": [[3]]}, "relation": "P1"},
        {"text": "Ana Ruiz (Lima).", "h": {"pos": [0, 8]}, "t": {"pos": [10, 14]}, "relation": "P1"},
        {
            "text": "Ana Ruiz (Lima).",
            "entities": DOCCANO_ENTITIES,
            "relations": [{"id": 1, "from_id": 4, "to_id": 5, "type": "P1"}],
        },
    ],
    ids=["TACRED", "FewRel", "OpenNRE words", "FewRel on the Hub", "OpenNRE text", "doccano"],
)
def test_relation_layouts_yield_equal_records(write_file, document):
    path = write_file("a.json", json.dumps(document))
    (record,), (input_row,) = read_records("relation", path), read_input_rows("relation", path)
    assert (record.text, record.label) == ("Ana Ruiz (Lima).", "P1")
    assert get_span_texts(record, "arguments") == [("Ana Ruiz", ""), ("Lima", "")]
    assert input_row.record.arguments == record.arguments


def test_tacred_types_are_read_and_indices_are_validated():
    (record,) = read_records("relation", [TACRED_ROW | {"subj_type": "PERSON", "obj_type": "CITY"}])
    assert [span.label for span in record.arguments] == ["PERSON", "CITY"]
    with pytest.raises(ClozekitError, match=r"row 1 .*words 3 to 6"):
        read_records("relation", [TACRED_ROW | {"obj_end": 6, "subj_end": 0}])


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([TACRED_ROW | {"subj_end": 2, "obj_end": 4}] * 20, ["Ana Ruiz", "Lima"]),
        ([TACRED_ROW | {"subj_end": 2, "obj_end": 4, "stanford_head": [1, -1, 3, 1, 3, 1]}], ["Ana Ruiz", "Lima"]),
        ([TACRED_ROW | {"subj_end": 2, "obj_end": 6}], ["Ana Ruiz", "Lima)."]),
        ([TACRED_ROW | {"obj_end": 4}] * 20 + [TACRED_ROW], ["Ana Ruiz", "Lima)"]),
    ],
)
def test_tacred_ends_are_exclusive_only_if_the_rows_show_it(rows, expected, tmp_path):
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv")
    for source in (rows, tmp_path / "a.csv"):
        for record in (read_records("relation", source)[0], read_input_rows("relation", source)[0].record):
            assert [text for text, _ in get_span_texts(record, "arguments")] == expected


@pytest.mark.parametrize(
    "row",
    [
        {"id": 1, "text": "Ana va", "label": [[0, 3, "PER"]], "Comments": []},
        {
            "text": "Ana va",
            "entities": [{"id": 1, "label": "PER", "start_offset": 0, "end_offset": 3}],
            "relations": [],
        },
        {"text": "Ana va", "ents": [{"start": 0, "end": 3, "label": "PER"}], "tokens": [{"start": 0, "end": 3}]},
        ["Ana va", {"entities": [[0, 3, "PER"]]}],
    ],
    ids=["doccano", "doccano with relations", "spaCy document", "spaCy training pair"],
)
def test_annotation_tool_exports_yield_entities(write_file, row):
    path = write_file("a.jsonl", f"{json.dumps(row)}\n" * 2)
    assert list(map(get_span_texts, read_records("tag", path))) == [[("Ana", "PER")]] * 2


def test_only_list_of_rows_is_the_table():
    document = {"version": 1, "authors": [{"name": "a"}], "samples": [{"text": "a", "label": "x"}]}
    assert [record.label for record in read_records("classify", document)] == ["x"]
