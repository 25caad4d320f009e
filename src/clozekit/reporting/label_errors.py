"""The CSV file of `check --label-errors`."""

import re
from collections.abc import Sequence

from clozekit.reporting.tables import ReportTable
from clozekit.schemas.records import Record
from clozekit.tasks.label_errors.interface import LabelAssessment

_HEADER = ["\ufefffile", "line", "text", "label", "suggested_label", "score"]  # Excel needs the BOM to detect UTF-8
LABEL_ERRORS_SIGNATURE = ",".join(_HEADER) + "\r\n"  # identifies a file that `check` may overwrite

_LOCATION = re.compile(r"(?P<file>.*?)(?:^|, )(?:line|row|item|document) (?P<line>\d+)(?:, .*| of the in-memory data)?")


def render_label_errors(records: Sequence[Record], assessments: Sequence[LabelAssessment]) -> str:
    """Return a CSV row for each record, by descending score."""
    ranked_pairs = sorted(zip(records, assessments, strict=True), key=lambda pair: -pair[1].score)
    rows = [
        [*_parse_location(record.location), _format_text(record), label, suggested_label, round(score, 4)]
        for record, (label, suggested_label, score) in ranked_pairs
    ]
    return ReportTable(_HEADER, rows).render_csv()


def _parse_location(location: str) -> tuple[str, int | str]:
    """Return the file and the number of the line, row or item. In-memory data has no file, and a whole file no line."""
    match = _LOCATION.fullmatch(location)
    return (match["file"], int(match["line"])) if match else (location, "")


def _format_text(record: Record) -> str:
    """Return the text, followed by a line for a pair's second text or a relation's arguments."""
    arguments = " → ".join(record.text[start:end] for start, end, _ in record.arguments or ())
    return "\n".join([record.text, *filter(None, [record.text2, arguments])])
