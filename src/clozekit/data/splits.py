"""Seeded sampling and splitting of records."""

import logging
import random
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from clozekit.data.split_groups import build_split_groups
from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record

log = logging.getLogger(__name__)


def sample_records(records: list[Record], limit: int | None, seed: int) -> list[Record]:
    """Return up to `limit` records in their original order. They are random, since a file may be sorted by label."""
    if limit is None or limit >= len(records):
        return records
    return [records[index] for index in sorted(random.Random(seed).sample(range(len(records)), limit))]


def select_split(records: list[Record], split_name: str, is_required: bool = False) -> list[Record]:
    """Return the records of one split. Data with a single split is returned in full, unless `is_required` is set."""
    split_names = {record.split for record in records}
    if split_name == "all" or (len(split_names) == 1 and not is_required):
        return records
    if split_name not in split_names and (is_required or None not in split_names):
        raise ClozekitError(
            f"{records[0].location}: no row in this data is marked as {split_name}. Pass the split column with "
            "--split, or use other data; evaluate selects a split with --part."
        )
    selected = [record for record in records if record.split in (split_name, None)]
    log.info(f"{len(selected):,} of the {len(records):,} rows are {split_name} rows.")
    return selected


class HoldoutSplit(NamedTuple):
    train: list[Record]
    holdout: list[Record]
    dropped: list[Record]  # in neither set, because each shares a text with a holdout record


def split_holdout(records: list[Record], fraction: float, seed: int) -> HoldoutSplit:
    """Hold out about `fraction` of each class, such that no training record shares a text with a holdout record.

    A group is never divided between the two sets. Every class keeps a training record. So does every tag, unless the
    holdout set would then be empty.
    """
    split_groups = build_split_groups(records, seed)
    train_class_counts, train_tag_counts = count_classes(records), count_tags(records)
    quotas = {label: count * fraction for label, count in train_class_counts.items()}
    target_size = len(records) * fraction
    holdout_indices: set[int] = set()
    removed_indices: set[int] = set()  # holdout and dropped records

    def get_records_to_remove(group: list[int]) -> list[Record]:
        return [records[index] for index in split_groups.find_overlapping_rows(group) - removed_indices]

    def exhausts_class(removed: list[Record]) -> bool:
        return any(count >= train_class_counts[label] for label, count in count_classes(removed).items())

    def exhausts_tag(removed: list[Record]) -> bool:
        return any(count >= train_tag_counts[tag] for tag, count in count_tags(removed).items())

    # The stratified pass skips classes whose quota is below half a record. An unstratified pass compensates for that.
    for is_stratified in (True, False):
        if not is_stratified and len(holdout_indices) >= target_size / 2:
            break
        for group in split_groups.groups:
            class_counts = count_classes(records[index] for index in group).items()
            if is_stratified:
                in_quota = sum(abs(quotas[label] - count) - abs(quotas[label]) for label, count in class_counts) <= 0
            else:
                in_quota = group[0] not in holdout_indices and len(holdout_indices) + len(group) / 2 <= target_size
            if in_quota and not exhausts_class(removed := get_records_to_remove(group)) and not exhausts_tag(removed):
                holdout_indices.update(group)
                removed_indices.update(split_groups.find_overlapping_rows(group))
                train_class_counts.subtract(count_classes(removed))
                train_tag_counts.subtract(count_tags(removed))
                quotas.update({label: quotas[label] - count for label, count in class_counts})
    if not holdout_indices:
        candidates = (group for group in split_groups.groups if not exhausts_class(get_records_to_remove(group)))
        fallback = min(
            candidates, key=lambda group: (exhausts_tag(get_records_to_remove(group)), len(group)), default=[]
        )
        holdout_indices, removed_indices = set(fallback), split_groups.find_overlapping_rows(fallback)
    index_sets = set(range(len(records))) - removed_indices, holdout_indices, removed_indices - holdout_indices
    train, holdout, dropped = ([records[index] for index in sorted(indices)] for indices in index_sets)
    return HoldoutSplit(*separate_negatives(train, holdout), dropped)


def separate_negatives(train: list[Record], holdout: list[Record]) -> tuple[list[Record], list[Record]]:
    """Remove each negative passage that the other set has, so that no passage is in both.

    The holdout set gets all other distractors, so that its evaluation ranks as many passages as possible.
    """

    def remove_negatives(records: list[Record], texts: set[str]) -> list[Record]:
        return [
            row._replace(negatives=tuple(text for text in row.negatives if text not in texts)) if row.negatives else row
            for row in records
        ]

    train = remove_negatives(train, {record.text for record in holdout})
    train_passages = {text for record in train for text in (record.text, *record.negatives)}
    distractors = [text for row in (*train, *holdout) for text in row.distractors if text not in train_passages]
    if any(record.distractors for record in (*train, *holdout)):
        holdout = [
            row._replace(distractors=tuple(distractors[index :: len(holdout)])) for index, row in enumerate(holdout)
        ]
    return train, remove_negatives(holdout, train_passages)


def count_classes(records: Iterable[Record]) -> Counter[str | None]:
    """The label of a multiple-choice row is a position, not a class."""
    return Counter(label for row in records for label in row.labels or (None if row.choices else row.label,))


def count_tags(records: Iterable[Record]) -> Counter[str]:
    return Counter(span.label for record in records for span in record.entities or record.words or () if span.label)
