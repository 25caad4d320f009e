"""Table formats, column selection and source paths."""

import bz2
import csv
import gzip
import io
import json
import lzma
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.data_readers import SCHEMAS, read_records, read_source

from clozekit import ClozekitError
from clozekit.data.column_schemas import ColumnSchema
from clozekit.data.columns import ColumnSelection
from clozekit.data.input_rows import InputRowReader
from clozekit.data.parsers.base import RecordSchema, parse_tables
from clozekit.data.reader import load_records
from clozekit.schemas.records import Record

EXPECTED_ROWS = [("hola, amigo", "pos"), ("año; malo", "neg"), ("ガラス", "pos")]


@pytest.fixture
def read_table(write_file):
    """Return a function that returns the texts and label of each row in `content`."""

    def read_table(content, name="a.csv", encoding="utf-8", **explicit):
        records = read_records("classify", write_file(name, content), explicit, encoding=encoding)
        return [tuple(value for value in record[:3] if value is not None) for record in records]

    return read_table


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"hola, amigo",pos\naño; malo,neg\nガラス,pos\n'),
        ("a.csv", '\ufeff Text ,LABEL\r\n"hola, amigo", pos \r\n\r\n,\r\naño; malo,neg\r\nガラス,pos'),
        ("a.csv", 'text;label\nhola, amigo;pos\n"año; malo";neg\nガラス;pos\n'),
        ("a.csv", 'My reviews\n\ntext,label\n"hola, amigo",pos\naño; malo,neg\nガラス,pos\n'),
        ("a.csv", 'My reviews;;\n;;\nid;text;label\n1;hola, amigo;pos\n2;"año; malo";neg\n3;ガラス;pos\n'),
        ("a.csv", 'sep=;\ntext;label;;\nhola, amigo;pos;;\n"año; malo";neg\nガラス;pos;;\n'),
        ("a.csv", 'Reviews, March\n\ntext,label\n"hola, amigo",pos\naño; malo,neg\nガラス,pos\n'),
        ("a.csv", 'text,label#"hola, amigo",pos#año; malo,neg#ガラス,pos#'.replace("#", "," * 16_382 + "\r\n")),
        ("a.csv.bz2", bz2.compress('text,label\r"hola, amigo",pos\raño; malo,neg\rガラス,pos'.encode())),
        ("a.csv.xz", lzma.compress("\ufefftext|label\nhola, amigo|pos\naño; malo|neg\nガラス|pos".encode())),
        ("a.txt", "category\tsentence\npos\thola, amigo\nneg\taño; malo\npos\tガラス\n"),
        ("a.tsv.gz", gzip.compress("text\tlabel\nhola, amigo\tpos\naño; malo\tneg\nガラス\tpos\n".encode(), mtime=0)),
        ("a.json", "\n".join(json.dumps({"text": text, "label": label}) for text, label in EXPECTED_ROWS)),
        ("a.json", json.dumps([{"text": text, "label": label} for text, label in EXPECTED_ROWS], indent=1)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_table_dialects_yield_equal_rows(read_table, name, content):
    assert read_table(content, name) == EXPECTED_ROWS


CELLS = st.text(st.sampled_from('ab ,;"\t\n|あ\u2028\x85'), min_size=1).filter(lambda text: text == text.strip(" "))


@given(texts=st.lists(CELLS, max_size=6), delimiter=st.sampled_from(",;\t"), quote_all=st.booleans())
def test_csv_writer_output_round_trips(tmp_path_factory, texts, delimiter, quote_all):
    # A cell with a tab and a newline can make every line a complete row, and then quotes are read as text.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    rows = [(text, "x") for text in [*texts, "last"]]
    content = io.StringIO()
    csv.writer(content, delimiter=delimiter, quoting=int(quote_all)).writerows([("text", "label"), *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(content.getvalue().encode())
    assert [(record.text, record.label) for record in read_records("classify", path)] == rows


def test_unmatched_quotes_in_tsv_are_text(read_table):
    rows = [('"uno', "a"), ("dos", "b"), ('tres"', "a"), ('"cuatro"', "b")]
    assert read_table("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows), "a.tsv") == rows


def test_many_leading_blank_lines_are_skipped(read_table):
    assert read_table("\n" * 1500 + "text,label\na,b\n") == [("a", "b")]


def test_cell_values_are_not_type_converted(read_table, write_file):
    values = ["NA", "null", "None", "007", "2020-01-02", "1.0"]
    content = "text,label\n" + "".join(f"{value},{value}\n" for value in values)
    assert read_table(content) == [(value, value) for value in values]
    path = write_file("qa.csv", "context,question,answer\n" + "".join(f"is {value},q,{value}\n" for value in values))
    assert [(record.answers, record.answer_spans) for record in read_records("qa", path)] == [
        ((value,), ((3, 3 + len(value), ""),)) for value in values
    ]
    content = '{"text": "a\u2028b\x85", "label": 1}\n{"text": "", "label": 1.0}\n{"text": 7, "label": true}'
    assert read_table(content, "a.jsonl") == [("a\u2028b\x85", "1"), ("", "1"), ("7", "true")]


@pytest.mark.parametrize(("encoding", "text"), [("cp932", "ガラス"), ("cp949", "한국"), ("cp1252", "año")])
def test_non_utf8_encoding_must_be_explicit(read_table, encoding, text):
    content = f"text,label\nok,a\n{text},b\n".encode(encoding)
    assert read_table(content, encoding=encoding)[1] == (text, "b")
    with pytest.raises(ClozekitError, match=r"a\.csv, line 3: .*--encoding"):
        read_table(content)


def test_columns_are_selected_by_name_dotted_path_or_number(read_table):
    assert read_table("Premise,Hypothesis,Label\na,b,c\n") == [("a", "b", "c")]
    assert read_table("Premise,Hypothesis,Label\na,b,c\n", text="premise") == [("a", "c")]
    nested_row = '{"q": {"body": "a"}, "labels": {"label": 2}}'
    assert read_table(nested_row, "a.json", text="q.body", label="labels.label") == [("a", "2")]
    assert read_table("a\tx\nb\ty\nc\tx\n", "a.tsv", text="1", label="2") == [("a", "x"), ("b", "y"), ("c", "x")]
    assert read_table("frase\ttipo\nb\ty\nc\ty\n", "a.tsv", text="1", label="2") == [("b", "y"), ("c", "y")]
    assert read_table("frase\ttipo\nb\ty\n", "a.tsv", text="frase", label="2") == [("b", "y")]


@pytest.mark.parametrize(
    ("name", "content", "explicit", "message"),
    [
        ("a.csv", "", {}, "is empty"),
        ("a.csv", "text,label\n", {}, "is empty"),
        ("a.csv", "text,label\nok,pos\nhola, amigo,pos\n", {}, "line 3: 3 cells where the header has 2"),
        ("a.csv", 'text,label\n"two\nlines",pos\nalone\n', {}, "line 4: 1 cell"),
        ("a.csv", 'text,label\nok,pos\n"open,pos\nmore,neg\n', {}, "line 3: invalid quoting"),
        ("a.csv", "text,label\nok,\n", {}, "line 2: the label"),
        ("a.csv", "text,label\n,a\n ,b\n", {}, "empty in every row"),
        ("a.csv", "text,label,note\nok,a,\nhola, amigo,a,\n", {}, "line 3: 4 cells"),
        ("a.csv", "text,label\na,b\ntext,label\nc,d\n", {}, "line 3: the header is repeated"),
        ("a.csv", "text,label\na,b\n".encode("utf-16-le"), {}, "utf-16"),
        ("a.csv", "foo,bar\na,b\n", {}, "--text.*'foo', 'bar'"),
        ("a.csv", "text,review,label\na,b,c\n", {}, "any of 'text', 'review'"),
        ("a.csv", "text,label,category\na,b,c\n", {}, "any of 'label', 'category'"),
        ("a.csv", "text,label,label\na,b,c\n", {"label": "label"}, "any of"),
        ("a.csv", "text,label\na,b\n", {"label": "lable"}, "Did you mean 'label'"),
        ("a.csv", "text,label\na,b\n", {"label": "0"}, "from 1 to 2"),
        ("a.csv", "text,label\na,b\n", {"text": "label", "label": "label"}, "twice"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "a"', {}, "line 2: not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "a"}', {}, "line 2: the label is empty"),
        ("a.jsonl", '{"text": "a", "label": [[1], 2]}', {}, "is a list"),
        ("a.jsonl", '{"text": "\\ud800", "label": 1}', {}, "line 1: .*surrogate"),
        ("a.csv.gz", "text,label\na,b\n", {}, "cannot be read"),
        ("a.csv", gzip.compress(b"text,label\na,b\n", mtime=0), {}, "not text, but a compressed file"),
        ("a.csv", "Details,More\ntext,label\na,b\n", {}, "line 2 looks like the header, but line 1"),
        ("a.csv", "a,x\nb,y\n\ntext,label\nc,x\n", {"text": "1", "label": "2"}, "line 4 looks like the header"),
        ("a.xlsx", "PK", {}, "cannot be read as a workbook"),
        ("a.zip", "PK", {}, "is compressed"),
        ("a.parquet.gz", "PAR1", {}, "is compressed"),
    ],
)
def test_invalid_table_error_has_location_and_cause(read_table, name, content, explicit, message):
    with pytest.raises(ClozekitError, match=message) as error_info:
        read_table(content, name, **explicit)
    assert name in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\nhi\n""\nNo; comment\n', ["hi", "", "No; comment"]),
        ("a.txt", "text\tlabel\nhi\ta\n", ["hi"]),
        ("a.txt", "\ufeffa\u2028b\x85c\r\nd", ["a\u2028b\x85c", "d"]),
        ("a.txt", "text\n\nhi, you\n", ["text", "", "hi, you"]),
    ],
)
def test_unlabelled_input_keeps_every_row(write_file, name, content, texts):
    assert [record.text for record in read_records("classify", write_file(name, content), labelled=False)] == texts


def test_columns_selected_by_number_are_saved_by_name_or_position(write_file):
    def read_csv(content, explicit=None, **options):
        records, columns = read_source("classify", write_file("a.csv", content), explicit, **options)
        return [record.text for record in records], columns

    column_numbers = {"text": "1", "label": "2"}
    _, saved_names = read_csv("Phrase,Topic\na,x\nb,x\n", column_numbers)
    assert read_csv("id,Phrase\n7,c\n", saved=saved_names, labelled=False)[0] == ["c"]
    texts, saved_positions = read_csv("a,comment\nb,x\nc,comment\n", column_numbers)
    assert texts == ["a", "b", "c"]
    assert read_csv("d,x\n", saved=saved_positions)[0] == ["d"]
    with pytest.raises(ClozekitError, match="--text"):
        read_csv("7,d,x\n", saved=saved_positions)


def test_split_column_assigns_splits(write_file):
    content = "text,label,part\na,x,train\nb,x,Trial\nc,x,validation\nd,x,test\n"
    records, columns = read_source("classify", write_file("a.csv", content), {"split": "part"})
    assert [record.split for record in records] == ["train", "dev", "dev", "test"]
    assert columns == {"text": "text", "label": "label", "split": "part"}
    with pytest.raises(ClozekitError, match="line 6: 'part' is 'other'"):
        read_source("classify", write_file("a.csv", content + "e,x,other"), {"split": "part"})


def test_directories_and_globs_yield_each_file_once(tmp_path, write_file):
    for name in ("b.csv", "a.csv", ".hidden.csv"):
        write_file(name, f"text,label\n{name},x\n")
    for source in (tmp_path, str(tmp_path / "*.csv"), [tmp_path / "a.csv", tmp_path]):
        assert [record.text for record in read_records("classify", source)] == ["a.csv", "b.csv"]


@pytest.mark.parametrize(
    ("name", "message"), [("a " * 300, "no such file"), ("~$a.xlsx", "no such file"), ("data\train.csv", "with /")]
)
def test_invalid_path_is_rejected(name, message):
    with pytest.raises(ClozekitError, match=message):
        read_records("classify", name)


def test_custom_schema_is_used_for_training_and_prediction(write_file):
    def parse_row(row, columns):
        return Record(row[1][columns["text"]].upper())

    schema = RecordSchema(ColumnSchema({"text": ("query",)}), partial(parse_tables, parse_row=parse_row))
    path = write_file("a.tsv", "id\tquery\n1\ta\n")
    assert load_records(schema, path, "utf-8", ColumnSelection()) == ([Record("A")], {"text": "query"})
    ((input_row,),) = InputRowReader(schema, ColumnSelection(labelled=False)).iter_blocks(path)
    assert (input_row.id, input_row.record) == ({"id": "1"}, Record("A"))


SCHEMA_NAMES = st.sampled_from(list(SCHEMAS))
KEYS = st.sampled_from(
    [
        *("text", "text2", "label", "tokens", "tags", "spans", "subject", "object", "start", "end", "span"),
        *("question", "context", "answers", "answer_start", "data", "paragraphs", "qas", "documents", "timestamp"),
        *("choices", "negative", "title"),
    ]
)
SCALARS = (
    st.none() | st.integers(-1, 3) | st.floats() | st.sampled_from(["", " ", "a b", "O", "B-X", "[", "[1]", "\ud800"])
)
VALUES = st.recursive(SCALARS, lambda child: st.lists(child, max_size=3) | st.dictionaries(KEYS, child), max_leaves=5)
VALID_ROWS = {
    "classify": {"text": "a b", "label": "x"},
    "similarity": {"text": "a b", "text2": "c", "label": 1},
    "texts": {"text": "a b"},
    "tag": {"text": "a b", "tags": ["O", "B-X"]},
    "relation": {"text": "a b", "subject": "a", "object": "b", "label": "x"},
    "qa": {"context": "a b", "question": "c", "answers": "b"},
    "multiple-choice": {"question": "a", "choices": ["a b", "O"], "label": 1},
    **{name: {"question": "a", "context": "b"} for name in ("retrieve", "queries")},
}


@settings(max_examples=200)
@given(SCHEMA_NAMES, st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=2), st.booleans())
def test_arbitrary_rows_raise_only_clozekit_errors(schema_name, overrides, labelled):
    with suppress(ClozekitError):
        read_records(schema_name, [VALID_ROWS[schema_name] | override for override in overrides], labelled=labelled)


TOKENS = ["\n", "\n", "\t", " ", "#", "1", "1-2", "1.1", "O", "B-X", '"', "text", "tag", "-DOCSTART-", "<e1>", "[", ","]


@settings(max_examples=200)
@given(SCHEMA_NAMES, st.lists(st.sampled_from(TOKENS)), st.sampled_from(["txt", "conll", "tsv", "json"]), st.booleans())
def test_arbitrary_files_raise_only_clozekit_errors(tmp_path_factory, schema_name, tokens, suffix, labelled):
    path = tmp_path_factory.getbasetemp() / f"arbitrary.{suffix}"
    path.write_text("".join(tokens))
    with suppress(ClozekitError):
        read_records(schema_name, path, labelled=labelled)
