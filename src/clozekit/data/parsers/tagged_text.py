"""Parses rows that have a text and its entity spans, or a list of words and their tags."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from clozekit.data.cells import is_blank, is_missing, parse_cell, parse_items, parse_label, parse_text
from clozekit.data.column_schemas import TEXT_NAMES, ColumnSchema, normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.base import RecordSchema, parse_unlabelled_row
from clozekit.data.parsers.tag_decoding import TaggedText, decode_tags
from clozekit.data.rows import Row, Table
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.data.spans import parse_spans, sort_unique_spans
from clozekit.data.words import align_words, infer_spaces, is_split_by_character, join_words
from clozekit.errors import ClozekitError
from clozekit.schemas.records import ParsedRecords, Record, Span
from clozekit.text.label_names import match_label_names

_WORD_LIST_NAMES = "tokens words"
_ANNOTATION_ID_KEY = "annotation_id"  # Label Studio omits the spans of an annotated text that has none
_COLUMNS = ColumnSchema(
    {
        "text": (TEXT_NAMES, _WORD_LIST_NAMES),
        "words": (_WORD_LIST_NAMES,),
        "label": ("entities spans ents", "nertags ner", "tags", "labels", "label", "upos", "postags pos"),
    },
    optional_roles=("words",),
    label_type="spans",
    allows_objects=True,
)


def parse_tagged_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    texts: list[TaggedText] = []
    names_to_save: dict[str, str] = {}
    for table in tables:
        if table.resolved_columns is None:
            rows, columns, names_to_save = selection.bind_columns(table)
            texts += (_parse_row(row, columns) for row in _select_annotated_rows(rows, columns.get("label")))
        else:  # from `build_tagged_stream`
            names_to_save = table.resolved_columns or names_to_save
            texts += (values["tagged_text"] for _, values in table.rows)
    return ParsedRecords(_apply_model_spellings(decode_tags(texts), selection.model_labels), names_to_save)


def _apply_model_spellings(records: list[Record], model_labels: Collection[str] | None) -> list[Record]:
    """Rename the entity types or word tags that the model spells differently."""
    if not model_labels:
        return records
    names = {span.label for record in records for span in record.entities or record.words or ()}
    spellings = match_label_names(names, model_labels)

    def rename_spans(spans: tuple[Span, ...] | None) -> tuple[Span, ...] | None:
        return spans and sort_unique_spans(Span(start, end, spellings.get(name, name)) for start, end, name in spans)

    return [
        record._replace(entities=rename_spans(record.entities), words=rename_spans(record.words)) for record in records
    ]


def _select_annotated_rows(rows: list[Row], column: str | None) -> list[Row]:
    def is_annotated(values: Mapping[str, Any]) -> bool:
        return column is None or not (is_missing(values.get(column)) and is_blank(values.get(_ANNOTATION_ID_KEY)))

    reason = SkipReason(f"{column!r} has no value", "Write [] for a text without entities.")
    report_skipped_rows(reason, [location for location, values in rows if not is_annotated(values)], len(rows))
    return [row for row in rows if is_annotated(row[1])]


def _parse_row(row: Row, columns: Mapping[str, str]) -> TaggedText:
    location, values = row
    words = _parse_words(row, columns)
    # Only this row is inspected, so that its text does not depend on the other rows of the file or batch.
    is_character_level = is_split_by_character([words or []])
    has_text = _parse_scalar_list(row, columns["text"]) is None
    record = parse_unlabelled_row(row if has_text else (location, {**values, columns["text"]: ""}), columns)
    items = _parse_annotations(row, columns["label"]) if "label" in columns else None

    if (
        items is not None
        and has_text
        and (not items or any(isinstance(parse_cell(item), list | Mapping) for item in items))
    ):
        return TaggedText(record._replace(entities=_parse_entities(record, items)))
    if words is None and items is None:
        return TaggedText(record)
    words = record.text.split() if words is None else words
    aligned_text = align_words(record.text, words) if has_text else None
    if aligned_text is None and has_text and items is None:
        return TaggedText(record)
    text, spans = aligned_text or join_words(words, [False] * len(words) if is_character_level else infer_spaces(words))
    tags = None if items is None else _parse_tags(location, columns["label"], items, len(words))
    return TaggedText(record._replace(text=text, words=spans), tags, (), is_character_level and " " in text)


def _parse_scalar_list(row: Row, column: str) -> list[Any] | None:
    value = row[1].get(column)
    # In a text column, "[1]" is a text.
    if not (isinstance(value, str) and normalize_column_name(column) in TEXT_NAMES.split()):
        value = parse_cell(value)
    return value if isinstance(value, list) and not any(isinstance(item, Mapping) for item in value) else None


def _parse_words(row: Row, columns: Mapping[str, str]) -> list[str] | None:
    for column in (columns[role] for role in ("text", "words") if role in columns):
        if (items := _parse_scalar_list(row, column)) is not None:
            words = [parse_text(row[0], f"a word in {column!r}", item) for item in items]
            if "" in words:
                raise ClozekitError(f"{row[0]}: word {words.index('') + 1} is empty. Remove it and its tag.")
            return words
    return None


def _parse_annotations(row: Row, column: str) -> list[Any]:
    value = parse_cell(row[1].get(column))
    if is_missing(value):
        return []
    if isinstance(value, str):
        if value.lstrip().startswith(("[", "{")):
            raise ClozekitError(f"{row[0]}: {column!r} is not a valid list. Write it as JSON.")
        return value.split()
    return parse_items(row[0], repr(column), value)


def _parse_entities(record: Record, items: list[Any]) -> tuple[Span, ...]:
    spans = parse_spans(record.location, record.text, items)
    for start, end, label in spans:
        if not label:
            raise ClozekitError(f"{record.location}: the span {start}-{end} has no type. Add a 'label' to it.")
    return sort_unique_spans(spans)


def _parse_tags(location: str, column: str, items: list[Any], word_count: int) -> list[str]:
    if any(isinstance(item, list | tuple | Mapping) for item in items):
        raise ClozekitError(f"{location}: spans have character offsets, but the row has only words. Add its 'text'.")
    if len(items) != word_count:
        raise ClozekitError(
            f"{location}: {word_count} words, but {len(items)} tags in {column!r}. Write the words as a list in "
            "'tokens', with one tag per word."
        )
    tags = [parse_label(location, repr(column), item) for item in items]
    if tags and all(tag.lstrip("-").isdecimal() for tag in tags):
        raise ClozekitError(
            f"{location}: the tags in {column!r} are integers, which do not identify entity boundaries. Write their "
            "names, such as B-PER, or pass a datasets.Dataset whose column has ClassLabel names."
        )
    return tags


TAGGED_TEXT_SCHEMA = RecordSchema(_COLUMNS, parse_tagged_tables, ("tags",), preserves_offsets=True)
