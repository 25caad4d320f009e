"""Reads the texts of a corpus that is stored as a table, with one document per row."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path

from clozekit.data.cells import is_missing, parse_text
from clozekit.data.column_schemas import TEXT_NAMES, TEXT_PAIR_NAMES, ColumnSchema, normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.formats.registry import TABLE_SUFFIXES
from clozekit.data.input_file import ReadOptions
from clozekit.data.parsers.base import RecordSchema
from clozekit.data.rows import Row, convert_to_mapping
from clozekit.data.sources import open_streams
from clozekit.errors import ClozekitError, format_values
from clozekit.text.file_discovery import get_format_suffix

_TEXT_NAMES = f"{TEXT_NAMES} rawcontent article paragraph passage"  # in order of priority
_COLUMNS = ColumnSchema({"text": (_TEXT_NAMES,)}, pair_mode="optional")
_GOLD_LABEL_NAMES = {"label", "labels", "goldlabel"}


def iter_row_texts(path: Path, encoding: str, has_pairs: bool) -> Iterator[tuple[str, str]]:
    """Yield the location and text of each row. With `has_pairs`, the text is two tab-separated sentences."""
    for location, values in _iter_rows(path, encoding):
        if not (columns := _find_text_columns(tuple(values), has_pairs)):
            remedy = (
                "Name the columns 'text' and 'text2'."
                if has_pairs
                else "Name its column 'text' or, if each row is a sentence pair, pass --pairs."
            )
            raise ClozekitError(
                f"{location}: no column has a default name for the text. {remedy} The columns are "
                f"{format_values(values)}."
            )
        texts = [_get_text(location, values, column) for column in columns]
        yield location, "\t".join(" ".join(text.split()) for text in texts) if len(texts) > 1 else texts[0]


def is_labelled_table(path: Path, encoding: str) -> bool:
    is_table_file = get_format_suffix(path) in TABLE_SUFFIXES and path.is_file()
    first_rows = islice(_iter_rows(path, encoding), 1) if is_table_file else ()
    return any(normalize_column_name(column) in _GOLD_LABEL_NAMES for _, values in first_rows for column in values)


def _iter_rows(path: Path, encoding: str) -> Iterator[Row]:
    selection = ColumnSelection(labelled=False, schema=_COLUMNS)
    for stream in open_streams(path, ReadOptions(RecordSchema(_COLUMNS), selection, encoding, streaming=True)):
        for location, value in stream.rows:
            if isinstance(value, ClozekitError):
                raise value
            yield location, convert_to_mapping(location, value)


@lru_cache(256)
def _find_text_columns(columns: tuple[str, ...], has_pairs: bool) -> list[str]:
    columns_by_name = {normalize_column_name(column): column for column in reversed(columns)}
    candidates = [*(TEXT_PAIR_NAMES if has_pairs else ()), *((name,) for name in _TEXT_NAMES.split())]
    names = next((names for names in candidates if all(name in columns_by_name for name in names)), ())
    return [columns_by_name[name] for name in names]


def _get_text(location: str, values: Mapping[str, object], column: str) -> str:
    return "" if is_missing(values[column]) else parse_text(location, repr(column), values[column])
