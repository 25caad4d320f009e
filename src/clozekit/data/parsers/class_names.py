"""Resolves what depends on all labels of a source: which values mark unlabelled rows, and which spell one class."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.errors import format_values
from clozekit.schemas.records import Record
from clozekit.text.label_names import infer_label_type, match_label_names, normalize_label_value

# These are a class beside exactly one other class.
_PLACEHOLDERS = frozenset({"-", "–", "—", "--", "NULL", "unlabeled", "unlabelled"})
NULL_MARKERS = _PLACEHOLDERS | {"NaN", "nan", "NAN", "<NA>", "#N/A", "\\N"}
# These are classes unless all other classes are numbers or Booleans.
_MISSING_NUMBER = re.compile(r"n/?a|none|null|nil|\?|\.|-(?:100|99|999|9999)", re.IGNORECASE)
UNLABELLED_ID = "-1"
_MAX_UNLABELLED_FRACTION = 0.5
_MIN_LANGUAGE_COUNT = 10
_EMPTY_LABEL = SkipReason(
    "the label is empty", "Add the labels, or remove the rows. If an empty cell means no class, pass --multi-label."
)


def resolve_class_names(tables: Sequence[Sequence[Record]], model_labels: Collection[str] | None) -> list[Record]:
    """Concatenate the records of `tables` without the unlabelled ones, and with one spelling of each class."""
    records = [record for table in tables for record in table]
    report_skipped_rows(_EMPTY_LABEL, [record.location for record in records if record.label == ""], len(records))

    names_by_part: dict[object, set[str]] = defaultdict(set)  # a part is one split of one table
    for index, table in enumerate(tables):
        for record in table:
            names_by_part[index, record.split].update(filter(None, _get_class_names(record)))
    spellings = _select_spellings(set().union(*names_by_part.values()), model_labels or ())
    parts = [set(map(normalize_label_value, names)) for names in names_by_part.values() if names]
    markers = _find_markers(parts, model_labels)
    marker_names = {name for name in spellings if normalize_label_value(name) in markers}
    # A part may be entirely unlabelled, unless an evaluation would then fall back to the training rows.
    labelled_splits = {record.split for record in records if not _is_marked(record, marker_names)}
    allows_many = any(part <= markers for part in parts) and not (model_labels and labelled_splits == {"train"})
    reason = SkipReason(
        f"the label is {format_values(sorted(marker_names))}, which marks an unlabelled row",
        "Use labelled rows or, if this is a class, rename it.",
        1 if allows_many else _MAX_UNLABELLED_FRACTION,
    )
    locations = [record.location for record in records if _is_marked(record, marker_names)]
    records = [record for record in records if record.label != ""]
    report_skipped_rows(reason, locations, len(records))
    return [_rename_classes(record, spellings) for record in records if not _is_marked(record, marker_names)]


def _get_class_names(record: Record) -> Iterable[str | None]:
    return dict(record.probabilities) if record.probabilities else record.labels or (record.label,)


def _is_marked(record: Record, marker_names: set[str]) -> bool:
    return marker_names.issuperset(_get_class_names(record))


def _select_spellings(names: Iterable[str], model_labels: Collection[str]) -> dict[str, str]:
    """Map each name to the model's spelling of its value, or else to the only or the normalized one in `names`."""
    names_by_value = defaultdict(list)
    for name in names:
        names_by_value[normalize_label_value(name)].append(name)
    spellings = {value: names[0] if len(names) == 1 else value for value, names in names_by_value.items()}
    matches = match_label_names(spellings.values(), model_labels)
    return {name: matches[spellings[value]] for value, names in names_by_value.items() for name in names}


def _find_markers(parts: list[set[str]], model_labels: Collection[str] | None) -> set[str]:
    """Return the normalized names that mark an unlabelled row, and are not classes."""
    names: set[str] = set().union(*parts)
    markers = names & {UNLABELLED_ID, *NULL_MARKERS}
    markers |= _find_missing_numbers(names - markers, model_labels)
    if model_labels:
        return markers - set(map(normalize_label_value, model_labels))
    classes = names - markers
    # As in GLUE, where every test row has -1 and no training row does.
    is_separate = any(len(part) > 1 for part in parts) and all(
        part <= markers for part in parts if UNLABELLED_ID in part
    )
    is_signed_scale = classes <= {"0", "1", "+1"} or any(re.fullmatch(r"-\d[\d.]*", name) for name in classes)
    if classes and (is_signed_scale or len(classes) == 1) and not is_separate:
        markers.discard(UNLABELLED_ID)
    if len(classes) == 1 or "+" in classes:
        markers -= _PLACEHOLDERS
    if sum(bool(re.fullmatch("[a-z]{2,3}", name)) for name in classes) >= max(_MIN_LANGUAGE_COUNT, len(classes) / 2):
        markers.discard("nan")  # the ISO 639 code of Min Nan
    return markers


def _find_missing_numbers(names: set[str], model_labels: Collection[str] | None) -> set[str]:
    candidates = set(filter(_MISSING_NUMBER.fullmatch, names))
    classes = set(model_labels or names - candidates)
    is_numeric = len(classes) > 1 and infer_label_type(classes) is not None
    return {name for name in candidates if is_numeric and name[1:] not in classes}  # -100 is a class beside 100


def _rename_classes(record: Record, spellings: dict[str, str]) -> Record:
    if record.probabilities:
        record = record._replace(probabilities=tuple((spellings[name], value) for name, value in record.probabilities))
    if record.labels:
        return record._replace(labels=tuple(dict.fromkeys(spellings[name] for name in record.labels)))
    if record.label and spellings[record.label] != record.label:
        return record._replace(label=spellings[record.label])
    return record
