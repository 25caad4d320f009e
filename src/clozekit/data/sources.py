"""Opens paths, Python objects and standard input as row streams, for both training and prediction."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from clozekit.data.cells import is_blank
from clozekit.data.formats.base import RowAdapter
from clozekit.data.formats.json_layouts import extract_rows
from clozekit.data.formats.registry import DOCUMENT_ADAPTERS, FORMATS, ROW_ADAPTERS, STREAM_ADAPTERS, select_formats
from clozekit.data.input_file import InputFile, ReadOptions, StandardInput
from clozekit.data.python_objects import iter_python_rows
from clozekit.data.rows import RawRow, RowStream
from clozekit.errors import ClozekitError
from clozekit.text.file_discovery import find_files, get_input_paths


def open_streams(source: Any, options: ReadOptions, strings_are_texts: bool = False) -> Iterator[RowStream]:
    """Yield one stream per file, or a single stream for a Python object or a directory format."""
    if not (patterns := get_input_paths(source, strings_are_texts)):
        yield _adapt_stream(_open_python_object(source, options), options)
        return
    formats = select_formats(options)
    for file_format in formats:
        if stream := file_format.read_directories(patterns, options):
            yield stream._replace(rows=_apply_adapters(stream, DOCUMENT_ADAPTERS))
            return
    suffixes = sorted({suffix for file_format in formats for suffix in file_format.suffixes})
    paths = find_files(patterns, tuple(suffixes), include_documentation=False)
    for file_format in formats:
        paths = file_format.select_files(paths)
    for path in paths:
        file = InputFile(path, options)
        if file.suffix == ".zip":
            file.validate_uncompressed()
        file_format = next(file_format for file_format in formats if file_format.can_read(file))
        yield _adapt_stream(_skip_blank_rows(file_format.read_rows(file), options), options)


def open_standard_input(options: ReadOptions, format_name: str | None, has_named_columns: bool) -> RowStream:
    file = StandardInput(options, format_name, has_named_columns)
    general_formats = (file_format for file_format in FORMATS if file_format.annotation_type is None)
    file_format = next(file_format for file_format in general_formats if file.suffix in file_format.suffixes)
    return _adapt_stream(_skip_blank_rows(file_format.read_rows(file), options), options)


def _open_python_object(source: Any, options: ReadOptions) -> RowStream:
    name = "the in-memory data"
    if (rows := extract_rows(name, source, options)) is not None:
        return RowStream(name, iter(rows))
    if isinstance(source, Mapping) and any(isinstance(value, list) for value in source.values()):
        source = [source]  # a parsed JSON document, which a row adapter may expand
    return RowStream(name, iter_python_rows(source))


def _skip_blank_rows(stream: RowStream, options: ReadOptions) -> RowStream:
    def is_blank_row(value: Any) -> bool:
        return (
            all(map(is_blank, value.values()))
            if isinstance(value, Mapping)
            else isinstance(value, str) and is_blank(value)
        )

    # In prediction, each line of text or JSON has a result, even if that is an error.
    if not options.schema.skips_blank_rows or (options.streaming and stream.columns is None):
        return stream
    return stream._replace(rows=(row for row in stream.rows if not is_blank_row(row[1])))


def _adapt_stream(stream: RowStream, options: ReadOptions) -> RowStream:
    for annotation_type in (None, *options.schema.annotation_types):
        for adapt_stream in STREAM_ADAPTERS.get(annotation_type, ()):
            stream = adapt_stream(stream, options)
    adapters = [adapter for name in options.schema.annotation_types for adapter in ROW_ADAPTERS.get(name, ())]
    return stream._replace(rows=_apply_adapters(stream, adapters)) if adapters else stream


def _apply_adapters(stream: RowStream, adapters: Sequence[RowAdapter]) -> Iterator[RawRow]:
    rows = stream.rows
    for adapter in adapters:
        rows = chain.from_iterable(map(partial(_apply_adapter, adapter, stream.name), rows))
    return rows


def _apply_adapter(adapt_row: RowAdapter, source_name: str, row: RawRow) -> Sequence[RawRow]:
    try:
        adapted_rows = adapt_row(row, source_name) if isinstance(row[1], Mapping) else None
    except ClozekitError as error:
        return [(row[0], error)]
    return [row] if adapted_rows is None else adapted_rows
