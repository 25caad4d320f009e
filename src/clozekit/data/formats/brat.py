"""brat's standoff format: a .txt file, and its entities in an .ann file of the same name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from clozekit.data.cells import parse_label
from clozekit.data.formats.base import Format
from clozekit.data.input_file import InputFile
from clozekit.data.parsers.tag_decoding import TaggedText, build_tagged_stream
from clozekit.data.rows import RowStream
from clozekit.data.spans import sort_unique_spans, validate_span
from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record, Span
from clozekit.text.line_reader import read_lines

_ENTITY = re.compile(r"T\S*\s+(\S+) +(\d{1,12} +\d{1,12}(?:;\d{1,12} +\d{1,12})*)(?:[ \t](.*))?")
_OTHER_ANNOTATION = re.compile(r"(?:[REAMN#]\S*|\*)\s")  # relations, events, attributes, normalizations and notes


class _Mention(NamedTuple):
    location: str
    label: str
    fragments: list[tuple[int, ...]]  # start and end offsets
    text: str | None


class BratFormat(Format):
    suffixes = (".txt", ".ann")
    annotation_type = "tags"

    def select_files(self, paths: list[Path]) -> list[Path]:
        """Represent each document by the path of its .ann file, even if that file is missing."""
        brat_directories = {path.parent for path in paths if path.suffix.lower() == ".ann"}

        def is_brat_file(path: Path) -> bool:
            return path.suffix.lower() in self.suffixes and (
                path.parent in brat_directories or _get_sibling_path(path, ".ann").is_file()
            )

        return list(dict.fromkeys(_get_sibling_path(path, ".ann") if is_brat_file(path) else path for path in paths))

    def can_read(self, file: InputFile) -> bool:
        return file.path.suffix.lower() == ".ann"

    def read_rows(self, file: InputFile) -> RowStream:
        selection, text_path = file.options.selection, _get_sibling_path(file.path, ".txt")
        selection.validate_no_columns(text_path, "text", "text2", "label", "group", "split")
        record = _read_document(text_path, file.path, file.options.encoding, selection.labelled)
        return build_tagged_stream(file.name, [TaggedText(record)], {})


def _get_sibling_path(path: Path, suffix: str) -> Path:
    """Return `path` with `suffix`, in upper case if only that file exists."""
    candidates = (path.with_suffix(suffix), path.with_suffix(suffix.upper()))
    return next((candidate for candidate in candidates if candidate.is_file()), candidates[0])


def _read_document(text_path: Path, annotation_path: Path, encoding: str, labelled: bool) -> Record:
    if not text_path.is_file() or (labelled and not annotation_path.is_file()):
        existing, missing = (text_path, annotation_path) if text_path.is_file() else (annotation_path, text_path)
        raise ClozekitError(
            f"{existing} has no {missing.name} in its directory. brat requires both files; "
            "an empty .ann file means no entities."
        )
    text = "".join(read_lines(text_path, encoding, verbatim=True))
    record = Record(text, group=text_path.name, location=str(text_path))
    if not labelled:
        return record
    mentions = list(_iter_mentions(annotation_path, encoding))
    try:
        return record._replace(entities=_build_entities(text, mentions))
    except ClozekitError:
        # An editor or git may have added a BOM or CRs after annotation. The mention texts identify the original.
        without_bom = text.removeprefix("\ufeff")
        for candidate in (without_bom, text.replace("\r\n", "\n"), without_bom.replace("\r\n", "\n")):
            with suppress(ClozekitError):
                return record._replace(text=candidate, entities=_build_entities(candidate, mentions))
        raise


def _iter_mentions(path: Path, encoding: str) -> Iterator[_Mention]:
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        location = f"{path}, line {line_number}"
        if match := _ENTITY.fullmatch(line.strip()):
            fragments = [tuple(map(int, fragment.split())) for fragment in match[2].split(";")]
            yield _Mention(location, parse_label(location, "the entity", match[1]), fragments, match[3])
        elif line.strip() and not _OTHER_ANNOTATION.match(line.lstrip()):
            raise ClozekitError(f"{location}: not a brat annotation. Write an entity as T1<tab>PER 0 5<tab>its text.")


def _build_entities(text: str, mentions: list[_Mention]) -> tuple[Span, ...]:
    """An entity is contiguous, so each fragment of a discontinuous mention is a separate one."""
    spans = []
    for location, label, fragments, mention_text in mentions:
        # brat also splits a span at each line break, which leaves only whitespace between the fragments.
        if all(start >= end and not text[end:start].strip() for (_, end), (start, _) in pairwise(fragments)):
            spans.append(validate_span(location, text, Span(fragments[0][0], fragments[-1][1], label), mention_text))
            continue
        fragment_spans = [validate_span(location, text, Span(start, end, label)) for start, end in fragments]
        joined_text = " ".join(text[start:end] for start, end in fragments)
        if mention_text and joined_text.split() != mention_text.split():
            raise ClozekitError(
                f"{location}: the fragments are {joined_text[:60]!r} in the text, but {mention_text[:60]!r} in the "
                "annotation. Correct the offsets."
            )
        spans += fragment_spans
    return sort_unique_spans(spans)
