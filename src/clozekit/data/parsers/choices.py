"""Parses multiple-choice rows. A record's `text` is the question, `text2` the context, and `label` an index from 0."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from string import ascii_lowercase
from typing import Any, NamedTuple

from clozekit.data.cells import is_blank, parse_cell, parse_items, parse_number, parse_optional_text
from clozekit.data.column_lookup import build_column_error
from clozekit.data.column_schemas import TEXT_NAMES, ColumnSchema, normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.base import RecordSchema, parse_unlabelled_row
from clozekit.data.rows import Row, Table
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.errors import ClozekitError, format_values
from clozekit.schemas.records import ParsedRecords, Record

_COLUMNS = ColumnSchema(
    {
        "text": (
            "question pregunta 質問 問題 질문",
            "sent2 query prompt question.stem",
            "startphrase ctx goal",
            TEXT_NAMES,
        ),
        "text2": ("context passage article paragraph contexto 文脈 지문", "sent1 premise text"),
        "label": (
            "label goldlabel answerkey answerindex etiqueta ラベル 라벨",
            "answer correctanswer correct gold respuesta 正解 答え 정답",
        ),
    },
    optional_roles=("text2",),
    label_type="spans",
)
_MAX_CHOICE_COUNT = 100
_LIST_NAMES = ("choices", "options", "endings", "candidates", "question.choices", "opciones", "選択肢", "선택지")
_CHOICE_COLUMN = re.compile(r"(choice|ending|option|answer|sol|opción|opcion|選択肢|선택지|)(\d{1,3}|[a-z])")
_LETTER = re.compile(r"\(?([a-z])[.)]?")
_MISSING_LABEL = SkipReason("the label is missing", "Add the labels, or select another column with --label.")
_EMPTY_TEXT_REMEDY = "Fill it in. A row with fewer choices than others leaves its last columns empty."
_EMPTY_TEXT = SkipReason("the question or a choice is empty", _EMPTY_TEXT_REMEDY)


class _ChoiceColumns(NamedTuple):
    names: list[str]  # one column of lists, or one column per choice
    starts_at_one: bool = False  # as in option1, option2


class _ParsedRow(NamedTuple):
    record: Record  # its `label` is the cell as written
    keys: list[str]  # the row's own names for its choices, if it has any


def parse_choice_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    records: list[Record] = []
    names_to_save: dict[str, str] = {}
    for table in tables:
        rows, columns, names_to_save = selection.bind_columns(table)
        if normalize_column_name(columns["text"]) == "startphrase" and "text2" not in selection.explicit:
            columns.pop("text2", None)  # in SWAG, that column already starts with the context
            names_to_save.pop("text2", None)
        choice_columns = _find_choice_columns(table, columns)
        parsed_rows = [_parse_row(row, columns, choice_columns) for row in rows]
        incomplete_locations = [row.record.location for row in parsed_rows if not _is_complete(row.record)]
        if selection.labelled:
            report_skipped_rows(_EMPTY_TEXT, incomplete_locations, len(rows))
            report_skipped_rows(_MISSING_LABEL, [row.location for row, _ in parsed_rows if not row.label], len(rows))
            valid_rows = [row for row in parsed_rows if row.record.label and _is_complete(row.record)]
            records += _resolve_labels(valid_rows, choice_columns.starts_at_one)
        elif incomplete_locations:
            raise ClozekitError(f"{incomplete_locations[0]}: {_EMPTY_TEXT.cause}. {_EMPTY_TEXT_REMEDY}")
        else:
            records += (row.record for row in parsed_rows)
    return ParsedRecords(records, names_to_save)


def _is_complete(record: Record) -> bool:
    return bool(record.text) and all(record.choices or ())


def _find_choice_columns(table: Table, assigned: Mapping[str, str]) -> _ChoiceColumns:
    columns = [column for column in table.columns + table.object_columns if column not in assigned.values()]
    names = {unicodedata.normalize("NFKC", normalize_column_name(column)): column for column in columns}
    if list_name := next((name for name in _LIST_NAMES if name in names), None):
        return _ChoiceColumns([names[list_name]])
    series: dict[str, dict[int, str]] = {}  # by prefix, and then by position
    for match in filter(None, map(_CHOICE_COLUMN.fullmatch, names)):
        position = int(match[2]) if match[2].isdecimal() else ascii_lowercase.index(match[2])
        series.setdefault(match[1], {})[position] = names[match[0]]
    for by_position in sorted(series.values(), key=len, reverse=True):
        first = min(by_position)
        end = next(position for position in count(first) if position not in by_position)
        if first <= 1 and end - first > 1:
            if end + 1 in by_position:
                cause = f"the column of the choice after {by_position[end - 1]!r} is missing. Rename the columns"
                raise build_column_error(table, cause)
            return _ChoiceColumns([by_position[position] for position in range(first, end)], first == 1)
    raise build_column_error(
        table, "no column has the choices. Name a column of lists choices, or one column each choice0, choice1 or A, B"
    )


def _parse_row(row: Row, columns: Mapping[str, str], choice_columns: _ChoiceColumns) -> _ParsedRow:
    location, values = row
    texts = {columns[role]: "" for role in columns.keys() & {"text", "text2"} if is_blank(values.get(columns[role]))}
    record = parse_unlabelled_row((location, {**values, **texts}), columns)
    items: list[Any] = [values.get(name) for name in choice_columns.names]
    if len(items) == 1 and is_blank(items[0]):
        items *= 2
    elif len(items) == 1:
        items = parse_items(location, repr(choice_columns.names[0]), parse_cell(items[0]))
        if len(items) == 1 and isinstance(items[0], Mapping) and "text" not in items[0]:
            items = [{"label": key, "text": text} for key, text in items[0].items()]
    else:
        while len(items) > 2 and is_blank(items[-1]):
            items.pop()
    if not 2 <= len(items) <= _MAX_CHOICE_COUNT:
        raise ClozekitError(
            f"{location}: the number of choices is {len(items):,}; expected 2 to {_MAX_CHOICE_COUNT}. Write them as a "
            'list, such as ["tea", "soup"].'
        )

    objects = [item if isinstance(item, Mapping) else {"text": item} for item in items]
    record = record._replace(
        text=record.text.strip(),
        text2=(record.text2 or "").strip() or None,
        choices=tuple(parse_optional_text(location, "a choice", item.get("text")) for item in objects),
        label=parse_optional_text(location, "the label", values.get(columns["label"])) if "label" in columns else None,
    )
    return _ParsedRow(
        record, [parse_optional_text(location, "a choice's label", item.get("label")) for item in objects]
    )


def _resolve_labels(rows: Sequence[_ParsedRow], starts_at_one: bool) -> list[Record]:
    """Replace each label by an index. The table's form of labels is the one that fits the most rows."""
    row_readings = [_read_label(row, starts_at_one) for row in rows]
    counts = Counter(form for readings in row_readings for form in readings)
    table_forms = {form for form, form_count in counts.items() if form_count == max(counts.values())}
    records = []
    for (record, _), readings in zip(rows, row_readings, strict=True):
        forms, choices = readings.keys() & table_forms, record.choices or ()
        if not (indices := {readings[form] for form in forms}):
            expected = (
                f"its {' or '.join(sorted(table_forms))}" if table_forms else "an index from 0, a letter or its text"
            )
            raise ClozekitError(
                f"{record.location}: the label {str(record.label)[:40]!r} is none of the choices, "
                f"{format_values(choices)}. Identify the correct one by {expected}, in the same way in every row."
            )
        if len(indices) > 1:
            meanings = " or ".join(f"{choices[readings[form]][:40]!r} (as its {form})" for form in sorted(forms))
            raise ClozekitError(
                f"{record.location}: the label {record.label!r} can mean {meanings}. Write every label as "
                f"{'an index from 0' if 'letter' in forms else 'a letter, with A for the first choice'}."
            )
        records.append(record._replace(label=str(indices.pop())))
    return records


def _read_label(row: _ParsedRow, starts_at_one: bool) -> dict[str, int]:
    """Return the index that the label means in each of its possible forms."""
    label, choices = str(row.record.label), list(row.record.choices or ())
    folded_label, folded_choices = _fold_text(label), list(map(_fold_text, choices))
    if folded_label in (keys := list(map(_fold_text, row.keys))):
        return {"label": keys.index(folded_label)}
    readings = {}
    if folded_label in folded_choices:
        readings["text"] = choices.index(label) if label in choices else folded_choices.index(folded_label)
    if match := _LETTER.fullmatch(folded_label):
        readings["letter"] = ascii_lowercase.index(match[1])
    if (number := parse_number(label)) is not None and number.is_integer():
        readings |= {"index from 0": int(number)} | ({"number from 1": int(number) - 1} if starts_at_one else {})
    return {form: index for form, index in readings.items() if 0 <= index < len(choices)}


def _fold_text(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


CHOICE_SCHEMA = RecordSchema(_COLUMNS, parse_choice_tables, allows_plain_text=False)
