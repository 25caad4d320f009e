"""Streaming reader for corpora, which marks line and document boundaries."""

import io
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import NamedTuple, Self

from clozekit.data.column_schemas import TEXT_PAIR_NAMES, normalize_column_name
from clozekit.data.corpus_rows import iter_row_texts
from clozekit.data.formats.registry import TABLE_SUFFIXES
from clozekit.errors import ClozekitError
from clozekit.text.chunking import iter_text_chunks
from clozekit.text.file_discovery import (
    expand_paths,
    find_files,
    get_format_suffix,
    is_documentation_file,
    list_directory_files,
)
from clozekit.text.line_reader import read_lines

log = logging.getLogger(__name__)

MAX_PASSAGE_LENGTH = 30_000  # a longer line is split into several passages
_PREVIEW_FILE_COUNT, _PREVIEW_LINE_COUNT = 10, 200
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufeff]")
# ECMA-48 control sequences (colors and cursor movement), operating system commands, and character set selections.
_TERMINAL_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[()][0-~])|\x9b[0-9;]+m")
_TEXT_SUFFIXES = (".txt", ".text", "")
_SHARD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
# Files of a later tier are often the metadata of a corpus in an earlier one.
_TABLE_SUFFIX_TIERS = (_SHARD_SUFFIXES, (".json",), (".csv", ".tsv"))


class Passage(NamedTuple):
    text: str
    starts_line: bool
    starts_document: bool


@dataclass
class TextCorpus:
    """An iterable of passages. `removed_counts` has the blank lines and control characters of the last iteration."""

    paths: list[Path]
    encoding: str = "utf-8"
    limit: int | None = None  # maximum number of documents
    has_pairs: bool = False  # each line is two tab-separated sentences, and yields two passages

    def __post_init__(self) -> None:
        self.removed_counts: Counter[str] = Counter()

    @classmethod
    def from_patterns(
        cls, patterns: Iterable[str | Path], encoding: str, limit: int | None = None, has_pairs: bool = False
    ) -> Self:
        text_suffixes = (*_TEXT_SUFFIXES, ".tsv") if has_pairs else _TEXT_SUFFIXES
        files = [path for match in expand_paths(patterns) for path in _find_corpus_files(match, text_suffixes)]
        return cls(list({path.resolve(): path for path in files}.values()), encoding, limit, has_pairs)

    def __iter__(self) -> Iterator[Passage]:
        self.removed_counts = Counter(blank_lines=0, control_characters=0)
        document_count = 0
        for path in self.paths:
            for passage in self._iter_passages(path):
                document_count += passage.starts_document
                if self.limit and document_count > self.limit:
                    return
                yield passage
        if not document_count:
            raise ClozekitError(f"{', '.join(map(str, self.paths[:3]))}: no text. Pass a file that contains text.")

    def read_preview(self) -> str:
        """Return the first lines of a few evenly spaced files."""
        paths = self.paths[:: math.ceil(len(self.paths) / _PREVIEW_FILE_COUNT)]
        return "".join(
            line[:500] for path in paths for _, line, _ in islice(self._iter_lines(path), _PREVIEW_LINE_COUNT)
        )

    def _has_rows(self, path: Path) -> bool:
        """Return whether `path` is a table. A TSV file of pairs is plain text, unless its header has other columns."""
        suffix = get_format_suffix(path)
        if not (self.has_pairs and suffix == ".tsv"):
            return suffix in TABLE_SUFFIXES
        names = list(map(normalize_column_name, next(read_lines(path, self.encoding), "").split("\t")))
        return len(names) > 2 and any(set(pair) <= set(names) for pair in TEXT_PAIR_NAMES)

    def _iter_lines(self, path: Path) -> Iterator[tuple[str | int, str, bool]]:
        """Yield each line with its line number or its row's location, and whether it starts a row."""
        if not self._has_rows(path):
            yield from ((number, line, False) for number, line in enumerate(read_lines(path, self.encoding), 1))
            return
        for location, text in iter_row_texts(path, self.encoding, self.has_pairs):
            lines = io.StringIO(text or "\n", newline=None)
            yield from ((location, line, index == 0) for index, line in enumerate(lines))

    def _iter_passages(self, path: Path) -> Iterator[Passage]:
        has_rows = self._has_rows(path)
        line_is_document = not has_rows and not _has_inner_blank_line(read_lines(path, self.encoding))
        starts_document = True
        for position, raw_line, starts_row in self._iter_lines(path):
            line, starts_document = raw_line, starts_document or starts_row
            if not raw_line.rstrip("\n").isprintable():
                line, escape_count = _TERMINAL_ESCAPE.subn("", line)
                line, control_count = _CONTROL_CHARACTER.subn(" ", line)
                self.removed_counts["control_characters"] += escape_count + control_count
            if not line or line.isspace():
                self.removed_counts["blank_lines"] += 1
                starts_document = starts_document or (raw_line.isspace() and not has_rows)
                continue
            if self.has_pairs:
                texts = _parse_sentence_pair(line, str(position) if has_rows else f"{path}, line {position}")
                if position == 1 and tuple(map(normalize_column_name, texts)) in TEXT_PAIR_NAMES:
                    continue  # a header
            else:
                texts = (
                    [line.strip()]
                    if len(line) <= MAX_PASSAGE_LENGTH
                    else list(iter_text_chunks(line.strip(), MAX_PASSAGE_LENGTH))
                )
            yield Passage(texts[0], True, starts_document or line_is_document)
            for text in texts[1:]:
                yield Passage(text, False, False)
            starts_document = False


def _find_corpus_files(path: Path, text_suffixes: tuple[str, ...]) -> list[Path]:
    """List a directory's text files or, if it has none, its tables of the first tier that it has."""
    all_suffixes = text_suffixes + TABLE_SUFFIXES
    files = [file for file in list_directory_files(path, all_suffixes) if not is_documentation_file(file)]
    suffixes = set(map(get_format_suffix, files))
    tiers = (tier for tier in (text_suffixes, *_TABLE_SUFFIX_TIERS) if suffixes.intersection(tier))
    selected_suffixes = next(tiers, all_suffixes)
    skipped_files = [file for file in files if get_format_suffix(file) in _SHARD_SUFFIXES]
    if skipped_files and selected_suffixes == text_suffixes:
        log.warning(
            "%s has text files, so %d JSON Lines or Parquet files, such as %s, are skipped. Pass their paths.",
            path,
            len(skipped_files),
            skipped_files[0].name,
        )
    return find_files([path], selected_suffixes)


def _parse_sentence_pair(line: str, location: str) -> list[str]:
    sentences = [field.strip() for field in line.split("\t") if field.strip()]
    if len(sentences) != 2:
        raise ClozekitError(
            f"{location}: expected 2 tab-separated sentences, found {len(sentences)}. Correct the line, or pass "
            "--no-pairs if the file is continuous text."
        )
    if max(map(len, sentences)) > MAX_PASSAGE_LENGTH:
        raise ClozekitError(
            f"{location}: a sentence of the pair has over {MAX_PASSAGE_LENGTH:,} characters. Shorten it."
        )
    return sentences


def _has_inner_blank_line(lines: Iterable[str]) -> bool:
    """Return whether there is a blank line that is neither leading nor trailing."""
    remaining_lines = dropwhile(lambda line: not line.isspace(), dropwhile(str.isspace, lines))
    return any(not line.isspace() for line in remaining_lines)
