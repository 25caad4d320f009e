"""Parses questions, and locates their answers in the context."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from clozekit.data.cells import (
    get_text,
    is_blank,
    is_missing,
    is_true,
    parse_cell,
    parse_items,
    parse_offset,
    parse_text,
)
from clozekit.data.column_schemas import TEXT_NAMES, ColumnSchema
from clozekit.data.columns import ColumnSelection
from clozekit.data.offset_units import iter_offset_maps
from clozekit.data.parsers.base import RecordSchema, parse_tables, parse_unlabelled_row
from clozekit.data.rows import Row, Table
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.errors import ClozekitError
from clozekit.schemas.records import ParsedRecords, Record, Span

_OPTIONAL_ROLES = ("title", "start", "impossible")
_COLUMNS = ColumnSchema(
    {
        "text": ("context passage paragraph contexto 文脈 지문", TEXT_NAMES),
        "text2": ("question pregunta 質問 질문", "query text2"),
        "label": ("answers", "answer answertext respuesta 回答 答え 정답"),
        "start": ("answerstart",),
        "title": ("title",),
        "impossible": ("isimpossible",),
    },
    optional_roles=_OPTIONAL_ROLES,
    label_type="spans",
    allows_objects=True,
)
_MAX_OFFSET_ERROR = 5  # characters, for an answer that occurs more than once
_EMPTY_QUESTION = SkipReason("the question is empty", "Add the questions, or select their column with --text2.")


def parse_question_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    """Skip the training rows with an empty question. Evaluation rows are kept, so that a score covers the file."""
    records, names_to_save = parse_tables(tables, selection, parse_question)
    if not selection.labelled:
        return ParsedRecords(records, names_to_save)
    is_evaluation = selection.model_labels is not None
    empty_records = [record for record in records if is_blank(record.question)]
    scored = {record for record in empty_records if is_evaluation or record.split in ("dev", "test")}
    skipped = [record.location for record in empty_records if record not in scored]
    report_skipped_rows(_EMPTY_QUESTION, skipped, len(records))
    locations = [record.location for record in empty_records if record in scored]
    report_skipped_rows(_EMPTY_QUESTION, locations, len(records), are_scored=True)
    return ParsedRecords(
        [record for record in records if not is_blank(record.question) or record in scored], names_to_save
    )


def parse_question(row: Row, columns: Mapping[str, str]) -> Record:
    location, values = row
    if "label" in columns and is_missing(values.get(columns["text2"])):  # as pandas reads an empty cell
        row = location, {**values, columns["text2"]: ""}
    record = parse_unlabelled_row(row, columns)
    title, start_cell, is_impossible = (
        values.get(columns[role]) if role in columns else None for role in _OPTIONAL_ROLES
    )
    default_group = record.text if is_blank(title) else get_text(row, columns["title"])
    group = record.group if "group" in columns else default_group
    record = record._replace(text2=None, question=record.text2, group=group)
    if "label" not in columns:
        return record
    if is_true(is_impossible):
        return record._replace(answers=())

    answers = list(_iter_answers(record, columns["label"], values.get(columns["label"]), start_cell))
    exact_spans: list[Span] = []
    moved_spans: list[Span] = []
    for answer, annotated_start in answers:
        if (span := _locate_answer(record.text, answer, annotated_start)) is not None:
            (exact_spans if annotated_start in (span.start, None) else moved_spans).append(span)
    return record._replace(
        answers=tuple(answer for answer, _ in answers),
        answer_spans=tuple(dict.fromkeys(exact_spans + moved_spans)),
        answer_was_moved=bool(moved_spans) and not exact_spans,
    )


def _iter_answers(record: Record, column: str, cell: Any, start_cell: Any) -> Iterator[tuple[str, int | None]]:
    """Yield each non-empty answer and its annotated start offset, both without surrounding whitespace."""
    location = record.location
    if is_missing(cell):
        raise ClozekitError(f"{location}: {column!r} has no value. Add the answer, or an empty list if there is none.")
    # An answer such as "[1]" that occurs in the context is a text, not a list.
    value = cell if isinstance(cell, str) and cell.strip() != "[]" and cell.strip() in record.text else parse_cell(cell)
    if isinstance(value, str) and value.lstrip().startswith(("{'", '{"', "[{")):
        raise ClozekitError(f"{location}: {column!r} is not valid JSON. Write valid JSON, or only the answer text.")
    starts = parse_cell(start_cell)
    starts = starts if isinstance(starts, list) else [starts]
    for index, item in enumerate(parse_items(location, repr(column), value)):
        start = starts[index] if index < len(starts) else None
        if isinstance(item, Mapping):
            start = item.get("answer_start", item.get("start"))
        text = parse_text(location, "an answer's text", item.get("text") if isinstance(item, Mapping) else item)
        if text.strip():
            leading_space_count = len(text) - len(text.lstrip())
            yield text.strip(), None if is_blank(start) else parse_offset(location, start) + leading_space_count


def _locate_answer(context: str, answer: str, annotated_start: int | None) -> Span | None:
    """Return the span of `answer`, ignoring whitespace and NFC/NFD differences. A verbatim match has priority."""
    if annotated_start is not None and annotated_start >= 0 and context.startswith(answer, annotated_start):
        return Span(annotated_start, annotated_start + len(answer))
    forms = dict.fromkeys((answer, unicodedata.normalize("NFC", answer), unicodedata.normalize("NFD", answer)))
    pattern = re.compile("|".join(r"\s+".join(map(re.escape, form.split())) for form in forms))
    if (
        annotated_start is not None
        and 0 <= annotated_start < len(context)
        and (match := pattern.match(context, annotated_start))
    ):
        return Span(*match.span())
    if answer in context:
        pattern = re.compile(re.escape(answer))
    match = _find_occurrence(context, pattern, annotated_start)
    return Span(*match.span()) if match else None


def _find_occurrence(context: str, pattern: re.Pattern[str], annotated_start: int | None) -> re.Match[str] | None:
    """Return the only match, the unambiguously nearest one, or the one at `annotated_start` in another unit."""
    if (first_match := pattern.search(context)) is None or not pattern.search(context, first_match.start() + 1):
        return first_match
    if annotated_start is None or annotated_start < 0:
        return None
    if (nearest_start := _find_nearest_start(context, pattern, annotated_start)) is not None:
        return pattern.match(context, nearest_start)
    starts = (offset_map[annotated_start] for offset_map in iter_offset_maps(context) if annotated_start in offset_map)
    return next(filter(None, (pattern.match(context, start) for start in starts)), None)


def _find_nearest_start(context: str, pattern: re.Pattern[str], annotated_start: int) -> int | None:
    radius = 2 * _MAX_OFFSET_ERROR
    window = range(max(0, annotated_start - radius), min(len(context), annotated_start + radius + 1))
    matches = sorted((abs(start - annotated_start), start) for start in window if pattern.match(context, start))
    if not matches:
        return None
    distance, start = matches[0]
    is_unambiguous = len(matches) == 1 or matches[1][0] > 2 * distance + 1
    return start if distance <= _MAX_OFFSET_ERROR and is_unambiguous else None


QUESTION_SCHEMA = RecordSchema(
    _COLUMNS,
    parse_question_tables,
    ("answers",),
    preserves_offsets=True,
    allows_plain_text=False,
)
