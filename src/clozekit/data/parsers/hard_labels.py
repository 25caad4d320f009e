"""Decodes the label cells of a source to classes: names, lists, joined names, multi-hot vectors and objects."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from clozekit.data.cells import is_blank, parse_cell, parse_label, parse_number, parse_optional_label, parse_text
from clozekit.data.parsers.class_names import NULL_MARKERS, UNLABELLED_ID
from clozekit.data.parsers.label_cells import LabelCell, is_unlabelled_marker, parse_boolean, split_vector
from clozekit.data.parsers.separated_labels import LabelSeparator, select_separator
from clozekit.errors import ClozekitError

log = logging.getLogger(__name__)

_BIT_PAIR = re.compile(r"[01][ |;,]+[01]")
_CHOICES_KEY = "choices"  # Label Studio writes one choice as a string, and several as an object with this key


def decode_hard_labels(
    cells: Sequence[LabelCell], multi_label: bool | None, model_labels: Collection[str]
) -> list[str | tuple[str, ...]]:
    """Return the class of each cell or, for multi-label data, a tuple of classes. An unlabelled row has ""."""
    has_choices = any(isinstance(cell.value, Mapping) and _CHOICES_KEY in cell.value for cell in cells)
    cells = [_decode_object(cell) if isinstance(cell.value, Mapping) else cell for cell in cells]
    cells = _decode_multi_hot(_split_bit_pairs(cells))
    has_other_length = any(isinstance(cell.value, list) and len(cell.value) != 1 for cell in cells)
    texts = {cell.value for cell in cells if isinstance(cell.value, str)}
    separator = None if has_choices or multi_label is False else select_separator(texts, model_labels)
    if multi_label is None and not has_other_length and separator and separator.separates_classes(texts):
        multi_label = True
        cell = next(cell for cell in cells if isinstance(cell.value, str) and separator.occurs_in(cell.value))
        log.info(
            f"{cell.location}: {cell.value!r} is read as several labels, because these names also occur separately. "
            "If each cell is one class, pass --no-multi-label."
        )
    if multi_label or (multi_label is None and has_other_length):
        return [_parse_label_set(cell, separator, model_labels) if cell.is_present else "" for cell in cells]

    def is_class_name(text: Any) -> bool:
        """A string such as "[a]" may be the name of a class."""
        return isinstance(text, str) and (text in model_labels or (has_other_length and not model_labels))

    return [
        _parse_single_label(cell, cell.raw_value if is_class_name(cell.raw_value) else cell.value) for cell in cells
    ]


def _decode_object(cell: LabelCell) -> LabelCell:
    """Return Label Studio's choices, or the keys that are set in an object such as spaCy's `cats`."""
    if isinstance(choices := parse_cell(cell.value.get(_CHOICES_KEY)), list):
        return cell._replace(value=choices)
    if _is_masked(cell.value.values()):
        return cell._replace(value=UNLABELLED_ID)
    indicators = {name: not is_blank(item) and parse_boolean(item) for name, item in cell.value.items()}
    if None in indicators.values():
        raise cell.build_error(
            'an object whose values are not all from 0 to 1. Write {"pos": 1, "neg": 0}, or select one of its keys '
            "with --label and a dotted path."
        )
    return cell._replace(value=[name for name, is_set in indicators.items() if is_set])


def _is_masked(items: Collection[Any]) -> bool:
    """Return whether there are several elements and all are -1, which marks an unlabelled row."""
    return len(items) > 1 and all(parse_number(item) == int(UNLABELLED_ID) for item in items)


def _split_bit_pairs(cells: Sequence[LabelCell]) -> Sequence[LabelCell]:
    """Convert `1,0` to a vector if all cells have that form. Among other cells, it is two class names."""
    if not all(isinstance(cell.value, str) and _BIT_PAIR.fullmatch(cell.value.strip()) for cell in cells):
        return cells
    if all(cell.value.strip().endswith(",0") for cell in cells):  # numbers with a decimal comma
        return cells
    return [cell._replace(value=split_vector(cell.value.strip())) for cell in cells]


def _decode_multi_hot(cells: Sequence[LabelCell]) -> Sequence[LabelCell]:
    """Replace binary vectors of equal length with their set indices. If all are [0, 1], they are two class names."""
    labelled_cells = {
        index: cell
        for index, cell in enumerate(cells)
        if not (_is_masked(cell.value) if isinstance(cell.value, list) else is_unlabelled_marker(cell.value))
    }
    if not all(isinstance(cell.value, list) for cell in labelled_cells.values()):
        return cells
    lengths = Counter(len(cell.value) for cell in labelled_cells.values())
    if not all(_is_bit(item) for cell in labelled_cells.values() for item in cell.value):
        if len(lengths) == 1:
            _validate_class_ids(list(labelled_cells.values()))
        return cells
    vectors = {index: list(map(parse_boolean, cell.value)) for index, cell in labelled_cells.items()}
    length = max(lengths, key=lengths.__getitem__, default=0)
    if len(lengths) > 1 and length > 2:
        cell = next(cell for cell in labelled_cells.values() if len(cell.value) != length)
        raise cell.build_error(f"but most multi-hot vectors have {length} elements. Write one element per class.")
    if len(lengths) > 1 or length < 2 or all(vector == [False, True] for vector in vectors.values()):
        return cells
    log.info("%s: lists of 0 and 1 are read as multi-hot vectors, with classes named from 0.", cells[0].location)
    return [
        cell._replace(value=[class_id for class_id, is_set in enumerate(vectors[index]) if is_set])
        if index in vectors
        else cell._replace(is_present=False, value=None, raw_value=None)
        for index, cell in enumerate(cells)
    ]


def _is_bit(item: Any) -> bool:
    return str(item).strip().lower() in ("0", "1", "0.", "1.", "0.0", "1.0", "false", "true")


def _validate_class_ids(cells: Sequence[LabelCell]) -> None:
    """Reject numeric lists of equal length that are not sets of class IDs, such as logits or vote counts."""
    if len(cells[0].value) < 2 or any(parse_number(item) is None for cell in cells for item in cell.value):
        return
    for cell in cells:
        has_fraction = any(isinstance(item, float) and not item.is_integer() for item in cell.value)
        if has_fraction or len(set(cell.value)) < len(cell.value):
            raise cell.build_error(
                "which is neither a set of class IDs nor a vector of probabilities. Write one number from 0 to 1 per "
                "class: divide counts by their sum, and apply softmax or sigmoid to logits."
            )


def _parse_single_label(cell: LabelCell, value: Any) -> str:
    if not isinstance(value, list):
        return parse_optional_label(cell.location, cell.description, value)
    if len(value) != 1:
        raise ClozekitError(
            f"{cell.location}: {cell.description} is a list of {len(value)} labels; expected one. "
            "Keep one label, or fine-tune with --multi-label."
        )
    return parse_optional_label(cell.location, cell.description, value[0])


def _parse_label_set(
    cell: LabelCell, separator: LabelSeparator | None, model_labels: Collection[str]
) -> tuple[str, ...]:
    if not isinstance(items := cell.value, list):
        text = "" if is_blank(items) else parse_text(cell.location, cell.description, items).strip()
        names = separator.split_names(text) if separator and text not in model_labels else [text]
        items = [] if text in NULL_MARKERS else names
    labels = (parse_label(cell.location, cell.description, item) for item in items if not is_blank(item))
    return tuple(dict.fromkeys(labels))
