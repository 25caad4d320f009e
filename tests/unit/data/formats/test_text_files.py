"""Tables and fastText data in .txt files."""

import pytest
from support.data_readers import SCHEMAS, read_input_rows, read_records, read_source

from clozekit import ClozekitError
from clozekit.data.columns import ColumnSelection
from clozekit.data.input_rows import InputRowReader

COLUMN_NUMBERS = {"text": "1", "label": "2"}


@pytest.mark.parametrize(
    ("header", "template", "explicit"),
    [
        ("text,label\n", "{},{}\n", {}),
        ("text, label\n", "{}, {}\n", {}),
        ("My reviews\n\ntext;label\n", "{};{}\n", {}),
        ("frase|tipo\n", "{}|{}\n", {"text": "frase", "label": "tipo"}),
        ("", "{}\t{}\n", COLUMN_NUMBERS),
        ("", "{},{}\n", COLUMN_NUMBERS),
        ("", '{{"text": "{}", "label": "{}"}}\n', {}),
        ("", "__label__{1} {0}\n", {}),
        ("", "__label__{1}\t{0}\r\n", {}),
        ("", "{} __label__{}\n\n", {}),
    ],
)
def test_training_and_prediction_read_the_same_rows(write_file, header, template, explicit):
    rows = [(f"good film {index}", "ab"[index % 2]) for index in range(6)]
    path = write_file("a.txt", header + "".join(template.format(*row) for row in rows))
    records, columns = read_source("classify", path, explicit)
    assert [(record.text, record.label) for record in records] == rows
    (block,) = InputRowReader(SCHEMAS["classify"], ColumnSelection(saved=columns, labelled=False)).iter_blocks(path)
    assert [input_row.record.text for input_row in block] == [text for text, _ in rows]


def test_tsv_with_unknown_columns_requires_a_text_column(write_file):
    with pytest.raises(ClozekitError, match="--text"):
        read_input_rows("classify", write_file("a.txt", "good film\tpos\nbad film\tneg\n"))


@pytest.mark.parametrize(
    "lines",
    [
        ["Comment, please", "Yes, sure"],
        ["\tone", "\ttwo"],
        ["a\tb", "c", "d"],
        ["1,000 euros", "2,000 euros"],
        ['"Open, quote', "the __label__x prefix"],
    ],
)
def test_prose_with_delimiters_is_plain_text(write_file, lines):
    assert [row.record.text for row in read_input_rows("classify", write_file("a.txt", "\n".join(lines)))] == lines


def test_several_fasttext_labels_are_multi_label(write_file):
    path = write_file("cooking.train", "__label__a __label__b one, two\n__label__a three\n")
    assert [(row.text, row.labels) for row in read_records("classify", path)] == [
        ("one, two", ("a", "b")),
        ("three", ("a",)),
    ]


def test_fasttext_is_detected_without_a_label_in_the_first_line(write_file):
    path = write_file("a.train", "a\nb __label__x c\n__label__y d\n__label__x e\n")
    assert [(record.text, record.label) for record in read_records("classify", path)] == [
        ("b c", "x"),
        ("d", "y"),
        ("e", "x"),
    ]
