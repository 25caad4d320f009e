"""spaCy's documents: a `DocBin` file, the output of `Doc.to_json`, and the JSON training format of version 2."""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from clozekit.data.cells import get_objects, parse_offset, parse_text
from clozekit.data.formats.base import Format
from clozekit.data.input_file import InputFile, ReadOptions
from clozekit.data.rows import DEFAULT_GROUP, RawRow, Row, RowStream
from clozekit.data.words import infer_spaces, join_words
from clozekit.errors import ClozekitError
from clozekit.optional_imports import import_optional
from clozekit.text.line_reader import get_max_decompressed_size, validate_compression_ratio

_WORD_TAG_KEYS = ("pos", "tag")


class DocBinFormat(Format):
    suffixes = (".spacy",)

    def read_rows(self, file: InputFile) -> RowStream:
        file.validate_uncompressed()
        return RowStream(file.name, _iter_documents(file.path))


def _iter_documents(path: Path) -> Iterator[RawRow]:
    spacy = import_optional("spacy", f"Reading {path.name}", "spacy")
    try:
        content = path.read_bytes()
        decompressed = zlib.decompressobj().decompress(content, get_max_decompressed_size(len(content)) + 1)
        validate_compression_ratio(path, len(content), len(decompressed))
        documents = spacy.tokens.DocBin().from_bytes(content).get_docs(spacy.vocab.Vocab())
        for document_number, document in enumerate(documents, 1):
            yield f"{path}, document {document_number}", document.to_json()
    except (zlib.error, OSError, ValueError, LookupError, TypeError) as error:
        raise ClozekitError(
            f"{path} cannot be read as a spaCy DocBin ({error}). Write it with DocBin.to_disk."
        ) from None


def select_annotations(stream: RowStream, options: ReadOptions) -> RowStream:
    """Expose the only span group or the word tags of each `Doc.to_json` row as top-level columns."""
    first_row, stream = stream.peek_first_row()
    if not _is_document(first_row):
        return stream
    label_name = options.selection.explicit.get("label") or options.selection.saved.get("label", "")

    def convert_document(row: Row) -> Mapping[str, Any]:
        document = row[1]
        if label_name in _WORD_TAG_KEYS or not document.keys() & {"ents", "spans"}:
            return {key: document[key] for key in document.keys() - {"ents", "spans"}} | _extract_word_tags(row)
        groups = document.get("spans")
        has_one_group = isinstance(groups, Mapping) and len(groups) == 1 and not label_name.startswith("spans.")
        return {**document, "spans": next(iter(document["spans"].values()))} if has_one_group else document

    rows = ((row[0], convert_document(row)) if _is_document(row[1]) else row for row in stream.rows)
    return stream._replace(rows=rows)


def _is_document(value: Any) -> bool:
    match value:
        case {"text": str(), "tokens": [{"id": _, "start": _, "end": _} as token, *_]}:
            return "text" not in token  # Prodigy's tokens have it
    return False


def _extract_word_tags(row: Row) -> dict[str, list[Any]]:
    location, document = row
    if not document["tokens"][0].keys() & set(_WORD_TAG_KEYS):
        return {}
    tokens = get_objects(row, "tokens")
    offsets = [[parse_offset(location, token.get(key)) for key in ("start", "end")] for token in tokens]
    return _build_word_columns([document["text"][start:end] for start, end in offsets], tokens, _WORD_TAG_KEYS)


def _build_word_columns(
    words: list[str], tokens: list[Mapping[str, Any]], keys: tuple[str, ...]
) -> dict[str, list[Any]]:
    """Return the words, and each of `keys` that any token has. spaCy's whitespace tokens are omitted."""
    tokens = [token for word, token in zip(words, tokens, strict=True) if word.strip()]
    columns = {key: [token.get(key) for token in tokens] for key in keys}
    return {"tokens": [word for word in words if word.strip()]} | {
        key: tags for key, tags in columns.items() if any(tags)
    }


def expand_paragraphs(row: Row, source_name: str) -> list[Row] | None:
    """Return one row per paragraph of a document in the JSON training format."""
    match row[1]:
        case {"paragraphs": [{"sentences": list()}, *_]}:
            numbered_paragraphs = enumerate(get_objects(row, "paragraphs"), 1)
            rows = ((f"{row[0]}, paragraph {number}", paragraph) for number, paragraph in numbered_paragraphs)
            return [(paragraph[0], _convert_paragraph(paragraph) | {DEFAULT_GROUP: row[0]}) for paragraph in rows]
    return None


def _convert_paragraph(row: Row) -> dict[str, Any]:
    location, paragraph = row
    sentences = get_objects(row, "sentences")
    tokens = [token for sentence in sentences for token in get_objects((location, sentence), "tokens")]
    words = [parse_text(location, "a token's 'orth'", token.get("orth")) for token in tokens]
    columns = _build_word_columns(words, tokens, ("ner", *_WORD_TAG_KEYS))
    text = paragraph.get("raw") or join_words(columns["tokens"], infer_spaces(columns["tokens"]))[0]
    return {"text": text, **columns} | ({"cats": paragraph["cats"]} if paragraph.get("cats") else {})
