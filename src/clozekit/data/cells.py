"""Parses a cell value as a text, label, number, list or object.

`location` and `description` identify the row and the value in error messages.
"""

import ast
import math
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from clozekit.data.json_parsing import parse_json
from clozekit.data.rows import Row
from clozekit.errors import ClozekitError
from clozekit.text.combining_marks import MAX_COMBINING_MARKS, validate_combining_marks
from clozekit.text.line_reader import has_surrogate

SPLIT_ALIASES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("dev", "development", "val", "valid", "validation", "eval", "trial"), "dev"
)
_MAX_TEXT_LENGTH, _MAX_LABEL_LENGTH, _MAX_NUMBER_LENGTH = 10_000_000, 1000, 400
_NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?")
# Group 2 is the whitespace between two adjacent literals.
_STRING_LITERAL = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)(\s+(?=['"]))?""")
# The repr of a NumPy scalar in a list, such as np.int64(1) or np.True_. Group 1 or 2 is its value.
_NUMPY_SCALAR = re.compile(r"""(?<=[\[ (])np\.(?:\w+\(('[^']*'|"[^"]*"|[^()\s]+)\)|(True|False)_)(?=[,\])}])""")


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_missing(value)


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "1", "1.0")


def parse_text(location: str, description: str, value: Any) -> str:
    if isinstance(value, str):
        _validate_length(location, description, value, _MAX_TEXT_LENGTH, "Split it into several rows.")
        if has_surrogate(value):
            raise ClozekitError(f"{location}: {description} contains an unpaired surrogate. Remove it.")
        if len(value) > MAX_COMBINING_MARKS:
            validate_combining_marks(f"{location}: {description}", value)
        return value
    if is_missing(value):
        raise ClozekitError(f"{location}: {description} has no value. Add one, or remove the row.")
    if isinstance(value, Iterable):
        raise ClozekitError(f"{location}: {description} is a {type(value).__name__}; expected one text or label.")
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_optional_text(location: str, description: str, value: Any) -> str:
    """Return the text without surrounding whitespace, or "" for a missing value."""
    return "" if is_blank(value) else parse_text(location, description, value).strip()


def parse_label(location: str, description: str, value: Any) -> str:
    label = parse_text(location, description, value).strip()
    _validate_length(location, f"the label in {description}", label, _MAX_LABEL_LENGTH, "Check the --label column.")
    if not label:
        raise ClozekitError(f"{location}: the label in {description} is empty. Add one, or remove the row.")
    return unicodedata.normalize("NFC", label)


def parse_optional_label(location: str, description: str, value: Any) -> str:
    return "" if is_blank(value) else parse_label(location, description, value)


def _validate_length(location: str, description: str, text: str, max_length: int, remedy: str) -> None:
    if len(text) > max_length:
        raise ClozekitError(
            f"{location}: {description} has {len(text):,} characters, and the limit is {max_length:,}. {remedy}"
        )


def parse_number(value: Any) -> float | None:
    """Return `value` as a finite number, or None. A comma is a decimal separator."""
    if len(text := str(value).strip()) > _MAX_NUMBER_LENGTH:
        return None
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    return number if math.isfinite(number) else None


def parse_offset(location: str, value: Any) -> int:
    offset = value if type(value) is int else parse_number(value)
    if offset is None or offset != int(offset):
        raise ClozekitError(f"{location}: the offset {str(value)[:40]!r} is not an integer. Count characters from 0.")
    return int(offset)


def parse_cell(value: Any) -> Any:
    """Convert a collection, or its JSON or Python literal, to a list or mapping. Return other values unchanged."""
    if isinstance(value, str):
        text = value.strip()
        return _parse_literal(text, default=value) if text[:1] + text[-1:] in ("[]", "{}", "()") else value
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _parse_literal(text: str, default: str) -> Any:
    try:
        return parse_json("a cell", text, 1)
    except ClozekitError:
        text = _NUMPY_SCALAR.sub(lambda match: match[1] or match[2], text)
        # NumPy prints ['a' 'b'], which Python would parse as ['ab'].
        text = _STRING_LITERAL.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        repr(value)  # raises for a hexadecimal integer with too many digits to format in an error message
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return default
    return parse_cell(value) if isinstance(value, list | tuple | set | dict) else default


def parse_items(location: str, description: str, value: Any) -> list[Any]:
    """Return `value` as a list. A mapping of parallel lists, as `datasets` stores them, becomes a list of mappings."""
    if not isinstance(value, Mapping):
        return value if isinstance(value, list) else [value]
    fields = {key: item if isinstance(item, str) else parse_cell(item) for key, item in value.items()}
    lists = [item for item in fields.values() if isinstance(item, list)]
    if len(lists) < len(fields):
        return [value]
    if len(set(map(len, lists))) > 1:
        raise ClozekitError(f"{location}: the lists in {description} differ in length. Make the lengths equal.")
    return [dict(zip(fields, items, strict=True)) for items in zip(*lists, strict=True)]


def get_text(row: Row, column: str) -> str:
    return parse_text(row[0], repr(column), row[1].get(column))


def get_label(row: Row, column: str) -> str:
    return parse_label(row[0], repr(column), row[1].get(column))


def get_split(row: Row, column: str) -> str:
    name = get_text(row, column).strip()
    if name.lower() not in SPLIT_ALIASES:
        raise ClozekitError(
            f"{row[0]}: {column!r} is {name[:40]!r}; expected train, dev or test. "
            "Correct the value, or select another column with --split."
        )
    return SPLIT_ALIASES[name.lower()]


def get_objects(row: Row, column: str) -> list[Mapping[str, Any]]:
    items = row[1].get(column)
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        raise ClozekitError(f"{row[0]}: {column!r} is not a list of objects. Write it as [{{...}}, {{...}}].")
    return items
