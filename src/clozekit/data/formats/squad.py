"""SQuAD's nested layout. It is a row adapter, because JSON, Parquet and Python objects can all contain it."""

from collections.abc import Iterator, Mapping
from typing import Any

from clozekit.data.cells import get_objects
from clozekit.data.rows import Row

ANNOTATION_TYPE = "answers"
_CHILD_NAMES = {"data": "article", "paragraphs": "paragraph", "qas": "question"}


def flatten_questions(row: Row, source_name: str) -> list[Row] | None:
    """Return one row per question, with the fields of its paragraph and article."""
    is_nested = any(isinstance(row[1].get(key), list) for key in _CHILD_NAMES)
    return list(_iter_questions(row, source_name, {})) if is_nested else None


def _iter_questions(row: Row, source_name: str, parent_fields: Mapping[str, Any]) -> Iterator[Row]:
    location, node = row
    children_key = next((key for key in _CHILD_NAMES if key in node), None)
    fields = {**parent_fields, **{key: value for key, value in node.items() if key != children_key}}
    if children_key is None:
        question_id = node.get("id", node.get("guid"))
        yield location if question_id is None else f"{source_name}, question {question_id}", fields
        return
    for child_number, child in enumerate(get_objects(row, children_key), 1):
        child_location = f"{location}, {_CHILD_NAMES[children_key]} {child_number}"
        yield from _iter_questions((child_location, child), source_name, fields)
