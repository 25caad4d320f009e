"""FewRel, and the variants of its rows that OpenNRE and the Hugging Face Hub distribute."""

from collections.abc import Mapping
from typing import Any

from clozekit.data.cells import parse_cell, parse_offset
from clozekit.data.datasets.word_offsets import WordRange, build_relation_row, get_words
from clozekit.data.rows import Row
from clozekit.errors import ClozekitError


def expand_relations(row: Row, source_name: str) -> list[Row] | None:
    """Return one row per example of `{relation: [examples]}`."""
    document = row[1]
    if not all(isinstance(items, list) for items in document.values()):
        return None
    pairs = [(relation, item) for relation, items in document.items() for item in items]
    if not pairs or not all(isinstance(item, Mapping) and "h" in item and "relation" not in item for _, item in pairs):
        return None
    return [
        (f"{source_name}, item {item_number}", {**item, "relation": relation})
        for item_number, (relation, item) in enumerate(pairs, 1)
    ]


def convert_arguments(row: Row, source_name: str) -> list[Row] | None:
    location, values = row
    if "h" in values and "t" in values and "subject" not in values:
        head, tail = values["h"], values["t"]
        if get_words(values) is None:  # `pos` has character offsets
            return [(location, {**values, "subject": head, "object": tail})]
    elif isinstance(head := values.get("head"), Mapping) and "indices" in head and get_words(values) is not None:
        tail = values.get("tail")
    else:
        return None
    return [build_relation_row(row, _parse_argument(location, head), _parse_argument(location, tail))]


def _parse_argument(location: str, argument: Any) -> WordRange:
    """Return the first mention. `pos` has an exclusive end; the other forms list the indices of each mention."""
    match parse_cell(argument):
        case {"pos": [start, end]} as fields:
            return WordRange(parse_offset(location, start), parse_offset(location, end) - 1, fields.get("type"))
        case [_, _, [[*indices], *_]] | {"indices": [[*indices], *_]} if indices:
            return WordRange(parse_offset(location, indices[0]), parse_offset(location, indices[-1]))
    raise ClozekitError(
        f'{location}: the argument {str(argument)[:60]!r} has no word indices. Write it as ["name", "id", [[0, 1]]].'
    )
