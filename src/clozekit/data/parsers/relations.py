"""Parses sentences with a subject, an object and the relation between them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from clozekit.data.cells import get_label, is_blank
from clozekit.data.column_schemas import LABEL_NAMES, TEXT_NAMES, ColumnSchema
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.base import RecordSchema, parse_labelled_row, parse_tables
from clozekit.data.parsers.class_names import resolve_class_names
from clozekit.data.rows import Row, Table
from clozekit.data.spans import parse_spans, strip_span, validate_span
from clozekit.errors import ClozekitError
from clozekit.schemas.records import ParsedRecords, Record, Span

_ARGUMENT_ROLES = ("subject", "object")
_COLUMNS = ColumnSchema(
    {
        "text": (TEXT_NAMES,),
        "subject": ("subjectentity", "subject subj head e1 entity1"),
        "object": ("objectentity", "object obj tail e2 entity2"),
        "label": ("relation", LABEL_NAMES),
    },
    optional_roles=_ARGUMENT_ROLES,
    allows_objects=True,
)
ENTITY_MARKER = re.compile(r"(</?e[12]>)")


def parse_relation_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    records, names_to_save = parse_tables(tables, selection, parse_relation)
    if selection.labelled:
        records = resolve_class_names([records], selection.model_labels)
    return ParsedRecords(records, names_to_save)


def parse_relation(row: Row, columns: Mapping[str, str]) -> Record:
    record = parse_labelled_row(row, columns)
    location, values = row
    cells = [values.get(columns[role]) if role in columns else None for role in _ARGUMENT_ROLES]
    if ENTITY_MARKER.search(record.text) and all(is_blank(cell) or _is_plain_string(cell) for cell in cells):
        text, spans = _remove_markers(location, record.text)
        if record.label is None:
            markers = ENTITY_MARKER.finditer(record.text)
            record = record._replace(marker_spans=tuple(Span(*marker.span()) for marker in markers))
    elif any(map(is_blank, cells)):
        raise ClozekitError(
            f"{location}: a relation needs a subject and an object. Add the columns 'subject' and 'object', "
            "or mark them in the text with <e1>...</e1> and <e2>...</e2>."
        )
    else:
        text, spans = record.text, parse_spans(location, record.text, cells)
    subject_span, object_span = (
        span._replace(label=span.label or _get_entity_type(row, f"{columns.get(role, role)}_type"))
        for span, role in zip(spans, _ARGUMENT_ROLES, strict=True)
    )
    group = record.group if "group" in columns else text
    return record._replace(text=text, arguments=(subject_span, object_span), group=group)


def _is_plain_string(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.lstrip().startswith(("{", "["))


def _get_entity_type(row: Row, column: str) -> str:
    return "" if is_blank(row[1].get(column)) else get_label(row, column)


def _remove_markers(location: str, marked_text: str) -> tuple[str, list[Span]]:
    """Return the text without markers, and the spans of <e1> and <e2> without surrounding whitespace."""
    segments = ENTITY_MARKER.split(marked_text)  # texts at even indices, markers at odd indices
    if sorted(segments[1::2]) != ["</e1>", "</e2>", "<e1>", "<e2>"]:
        raise ClozekitError(f"{location}: the markers are incomplete. Write <e1>...</e1> and <e2>...</e2> once each.")
    text = "".join(segments[::2])
    offsets = {segments[index]: sum(map(len, segments[:index:2])) for index in range(1, len(segments), 2)}
    spans = [Span(offsets[f"<{name}>"], offsets[f"</{name}>"]) for name in ("e1", "e2")]
    return text, [strip_span(text, validate_span(location, text, span)) for span in spans]


RELATION_SCHEMA = RecordSchema(
    _COLUMNS,
    parse_relation_tables,
    ("relations",),
    preserves_offsets=True,
    skips_blank_rows=True,
)
