"""Parses the notations of a label cell: a scalar, or a list or mapping in JSON, Python, NumPy or PyTorch syntax."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from clozekit.data.cells import is_blank, parse_cell, parse_number
from clozekit.data.parsers.class_names import NULL_MARKERS, UNLABELLED_ID
from clozekit.errors import ClozekitError

_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
# The elements are in the last matched group: NumPy's or PyTorch's repr, a list, a tuple or R vector, or an SQL array.
_BRACKETED_ITEMS = re.compile(
    r"(?:array|tensor)\(\[([^\]]*)\][^()]*\)|\[([^\]]*)\]|c?\(([^() ,]+[ ,][^()]*)\)|\{(.*)\}"
)
_SQL_BIT_ARRAY = re.compile(r"\{[01](?:,[01])+\}")
_SCORED_NAME = re.compile(r"([^:=]+)[:=] ?([01]?\.\d+|[01]) ?")
_ELLIPSIS = "..."
_VECTOR_SEPARATOR = re.compile(r",?[\s|;]+")  # takes precedence over a lone comma, which may be a decimal separator


class LabelCell(NamedTuple):
    location: str
    description: str  # identifies the column in error messages
    raw_value: Any
    value: Any  # a list, a mapping or a scalar
    is_present: bool  # a row without the key is unlabelled, even in multi-label data

    @classmethod
    def from_value(cls, location: str, description: str, raw_value: Any, is_present: bool = True) -> "LabelCell":
        cell = cls(location, description, raw_value, _parse_collection(raw_value), is_present)
        if isinstance(raw_value, str) and isinstance(cell.value, list) and _ELLIPSIS in cell.value:
            raise cell.build_error("an array that NumPy abbreviated. Call its tolist() before writing the file.")
        return cell

    def build_error(self, cause_and_remedy: str) -> ClozekitError:
        return ClozekitError(f"{self.location}: {self.description} is {str(self.raw_value)[:40]!r}, {cause_and_remedy}")


def parse_boolean(value: Any) -> bool | None:
    number = parse_number(value)
    return _BOOLEANS.get(str(value).strip().lower() if number is None else f"{number:g}")


def parse_probability(value: Any) -> float | None:
    """Return a number from 0 to 1, or None. A Boolean is 0 or 1, and a blank value is 0."""
    number = 0 if is_blank(value) else parse_number(value)
    number = parse_boolean(value) if number is None else number
    return float(number) if number is not None and 0 <= number <= 1 else None


def is_unlabelled_marker(value: Any) -> bool:
    return is_blank(value) or str(value).strip() in NULL_MARKERS or parse_number(value) == int(UNLABELLED_ID)


def split_vector(text: str) -> list[str]:
    return _VECTOR_SEPARATOR.split(text) if _VECTOR_SEPARATOR.search(text) else text.split(",")


def _parse_collection(raw_value: Any) -> Any:
    value = parse_cell(raw_value)
    # Python would parse the SQL array {1,0,1} as a set of two elements.
    if isinstance(raw_value, str) and (isinstance(value, str) or _SQL_BIT_ARRAY.fullmatch(raw_value.strip())):
        value = _parse_delimited_numbers(raw_value.strip()) or raw_value
    if not isinstance(value, list):
        return value
    scored_labels = list(map(_parse_scored_label, value))
    return dict(filter(None, scored_labels)) if value and all(scored_labels) else value


def _parse_delimited_numbers(text: str) -> list[Any] | dict[str, str] | None:
    """Parse `[1. 0. 1.]`, `tensor([1, 0])`, `1,0,1`, `0.2 0.8` or `pos:0.8|neg:0.2`."""
    if match := _BRACKETED_ITEMS.fullmatch(text):
        items = split_vector(match[match.lastindex or 0].strip(" \n,"))
        is_vector = all(
            item.lower() in ("true", "false", _ELLIPSIS) or parse_number(item) is not None for item in items
        )
    elif scores := _parse_scored_names(text):
        return scores
    else:
        items = split_vector(text)
        # `0,1` and `0|1` are two class names.
        has_vector_syntax = len(items) > 2 or (len(items) == 2 and any(re.search("[.,]", item) for item in items))
        is_vector = has_vector_syntax and all(map(_is_unit_number, items))
    return [parse_number(item) if "." in item and item != _ELLIPSIS else item for item in items] if is_vector else None


def _parse_scored_names(text: str) -> dict[str, str] | None:
    matches = list(map(_SCORED_NAME.fullmatch, re.split("[|;,]", text)))
    return {match[1]: match[2] for match in matches if match} if len(matches) > 1 and all(matches) else None


def _is_unit_number(text: str) -> bool:
    return (number := parse_number(text)) is not None and 0 <= number <= 1


def _parse_scored_label(item: Any) -> tuple[Any, Any] | None:
    """Parse an entry of a Parquet map, or a candidate as a classifier outputs it."""
    match item:
        case [str() as name, int() | float() as score]:
            return name, score
        case {"label": name} if not isinstance(name, list | Mapping):
            return next(((name, item[key]) for key in ("score", "probability", "value") if key in item), None)
    return None
