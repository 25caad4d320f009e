import numpy as np
import pytest
from support.data_readers import read_records

from clozekit import ClozekitError


@pytest.fixture
def read_labels(read_label_cells):
    return lambda *args, **options: [record.label or record.labels for record in read_label_cells(*args, **options)]


@pytest.mark.parametrize(
    "convert",
    [
        list,
        np.array,
        lambda bits: np.array(bits, float),
        lambda bits: np.array(bits, bool),
        lambda bits: list(np.array(bits)),
        lambda bits: list(np.array(bits, np.float32)),
        lambda bits: list(np.array(bits, bool)),
        lambda bits: list(map(str, bits)),
        lambda bits: ",".join(map(str, bits)),
        lambda bits: " ".join(map(str, bits)),
    ],
)
def test_multi_hot_notations_yield_equal_labels(read_labels, convert):
    assert read_labels(map(convert, [[1, 0, 1], [0, 1, 0], [0, 0, 0]])) == [("0", "2"), ("1",), ()]
    for options in ({}, {"multi_label": False, "model_labels": ["0", "1", "2"]}):
        assert read_labels(map(convert, [[0, 0, 1], [0, 1, 0]]), **options) == ["2", "1"]


def test_multi_hot_vectors_must_have_equal_lengths(read_labels):
    with pytest.raises(ClozekitError, match="vectors have 3 elements"):
        read_labels([[1, 0, 1], [0, 1, 1], [1, 0]])


def test_one_element_lists_are_single_labels(read_labels):
    assert read_labels([["pos"], ["neg"]]) == read_labels([["pos"], ["neg"]], multi_label=False) == ["pos", "neg"]
    assert read_labels([["pos"], ["neg"]], multi_label=True) == [("pos",), ("neg",)]
    assert read_labels([["pos"], []]) == [("pos",), ()]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,0", "0,1", "1,1"], [("0",), ("1",), ("0", "1")]),
        (["0,1", "0", "1"], [("0", "1"), ("0",), ("1",)]),
        (["tensor([1., 0., 1.])", "array([0, 1, 0], dtype=int8)"], [("0", "2"), ("1",)]),
        (["{1,0,1}", "(0 1 0)", "c(0, 0, 1)", "[true false false]"], [("0", "2"), ("1",), ("2",), ("0",)]),
        (["[1,2, 3]", "{0, 1}"], [("1", "2", "3"), ("0", "1")]),
        (["1.0,0.0,1.0", "0.0,1.0,0.0"], [("0", "2"), ("1",)]),
        ([[1, 0, 1], [-1, -1, -1], [0, 1, 0]], [("0", "2"), ("1",)]),
        ([[3, 5], [5, 1]], [("3", "5"), ("5", "1")]),
    ],
)
def test_numeric_vectors_are_multi_hot_or_class_ids(read_labels, cells, expected):
    assert read_labels(cells) == expected


@pytest.mark.parametrize("cells", [[[3, 0, 0], [1, 2, 0]], [[-1.5, 2.5], [0.5, 3.5]], [[1, -1, 1], [-1, 1, 1]]])
def test_vote_counts_and_logits_are_rejected(read_labels, cells):
    with pytest.raises(ClozekitError, match="neither a set of class IDs nor a vector of probabilities"):
        read_labels(cells)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a#b", "a", "b"], [("a", "b"), ("a",), ("b",)]),
        *(([cell, "a", "b"], [("a", "b"), ("a",), ("b",)]) for cell in ("a b", "a、b", "{a,b}")),
        (["C##Go", "C#", "Go"], [("C#", "Go"), ("C#",), ("Go",)]),
        (["C#|F#", "C#", "F#"], [("C#", "F#"), ("C#",), ("F#",)]),
        (["a, b#c", "a, b", "c"], [("a, b", "c"), ("a, b",), ("c",)]),
        (["a, b|c", "a, b", "c"], [("a, b", "c"), ("a, b",), ("c",)]),
        (["A#X|B#X", "A#X", "B#X"], [("A#X", "B#X"), ("A#X",), ("B#X",)]),
    ],
)
def test_joined_names_are_split_at_the_separator_of_the_source(read_labels, cells, expected):
    assert read_labels(cells) == expected
    assert read_labels(cells[:1], multi_label=True, model_labels=cells[1:]) == expected[:1]


@pytest.mark.parametrize(
    ("cells", "model_labels", "expected"),
    [
        (["entailment", "Neutral"], ["ENTAILMENT", "NEUTRAL"], ["ENTAILMENT", "NEUTRAL"]),
        ([["a", "b"], ["b"]], ["A", "B"], [("A", "B"), ("B",)]),
        ([1, 0], ["LABEL_0", "LABEL_1"], ["LABEL_1", "LABEL_0"]),
        (["ab", "Ab", "AB"], ["ab", "AB"], ["ab", "Ab", "AB"]),
        ([True, False], ["0", "1"], ["1", "0"]),
        (["+1", "0.000e+00", "2,0"], ["0", "1", "2"], ["1", "0", "2"]),
        (["007", "7"], ["7", "8"], ["007", "7"]),
    ],
)
def test_labels_match_the_model_if_unambiguous(read_labels, cells, model_labels, expected):
    assert read_labels(cells, model_labels=model_labels) == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["Yes", "No", "Yes, partly", "No, partly"],
        ["Agree; fully", "Agree; partly", "Disagree; fully", "Disagree; partly"],
        ["FOOD#PRICE", "FOOD#STYLE", "DRINK#PRICE", "DRINK#STYLE"],
        ["C", "C#", "#c"],
        ["Yes", "No", "Yes, but partly, sadly", "No, partly", "Yes, partly"],
        ["good", "very good", "bad", "very bad"],
        ["(1)", "(2)"],
        ["1,0", "0,0"],
        ["-100", "0", "100"],
        ["NULL", "ALTERNATIVE"],
        ["-1", "1"],
        ["-1", "0", "1"],
        ["-2", "-1", "0", "1", "2"],
        ["+", "-", "0"],
        ["0.5", "0.75", "1.0"],
        ["None", "NA", "other"],
        ["nan", "eng", "spa", "jpn", "kor", "fra", "deu", "ita", "por", "rus", "zho"],
    ],
)
def test_each_cell_is_a_class(read_labels, cells):
    assert read_labels(cells) == cells


@pytest.mark.parametrize("marker", [-1, -1.0, "−1", "-", "NULL", "\\N", "NaN", "nan", float("nan")])
@pytest.mark.parametrize("classes", [["0", "1", "2"], ["pos", "neg", "neu"]])
def test_unlabelled_rows_are_skipped(read_labels, classes, marker, caplog):
    assert read_labels([*classes, marker]) == classes
    assert "1 of 4 rows are skipped" in caplog.text


@pytest.mark.parametrize("marker", ["NA", "n/a", "None", "?", -100, -999])
def test_missing_number_is_unlabelled_beside_numeric_classes(read_labels, marker):
    assert read_labels([0, 1, marker]) == ["0", "1"]
    assert read_labels([0, 0, marker], model_labels=["0", "1"]) == ["0", "0"]


def test_abbreviated_array_is_rejected(read_labels):
    with pytest.raises(ClozekitError, match="NumPy abbreviated"):
        read_labels([str(np.eye(1001, dtype=int)[0])])


def test_source_without_labelled_rows_is_rejected(read_labels):
    with pytest.raises(ClozekitError, match=r"marks an unlabelled row.*2 of 2 rows"):
        read_labels([-1, -1])


def test_split_with_only_minus_one_is_unlabelled():
    pairs = [(0, "train"), (1, "train"), *[(-1, "test")] * 5]
    rows = [{"text": "a", "label": label, "split": split} for label, split in pairs]
    assert [record.label for record in read_records("classify", rows)] == ["0", "1"]
    with pytest.raises(ClozekitError, match="5 of 7 rows"):
        read_records("classify", rows, model_labels=["0", "1"])


def test_model_labels_determine_whether_minus_one_is_a_class(read_labels):
    assert read_labels([-1, 0, 1], model_labels=["0", "1", "2"]) == ["0", "1"]
    assert read_labels([-1, -1], model_labels=["-1", "1"]) == ["-1", "-1"]


@pytest.mark.parametrize(
    ("cells", "model_labels"),
    [
        ([1.0, 0.0], ["1", "0"]),
        ([1, 0], ["1.0", "0.0"]),
        ([True, False], ["TRUE", "FALSE"]),
        ([True, False], ["true", "false"]),
    ],
)
def test_equal_values_get_the_spelling_of_the_model(read_labels, cells, model_labels):
    assert read_labels(cells, model_labels=model_labels) == model_labels


def test_equal_values_in_one_source_are_one_class(read_labels):
    assert read_labels(["1.0", "1", "True", "true", "1.1", "1.10"]) == ["1", "1", "true", "true", "1.1", "1.10"]


def test_label_studio_choices_are_labels(read_labels):
    cells = [{"choices": ["a", "b"]}, "a", "c, d"]
    assert read_labels(cells) == [("a", "b"), ("a",), ("c, d",)]
    assert read_labels(cells[:1]) == [("a", "b")]


@pytest.mark.parametrize("explicit", [{}, {"label": "cats"}])
def test_spacy_categories_are_labels(read_labels, explicit):
    cells = [{"pos": 1.0, "neg": 0.0}, {"pos": False, "neg": True}]
    assert read_labels(cells, "cats", explicit=explicit) == ["pos", "neg"]
    assert read_labels([*cells, {"pos": 1, "neg": 1}], "cats", explicit=explicit)[1:] == [("neg",), ("pos", "neg")]


def test_object_is_not_the_default_label_beside_a_scalar():
    (record,) = read_records("classify", [{"text": "a", "category": "x", "labels": {"votes": 3}}])
    assert record.label == "x"
