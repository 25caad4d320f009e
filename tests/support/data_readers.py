"""Calls the data readers with a schema name and default options."""

from clozekit.data.columns import ColumnSelection
from clozekit.data.input_rows import InputRowReader
from clozekit.data.parsers.choices import CHOICE_SCHEMA
from clozekit.data.parsers.classes import CLASSIFICATION_SCHEMA
from clozekit.data.parsers.passages import PASSAGE_INPUT_SCHEMA, PASSAGE_SCHEMA
from clozekit.data.parsers.questions import QUESTION_SCHEMA
from clozekit.data.parsers.relations import RELATION_SCHEMA
from clozekit.data.parsers.scores import SCORED_TEXT_SCHEMA, TEXT_SCHEMA
from clozekit.data.parsers.tagged_text import TAGGED_TEXT_SCHEMA
from clozekit.data.reader import load_records

SCHEMAS = {
    "classify": CLASSIFICATION_SCHEMA,
    "similarity": SCORED_TEXT_SCHEMA,
    "texts": TEXT_SCHEMA,
    "tag": TAGGED_TEXT_SCHEMA,
    "relation": RELATION_SCHEMA,
    "qa": QUESTION_SCHEMA,
    "multiple-choice": CHOICE_SCHEMA,
    "retrieve": PASSAGE_SCHEMA,
    "queries": PASSAGE_INPUT_SCHEMA,
}


def read_source(schema_name, source, explicit=None, *, saved=None, encoding="utf-8", **selection_options):
    """Return the records and the column names to save."""
    selection = ColumnSelection(explicit or {}, saved or {}, **selection_options)
    return load_records(SCHEMAS[schema_name], source, encoding, selection)


def read_records(schema_name, source, explicit=None, **options):
    return read_source(schema_name, source, explicit, **options).rows


def read_input_rows(schema_name, source):
    """Read `source` as prediction does."""
    blocks = InputRowReader(SCHEMAS[schema_name], ColumnSelection(labelled=False)).iter_blocks(source)
    return [input_row for block in blocks for input_row in block]


def get_span_texts(record, field="entities"):
    return [(record.text[start:end], label) for start, end, label in getattr(record, field)]
