"""Parses texts or pairs with a score, or with an optional class or score."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import filterfalse

from clozekit.data.cells import get_label, is_blank, parse_number
from clozekit.data.column_schemas import LABEL_NAMES, TEXT_NAMES, ColumnSchema
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.base import RecordSchema, parse_labelled_row, parse_tables, parse_unlabelled_row
from clozekit.data.parsers.class_names import NULL_MARKERS
from clozekit.data.rows import Row, Table
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.errors import ClozekitError
from clozekit.schemas.records import ParsedRecords, Record

_SCORE_NAMES = (
    "score similarity similarityscore relatedness relatednessscore goldscore labels.label "
    "puntuación similitud スコア 類似度 점수 유사도"
)
_RATING_NAMES = "rating stars"
_SCORED_TEXT_COLUMNS = ColumnSchema(
    {"text": (TEXT_NAMES,), "label": (_SCORE_NAMES, "label labels goldlabel target", _RATING_NAMES)},
    pair_mode="preferred",
    label_type="score",
)
_TEXT_COLUMNS = ColumnSchema(
    {"text": (TEXT_NAMES,), "label": (LABEL_NAMES, _SCORE_NAMES)},
    optional_roles=("label",),
    pair_mode="optional",
    label_type="score",
)
_AMBIGUOUS_NUMBER = re.compile(r"[+\-\u2212]?[1-9]\d{0,2},\d{3}")
_GROUPED_NUMBER = re.compile(r"[+\-\u2212]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_MISSING_TEXT = SkipReason("a text is empty", "Remove those rows, or select another column with --text.")
_MISSING_SCORE = SkipReason("the score is missing", "Add the scores, or select another column with --label.")


def parse_scored_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    """Parse the scores of a table last, because all its cells determine what a comma in a number means."""
    records: list[Record] = []
    names_to_save: dict[str, str] = {}
    for table in tables:
        table_records, names_to_save = parse_tables([table], selection, parse_labelled_row)  # the score is in `label`
        records += _parse_scores(table_records, names_to_save["label"]) if selection.labelled else table_records
    if selection.labelled:
        records = _skip_records(records, _MISSING_SCORE, lambda record: record.score is None)
        records = _skip_records(records, _MISSING_TEXT, _has_empty_text)
    return ParsedRecords(records, names_to_save)


def _skip_records(records: list[Record], reason: SkipReason, is_skipped: Callable[[Record], bool]) -> list[Record]:
    report_skipped_rows(reason, [record.location for record in filter(is_skipped, records)], len(records))
    return list(filterfalse(is_skipped, records))


def _has_empty_text(record: Record) -> bool:
    return not all(text.strip() for text in (record.text, record.text2) if text is not None)


def _parse_scores(records: list[Record], column: str) -> list[Record]:
    cells = [unicodedata.normalize("NFKC", record.label or "") for record in records]
    unambiguous_cells = [cell for cell in cells if not _AMBIGUOUS_NUMBER.fullmatch(cell)]
    has_decimal_comma = any("," in cell and parse_number(cell) is not None for cell in unambiguous_cells)
    has_grouping_comma = not has_decimal_comma and any(map(_GROUPED_NUMBER.fullmatch, unambiguous_cells))
    scored_records = []
    for record, cell in zip(records, cells, strict=True):
        if _AMBIGUOUS_NUMBER.fullmatch(cell) and not (has_decimal_comma or has_grouping_comma):
            raise ClozekitError(
                f"{record.location}: the score {cell!r} is ambiguous, because its comma may separate thousands or "
                f"decimals. Write {cell.replace(',', '')} or {cell.replace(',', '.')}."
            )
        score = parse_number(cell.replace(",", "") if has_grouping_comma and _GROUPED_NUMBER.fullmatch(cell) else cell)
        if score is None and cell and cell not in NULL_MARKERS:
            raise ClozekitError(
                f"{record.location}: the score in {column!r} is {cell[:40]!r}, which is not a finite number. "
                "Write a number such as 3.5, or select another column with --label."
            )
        scored_records.append(record._replace(label=None, score=score))
    return scored_records


def parse_optionally_labelled_row(row: Row, columns: Mapping[str, str]) -> Record:
    """Keep any class, score or list in the label column as a string."""
    record = parse_unlabelled_row(row, columns)
    value = row[1].get(columns["label"]) if "label" in columns else None
    if is_blank(value):
        return record
    return record._replace(label=str(value) if isinstance(value, list) else get_label(row, columns["label"]))


SCORED_TEXT_SCHEMA = RecordSchema(_SCORED_TEXT_COLUMNS, parse_scored_tables)
SCORED_PAIR_SCHEMA = RecordSchema(replace(_SCORED_TEXT_COLUMNS, pair_mode="required"), parse_scored_tables)
TEXT_SCHEMA = RecordSchema(_TEXT_COLUMNS, partial(parse_tables, parse_row=parse_optionally_labelled_row))
