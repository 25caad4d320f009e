"""Parses queries and their relevant passages. A record's `question` is the query, and its `text` the passage.

An input for prediction may lack either, which is then "". If it has only a bare text, its `question` is None.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from clozekit.data.cells import is_true, parse_cell, parse_number, parse_optional_text
from clozekit.data.column_lookup import build_column_error
from clozekit.data.column_schemas import TEXT_NAMES, ColumnSchema, normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.base import RecordSchema, parse_unlabelled_row
from clozekit.data.rows import Row, Table
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.errors import ClozekitError
from clozekit.schemas.records import ParsedRecords, Record

log = logging.getLogger(__name__)

ANNOTATION_TYPE = "passages"
DISTRACTORS_KEY = "<distractors>"  # a format sets it to passages that are ranked in evaluation, but not trained on

_COLUMNS = ColumnSchema(
    {
        "text": ("query consulta クエリ 쿼리", "question anchor pregunta 質問 질문"),
        "text2": (
            "passage pasaje",
            "positive positives pos context paragraph contexto 文脈 지문",
            "answer",
            TEXT_NAMES,
        ),
        "label": ("relevance relevant", "score", "label"),
        "title": ("title",),
        "impossible": ("isimpossible",),
    },
    optional_roles=("label", "title", "impossible"),
    label_type="spans",
)
_NEGATIVE_COLUMN = re.compile(r"(hard)?neg(ative)?(passage)?s?\d*")
_RELEVANCE_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_MISSING_TEXT = SkipReason(
    "the query or its passage is empty", "Fill them in, or select their columns with --text and --text2."
)


def parse_passage_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    """Return a record per relevant pair. A passage with a relevance of 0 or less becomes a negative of its query."""
    records: list[Record] = []
    names_to_save: dict[str, str] = {}
    for table in tables:
        rows, columns, names_to_save = selection.bind_columns(table)
        has_relevance = "label" in columns and any(_parse_relevance(row, columns) is not None for row in rows)
        if not has_relevance and "label" not in selection.explicit:  # such as a topic
            columns.pop("label", None)
            names_to_save.pop("label", None)
        negative_columns = [name for name in table.columns if _NEGATIVE_COLUMN.fullmatch(normalize_column_name(name))]
        records += (record for row in rows for record in _iter_pairs(row, columns, negative_columns))
    locations = [record.location for record in records if not (record.question and record.text)]
    report_skipped_rows(_MISSING_TEXT, locations, len(records))
    return ParsedRecords(_fold_irrelevant_pairs([row for row in records if row.question and row.text]), names_to_save)


def _iter_pairs(row: Row, columns: Mapping[str, str], negative_columns: Sequence[str]) -> Iterator[Record]:
    location, values = row
    query = _get_optional_text(row, columns["text"])
    record = parse_unlabelled_row((location, {**values, columns["text"]: "", columns["text2"]: ""}), columns)
    relevance = _parse_relevance(row, columns) if "label" in columns else 1.0
    if relevance is None:
        raise ClozekitError(
            f"{location}: the relevance in {columns['label']!r} is {str(values.get(columns['label']))[:40]!r}. Write a "
            "number, with 0 for a passage that does not answer the query."
        )
    title = _get_optional_text(row, columns["title"]) if "title" in columns else ""
    record = record._replace(
        text2=None,
        question=query,
        score=0.0 if _is_unanswerable(values, columns) else relevance,
        group=record.group if "group" in columns else title or query,
        negatives=tuple(text for column in negative_columns for text in _parse_texts(row, column)),
        distractors=tuple(values.get(DISTRACTORS_KEY, ())),
    )
    return (record._replace(text=passage) for passage in _parse_texts(row, columns["text2"]) or [""])


def _is_unanswerable(values: Mapping[str, Any], columns: Mapping[str, str]) -> bool:
    """Recognize such a question in SQuAD's own layout, and in that of `datasets`."""
    answers = parse_cell(values.get("answers"))
    has_no_answer = parse_cell(answers.get("text") if isinstance(answers, Mapping) else answers) == []
    return has_no_answer or ("impossible" in columns and is_true(values.get(columns["impossible"])))


def _parse_relevance(row: Row, columns: Mapping[str, str]) -> float | None:
    value = row[1].get(columns["label"])
    return _RELEVANCE_WORDS.get(str(value).strip().lower(), parse_number(value))


def _get_optional_text(row: Row, column: str | None) -> str:
    return parse_optional_text(row[0], repr(column), row[1].get(column)) if column else ""


def _parse_texts(row: Row, column: str) -> list[str]:
    """Return the non-blank texts of a cell that has one text or a list of them."""
    cell: Any = row[1].get(column)
    items = parse_cell(cell)
    if not isinstance(items, list) or (isinstance(cell, str) and not all(isinstance(item, str) for item in items)):
        items = [cell]
    return [text for item in items if (text := parse_optional_text(row[0], repr(column), item))]


def _fold_irrelevant_pairs(records: Sequence[Record]) -> list[Record]:
    """The passages of a query that has no relevant one are only ranked in evaluation."""
    relevant, irrelevant = [], defaultdict[tuple[str | None, str | None], list[str]](list)
    for record in records:
        if (record.score or 0) > 0:
            relevant.append(record)
        else:
            irrelevant[record.split, record.question].append(record.text)
    if not relevant:
        raise ClozekitError(f"{records[0].location} and every other row have a relevance of 0. Add relevant pairs.")
    if irrelevant_count := len(records) - len(relevant):
        log.info(f"{irrelevant_count:,} of {len(records):,} rows are no pairs: unanswerable, or of relevance 0.")
    negatives = [irrelevant.pop((row.split, row.question), ()) for row in relevant]
    relevant_passages = {(row.split, row.text) for row in relevant}
    other_passages = defaultdict[str | None, list[str]](list)
    for (split, _), passages in irrelevant.items():
        other_passages[split] += (passage for passage in passages if (split, passage) not in relevant_passages)
    return [
        row._replace(
            negatives=(*row.negatives, *texts), distractors=(*row.distractors, *other_passages.pop(row.split, ()))
        )
        for row, texts in zip(relevant, negatives, strict=True)
    ]


def parse_input_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    records = []
    for table in tables:
        rows, columns, _ = selection.bind_columns(table)
        if not selection.explicit and {*table.columns} >= {"text", "text2"}:  # as for a tuple of two strings
            columns = {"text": "text", "text2": "text2"}
        if not columns.keys() & {"text", "text2"}:
            cause = "no column is named query or passage. Select queries with --text, or passages with --text2"
            raise build_column_error(table, cause)
        has_titles = {*table.columns} >= {"_id", "title", "text"} and columns.get("text2") == "text"  # BEIR's corpus
        is_selected = has_titles or "text2" in selection.explicit or "text" in columns
        is_bare_text = not is_selected and normalize_column_name(columns["text2"]) == "text"
        for row in rows:
            passages = _parse_texts(row, columns["text2"]) if "text2" in columns else []
            if len(passages) > 1:
                raise ClozekitError(
                    f"{row[0]}: {columns['text2']!r} has {len(passages):,} passages. Write one per row."
                )
            passage = " ".join([_get_optional_text(row, "title" if has_titles else None), *passages]).strip()
            query = None if is_bare_text else _get_optional_text(row, columns.get("text"))
            records.append(Record(passage, question=query, location=row[0]))
    return ParsedRecords(records, {})


PASSAGE_SCHEMA = RecordSchema(_COLUMNS, parse_passage_tables, ("answers", ANNOTATION_TYPE), allows_plain_text=False)
PASSAGE_INPUT_SCHEMA = replace(
    PASSAGE_SCHEMA,
    columns=ColumnSchema(
        {role: _COLUMNS.default_names[role] for role in ("text", "text2")}, optional_roles=("text", "text2")
    ),
    parse_tables=parse_input_tables,
    allows_plain_text=True,
)
