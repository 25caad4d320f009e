"""The Korean Language Understanding Evaluation benchmark (KLUE)."""

import re
from collections.abc import Mapping
from typing import Any

from clozekit.data.cells import parse_cell, parse_offset
from clozekit.data.conll_dialects import ConllDialect
from clozekit.data.rows import Row

_DEPENDENCY_COLUMNS = ["index", "wordform", "lemma", "pos", "head", "deprel"]

# KLUE-DP. KLUE-NER has the same comment, with the ID and text of the next sentence.
CONLL_DIALECT = ConllDialect(
    _DEPENDENCY_COLUMNS,
    text_comment=re.compile(r"## \S+\t(.*)"),
    matches_row=lambda cells: cells[_DEPENDENCY_COLUMNS.index("head")].isdecimal(),
    has_space_after=lambda cells: True,
)


def convert_inclusive_ends(row: Row, source_name: str) -> list[Row] | None:
    """Convert the spans of KLUE-RE, which have `start_idx` and an inclusive `end_idx`."""
    location, values = row
    cells = {name: _convert_spans(location, cell) for name, cell in values.items() if "end_idx" in str(cell)}
    return [(location, {**values, **cells})] if cells else None


def _convert_spans(location: str, cell: Any) -> Any:
    value = parse_cell(cell)
    if isinstance(value, list):
        return [_convert_spans(location, item) for item in value]
    if isinstance(value, Mapping) and value.keys() >= {"start_idx", "end_idx"}:
        return {**value, "span": [value["start_idx"], parse_offset(location, value["end_idx"]) + 1]}
    return cell
