"""Converts the tags of a source to entities or, if they follow no entity tag scheme, to word labels."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from clozekit.data.rows import RowStream
from clozekit.data.spans import sort_unique_spans, strip_span
from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record, Span
from clozekit.text.tag_schemes import TagScheme, infer_tag_scheme


class TaggedText(NamedTuple):
    """A record with undecoded tags. Decoding needs the tag scheme, which is inferred from the entire source."""

    record: Record
    tags: Sequence[str] | None = None  # one per word
    word_locations: Sequence[str] = ()  # if each word has its own line
    is_character_level: bool = False
    inner_tags: Sequence[Sequence[str]] = ()  # further layers of tags, for nested entities


def build_tagged_stream(name: str, texts: Iterable[TaggedText], names_to_save: dict[str, str]) -> RowStream:
    """Wrap the output of a format that parses its annotations itself."""
    rows = ((text.record.location, {"text": text.record.text, "tagged_text": text}) for text in texts)
    return RowStream(name, rows, columns=[], resolved_columns=names_to_save)


def decode_tags(texts: list[TaggedText]) -> list[Record]:
    inner_layers = [text._replace(tags=tags) for text in texts for tags in text.inner_tags]
    scheme = infer_tag_scheme(Counter(tag for text in texts + inner_layers for tag in text.tags or ()))
    if scheme is None:
        return [_strip_entities(_label_words(text)) for text in texts]
    records, inner_entities = [], iter(_decode_entities(inner_layers, scheme))
    for text, entities in zip(texts, _decode_entities(texts, scheme), strict=True):
        entities += (span for _ in text.inner_tags for span in next(inner_entities))
        record = text.record if text.tags is None else text.record._replace(entities=tuple(entities))
        records.append(record._replace(words=None) if text.is_character_level else record)
    return list(map(_strip_entities, records))


def _strip_entities(record: Record) -> Record:
    """No prediction starts or ends with whitespace, so a gold entity that does could never be matched."""
    if not record.entities:
        return record
    return record._replace(entities=sort_unique_spans(strip_span(record.text, span) for span in record.entities))


def _label_words(text: TaggedText) -> Record:
    record = text.record
    if text.tags is not None:
        pairs = zip(record.words or (), text.tags, strict=True)
        return record._replace(words=tuple(Span(word.start, word.end, tag) for word, tag in pairs))
    if record.entities:
        raise ClozekitError(
            f"{record.location}: this row has entities, but other rows have one label per word. Do not mix them."
        )
    return record._replace(words=None) if text.is_character_level else record


def _decode_entities(texts: list[TaggedText], scheme: TagScheme) -> list[list[Span]]:
    """Return the entities of each text. For speed, all tags are decoded as one sequence, with O between texts."""
    tag_ids: list[int] = []
    text_starts = []
    for record, tags, word_locations, *_ in texts:
        text_starts.append(len(tag_ids))
        try:
            tag_ids += [scheme.tag_ids[tag] for tag in (*(tags or ()), "O")]
        except KeyError as error:
            invalid_tag = error.args[0]
            location = word_locations[tags.index(invalid_tag)] if tags and word_locations else record.location
            example = min(tag for tag, tag_id in scheme.tag_ids.items() if scheme.types[tag_id])
            raise ClozekitError(
                f"{location}: the tag {invalid_tag[:40]!r} does not follow the scheme of the other tags, such as "
                f"{example!r}. Correct it, or write the letter O for no entity."
            ) from None
    entities: list[list[Span]] = [[] for _ in texts]
    for first, last, entity_type in scheme.iter_entities(np.array(tag_ids, np.int64)):
        text_index = bisect_right(text_starts, first) - 1
        words, offset = texts[text_index].record.words or (), text_starts[text_index]
        entities[text_index].append(Span(words[first - offset].start, words[last - offset].end, entity_type))
    return entities
