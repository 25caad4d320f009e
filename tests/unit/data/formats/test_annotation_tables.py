"""The flat exports of doccano and Label Studio."""

import pandas
import pytest
from support.data_readers import read_records


@pytest.fixture(params=["csv", "json"])
def read_labels(request, tmp_path):
    def read_labels(columns, task="classify", **options):
        frame, path = pandas.DataFrame(columns).assign(text="a"), tmp_path / f"a.{request.param}"
        frame.to_csv(path, index=False) if request.param == "csv" else frame.to_json(path, orient="records")
        return [record.label or record.score or record.labels for record in read_records(task, path, **options)]

    return read_labels


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["a#b", "a", "c", ""], {}, [("a", "b"), ("a",), ("c",), ()]),
        (["A#X", "B#X"], {}, ["A#X", "B#X"]),
        (["a", "", "", "", "b"], {}, ["a", "b"]),
        ([["a"], [], [], ["b"]], {"multi_label": True}, [("a",), (), (), ("b",)]),
        ([["a"], []], {}, [("a",), ()]),
    ],
)
def test_doccano_classes_are_read(read_labels, cells, options, expected):
    assert read_labels({"id": 1, "label": cells, "Comments": ""}, **options) == expected


def test_doccano_examples_without_a_label_are_skipped_in_single_label_data():
    rows = [{"id": 1, "text": "a", "label": labels, "Comments": []} for labels in (["a"], [], [], ["b"])]
    assert [record.label for record in read_records("classify", rows)] == ["a", "b"]


def test_label_studio_tasks_without_an_annotation_are_skipped(read_labels, caplog):
    columns = {"annotation_id": [1, None, 2], "annotator": 1, "label": [{"choices": ["a", "b"]}, None, None]}
    assert read_labels(columns) == [("a", "b"), ()]
    assert "1 of 3 rows are skipped because the task has no annotation" in caplog.text


def test_label_studio_taxonomies_and_ratings_are_read(read_labels):
    columns = {"annotation_id": 1, "annotator": 1}
    assert read_labels(columns | {"label": [[{"taxonomy": [["a", "b"]]}], [{"taxonomy": [["c"]]}]]}) == ["a/b", "c"]
    assert read_labels(columns | {"text2": "b", "label": [[{"rating": 3}]]}, "similarity") == [3]
