"""fastText's format: one text per line, in which each word with the prefix __label__ is a label."""

import re
from typing import Any

from clozekit.data.formats.base import Format
from clozekit.data.formats.json import JsonFormat
from clozekit.data.input_file import FASTTEXT_LINE, InputFile, is_header_line, matches_saved_positions
from clozekit.data.rows import RowStream

_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_DELIMITED_LABEL = re.compile(r'(?<!\S)__label__[^\s,;|"]+(?!\S)')  # unlike a cell of a table


class FastTextFormat(Format):
    suffixes = (".fasttext",)

    def can_read(self, file: InputFile) -> bool:
        # A table without a header may have the same lines, but then its columns are selected by number.
        selection, first_line = file.options.selection, file.peek_nonblank_line().strip()
        has_column_numbers = any(name.isdecimal() for name in selection.explicit.values())
        is_table = has_column_numbers or matches_saved_positions(first_line.count("\t") + 1, selection)
        return not is_table and bool(FASTTEXT_LINE.search(first_line) or _has_labelled_lines(file))

    def read_rows(self, file: InputFile) -> RowStream:
        numbered_lines = ((line_number, line) for line_number, line in enumerate(file.iter_lines(), 1) if line.strip())
        return RowStream(file.name, file.parse_rows(numbered_lines, lambda line, _: _parse_line(line)))


def _has_labelled_lines(file: InputFile) -> bool:
    """Detect a file whose first line has no label at its start or end."""
    if file.suffix in (".csv", ".tsv") or JsonFormat().can_read(file):
        return False
    lines = [line for line in file.peek_lines() if line.strip()]
    has_labels = 2 * sum(bool(_DELIMITED_LABEL.search(line)) for line in lines) > len(lines)
    return has_labels and not is_header_line(lines[0].strip(), file.options.selection)


def _parse_line(line: str) -> dict[str, Any]:
    labels = _LABEL.findall(line)
    return {"text": _LABEL.sub("", line).strip(), "label": labels if len(labels) > 1 else next(iter(labels), None)}
