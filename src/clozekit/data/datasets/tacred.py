"""The TAC Relation Extraction Dataset (TACRED), whose arguments are ranges of word indices.

The original's ends are inclusive. The copy on the Hugging Face Hub has the same keys, but exclusive ends.
"""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import Any

from clozekit.data.cells import parse_cell, parse_number, parse_offset
from clozekit.data.datasets.word_offsets import WordRange, build_relation_row, get_words
from clozekit.data.input_file import ReadOptions
from clozekit.data.rows import RawRow, RowStream
from clozekit.errors import ClozekitError

log = logging.getLogger(__name__)

_PREFIXES = ("subj", "obj")
_SAMPLE_ROWS = 200
_MIN_CONCLUSIVE_ROWS = 20  # so many rows have a one-word argument, whose inclusive end equals its start
_HUB_ROOT_HEAD = -1  # the Hub's copy also shifts `stanford_head`, in which the original's root is 0


def convert_word_indices(stream: RowStream, options: ReadOptions) -> RowStream:
    first_row, stream = stream.peek_first_row()
    if not _has_word_indices(first_row):
        return stream
    sample = list(islice(stream.rows, _SAMPLE_ROWS))
    if has_exclusive_ends := _has_exclusive_ends([values for _, values in sample if _has_word_indices(values)]):
        log.info("%s: subj_end and obj_end are read as exclusive, as in the Hub's copy of TACRED.", stream.name)
    return RowStream(stream.name, (_convert_row(row, has_exclusive_ends) for row in chain(sample, stream.rows)))


def _has_word_indices(values: Any) -> bool:
    has_keys = isinstance(values, Mapping) and "subj_start" in values and not values.keys() & {"subject", "subj"}
    return has_keys and get_words(values) is not None


def _has_exclusive_ends(rows: Sequence[Mapping[str, Any]]) -> bool:
    ranges = [
        (
            parse_number(values.get(f"{prefix}_start")),
            parse_number(values.get(f"{prefix}_end")),
            get_words(values) or (),
        )
        for values in rows
        for prefix in _PREFIXES
    ]
    if any(start == end for start, end, _ in ranges):
        return False
    head_lists = (parse_cell(values.get("stanford_head")) for values in rows)
    return (
        len(rows) >= _MIN_CONCLUSIVE_ROWS
        or any(end == len(words) for _, end, words in ranges)
        or any(isinstance(heads, list) and _HUB_ROOT_HEAD in heads for heads in head_lists)
    )


def _convert_row(row: RawRow, has_exclusive_ends: bool) -> RawRow:
    location, values = row
    if not _has_word_indices(values):
        return row
    try:
        subject, object_ = (
            WordRange(
                parse_offset(location, values.get(f"{prefix}_start")),
                parse_offset(location, values.get(f"{prefix}_end")) - has_exclusive_ends,
                values.get(f"{prefix}_type"),
            )
            for prefix in _PREFIXES
        )
        return build_relation_row(row, subject, object_)
    except ClozekitError as error:
        return location, error
