"""BEIR's layout: corpus.jsonl, queries.jsonl, and a file of relevance judgments per split in qrels/."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from clozekit.data.cells import SPLIT_ALIASES, parse_number, parse_text
from clozekit.data.formats.base import Format
from clozekit.data.input_file import InputFile, ReadOptions
from clozekit.data.json_parsing import parse_json
from clozekit.data.parsers.passages import ANNOTATION_TYPE, DISTRACTORS_KEY
from clozekit.data.rows import DEFAULT_SPLIT, Row, RowStream
from clozekit.errors import ClozekitError
from clozekit.text.file_discovery import expand_paths, list_directory_files
from clozekit.text.line_reader import read_lines

_JUDGMENTS_DIRECTORY = "qrels"


class BeirFormat(Format):
    """Reads a dataset's directory with all of its splits, or one file in qrels/."""

    annotation_type = ANNOTATION_TYPE

    def can_read(self, file: InputFile) -> bool:
        return False

    def read_directories(self, patterns: list[str], options: ReadOptions) -> RowStream | None:
        path, *other_paths = expand_paths(patterns)
        is_split_file = path.is_file() and path.absolute().parent.name == _JUDGMENTS_DIRECTORY
        root = path.absolute().parent.parent if is_split_file else path
        if other_paths or not (root / _JUDGMENTS_DIRECTORY).is_dir():
            return None
        queries, passages = (_read_texts(root, name, options.encoding) for name in ("queries", "corpus"))
        split_paths = [path] if is_split_file else list_directory_files(root / _JUDGMENTS_DIRECTORY, (".tsv",))
        rows = (row for path in split_paths for row in _iter_split_rows(path, queries, passages, options.encoding))
        return RowStream(str(path), rows)


def _read_texts(root: Path, name: str, encoding: str) -> dict[str, str]:
    """Return the texts by id. As in BEIR's own evaluation, a passage starts with its title."""
    if not (path := min(root.glob(f"{name}.jsonl*"), default=None)):
        raise ClozekitError(f"{root} has {_JUDGMENTS_DIRECTORY}/, as a BEIR dataset does, but no {name}.jsonl. Add it.")
    texts = {}
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            location, item = f"{path}, line {line_number}", parse_json(str(path), line, line_number)
            if not isinstance(item, Mapping):
                raise ClozekitError(f'{location}: expected an object. Write {{"_id": ..., "text": ...}}.')
            title, text = item.get("title") or "", parse_text(location, "'text'", item.get("text"))
            texts[parse_text(location, "'_id'", item.get("_id"))] = f"{title} {text}".strip()
    return texts


def _iter_split_rows(
    path: Path, queries: Mapping[str, str], passages: Mapping[str, str], encoding: str
) -> Iterator[Row]:
    split, rows = SPLIT_ALIASES.get(path.name.partition(".")[0].lower(), "test"), []
    lines = [
        (number, line.strip().split("\t")) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip()
    ]
    has_header = bool(lines) and parse_number(lines[0][1][-1]) is None
    for line_number, cells in lines[has_header:]:
        location = f"{path}, line {line_number}"
        if len(cells) != 3:
            raise ClozekitError(f"{location}: expected a query id, a passage id and a score. Separate them with tabs.")
        for text_id, texts, name in ((cells[0], queries, "queries"), (cells[1], passages, "corpus")):
            if text_id not in texts:
                raise ClozekitError(f"{location}: the id {text_id[:40]!r} is not in {name}.jsonl. Correct the line.")
        values = {"query": queries[cells[0]], "passage": passages[cells[1]], "relevance": cells[2]}
        rows.append((location, values | {DEFAULT_SPLIT: split}))
    # An evaluation ranks the whole corpus, so the relevant rows share the other passages among them.
    relevant = [row for _, row in rows if row["query"] and row["passage"] and (parse_number(row["relevance"]) or 0) > 0]
    distractors = sorted({*passages.values()} - {"", *(row["passage"] for row in relevant)})
    shares = {id(row): distractors[index :: len(relevant)] for index, row in enumerate(relevant)}
    return ((location, {**row, DISTRACTORS_KEY: shares.get(id(row), ())}) for location, row in rows)
