"""Prodigy's export of relations. Its verdicts apply to every task, and are in `data.verdicts`."""

from clozekit.data.cells import get_objects
from clozekit.data.rows import Row


def expand_relations(row: Row, source_name: str) -> list[Row] | None:
    """Return one row per relation, from its head to its child."""
    location, values = row
    match values:
        case {"relations": [{"head_span": _}, *_]} | {"relations": [], "answer": str()} if "subject" not in values:
            return [
                (
                    f"{location}, relation {relation_number}",
                    {
                        **values,
                        "subject": relation.get("head_span"),
                        "object": relation.get("child_span"),
                        "relation": relation.get("label"),
                    },
                )
                for relation_number, relation in enumerate(get_objects(row, "relations"), 1)
            ]
    return None
