"""Applies an annotator's verdicts, which Prodigy writes as `answer`: accept, reject or ignore."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from clozekit.data.cells import is_blank, parse_cell
from clozekit.data.column_schemas import normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.rows import Row, Table
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows

_VERDICT_KEY, _SPANS_KEY = "answer", "spans"
_NEGATIVE_VERDICTS = {"reject", "ignore"}
_NOT_ACCEPTED = SkipReason("the annotator's answer is 'reject' or 'ignore'", "Add accepted rows.", max_fraction=1)


def apply_verdicts(table: Table, selection: ColumnSelection) -> Table:
    """Remove the rows and spans that were not accepted, unless `answer` is the column of a text or a label."""
    columns_by_name = {normalize_column_name(column): column for column in reversed(table.columns)}
    column = columns_by_name.get(_VERDICT_KEY)
    if column is None or not selection.labelled or _is_content_column(columns_by_name, selection):
        return table
    verdicts = [_get_verdict(values, column) for _, values in table.rows]
    if not any(verdicts) or not set(verdicts) <= {"", "accept", *_NEGATIVE_VERDICTS}:
        return table
    pairs = list(zip(table.rows, verdicts, strict=True))
    report_skipped_rows(_NOT_ACCEPTED, [row[0] for row, verdict in pairs if verdict in _NEGATIVE_VERDICTS], len(pairs))
    rows = [row for row, verdict in pairs if verdict not in _NEGATIVE_VERDICTS]
    rows = list(map(_filter_spans, rows)) if _SPANS_KEY in table.columns else rows
    return replace(table, rows=rows, columns=[name for name in table.columns if name != column])


def _is_content_column(names: Collection[str], selection: ColumnSelection) -> bool:
    """Return whether `answer` is selected for a role, or is the default label because no other column has answers."""
    selected_names = map(normalize_column_name, (*selection.explicit.values(), *selection.saved.values()))
    has_other_label = "label" in selection.explicit or any(name in names for name in ("answers", _SPANS_KEY))
    return _VERDICT_KEY in selected_names or (_VERDICT_KEY in selection.schema.header_names and not has_other_label)


def _get_verdict(values: Any, key: str = _VERDICT_KEY) -> str:
    value = values.get(key) if isinstance(values, Mapping) else None
    return "" if is_blank(value) else str(value).strip().lower()


def _filter_spans(row: Row) -> Row:
    """Keep the accepted spans. An accepted row without the key has no entities."""
    location, values = row
    spans = [] if is_blank(values.get(_SPANS_KEY)) else parse_cell(values[_SPANS_KEY])
    if not isinstance(spans, list):
        return row
    return location, {**values, _SPANS_KEY: [span for span in spans if _get_verdict(span) not in _NEGATIVE_VERDICTS]}
