"""Fingerprint inputs, compared with the values stored for format version 1."""

import json
from collections import namedtuple
from pathlib import Path

import pytest

from clozekit.schemas import options
from clozekit.schemas.record_serialization import format_record, serialize_record
from clozekit.schemas.records import Record, Span
from clozekit.storage.fingerprint import compute_fingerprint, get_hashed_fields

FORMAT_1 = json.loads((Path(__file__).parent / "stored/1/fingerprints.json").read_bytes())
RECORDS = [
    Record("it's 東京\n", "b", "x", "group", "a.csv, line 2", "train"),
    Record("a", labels=("x",), score=0.1),
    Record("a b", labels=(), entities=(Span(0, 1, "PER"),), words=(Span(0, 1), Span(2, 3))),
    Record("a b", arguments=(Span(0, 1, "'"), Span(2, 3))),
    Record("a b", question="q", answers=("a", "b"), answer_spans=(Span(0, 1),), answer_was_moved=True),
]


@pytest.mark.parametrize("fingerprint_name", FORMAT_1["options"])
def test_hashed_options_match_format_1(fingerprint_name):
    (options_type,) = (
        value for value in vars(options).values() if getattr(value, "fingerprint_name", None) == fingerprint_name
    )
    expected = FORMAT_1["options"][fingerprint_name]
    assert get_hashed_fields(options_type) & {*expected["hashed"], *expected["unhashed"]} == set(expected["hashed"])


def test_fingerprint_is_stable_under_class_rename_and_new_option():
    class RenamedOptions(options.ConvertOptions):
        new_option: int = 0

    values = {"checkpoint": "model", "out": "out", "max_length": 16}
    expected = compute_fingerprint(options.ConvertOptions(**values))
    assert (
        compute_fingerprint(RenamedOptions(**values))
        == expected
        != compute_fingerprint(RenamedOptions(**values, new_option=1))
    )


@pytest.mark.parametrize(("record", "expected"), list(zip(RECORDS, FORMAT_1["records"], strict=True)))
def test_record_serialization_is_stable_under_field_renames_and_unset_field(record, expected):
    names = [f"field_{index}" for index in range(len(record))]
    renamed_record = namedtuple("Row", [*names, "choices"], defaults=[*Record._field_defaults.values(), None])(*record)
    for row in (record, renamed_record):
        assert {"json": json.dumps(serialize_record(row)), "text": format_record(row)} == expected
    extended_record = renamed_record._replace(choices=("a", "b"))
    assert serialize_record(extended_record)[-1] == ("choices", ("a", "b"))
    assert format_record(extended_record).endswith(", ('choices', ('a', 'b')))")
