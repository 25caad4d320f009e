"""Assigns records to the folds of K-fold cross-validation."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from clozekit.data.split_groups import RowGroup, SplitGroups, build_split_groups
from clozekit.data.splits import count_classes, count_tags, separate_negatives
from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record


class Fold(NamedTuple):
    train: list[Record]
    holdout: list[Record]
    holdout_indices: Sequence[int]  # into the records of all folds, in their original order


def split_folds(records: list[Record], fold_count: int, seed: int) -> list[Fold]:
    """Hold out each record in exactly one fold, stratified by class and tag.

    A group is never divided, and no training record of a fold shares a text with one of its holdout records.
    """
    split_groups = build_split_groups(records, seed)
    if (group_count := len(split_groups.groups)) < fold_count:
        reason = f", which form {group_count:,} groups by group id or shared text" if group_count < len(records) else ""
        remedy = f"Pass --folds {group_count} or fewer" if group_count > 1 else "Add rows with other groups and texts"
        raise ClozekitError(f"--folds {fold_count} is too many for {len(records):,} training rows{reason}. {remedy}.")
    folds = []
    for indices in map(sorted, _assign_groups(records, split_groups, fold_count)):
        excluded_indices = split_groups.find_overlapping_rows(indices)
        train = [record for index, record in enumerate(records) if index not in excluded_indices]
        if not train:
            raise ClozekitError(
                f"With --folds {fold_count}, a fold has no training rows: every other row shares a text with it. "
                "Increase --folds, or add rows with other texts."
            )
        folds.append(Fold(*separate_negatives(train, [records[index] for index in indices]), indices))
    return folds


def merge_folds[Value](folds: Sequence[Fold], fold_values: Iterable[Iterable[Value]]) -> list[Value]:
    """Take one value per holdout record of each fold, and return all values in the records' original order."""
    values_by_index = {
        index: value
        for fold, values in zip(folds, fold_values, strict=True)
        for index, value in zip(fold.holdout_indices, values, strict=True)
    }
    return [values_by_index[index] for index in range(len(values_by_index))]


def get_fold_indices(folds: Sequence[Fold]) -> list[int]:
    """Return the index of the fold that holds out each record."""
    return merge_folds(folds, ([index] * len(fold.holdout) for index, fold in enumerate(folds)))


def _assign_groups(records: list[Record], split_groups: SplitGroups, fold_count: int) -> list[RowGroup]:
    """Return the record indices of each fold. No fold is empty if there are at least `fold_count` groups."""
    fold_rows: list[RowGroup] = [[] for _ in range(fold_count)]
    fold_label_counts = [Counter[str | None]() for _ in range(fold_count)]

    def count_labels(indices: Iterable[int]) -> Counter[str | None]:
        group_records = [records[index] for index in indices]
        return count_classes(group_records) + Counter[str | None](count_tags(group_records).elements())

    def add_group(group: RowGroup, fold_index: int) -> None:
        fold_rows[fold_index] += group
        fold_label_counts[fold_index].update(count_labels(group))

    # Consecutive groups of an oversized component share the most texts, so contiguous ranges drop the fewest rows.
    linked_groups = list(filter(split_groups.is_in_oversized_component, split_groups.groups))
    for position, group in enumerate(linked_groups):
        add_group(group, position * fold_count // len(linked_groups))

    total_counts = count_labels(range(len(records)))
    other_groups = [group for group in split_groups.groups if not split_groups.is_in_oversized_component(group)]
    # Largest first, each group goes to the fold with the smallest share of its labels, and then with the fewest rows.
    for group in sorted(other_groups, key=lambda group: (-len(group), sorted(map(str, count_labels(group))))):
        weights = {label: count / total_counts[label] ** 2 for label, count in count_labels(group).items()}
        costs = [
            (sum(weight * label_counts[label] for label, weight in weights.items()), len(rows))
            for label_counts, rows in zip(fold_label_counts, fold_rows, strict=True)
        ]
        add_group(group, costs.index(min(costs)))
    return fold_rows
