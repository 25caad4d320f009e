"""Infers and validates the label set of a dataset, and computes class weights."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from clozekit.errors import ClozekitError, format_values, suggest_name
from clozekit.schemas.records import Record
from clozekit.text.label_names import match_label_names

LabelGetter = Callable[[Record], Iterable[str]]

MAX_LABELS = 100_000


def count_labels(records: Iterable[Record], get_labels: LabelGetter) -> Counter[str]:
    return Counter(label for record in records for label in get_labels(record))


def infer_labels(train: Sequence[Record], get_labels: LabelGetter, min_count: int) -> list[str]:
    """Return the sorted labels of the training records, numeric labels first and in numeric order."""
    counts, location = count_labels(train, get_labels), train[0].location
    labels = sorted(counts, key=lambda label: (0, int(label), label) if label.isdecimal() else (1, 0, label))
    if not labels:
        raise ClozekitError(
            f"{location} and every other training row have no label or entity, so there are no training targets. "
            "Add labelled rows, or select the label column with --label."
        )
    if len(labels) < min_count:
        raise ClozekitError(
            f"{location} and every other training row have the label {labels[0]!r}, and a classifier needs two "
            "classes or more. Add rows of another class, or select the label column with --label."
        )
    if len(labels) > 100 and len(labels) > 0.9 * counts.total():
        raise ClozekitError(
            f"{location}: nearly every row has a unique label ({format_values(labels, 3)}). Select the column that "
            "contains the classes with --label."
        )
    if len(labels) > MAX_LABELS:
        raise ClozekitError(
            f"{location}: the training rows have {len(labels):,} labels, and the limit is {MAX_LABELS:,}. Merge rare "
            "labels, or select the column that contains the classes with --label."
        )
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        if (common_spelling := spellings.setdefault(_normalize_label(label), label)) != label:
            raise _build_spelling_error(_find_location(train, get_labels, label), label, common_spelling)
    return labels


def validate_label_names(records: Sequence[Record], get_labels: LabelGetter, known_labels: Collection[str]) -> None:
    """Reject a variant spelling of a known label, or a disjoint label set. Other unknown labels count as errors."""
    counts = count_labels(records, get_labels)
    spellings = {_normalize_label(label): label for label in known_labels}
    unknown_labels = [label for label in counts if label not in known_labels]
    for label in unknown_labels:
        if known_spelling := spellings.get(_normalize_label(label)):
            raise _build_spelling_error(_find_location(records, get_labels, label), label, known_spelling)
    if unknown_labels and len(unknown_labels) == len(counts):
        label = unknown_labels[0]
        raise ClozekitError(
            f"{_find_location(records, get_labels, label)}: neither {label!r} nor any other label here is among the "
            f"model's ({format_values(known_labels)}).{suggest_name(label, known_labels)} Use those names, or select "
            "another column with --label."
        )


def parse_class_weights(assignments: Sequence[str], labels: Collection[str]) -> dict[str, float]:
    weights = {}
    for assignment in assignments:
        name, _, value = map(str.strip, unicodedata.normalize("NFC", assignment).rpartition("="))
        label = match_label_names([name], labels)[name]
        try:
            weights[label] = float(value)
        except ValueError:
            weights[label] = math.nan
        if not label or not 0 < weights[label] < math.inf:
            raise ClozekitError(f"--class-weights cannot be {assignment!r}. Write balanced, or CLASS=WEIGHT above 0.")
        if label not in labels:
            raise ClozekitError(
                f"--class-weights names {label!r}, which no training row has.{suggest_name(label, labels)} "
                f"The classes are {format_values(labels)}."
            )
    return weights


def _normalize_label(label: str) -> str:
    return re.sub(r"(?<=\d)\.0+$|(?<=\w)[.。]$", "", unicodedata.normalize("NFKC", label).casefold())


def _find_location(records: Sequence[Record], get_labels: LabelGetter, label: str) -> str:
    return next(record.location for record in records if label in get_labels(record))


def _build_spelling_error(location: str, label: str, other_label: str) -> ClozekitError:
    """Labels such as `Pos` and `pos` are not merged automatically, since they may be distinct classes."""
    return ClozekitError(
        f"{location}: the label {label!r} looks like another spelling of {other_label!r}. Use one spelling or, if they "
        "are two classes, clearly different names."
    )
