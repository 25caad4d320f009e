import csv

import pytest

from clozekit.reporting.label_errors import render_label_errors
from clozekit.schemas.records import Record
from clozekit.tasks.label_errors.interface import LabelAssessment


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("a, b.csv, line 12", ["a, b.csv", "12"]),
        ("a.parquet, row 3", ["a.parquet", "3"]),
        ("a.json, item 4, relation 2", ["a.json", "4"]),
        ("row 5 of the in-memory data", ["", "5"]),
        ("row 1 notes/a.txt", ["row 1 notes/a.txt", ""]),
        ("sport/a.txt", ["sport/a.txt", ""]),
    ],
)
def test_location_is_split_into_file_and_line(location, expected):
    content = render_label_errors([Record("text", location=location)], [LabelAssessment("a", "b", 0.5)])
    assert list(csv.reader(content.splitlines()))[1][:2] == expected
