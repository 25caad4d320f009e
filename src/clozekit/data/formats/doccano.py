"""doccano's exports of classes and of relations. Its spans need no conversion."""

from collections.abc import Mapping
from typing import Any

from clozekit.data.cells import get_objects
from clozekit.data.input_file import ReadOptions
from clozekit.data.parsers.separated_labels import NUMBER_SIGN
from clozekit.data.rows import Row, RowStream
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.errors import ClozekitError

_EXPORT_KEYS = frozenset({"id", "text", "label", "Comments"})
_NOT_ANNOTATED = SkipReason(
    "the example has no label, and no other has several", "Annotate them, or pass --multi-label.", max_fraction=1
)


def convert_classes(stream: RowStream, options: ReadOptions) -> RowStream:
    """Split the `A#B` cells of a CSV export. In single-label data, skip the examples that are not yet annotated."""
    first_row, stream = stream.peek_first_row()
    selection = options.selection
    label_name = selection.explicit.get("label") or selection.saved.get("label", "label")
    if not (selection.labelled and label_name == "label" and _is_example(first_row)):
        return stream
    rows = list(stream.rows)
    if not all(_is_example(values) for _, values in rows):
        return stream._replace(rows=iter(rows))
    cells = [values["label"] for _, values in rows]
    if selection.multi_label is not False and _has_joined_names(cells):
        rows = [(location, {**values, "label": NUMBER_SIGN.split_names(values["label"])}) for location, values in rows]
    elif not selection.multi_label and _is_single_label(cells):
        report_skipped_rows(_NOT_ANNOTATED, [location for location, values in rows if not values["label"]], len(rows))
        rows = [row for row in rows if row[1]["label"]]
    return stream._replace(rows=iter(rows))


def _has_joined_names(cells: list[Any]) -> bool:
    """`FOOD#PRICE` is one class unless a part of such a name is also a class."""
    if not all(isinstance(cell, str) for cell in cells):
        return False
    texts = set(cells)
    return any(NUMBER_SIGN.occurs_in(text) and not texts.isdisjoint(NUMBER_SIGN.split_names(text)) for text in texts)


def _is_single_label(cells: list[Any]) -> bool:
    """With only one class, an empty list is a negative example."""
    has_one_label_at_most = all(
        len(cell) <= 1 if isinstance(cell, list) else not NUMBER_SIGN.occurs_in(cell) for cell in cells
    )
    return has_one_label_at_most and len({str(cell) for cell in cells if cell}) > 1


def _is_example(values: Any) -> bool:
    return isinstance(values, Mapping) and values.keys() >= _EXPORT_KEYS and isinstance(values["label"], str | list)


def expand_relations(row: Row, source_name: str) -> list[Row] | None:
    """Return one row per relation, whose `from_id` and `to_id` refer to the row's entities."""
    location, values = row
    relations = values.get("relations")
    if "entities" not in values or "subject" in values or not isinstance(relations, list):
        return None
    if not all(isinstance(relation, Mapping) and "from_id" in relation for relation in relations):
        return None
    entities = {str(entity.get("id")): entity for entity in get_objects(row, "entities")}
    rows: list[Row] = []
    for relation_number, relation in enumerate(relations, 1):
        relation_location = f"{location}, relation {relation_number}"
        fields = {**values, "relation": relation.get("type")}
        for role, key in (("subject", "from_id"), ("object", "to_id")):
            if (entity_id := str(relation.get(key))) not in entities:
                raise ClozekitError(
                    f"{relation_location}: {key!r} is {entity_id[:40]!r}, but no entity has that ID. Correct the ID."
                )
            fields[role] = entities[entity_id]
        rows.append((relation_location, fields))
    return rows
