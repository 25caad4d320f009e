import datasets
import pandas
import pyarrow
import pytest
from support.data_readers import get_span_texts, read_records
from support.task_rows import TASK_VARIANTS

from clozekit import ClozekitError


class FakePolarsFrame:
    """Like a polars DataFrame, iterating over it yields columns."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return zip(*map(dict.values, self.rows), strict=True)

    def iter_rows(self, *, named):
        return iter(self.rows) if named else map(tuple, self.rows)


def test_lists_data_frames_and_datasets_yield_equal_records():
    expected = [("hola, amigo", "pos"), ("año; malo", "neg"), ("ガラス", "pos")]
    rows = [{"text": text, "label": label} for text, label in expected]
    for source in (rows, pandas.DataFrame(rows), datasets.Dataset.from_list(rows).class_encode_column("label")):
        assert [(record.text, record.label) for record in read_records("classify", source)] == expected


def test_invalid_data_frames_are_rejected():
    with pytest.raises(ClozekitError, match="'text' is empty in every row"):
        read_records("classify", pandas.DataFrame({"text": [None, None], "label": [1, 2]}))
    with pytest.raises(ClozekitError, match="several columns named 'label'"):
        read_records("classify", pandas.DataFrame([["a", 1, 2]], columns=["text", "label", "label"]))


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_in_memory_tables_match_their_rows(variant):
    task, generate_rows, _ = TASK_VARIANTS[variant]
    rows = generate_rows(20, 0)
    dataset = datasets.Dataset.from_list(rows)
    formatted_datasets = [
        source.with_format(format_name)
        for source in (dataset, dataset.to_iterable_dataset())
        for format_name in ("pandas", "arrow", "torch")
    ]
    for source in (FakePolarsFrame(rows), pyarrow.Table.from_pylist(rows), *formatted_datasets):
        assert read_records(task, source) == read_records(task, rows)


def test_dataset_transform_is_applied():
    dataset = datasets.Dataset.from_list([{"text": "a", "label": "x"}])
    transformed = dataset.with_transform(lambda batch: {"text": ["b"], "label": batch["label"]})
    assert read_records("classify", transformed)[0].text == "b"


def test_integer_tags_require_class_label_names():
    tag_feature = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER"]))
    dataset = datasets.Dataset.from_dict({"tokens": [["Ana", "va"]], "pos_tags": [[3, 4]], "ner_tags": [[1, 0]]})
    assert get_span_texts(read_records("tag", dataset.cast_column("ner_tags", tag_feature))[0]) == [("Ana", "PER")]
    with pytest.raises(ClozekitError, match=r"row 1 .*are integers.*ClassLabel"):
        read_records("tag", dataset.to_pandas())


def test_class_ids_in_nested_objects_are_decoded(tmp_path):
    offset = datasets.Value("int32")
    entities = [{"start": offset, "end": offset, "label": datasets.ClassLabel(names=["LOC", "PER"])}]
    dataset = datasets.Dataset.from_list(
        [{"text": "Ana va", "entities": [{"start": 0, "end": 3, "label": 1}]}],
        features=datasets.Features(text=datasets.Value("string"), entities=entities),
    )
    dataset.to_parquet(tmp_path / "a.parquet")
    for source in (dataset, dataset.with_format("numpy"), dataset.to_iterable_dataset(), tmp_path / "a.parquet"):
        assert read_records("tag", source)[0].entities == ((0, 3, "PER"),)
