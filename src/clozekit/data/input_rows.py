"""Reads rows for prediction in blocks, in constant memory. An invalid row yields its error, and reading continues."""

import math
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, groupby
from queue import Empty, Queue
from typing import Any, NamedTuple

from clozekit.data.cells import is_missing
from clozekit.data.column_lookup import find_column, require_column
from clozekit.data.column_schemas import normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.input_file import ReadOptions
from clozekit.data.parsers.base import RecordSchema
from clozekit.data.rows import RawRow, RowStream
from clozekit.data.sources import open_standard_input, open_streams
from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record
from clozekit.text.file_discovery import get_input_paths

STDIN_PATHS = ("-", "/dev/stdin")
_BLOCK_ROWS, _BLOCK_CHARACTERS = 2048, 300_000
_PIPE_TIMEOUT_SECONDS = 0.02  # if no row arrives within this time, the incomplete block is yielded
_ID_NAMES = ("id", "guid", "uid", "uuid", "idx", "qid")
_NAME_WITH_ID_SUFFIX = re.compile(r"(?i:[\w -]*[_ -]id)|\w*[a-z]I[dD]")


class InputRow(NamedTuple):
    location: str
    id: dict[str, Any]  # the name and value of the ID column; empty if there is none
    record: Record | ClozekitError


class InputRowReader:
    def __init__(
        self,
        schema: RecordSchema,
        selection: ColumnSelection,
        encoding: str = "utf-8",
        id_column: str | None = None,
        stdin_format: str | None = None,
    ) -> None:
        self._options = ReadOptions(schema, selection.with_schema(schema.columns), encoding, streaming=True)
        self._id_column, self._stdin_format = id_column, stdin_format

    def iter_blocks(self, source: Any, strings_are_texts: bool = False) -> Iterator[list[InputRow]]:
        """Yield the rows of paths, standard input or a Python object, in order."""
        patterns = get_input_paths(source, strings_are_texts)
        if len(patterns) == 1 and patterns[0] in STDIN_PATHS:
            has_named_columns = bool(self._options.selection.explicit or self._id_column)
            stream = open_standard_input(self._options, self._stdin_format, has_named_columns)
            yield from self._parse_blocks(stream, _iter_blocks(_iter_with_timeouts(stream.rows)))
        else:
            for stream in _merge_parsed_streams(open_streams(source, self._options, strings_are_texts)):
                yield from self._parse_blocks(stream, _iter_blocks(stream.rows))

    def read_nonblank_records(self, source: Any) -> list[Record]:
        """Return the records that have text. Unlike `iter_blocks`, raise the error of an invalid row."""
        records = []
        for row in chain.from_iterable(self.iter_blocks(source)):
            if isinstance(row.record, ClozekitError):
                raise row.record
            if row.record.text.strip() or (row.record.question and self._options.schema.allows_plain_text):
                records.append(row.record)
        return records

    def parse_independent_rows(self, rows: Sequence[RawRow]) -> list[InputRow]:
        """Parse `rows` in groups with equal keys, so that no row affects the column selection of another."""
        indices_by_keys = defaultdict(list)
        for index, (_, value) in enumerate(rows):
            indices_by_keys[tuple(value) if isinstance(value, Mapping) else ()].append(index)
        input_rows: dict[int, InputRow] = {}
        for indices in indices_by_keys.values():
            parsed_rows = self._parse_rows(RowStream("", iter(())), [rows[index] for index in indices])
            input_rows.update(zip(indices, parsed_rows, strict=True))
        return [input_rows[index] for index in range(len(rows))]

    def _parse_blocks(self, stream: RowStream, blocks: Iterable[list[RawRow]]) -> Iterator[list[InputRow]]:
        needs_validation = stream.resolved_columns is None
        for block in blocks:
            valid_rows = [row for row in block if not isinstance(row[1], ClozekitError)]
            if needs_validation and valid_rows:
                self._validate_columns(stream, valid_rows)
                needs_validation = False
            parsed_rows = iter(
                self.parse_independent_rows(valid_rows)
                if stream.columns is None
                else self._parse_rows(stream, valid_rows)
            )
            yield [
                InputRow(location, {}, value) if isinstance(value, ClozekitError) else next(parsed_rows)
                for location, value in block
            ]

    def _validate_columns(self, stream: RowStream, rows: list[RawRow]) -> None:
        """Raise for a column that is missing from the header or from all `rows`, which is not the error of one row."""
        if stream.columns is not None:
            self._options.selection.bind_columns(stream.build_table(rows))
        if self._id_column and (table_rows := [row for row in rows if isinstance(row[1], Mapping | str)]):
            require_column(stream.build_table(table_rows), "id", self._id_column)

    def _parse_rows(self, stream: RowStream, rows: list[RawRow]) -> list[InputRow]:
        """Parse `rows` as one table. If that fails, parse each row separately to isolate the errors."""
        if not rows:
            return []
        if len(rows) == 1:
            stream = stream._replace(name=rows[0][0])
        ids: list[dict[str, Any]] = [{}]
        try:
            table = stream.build_table(rows, is_continuation=True)
            column = (
                find_column(table, "id", self._id_column) if self._id_column else _find_id_column(tuple(table.columns))
            )
            id_name = "id" if table.header_is_uncertain else str(column).strip()
            ids = [
                {id_name: _convert_to_json_scalar(values[column])} if column and column in values else {}
                for _, values in table.rows
            ]
            records = self._options.schema.parse_tables([table], self._options.selection).rows
            if stream.columns is None and not self._options.selection.explicit:
                _validate_pairs_are_used(rows, records)
        except ClozekitError as error:
            if len(rows) == 1:
                return [InputRow(rows[0][0], ids[0], error)]
            return [input_row for row in rows for input_row in self._parse_rows(stream, [row])]
        return [InputRow(record.location, row_id, record) for row_id, record in zip(ids, records, strict=True)]


def _validate_pairs_are_used(rows: Sequence[RawRow], records: Sequence[Record]) -> None:
    """A table may have unused columns, but the second text of a tuple must not be ignored."""
    for (location, value), record in zip(rows, records, strict=True):
        if (
            isinstance(value, tuple | list)
            and isinstance(value[1], str)
            and record.text2 is None
            and not record.question
        ):
            raise ClozekitError(f"{location}: the model expects one text, but this row is a pair. Pass one string.")


def _merge_parsed_streams(streams: Iterable[RowStream]) -> Iterator[RowStream]:
    """Concatenate consecutive streams of parsed rows, so that one document per file still fills a block."""
    for is_parsed, group in groupby(streams, lambda stream: stream.resolved_columns is not None):
        if is_parsed:
            yield RowStream("", chain.from_iterable(stream.rows for stream in group), [], resolved_columns={})
        else:
            yield from group


@lru_cache(256)
def _find_id_column(columns: tuple[str, ...]) -> str | None:
    """Return the column with a default ID name, or else the first column if its name ends in "id"."""
    matches = [column for name in _ID_NAMES for column in columns if normalize_column_name(column) == name]
    return next(iter(matches or filter(_NAME_WITH_ID_SUFFIX.fullmatch, columns[:1])), None)


def _convert_to_json_scalar(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") and not getattr(value, "ndim", 0) else value
    if is_missing(value):
        return None
    return value if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)) else str(value)


def _estimate_row_size(value: Any) -> int:
    cells = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else [value]
    return sum(len(cell) for cell in cells if isinstance(cell, str | list))


def _iter_blocks(rows: Iterable[RawRow | None]) -> Iterator[list[RawRow]]:
    """Group `rows` into blocks of bounded size. None ends the current block."""
    block: list[RawRow] = []
    block_size = 0
    for row in rows:
        if row:
            block.append(row)
            block_size += _estimate_row_size(row[1])
        if block and (not row or len(block) >= _BLOCK_ROWS or block_size >= _BLOCK_CHARACTERS):
            yield block
            block, block_size = [], 0
    if block:
        yield block


def _iter_with_timeouts(rows: Iterator[RawRow]) -> Iterator[RawRow | None]:
    """Yield `rows`, and None at each timeout: the writer of a pipe may wait for a result before it sends more."""
    queue: Queue[RawRow | Exception | None] = Queue(maxsize=256)

    def enqueue_rows() -> None:
        try:
            for row in rows:
                queue.put(row)
            queue.put(None)
        except Exception as error:  # re-raised in the consumer thread
            queue.put(error)

    threading.Thread(target=enqueue_rows, daemon=True).start()
    while True:
        try:
            row = queue.get(timeout=_PIPE_TIMEOUT_SECONDS)
        except Empty:
            yield None
            row = queue.get()
        if row is None:
            return
        if isinstance(row, Exception):
            raise row
        yield row
