"""Label Studio's JSON-MIN and CSV exports: tables with one row per annotation, and one column per control."""

from collections.abc import Mapping
from typing import Any

from clozekit.data.cells import is_blank, parse_cell
from clozekit.data.formats.label_studio import NOT_ANNOTATED
from clozekit.data.formats.label_studio_results import parse_names
from clozekit.data.input_file import ReadOptions
from clozekit.data.rows import RawRow, RowStream
from clozekit.data.skipped_rows import report_skipped_rows

_ANNOTATION_KEYS = frozenset({"annotation_id", "annotator"})


def convert_annotation_rows(stream: RowStream, options: ReadOptions) -> RowStream:
    """Skip the tasks without an annotation, and unwrap the cells of taxonomies, ratings and numbers."""
    if not options.selection.labelled or options.streaming:
        return stream
    rows = list(stream.rows)
    if not any(_is_annotated(values) and values.keys() >= _ANNOTATION_KEYS for _, values in rows):
        return stream._replace(rows=iter(rows))
    is_skipped = [isinstance(values, Mapping) and not _is_annotated(values) for _, values in rows]
    pairs = list(zip(rows, is_skipped, strict=True))
    report_skipped_rows(NOT_ANNOTATED, [row[0] for row, skip in pairs if skip], len(rows))
    return stream._replace(rows=(_unwrap_cells(row) for row, skip in pairs if not skip))


def _is_annotated(values: Any) -> bool:
    return isinstance(values, Mapping) and not is_blank(values.get("annotation_id"))


def _unwrap_cells(row: RawRow) -> RawRow:
    location, values = row
    if not isinstance(values, Mapping):
        return row
    return location, {name: _unwrap_cell(location, cell) for name, cell in values.items()}


def _unwrap_cell(location: str, cell: Any) -> Any:
    match parse_cell(cell):
        case [{"taxonomy": paths}]:
            return parse_names(location, paths)
        case [{"rating": number}] | [{"number": number}]:
            return number
    return cell
