from collections import Counter
from itertools import combinations

import pytest

from clozekit import ClozekitError
from clozekit.data.folds import get_fold_indices, merge_folds, split_folds
from clozekit.schemas.records import Record, Span


def get_texts(records):
    return {text for record in records for text in (record.text, record.text2) if text}


@pytest.mark.parametrize("fold_count", [2, 5, 41])
def test_folds_partition_the_rows_and_are_stratified(fold_count):
    class_counts = {"a": 23, "b": 12, "c": 5, "d": 1}
    records = [
        Record(f"{label} {index}", label=label) for label, count in class_counts.items() for index in range(count)
    ]
    folds = split_folds(records, fold_count, seed=0)
    assert merge_folds(folds, (fold.holdout for fold in folds)) == records
    assert all(sorted(fold.train + fold.holdout) == sorted(records) for fold in folds)
    for label in [*class_counts, None]:
        counts = [sum(label in (record.label, None) for record in fold.holdout) for fold in folds]
        assert max(counts) - min(counts) <= 1
    assert folds == split_folds(records, fold_count, seed=0)
    assert get_fold_indices(folds) != get_fold_indices(split_folds(records, fold_count, seed=1))


def test_rare_entity_types_are_spread_over_the_folds():
    records = [Record(f"row {index}", entities=(Span(0, 3, "PER"),) * (index < 3)) for index in range(30)]
    folds = split_folds(records, 3, seed=0)
    assert [(len(fold.holdout), sum(len(row.entities) for row in fold.holdout)) for fold in folds] == [(10, 1)] * 3


def test_groups_and_duplicate_texts_stay_in_one_fold():
    records = [Record(f"text {index}", label="ab"[index % 2], group=str(index // 3)) for index in range(30)]
    records.append(records[0]._replace(group="9"))
    for fold in split_folds(records, 4, seed=0):
        assert len(fold.train) + len(fold.holdout) == len(records)
        assert not get_texts(fold.train) & get_texts(fold.holdout)
        assert not {record.group for record in fold.train} & {record.group for record in fold.holdout}


def test_a_chain_of_pairs_drops_only_the_rows_at_fold_boundaries():
    records = [Record(f"text {index}", f"text {index + 1}", score=1) for index in range(100)]
    folds = split_folds(records, 5, seed=0)
    assert Counter(get_fold_indices(folds)) == dict.fromkeys(range(5), 20)
    for fold in folds:
        assert not get_texts(fold.train) & get_texts(fold.holdout)
        assert len(fold.train) >= 76


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([Record("a"), Record("b")], "too many for 2 training rows. Pass --folds 2 or fewer"),
        ([Record(text, group=str(index % 2)) for index, text in enumerate("abcd")], "which form 2 groups"),
        ([Record("a")] * 5, "Add rows with other groups and texts"),
        ([Record(*pair) for pair in combinations("abcd", 2)], "a fold has no training rows"),
    ],
)
def test_too_many_folds_are_rejected(records, message):
    with pytest.raises(ClozekitError, match=message):
        split_folds(records, 3, seed=0)
