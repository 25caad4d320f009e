import numpy as np
import pyarrow as pa
import pytest
from support.data_readers import read_records

from clozekit import ClozekitError


def assert_soft_labels(records, expected_classes, expected_probabilities):
    assert [record.label or record.labels for record in records] == expected_classes
    assert [dict(record.probabilities) for record in records] == list(map(pytest.approx, expected_probabilities))


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        lambda values: list(np.array(values, np.float32)),
        lambda values: repr(np.array(values, np.float32)),
        lambda values: list(map(str, values)),
        lambda values: ",".join(map(str, values)),
        lambda values: " ".join(map(str, values)),
        lambda values: ";".join(map(str, values)).replace(".", ","),
        lambda values: "[{:e} {:e}]".format(*values),
        lambda values: "0:{}|1:{}".format(*values),
        lambda values: dict(enumerate(values)),
        lambda values: [{"label": str(index), "score": value} for index, value in enumerate(values)],
    ],
)
def test_probability_notations_yield_equal_labels(read_label_cells, convert):
    records = read_label_cells(map(convert, [[0.2, 0.8], [1, 0]]))
    assert_soft_labels(records, ["1", "0"], [{"0": 0.2, "1": 0.8}, {"0": 1, "1": 0}])


def test_parquet_map_and_struct_are_probabilities():
    cells = [{"pos": 0.7, "neg": 0.3}, {"neg": 1.0}]
    for array in (pa.array(cells), pa.array(cells, pa.map_(pa.string(), pa.float64()))):
        first, second = read_records("classify", pa.table({"text": ["a", "b"], "label": array}))
        assert (dict(first.probabilities), second.label) == (cells[0], "neg")


def test_rounded_probabilities_are_normalized(read_label_cells):
    assert_soft_labels(read_label_cells([[0.33] * 3]), ["0"], [dict.fromkeys("012", 1 / 3)])


def test_rows_that_do_not_sum_to_one_are_multi_label(read_label_cells):
    cells = [{"a": 0.2, "b": 0.8}, {"a": 0.9, "b": 0.5}, {"a": 0, "b": 0}]
    assert_soft_labels(read_label_cells(cells), [("b",), ("a", "b"), ()], cells)
    assert_soft_labels(read_label_cells(cells[:1], multi_label=True), [("b",)], cells[:1])
    with pytest.raises(ClozekitError, match="do not sum to 1"):
        read_label_cells(cells, multi_label=False)


def test_named_class_has_probability_one_and_unlabelled_rows_are_skipped(read_label_cells):
    records = read_label_cells([{"pos": 0.7, "neg": 0.3}, "neg", None, -1, "pos"], model_labels=["NEG", "POS"])
    assert_soft_labels(records, ["POS", "NEG", "POS"], [{"POS": 0.7, "NEG": 0.3}, {"NEG": 1}, {"POS": 1}])


def test_scalar_is_the_probability_of_class_one(read_label_cells):
    records = read_label_cells([index / 20 for index in range(21)])
    assert_soft_labels(records[4::16], ["0", "1"], [{"0": 0.8, "1": 0.2}, {"0": 0, "1": 1}])
    assert [record.label for record in read_label_cells([0.1, 0.35, 0.9])] == ["0", "0", "1"]
    assert_soft_labels(read_label_cells([0.75], model_labels=["0", "1"]), ["1"], [{"0": 0.25, "1": 0.75}])


@pytest.mark.parametrize(("second_cell", "expected"), [("0.75", "b"), ("0.5", ("b",))])
def test_one_column_per_class_may_have_probabilities(write_file, second_cell, expected):
    records = read_records("classify", write_file("a.csv", f"text,a,b\nx,0.25,{second_cell}\n"), {"label": "a,b"})
    assert_soft_labels(records, [expected], [{"a": 0.25, "b": float(second_cell)}])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[0.2, 0.8], [0.1, 0.2, 0.7]], "a vector of 2 probabilities"),
        ([[0.2, 0.8], "pos"], "a vector of 2 probabilities"),
        ([[0.2, 0.8], [0.2, 1.8]], "'1.8' is not a probability"),
        ([{"a": 0.2, "b": 0.8}, [0.2, 0.8]], "in one form"),
    ],
)
def test_inconsistent_probabilities_are_rejected(read_label_cells, cells, message):
    with pytest.raises(ClozekitError, match=f"(row 2|line 3).*{message}"):
        read_label_cells(cells)


@pytest.mark.parametrize("cells", [[0.5, 1.0], [0.25, 0.75], [0.1, 0.2, 0.5]])
def test_few_values_that_are_no_distribution_over_two_classes_are_class_names(read_label_cells, cells):
    records = read_label_cells(cells)
    assert [(float(record.label), record.probabilities) for record in records] == [(cell, None) for cell in cells]
