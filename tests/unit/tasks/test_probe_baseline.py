import numpy as np
import pytest

from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.records import Record
from clozekit.tasks.probe_baseline import build_probe_baseline
from clozekit.tasks.registry import build_task

LABELS = ["a", "b", "c"]


def embed_texts(texts):
    """Count each label's letter. The offset and the scale resemble an encoder that was not trained for embeddings."""
    return np.array([[1 + 0.01 * text.count(label) for label in LABELS] for text in texts], np.float32)


def fit_probe(train, labels=LABELS, variant=None):
    return build_probe_baseline(build_task(TaskSpec(task="classify", variant=variant, labels=labels)), embed_texts)(
        train
    )


@pytest.mark.parametrize("rows_per_class", [1, 6])
def test_probe_predicts_the_trained_classes(rows_per_class):
    predict = fit_probe([Record(f"{label} {index}", label=label) for label in "ac" for index in range(rows_per_class)])
    assert predict([Record("c"), Record("a")]) == [{"label": "c"}, {"label": "a"}]


def test_probe_predicts_label_sets():
    texts = ["", "a", "b", "ab"]
    train = [Record(f"{text} {index}", labels=tuple(text)) for text in texts for index in range(4)]
    predict = fit_probe(train, variant="multi-label")
    assert predict(list(map(Record, texts))) == [{"labels": list(text)} for text in texts]


def test_probe_compares_the_texts_of_a_pair():
    train = [
        Record(f"{first} {index}", second, label=str(first == second))
        for first in LABELS
        for second in LABELS
        for index in range(3)
    ]
    predict = fit_probe(train, ["False", "True"])
    assert predict(train) == [{"label": record.label} for record in train]
    assert len(predict([Record("a", "")])) == 1


@pytest.mark.parametrize("task", ["relation", "tag", "similarity", "qa"])
def test_other_tasks_have_no_probe(task):
    assert build_probe_baseline(build_task(TaskSpec(task=task)), embed_texts) is None
