"""The linear-probe baseline of `classify`: logistic regression on the mean-pooled states of a frozen encoder."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.baselines.interface import Baseline, BaselinePredictor
from clozekit.baselines.logistic_regression import fit_logistic_regression
from clozekit.baselines.out_of_fold import assign_folds
from clozekit.data.parsers.classes import CLASSIFICATION_SCHEMA
from clozekit.schemas.records import Record
from clozekit.tasks.base import Prediction, Task
from clozekit.tasks.label_errors.classes import embed_texts_or_pairs

TextEmbedder = Callable[[Sequence[str]], FloatArray]  # returns one unit-norm row per text


def build_probe_baseline(task: Task, embed_texts: TextEmbedder) -> Baseline | None:
    """Return None unless `task` classifies whole texts or pairs."""
    if task.record_schema is not CLASSIFICATION_SCHEMA:
        return None
    return lambda train: _fit_probe(task, embed_texts, train)


def _fit_probe(task: Task, embed_texts: TextEmbedder, train: Sequence[Record]) -> BaselinePredictor:
    labels, gold_labels = task.spec.labels, [sorted(task.get_gold_labels(record)) for record in train]
    # Every call includes this record, so that records with an empty second text also get the features of a pair.
    reference_record = max(train, key=lambda record: bool(record.text2))

    def compute_features(records: Sequence[Record]) -> FloatArray:
        return embed_texts_or_pairs([reference_record, *records], lambda texts, _: embed_texts(texts))[1:]

    if task.is_multi_label:
        targets, class_count = np.array([[label in gold for label in labels] for gold in gold_labels], np.int64), 2
    else:
        targets, class_count = np.array([[task.label_ids[label]] for (label,) in gold_labels]), len(labels)
    folds = assign_folds([record.group or record.inputs for record in train], gold_labels, seed=0)
    compute_log_probabilities = fit_logistic_regression(compute_features(train), targets, class_count, folds)

    def decode_outcome(class_ids: Sequence[int]) -> Prediction:
        return {"labels": list(compress(labels, class_ids))} if task.is_multi_label else {"label": labels[class_ids[0]]}

    return lambda records: list(
        map(decode_outcome, compute_log_probabilities(compute_features(records)).argmax(axis=2))
    )
