"""Decodes label cells that contain probabilities: a vector, a mapping from class to probability, or P(class 1)."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clozekit.data.cells import parse_label, parse_number
from clozekit.data.parsers.label_cells import LabelCell, is_unlabelled_marker, parse_probability, split_vector
from clozekit.errors import format_values
from clozekit.schemas.records import ClassProbabilities
from clozekit.text.label_names import match_label_names

log = logging.getLogger(__name__)

_BINARY_CLASSES = ("0", "1")
_MAX_SCALE_POINTS = 11  # as in 0.0, 0.1, ..., 1.0
_ROUNDING_ERROR, _MAX_SUM_ERROR = 0.0051, 0.05  # of one probability with two decimals, and of a row's sum

_Probabilities = dict[str, float]  # by class


class SoftLabel(NamedTuple):
    classes: str | tuple[str, ...]  # the most probable class or, in multi-label data, those with at least 0.5
    probabilities: ClassProbabilities | None = None


def decode_soft_labels(
    cells: Sequence[LabelCell], multi_label: bool | None, model_labels: Collection[str]
) -> list[SoftLabel] | None:
    """Return None unless a cell has a fractional probability. An unlabelled row has the class ""."""
    rows: list[_Probabilities | None]
    if soft_cell := next((cell for cell in cells if _is_soft_collection(cell.value)), None):
        vector_length = len(soft_cell.value) if isinstance(soft_cell.value, list) else None
        rows = [_parse_probabilities(cell, vector_length) for cell in cells]
    elif _has_binary_probabilities(cells, model_labels):
        rows = list(map(_parse_binary_probability, cells))
    else:
        return None
    unnormalized_cell = next(
        (cell for cell, row in zip(cells, rows, strict=True) if row and not _sums_to_one(row)), None
    )
    if unnormalized_cell and multi_label is False:
        raise unnormalized_cell.build_error(
            "whose probabilities do not sum to 1. Normalize them, or fine-tune with --multi-label."
        )
    if multi_label is None:
        multi_label = unnormalized_cell is not None
        class_names = format_values(dict.fromkeys(name for row in rows for name in row or ()))
        log.info(f"{cells[0].location}: the labels are read as the probabilities of the classes {class_names}.")
        if unnormalized_cell:
            log.info(f"{unnormalized_cell.location}: the probabilities do not sum to 1, so the data is multi-label.")
    return [_build_soft_label(row, multi_label) if row else SoftLabel("") for row in rows]


def _is_soft_collection(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _has_fractional_probability(value.values())
    return isinstance(value, list) and len(value) > 1 and _has_fractional_probability(value)


def _has_fractional_probability(items: Collection[Any]) -> bool:
    """Return whether all `items` are from 0 to 1, and at least one is neither 0 nor 1."""
    probabilities = set(map(parse_probability, items))
    return None not in probabilities and not probabilities <= {0, 1}


def _has_binary_probabilities(cells: Sequence[LabelCell], model_labels: Collection[str]) -> bool:
    """Return whether each cell is P(class 1). A few values are class names if equally spaced, or on one side of 0.5."""
    distinct_values = {str(cell.value) for cell in cells if cell.value is not None}
    values = {value for value in distinct_values if not is_unlabelled_marker(value)}
    if not _has_fractional_probability(values):
        return False
    if len(values) <= _MAX_SCALE_POINTS and "0,1" in values:  # two class names, not a decimal comma
        return False
    if model_labels:
        return set(match_label_names(_BINARY_CLASSES, model_labels).values()) == set(model_labels)
    points = sorted({parse_probability(value) or 0 for value in values})
    if len(points) > _MAX_SCALE_POINTS:
        return True
    return points[0] < 0.5 < points[-1] and bool(np.ptp(np.diff(points)) > 2 * _ROUNDING_ERROR)


def _parse_binary_probability(cell: LabelCell) -> _Probabilities | None:
    if is_unlabelled_marker(cell.value):
        return None
    probability = _require_probability(cell, cell.value)
    return dict(zip(_BINARY_CLASSES, (1 - probability, probability), strict=True))


def _parse_probabilities(cell: LabelCell, vector_length: int | None) -> _Probabilities | None:
    """Parse a mapping, or a vector if `vector_length` is set. A class that a cell only names has the probability 1."""
    value = cell.value
    if vector_length and isinstance(value, str) and len(split_vector(value.strip())) > 1:
        value = split_vector(value.strip())
    items = list(value.values()) if isinstance(value, Mapping) else value if isinstance(value, list) else [value]
    if all(map(is_unlabelled_marker, items)):
        return None
    if isinstance(value, Mapping) and not vector_length:
        pairs = list(value.items())
    elif vector_length and isinstance(value, list) and len(value) == vector_length:
        pairs = list(enumerate(value))
    elif vector_length and not (len(items) == 1 and parse_number(value) in range(vector_length)):
        raise cell.build_error(f"but other rows have a vector of {vector_length} probabilities. Write one per class.")
    elif _has_fractional_probability(items):
        raise cell.build_error("but other rows map class names to probabilities. Write all rows in one form.")
    else:
        pairs = [(name, 1) for name in items]
    return {
        parse_label(cell.location, cell.description, name): _require_probability(cell, item) for name, item in pairs
    }


def _require_probability(cell: LabelCell, value: Any) -> float:
    if (probability := parse_probability(value)) is None:
        raise cell.build_error(f"and {str(value)[:20]!r} is not a probability. Write a number from 0 to 1.")
    return probability


def _sums_to_one(row: _Probabilities) -> bool:
    return abs(sum(row.values()) - 1) <= min(len(row) * _ROUNDING_ERROR, _MAX_SUM_ERROR)


def _build_soft_label(row: _Probabilities, multi_label: bool) -> SoftLabel:
    if multi_label:
        return SoftLabel(tuple(name for name, probability in row.items() if probability >= 0.5), tuple(row.items()))
    total = sum(row.values())
    return SoftLabel(max(row, key=row.__getitem__), tuple((name, value / total) for name, value in row.items()))
