"""Extracts the rows from a JSON object that is an entire table, such as those of `pandas.DataFrame.to_json`."""

from collections.abc import Iterable, Mapping
from typing import Any

from clozekit.data.cells import SPLIT_ALIASES
from clozekit.data.formats import squad
from clozekit.data.input_file import ReadOptions
from clozekit.data.rows import DEFAULT_SPLIT, RawRow, convert_to_mapping
from clozekit.errors import ClozekitError

_ROW_LIST_KEYS = ("data", "rows", "records", "items", "examples")


def extract_rows(source_name: str, document: Any, options: ReadOptions) -> list[RawRow] | None:
    """Return the rows in `document`, or None if it is itself a row."""
    if not isinstance(document, Mapping) or not document:
        return None
    selection = options.selection
    requested_names = [*selection.explicit.values(), *selection.saved.values()]
    if any("." in name and isinstance(document.get(name.partition(".")[0]), Mapping) for name in requested_names):
        return None  # a dotted path selects a value of this row
    items = (
        _extract_split_orient(source_name, document)
        or _extract_columns(document, options)
        or _extract_row_lists(source_name, document, options)
    )
    return [(f"{source_name}, item {number}", item) for number, item in enumerate(items, 1)] if items else None


def _extract_split_orient(source_name: str, document: Mapping[Any, Any]) -> list[Any] | None:
    """Read `{"columns": [names], "data": [[cells]]}`."""
    names, rows = document.get("columns"), document.get("data")
    if not (isinstance(names, list) and isinstance(rows, list) and all(isinstance(cells, list) for cells in rows)):
        return None
    if len(set(map(str, names))) < len(names) or any(len(cells) != len(names) for cells in rows):
        raise ClozekitError(
            f"{source_name}: 'columns' does not match 'data'. Write unique names, and one cell per name in each row."
        )
    return [dict(zip(map(str, names), cells, strict=True)) for cells in rows]


def _extract_columns(document: Mapping[Any, Any], options: ReadOptions) -> list[Any] | None:
    """Read `{column: {index: cell}}`, its transpose `{index: {column: cell}}`, or `{column: [cells]}`."""
    values, has_column_names = list(document.values()), _has_column_name(document, options)
    if all(isinstance(value, Mapping) for value in values):
        if not has_column_names and (_has_column_name(values[0], options) or _are_integers(document)):
            return values
        if not all(value.keys() == values[0].keys() for value in values):
            return None
        return [{name: cells[index] for name, cells in document.items()} for index in values[0]]
    if not (has_column_names and all(isinstance(value, list) and len(value) == len(values[0]) for value in values)):
        return None
    # A list of words and a parallel list of tags are one row.
    cell_lists = [document[key] for key in ("tokens", "words") if key in document] or values
    has_nested_cells = any(isinstance(cell, list) for cells in cell_lists for cell in cells)
    if "tags" in options.schema.annotation_types and not has_nested_cells:
        return None
    return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]


def _extract_row_lists(source_name: str, document: Mapping[Any, Any], options: ReadOptions) -> list[Any] | None:
    """Read `{"data": [rows]}` or `{"train": [rows], "test": [rows]}`. Other keys are metadata."""
    lists = {str(key): value for key, value in document.items() if isinstance(value, list)}
    if _has_column_name([key for key, value in document.items() if not isinstance(value, list)], options):
        return None
    if split_names := [key for key in lists if key.lower() in SPLIT_ALIASES]:
        return [
            {**convert_to_mapping(f"{source_name}, {name!r}", item), DEFAULT_SPLIT: name}
            for name in split_names
            for item in lists[name]
        ]
    keys = [key for key in _ROW_LIST_KEYS if key in lists] or [
        key for key, items in lists.items() if _has_named_rows(items, options) and not _has_column_name([key], options)
    ]
    is_squad = keys in (["data"], ["paragraphs"]) and squad.ANNOTATION_TYPE in options.schema.annotation_types
    return lists[keys[0]] if len(keys) == 1 and not is_squad else None


def _has_named_rows(items: list[Any], options: ReadOptions) -> bool:
    return bool(items) and isinstance(items[0], Mapping) and _has_column_name(items[0], options)


def _has_column_name(keys: Iterable[Any], options: ReadOptions) -> bool:
    return options.selection.is_header(list(map(str, keys)))


def _are_integers(keys: Iterable[Any]) -> bool:
    return all(str(key).isdecimal() for key in keys)
