"""Parses spans, and validates them against their text."""

import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from clozekit.data.cells import is_blank, parse_cell, parse_items, parse_label, parse_offset, parse_text
from clozekit.data.column_schemas import normalize_column_name
from clozekit.data.offset_units import OffsetMap, iter_offset_maps
from clozekit.errors import ClozekitError, format_values
from clozekit.schemas.records import Span

_SPAN_SYNTAX = 'Write {"start": 0, "end": 5, "label": "PER"} or [0, 5, "PER"].'
# Keys are normalized like column names.
_START_KEYS = ("start", "startoffset", "begin", "beginoffset", "startchar", "charstart")
_END_KEYS = ("end", "endoffset", "endchar", "charend")
_RANGE_KEYS = ("span", "offsets", "pos")
_TYPE_KEYS = ("label", "type", "entitygroup", "entitytype", "tag", "labels", "category")
_TEXT_KEYS = ("text", "name", "word")
# These are the span's text only if they are strings.
_OPTIONAL_TEXT_KEYS = (
    *("surface", "surfaceform", "mention", "mentiontext", "quote", "exact", "spantext", "entitytext", "coveredtext"),
    *("phrase", "value"),
)


class _Annotation(NamedTuple):
    span: Span  # not yet validated
    text: str | None = None  # the span's text according to the annotation
    may_be_normalized: bool = False  # `text` is from the key `value`
    was_located: bool = False  # the annotation has no offsets, so `span` is in code points
    other_texts: tuple[str, ...] = ()  # the strings of unknown keys, of which one may be the span's text


def validate_span(location: str, text: str, span: Span, expected_text: str | None = None) -> Span:
    prefix = f"{location}: the span {span.start}-{span.end}"
    if span.start >= span.end:
        raise ClozekitError(f"{prefix} is empty. The end offset is exclusive.")
    if span.start < 0 or span.end > len(text):
        raise ClozekitError(f"{prefix} is outside its text of {len(text)} characters. Count characters from 0.")
    span_text = text[span.start : span.end]
    if expected_text is not None and _split_words(span_text) != _split_words(expected_text):
        raise ClozekitError(
            f"{prefix} is {span_text[:60]!r} in the text, but {expected_text[:60]!r} in the annotation. Correct the "
            "offsets: they count characters from 0, and the text must not change after annotation."
        )
    if span_text.isspace():
        raise ClozekitError(f"{prefix} contains only whitespace. Correct the offsets, or remove the span.")
    return span


def strip_span(text: str, span: Span) -> Span:
    """Remove leading and trailing whitespace from `span`, unless it contains nothing else."""
    span_text = text[span.start : span.end]
    if span_text.isspace():
        return span
    return Span(span.end - len(span_text.lstrip()), span.start + len(span_text.rstrip()), span.label)


def parse_spans(location: str, text: str, values: Iterable[Any]) -> list[Span]:
    """Parse the spans of one text. Their offsets are converted from another unit if only that matches their texts."""
    annotations = [_parse_annotation(location, text, value) for value in values]
    quoted = [item for item in annotations if item.text and (not item.may_be_normalized or _occurs_in(text, item.text))]
    quoted = quoted or [item for item in annotations if any(_occurs_in(text, other) for other in item.other_texts)]
    if not all(_matches_text(text, annotation) for annotation in quoted):
        for offset_map in iter_offset_maps(text):
            converted = {annotation: _convert_offsets(annotation, offset_map) for annotation in annotations}
            is_valid = all(min(annotation.span[:2]) >= 0 for annotation in converted.values())
            if is_valid and all(_matches_text(text, converted[annotation]) for annotation in quoted):
                annotations = [converted[annotation] for annotation in annotations]
                break
    return [validate_span(location, text, item.span, _get_expected_text(text, item)) for item in annotations]


def _get_expected_text(text: str, annotation: _Annotation) -> str | None:
    """Return None for a normalized `value`, such as "New York" for "NYC", or "10" for "10 euros"."""
    if annotation.text and annotation.may_be_normalized:
        is_misplaced = annotation.text in text and annotation.text not in text[slice(*annotation.span[:2])]
        return annotation.text if is_misplaced else None
    return annotation.text


def _matches_text(text: str, annotation: _Annotation) -> bool:
    start, end, _ = annotation.span
    candidates = (annotation.text,) if annotation.text else annotation.other_texts
    words = _split_words(text[start:end].lower())
    return 0 <= start < end <= len(text) and any(words == _split_words(item.lower()) for item in candidates)


def _occurs_in(text: str, excerpt: str) -> bool:
    return excerpt.lower() in text.lower()


def _split_words(text: str) -> list[str]:
    return unicodedata.normalize("NFC", text).split()


def _convert_offsets(annotation: _Annotation, offset_map: OffsetMap) -> _Annotation:
    """An offset that is not in `offset_map` becomes -1."""
    if annotation.was_located:
        return annotation
    start, end, label = annotation.span
    return annotation._replace(span=Span(offset_map.get(start, -1), offset_map.get(end, -1), label))


def _parse_annotation(location: str, text: str, value: Any) -> _Annotation:
    """Parse a list or an object with offsets, or locate a string that occurs exactly once in `text`."""
    value = parse_cell(value)
    if isinstance(value, list) and len(value) in (2, 3, 4):
        value = dict(zip(("start", "end", "label", "value"), value, strict=False))
    elif isinstance(value, str | int):
        value = {"text": value}
    if not isinstance(value, Mapping):
        raise ClozekitError(f"{location}: {str(value)[:60]!r} is not a span. {_SPAN_SYNTAX}")
    fields = {normalize_column_name(str(key)): item for key, item in value.items() if not is_blank(item)}
    label = _parse_type(location, fields)
    text_key = next((key for key in _TEXT_KEYS if key in fields), None) or next(
        (key for key in _OPTIONAL_TEXT_KEYS if isinstance(fields.get(key), str)), None
    )
    span_text = None if text_key is None else parse_text(location, "a span's text", fields[text_key])

    offsets = parse_cell(_get_first_field(fields, *_RANGE_KEYS))
    if not isinstance(offsets, list):
        offsets = [_get_first_field(fields, *keys) for keys in (_START_KEYS, _END_KEYS)]
    if len(offsets) == 2 and all(offset is not None for offset in offsets):
        span = Span(parse_offset(location, offsets[0]), parse_offset(location, offsets[1]), label)
        other_values = (item for key, item in fields.items() if key not in (*_START_KEYS, *_END_KEYS, *_TYPE_KEYS))
        other_texts = tuple(item for item in other_values if isinstance(item, str))
        return _Annotation(span, span_text, may_be_normalized=text_key == "value", other_texts=other_texts)
    if span_text is None:
        raise ClozekitError(f"{location}: {str(value)[:60]!r} has no start and end offsets. {_SPAN_SYNTAX}")
    span_text = span_text.strip()
    start = text.find(span_text)
    if start < 0 or text.find(span_text, start + 1) >= 0:
        cause = "is not in the text" if start < 0 else "occurs more than once in the text"
        raise ClozekitError(f'{location}: {span_text[:60]!r} {cause}. Add its offsets, as {{"start": 0, "end": 5}}.')
    return _Annotation(Span(start, start + len(span_text), label), was_located=True)


def _parse_type(location: str, fields: Mapping[str, Any]) -> str:
    if (value := _get_first_field(fields, *_TYPE_KEYS)) is None:
        return ""
    types = [value] if isinstance(value, str) else parse_items(location, "a span", parse_cell(value))
    if len(types) > 1:
        raise ClozekitError(f"{location}: a span has the types {format_values(types)}. Keep one type per span.")
    return parse_label(location, "a span's type", types[0]) if types else ""


def sort_unique_spans(spans: Iterable[Span]) -> tuple[Span, ...]:
    return tuple(sorted(set(spans)))


def get_reading_order(span: Span) -> tuple[int, int, str]:
    """Return the key that sorts spans by start, the longer first."""
    return span.start, -span.end, span.label


def select_outermost(spans: Iterable[Span]) -> list[Span]:
    """Return spans that do not overlap, in order. Of two that overlap, the earlier or else the longer is kept."""
    selected: list[Span] = []
    for span in sorted(spans, key=get_reading_order):
        if not selected or span.start >= selected[-1].end:
            selected.append(span)
    return selected


def has_overlap(spans: Collection[Span]) -> bool:
    return len(select_outermost(spans)) < len(spans)


def _get_first_field(fields: Mapping[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if key in fields), None)
