"""CoNLL, CoNLL-U and other files with one word or character per line. A file is read into memory at once."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from clozekit.data.column_schemas import normalize_column_name
from clozekit.data.columns import ColumnSelection, build_positional_names
from clozekit.data.conll_dialects import ConllDialect
from clozekit.data.formats import word_rows
from clozekit.data.formats.base import Format
from clozekit.data.formats.conll_blocks import WORD_ID, SentenceBlock, split_blocks, split_cells
from clozekit.data.formats.json import JsonFormat
from clozekit.data.header import HEADER_SEARCH_ROWS
from clozekit.data.input_file import InputFile
from clozekit.data.parsers.tag_decoding import TaggedText, build_tagged_stream
from clozekit.data.rows import RowStream, build_empty_input_error
from clozekit.data.words import AlignedText, align_words, infer_spaces, is_split_by_character, join_words
from clozekit.errors import ClozekitError, format_flag, format_values
from clozekit.schemas.records import Record
from clozekit.text.line_reader import read_lines

log = logging.getLogger(__name__)

_CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
_DEFAULT_NAMES = {
    "text": ("form", "wordform", "word", "words", "token", "tokens", "char", "text"),
    "label": ("upos", "ner", "nertag", "nertags", "netag", "tag", "tags", "label", "labels", "pos"),
}
_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+|\S+-[BIESLU]")
_CHUNK_TYPES = {"NP", "VP", "PP", "NC", "VC", "PC"}  # phrase chunks have the syntax of entity tags


class ConllFormat(Format):
    suffixes = (*_CONLL_SUFFIXES, ".txt")
    annotation_type = "tags"

    def __init__(self, dialects: Sequence[ConllDialect]) -> None:
        self._dialects = dialects

    def can_read(self, file: InputFile) -> bool:
        if file.suffix in _CONLL_SUFFIXES:
            return True
        if file.suffix == ".csv" or JsonFormat().can_read(file):
            return False
        if word_rows.is_table(file.peek_lines()):
            return False
        if file.options.selection.labelled:
            return not _is_sentence_table(file.peek_lines()[:50], file.options.selection)
        return _has_word_rows(file.peek_lines()[:500])

    def read_rows(self, file: InputFile) -> RowStream:
        path, selection = file.path, file.options.selection
        selection.validate_no_columns(path, "text2", "group", "split")
        blocks = split_blocks(path, list(read_lines(path, file.options.encoding)), partial(_is_header, selection))
        names = _pop_header(blocks, selection)
        if not blocks:
            raise build_empty_input_error(path)
        width = len(blocks[0].rows[0])
        has_word_ids = width > 2 and all(WORD_ID.fullmatch(cells[0]) for block in blocks for cells in block.rows)
        if not names and has_word_ids:
            names = next((dialect.columns for dialect in self._dialects if dialect.matches_rows(blocks[0].rows)), [])

        word_column = _select_column(path, "text", selection, names, width, default=int(has_word_ids))
        tag_column = _select_column(path, "label", selection, names, width, width - 1) if selection.labelled else None
        if tag_column == word_column:
            raise ClozekitError(
                f"{path}, line {blocks[0].line_numbers[0]}: column {word_column + 1} would be both the word and its "
                "tag. Write the tag after each word, separated by a tab or a space; --text and --label select among "
                "more columns."
            )
        if has_word_ids:
            blocks = [_merge_multiword_tokens(path, block, tag_column) for block in blocks]
        tag_columns = [] if tag_column is None else [tag_column]
        if tag_column is not None:
            is_default = not names and "label" not in {*selection.explicit, *selection.saved}
            _validate_tag_column(path, blocks, tag_column, is_default)
            if is_default:
                tag_columns = _select_entity_layers(path, blocks, word_column)

        sentences = _parse_sentences(path, blocks, names, word_column, tag_columns, has_word_ids, self._dialects)
        names_to_save = names or build_positional_names(width)
        # Several layers are not saved, so that they are detected in the evaluation data too.
        columns = {"text": names_to_save[word_column]}
        columns |= {"label": names_to_save[tag_columns[0]]} if len(tag_columns) == 1 else {}
        return build_tagged_stream(file.name, sentences, columns)


def _is_sentence_table(lines: list[str], selection: ColumnSelection) -> bool:
    """Return whether there is a header, and most rows below it have all their tags or spans in one cell."""
    rows = [line.rstrip().split("\t") for line in lines if line.strip()]
    header_flags = [len(cells) > 1 and selection.is_header(cells) for cells in rows[:HEADER_SEARCH_ROWS]]
    rows = rows[header_flags.index(True) + 1 :] if any(header_flags) else []
    list_row_count = sum(any(cell.lstrip('"')[:1] in ("[", "{") and len(cell) > 1 for cell in cells) for cells in rows)
    return max(list_row_count, sum(" " in cells[-1] for cells in rows)) * 2 > len(rows)


def _has_word_rows(lines: list[str]) -> bool:
    """Detect CoNLL in unlabelled input, which is treated as plain text unless every line has columns."""
    rows = [cells for line in lines if not line.startswith(("#", "-DOCSTART-")) and (cells := split_cells(line))][1:]
    if not rows or any(len(cells) < 2 for cells in rows):
        return False
    has_boundaries = any(cells[-1] != "O" for cells in rows) or any(line.isspace() for line in lines[1:-1])
    if has_boundaries and all(_ENTITY_TAG.fullmatch(cells[-1]) for cells in rows):
        return True
    is_tabular = len({len(cells) for cells in rows}) == 1 and sum("\t" in line for line in lines) >= len(rows)
    has_sentences = any(line.isspace() for line in lines[1:]) or lines[0].startswith("#")
    return is_tabular and has_sentences and sum(" " in cells[0] + cells[1] for cells in rows) * 10 < len(rows)


def _is_header(selection: ColumnSelection, cells: list[str]) -> bool:
    names = {normalize_column_name(cell) for cell in cells}
    for role, default_names in _DEFAULT_NAMES.items():
        requested_names = [
            normalize_column_name(columns[role])
            for columns in (selection.explicit, selection.saved)
            if role in columns and not columns[role].isdecimal()
        ]
        if not names & {*default_names, *requested_names}:
            return False
    return True


def _pop_header(blocks: list[SentenceBlock], selection: ColumnSelection) -> list[str]:
    """If the first row is a header, remove it from `blocks` and return its normalized names."""
    if not blocks or not _is_header(selection, blocks[0].rows[0]):
        return []
    names = [normalize_column_name(cell) for cell in blocks[0].rows[0]]
    # "word POS" could also be a word and its tag, but then the tag recurs.
    last_cell = blocks[0].rows[0][-1]
    if sum(cells[-1] == last_cell for block in blocks for cells in block.rows) > 1:
        return []
    del blocks[0].rows[0], blocks[0].line_numbers[0]
    if not blocks[0].rows:
        del blocks[0]
    return names


def _select_column(
    path: Path, role: str, selection: ColumnSelection, names: list[str], width: int, default: int
) -> int:
    """Return the index of the column for `role`."""
    if role in selection.explicit:
        name = selection.explicit[role]
        if name.isdecimal() and 1 <= int(name) <= width:
            return int(name) - 1
        if normalize_column_name(name) in names:
            return names.index(normalize_column_name(name))
        raise ClozekitError(
            f"{path}: {format_flag(role)} is {name!r}, but there is no such column. "
            f"Pass a number from 1 to {width}{f', or one of {format_values(names)}' if names else ''}."
        )
    saved_name, positional_names = selection.saved.get(role, ""), build_positional_names(width)
    if saved_name in positional_names:
        return positional_names.index(saved_name)
    candidates = (normalize_column_name(saved_name), *_DEFAULT_NAMES[role])
    return next((names.index(name) for name in candidates if name in names), default)


def _validate_tag_column(path: Path, blocks: list[SentenceBlock], tag_column: int, is_default: bool) -> None:
    values = [set(column) for column in zip(*(cells for block in blocks for cells in block.rows), strict=True)]
    if values[tag_column] == {"_"}:
        raise ClozekitError(f"{path}: column {tag_column + 1} has no tags, only _. Select another with --label.")
    if all(len(tag) > 2 and tag[0] == tag[-1] == '"' for tag in values[tag_column]):
        raise ClozekitError(
            f"{path}, line {blocks[0].line_numbers[0]}: the tags are in quotes. Save the file without quoting."
        )
    entity_columns = [index for index, tags in enumerate(values) if all(map(_ENTITY_TAG.fullmatch, tags))]
    if is_default and entity_columns and tag_column not in entity_columns:
        raise ClozekitError(
            f"{path} has entity tags in column {entity_columns[-1] + 1}, and other tags in its last column. "
            f"Select one with --label {entity_columns[-1] + 1} or --label {tag_column + 1}."
        )


def _select_entity_layers(path: Path, blocks: list[SentenceBlock], word_column: int) -> list[int]:
    """Return the last column or, if it has the entities nested in those of an earlier one, all entity columns."""
    columns = list(zip(*(cells for block in blocks for cells in block.rows), strict=True))
    last_column = len(columns) - 1
    entity_types = {
        index: {re.sub(r"^[BIESLU]-|-[BIESLU]$", "", tag) for tag in tags - {"O"}}
        for index in range(word_column + 1, len(columns))
        if all(map(_ENTITY_TAG.fullmatch, tags := set(columns[index])))
    }
    layers = [index for index, types in entity_types.items() if types and not types & _CHUNK_TYPES]
    if not layers or layers[0] == last_column:
        return [last_column]
    outer, *inner_layers = layers
    if all(columns[index] == columns[last_column] for index in layers):
        return [last_column]
    is_nested = all(
        columns[index].count("O") > columns[outer].count("O")
        and entity_types[index] & entity_types[outer]
        and all(tag == "O" for tag, outer_tag in zip(columns[index], columns[outer], strict=True) if outer_tag == "O")
        for index in inner_layers
    )
    if not is_nested:
        raise ClozekitError(
            f"{path} has entity tags in columns {outer + 1} and {layers[-1] + 1}. "
            f"Select one with --label {outer + 1} or --label {layers[-1] + 1}."
        )
    log.info("%s: the entities of column %d and any nested ones are read. --label selects one column.", path, outer + 1)
    return layers


def _merge_multiword_tokens(path: Path, block: SentenceBlock, tag_column: int | None) -> SentenceBlock:
    """Keep a range such as 3-4 as one word with the joined tags of its members. Drop empty nodes such as 3.1."""
    merged = SentenceBlock(block.comments, document_number=block.document_number)
    range_end = 0  # the last word ID of the current range; 0 outside a range
    member_tags: dict[int, list[str]] = defaultdict(list)  # by the index of the range in `merged.rows`
    for line_number, cells in zip(block.line_numbers, block.rows, strict=True):
        if "." in cells[0]:
            continue
        first_id, _, last_id = cells[0].partition("-")
        if cells[0] == "1" and merged.rows and (not range_end or len(merged.rows) - 1 in member_tags):
            raise ClozekitError(f"{path}, line {line_number}: a new sentence starts here. Put an empty line before it.")
        if last_id or not range_end or int(first_id) > range_end:
            range_end = int(last_id or 0)
            merged.line_numbers.append(line_number)
            merged.rows.append(list(cells))
        else:
            member_tags[len(merged.rows) - 1].append(cells[tag_column or 0])
    if tag_column is not None:
        for index, tags in member_tags.items():
            merged.rows[index][tag_column] = "_" if set(tags) == {"_"} else "+".join(tags)
    return merged if merged.rows else block


def _parse_sentences(
    path: Path,
    blocks: list[SentenceBlock],
    names: list[str],
    word_column: int,
    tag_columns: Sequence[int],
    has_word_ids: bool,
    dialects: Sequence[ConllDialect],
) -> list[TaggedText]:
    word_lists = [_get_column_cells(path, block, word_column, "word") for block in blocks]
    is_character_level = not has_word_ids and is_split_by_character(word_lists)
    has_space_after = _find_spacing_rule(blocks, names, dialects)

    def build_text(block: SentenceBlock, words: list[str]) -> AlignedText:
        if is_character_level:
            return join_words(words, [False] * len(words))
        for comment, dialect in product(block.comments, dialects):
            match = dialect.text_comment.match(comment)
            if match and (aligned_text := align_words(match[1].rstrip(" \t"), words)):
                return aligned_text
        if has_space_after:
            return join_words(words, list(map(has_space_after, block.rows)))
        return join_words(words, infer_spaces(words))

    has_documents = blocks[0].document_number != blocks[-1].document_number
    sentences = []
    for block, words in zip(blocks, word_lists, strict=True):
        text, word_spans = build_text(block, words)
        group = f"{path.name}, document {block.document_number}" if has_documents else None
        locations = [f"{path}, line {line_number}" for line_number in block.line_numbers]
        layers = [_parse_tags(path, block, column, names) for column in tag_columns]
        record = Record(text, group=group, location=locations[0], words=word_spans)
        sentences.append(TaggedText(record, layers[0] if layers else None, locations, is_character_level, layers[1:]))
    return sentences


def _find_spacing_rule(
    blocks: list[SentenceBlock], names: list[str], dialects: Sequence[ConllDialect]
) -> Callable[[list[str]], bool] | None:
    """Return the `has_space_after` of the file's dialect, or None if the spaces must be inferred."""
    for dialect in (dialect for dialect in dialects if dialect.columns == names):
        spaces = (dialect.has_space_after(cells) for block in blocks for cells in block.rows)
        if not (dialect.has_optional_spacing and all(spaces)):
            return dialect.has_space_after
    return None


def _get_column_cells(path: Path, block: SentenceBlock, column: int, description: str) -> list[str]:
    values = [cells[column] for cells in block.rows]
    if "" in values:
        line_number = block.line_numbers[values.index("")]
        raise ClozekitError(f"{path}, line {line_number}: the {description} is empty. Add one, or remove the line.")
    return values


def _parse_tags(path: Path, block: SentenceBlock, tag_column: int, names: list[str]) -> list[str]:
    tags = [unicodedata.normalize("NFC", tag.strip()) for tag in _get_column_cells(path, block, tag_column, "tag")]
    for line_number, tag in zip(block.line_numbers, tags, strict=True):
        if not tag or (tag == "_" and names and names[tag_column] == "upos"):
            raise ClozekitError(f"{path}, line {line_number}: the word has no tag. Add one, or remove the sentence.")
    return tags
