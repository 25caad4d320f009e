"""Tables with one word per row, whose sentence ID column groups the words into sentences."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

from clozekit.data.cells import is_blank, parse_cell
from clozekit.data.column_schemas import TEXT_NAMES, normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.input_file import ReadOptions
from clozekit.data.rows import RawRow, Row, RowStream
from clozekit.errors import ClozekitError

_SENTENCE_ID = re.compile(r"(?:sentence|sent|sequence|seq)(?:id|idx|index|number|num|no|nr|#)|sid")
_DOCUMENT_ID = re.compile(r"(?:document|doc|article|file|paragraph)(?:id|idx|index|number|num|no|name|#)?")
_FALLBACK_ID_NAMES = ("sentence", "sent", "id", "group", "line")
_OTHER_ID = re.compile(r"(?:example|sample|text|utterance|review|tweet|post|message|segment|group|line|record)id")
_ENTITY_TAG = re.compile(r"O|[BI]-\S+")
_WORD_NAMES = ("words", "word", "tokens", "token", "form", "wordform", "char")
_TAG_NAMES = (
    "nertags",
    "nertag",
    "ner",
    "tags",
    "tag",
    "labels",
    "label",
    "entity",
    "bio",
    "iob",
    "upos",
    "postags",
    "pos",
)
_SAMPLE_ROWS = 200


class _Columns(NamedTuple):
    word: str
    tag: str | None
    sentence_id: str
    scope: list[str]  # the document and split columns; a sentence ID is unique among rows with equal values


def is_table(lines: list[str]) -> bool:
    """Return whether a column, rather than blank lines as in CoNLL, delimits the sentences in `lines`."""
    text = "".join(lines).strip()
    cells = re.split(r"[\t,;|]", text.partition("\n")[0])
    names = set(map(normalize_column_name, cells))
    has_other_id = "sentence" in names or any(map(_DOCUMENT_ID.fullmatch, names))
    has_blank_line = not all(map(str.strip, text.split("\n")))
    return _is_header(cells) or (has_other_id and not names.isdisjoint(_WORD_NAMES) and not has_blank_line)


def _is_header(cells: Iterable[str]) -> bool:
    """Return whether `cells` name a sentence ID column and a word column."""
    names = {normalize_column_name(cell).strip('"') for cell in cells}
    return any(map(_SENTENCE_ID.fullmatch, names)) and not names.isdisjoint((*_WORD_NAMES, "text"))


def wrap_word_lists(stream: RowStream, options: ReadOptions) -> RowStream:
    """Read a row that is a list of strings as the words of a sentence, not as a text pair."""

    def is_word_list(value: Any) -> bool:
        return isinstance(value, list) and all(isinstance(word, str) for word in value)

    rows = ((location, {"tokens": value} if is_word_list(value) else value) for location, value in stream.rows)
    return stream._replace(rows=rows)


def group_sentences(stream: RowStream, options: ReadOptions) -> RowStream:
    """Return one row per sentence if `stream` has one word per row."""
    first_row, stream = stream.peek_first_row()
    if stream.resolved_columns is not None or not isinstance(first_row, Mapping):
        return stream
    names, selection = [name for name in first_row if isinstance(name, str)], options.selection
    word_names = _find_columns(names, selection, "text", (*_WORD_NAMES, "text"))
    word_names = [name for name in word_names if _is_scalar(first_row[name])]
    has_word_column = any(normalize_column_name(name) not in TEXT_NAMES.split() for name in word_names)
    tag_cells = (first_row[name] for name in _find_columns(names, selection, "label", _TAG_NAMES))
    # Lookahead would delay the rows of a pipe, so it is limited to tables whose first row suggests this layout.
    if not (_is_header(names) or has_word_column or any(_ENTITY_TAG.fullmatch(str(cell)) for cell in tag_cells)):
        return stream
    sample = list(islice(stream.rows, _SAMPLE_ROWS))
    data_rows = sample[stream.header_is_uncertain :]
    columns = _detect_columns(names, word_names, [row for row in data_rows if isinstance(row[1], Mapping)], selection)
    if columns is None:
        return stream._replace(rows=chain(sample, stream.rows))
    sentences = _iter_sentences(chain(data_rows, stream.rows), columns)
    return RowStream(stream.name, (_merge_words(rows, columns, selection) for rows in sentences))


def _find_columns(names: list[str], selection: ColumnSelection, role: str, default_names: Sequence[str]) -> list[str]:
    """Return the candidates for `role`, in order of priority."""
    if (explicit_name := selection.explicit.get(role, "")).isdecimal():
        return names[int(explicit_name) - 1 : int(explicit_name)]
    candidates = [explicit_name] if explicit_name else [selection.saved.get(role), *default_names]
    return [
        name
        for candidate in filter(None, candidates)
        for name in names
        if normalize_column_name(name) == normalize_column_name(candidate)
    ]


def _is_scalar(cell: Any) -> bool:
    return not isinstance(parse_cell(cell), list | Mapping)


def _has_single_tokens(rows: list[Row], column: str) -> bool:
    cells = [values.get(column) for _, values in rows]
    return sum(_is_scalar(cell) and len(str(cell).split()) <= 1 for cell in cells) > 0.7 * len(cells)


def _detect_columns(
    names: list[str], word_names: list[str], rows: list[Row], selection: ColumnSelection
) -> _Columns | None:
    word = next((name for name in word_names if _has_single_tokens(rows, name)), None)
    tag = next(iter(_find_columns(names, selection, "label", _TAG_NAMES)), None)
    if word is None or (tag and not _has_single_tokens(rows, tag)):
        return None
    normalized = {name: normalize_column_name(name) for name in names if name not in (word, tag)}
    document_names = [name for name in normalized if _DOCUMENT_ID.fullmatch(normalized[name])]
    id_names = [name for name in normalized if _SENTENCE_ID.fullmatch(normalized[name])]
    id_names = id_names or [
        *(name for fallback in _FALLBACK_ID_NAMES for name in normalized if normalized[name] == fallback),
        *(name for name in normalized if _OTHER_ID.fullmatch(normalized[name])),
        *document_names,
        *_find_columns(list(normalized), selection, "group", ()),
    ]
    for name in id_names:
        ids = [values.get(name) for _, values in rows]
        # An `id` column may be a word index, which rarely repeats in consecutive rows.
        repeat_count = sum(is_blank(second) or str(first) == str(second) for first, second in pairwise(ids))
        has_repeats = len(set(map(str, ids))) < len(ids) or repeat_count > 0
        if has_repeats if _SENTENCE_ID.fullmatch(normalized[name]) else 4 * repeat_count > len(ids):
            scope = document_names + _find_columns(names, selection, "split", ("split",))
            return _Columns(word, tag, name, [column for column in scope if column != name])
    inside_rows = [row for row in rows if tag and str(row[1].get(tag)).startswith("I-")]
    if inside_rows and selection.labelled and not _is_header(names):
        raise ClozekitError(
            f"{inside_rows[0][0]}: each row is one word, but no column identifies its sentence. "
            "Add a 'sentence_id' column."
        )
    return None


def _iter_sentences(rows: Iterable[RawRow], columns: _Columns) -> Iterator[list[RawRow]]:
    """Yield the consecutive rows of each sentence. A blank ID continues the previous sentence."""
    sentence: list[RawRow] = []
    current_key: tuple[str, ...] = ()
    seen_keys = set[tuple[str, ...]]()
    for location, values in rows:
        if isinstance(values, Mapping) and all(map(is_blank, values.values())):
            continue
        if isinstance(values, Mapping) and not is_blank(values.get(columns.sentence_id)):
            key = tuple(str(values.get(name)) for name in (columns.sentence_id, *columns.scope))
            if key != current_key and key in seen_keys:
                raise ClozekitError(
                    f"{location}: {columns.sentence_id!r} is {key[0][:40]!r}, as in an earlier sentence. Sort the rows "
                    "by sentence, or add a 'doc_id' column if the IDs restart in each document."
                )
            if key != current_key and sentence:
                yield sentence
                sentence = []
            seen_keys.add(current_key := key)
        sentence.append((location, values))
    if sentence:
        yield sentence


def _merge_words(rows: list[RawRow], columns: _Columns, selection: ColumnSelection) -> RawRow:
    """Return a row with the lists of words and tags, and the first word's other cells."""
    for location, values in rows:
        if not isinstance(values, Mapping):
            error = ClozekitError(f"{location}: the row is not an object. Write it like the other rows.")
            return location, values if isinstance(values, ClozekitError) else error
    location, first_values = rows[0]
    # These names would compete with the lists for the roles of text and label.
    reserved_names = {*_WORD_NAMES, *_TAG_NAMES, *TEXT_NAMES.split()}
    fields = {
        name: cell
        for name, cell in ({columns.sentence_id: first_values.get(columns.sentence_id)} | dict(first_values)).items()
        if normalize_column_name(str(name)) not in reserved_names or name == selection.explicit.get("group")
    }
    for role, column, default_name in (("text", columns.word, "tokens"), ("label", columns.tag, "tags")):
        if column is not None:
            fields.pop(column, None)
            is_requested = role in selection.explicit or (role == "label" and column == selection.saved.get(role))
            name = selection.explicit.get(role, column) if is_requested else default_name
            fields[name] = [values.get(column) for _, values in rows]
    return location, fields
