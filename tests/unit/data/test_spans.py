import pytest
from support.data_readers import get_span_texts, read_records

from clozekit import ClozekitError


def read_entities(text, *spans):
    (record,) = read_records("tag", [{"text": text, "entities": list(spans)}])
    assert record.text == text
    return get_span_texts(record)


@pytest.mark.parametrize("key", ["text", "value", "surface", "mention", "quote", "coveredText", "unknown_key"])
@pytest.mark.parametrize(
    ("text", "start", "end", "expected"),
    [
        ("😀東京に行く", 2, 4, "東京"),
        ("😀 Ana", 3, 6, "Ana"),
        ("a😀bc", 1, 4, "😀b"),
        ("Hi\r\nAna lives here", 3, 6, "Ana"),
        ("Hi\nAna lives here", 4, 7, "Ana"),
        ("😀\r\n\r\nAna lives here", 4, 7, "Ana"),
        ("Jose\u0301 y Ana", 7, 10, "Ana"),
        ("Jose\u0301 y Ana", 0, 4, "Jose\u0301"),
        ("\u1112\u1161\u11ab Ana", 2, 5, "Ana"),
        ("año de Ana", 8, 11, "Ana"),
    ],
)
def test_offsets_are_converted_to_match_the_span_text(key, text, start, end, expected):
    assert read_entities(text, {"start": start, "end": end, "label": "X", key: expected}) == [(expected, "X")]


def test_spans_of_one_row_share_an_offset_unit():
    quoted_span = {"start": 3, "end": 6, "label": "X", "text": "Ana"}
    assert read_entities("😀 Ana y Eva van", quoted_span, [9, 12, "X"]) == [("Ana", "X"), ("Eva", "X")]


def test_relation_arguments_are_converted():
    row = {"text": "😀 Ana y Eva", "subject": {"start": 3, "end": 6, "text": "Ana"}, "object": "Eva", "label": "x"}
    assert get_span_texts(read_records("relation", [row])[0], "arguments") == [("Ana", ""), ("Eva", "")]


@pytest.mark.parametrize("key", ["value", "surface", "mention", "quote"])
def test_span_text_at_other_offsets_is_rejected(key):
    with pytest.raises(ClozekitError, match="'Eva' in the annotation"):
        read_entities("Ana y Eva", {"start": 0, "end": 3, "label": "X", key: "Eva"})


@pytest.mark.parametrize("value", ["ten", "10", 10])
def test_normalized_value_is_not_the_span_text(value):
    assert read_entities("10 euros", {"start": 0, "end": 8, "label": "X", "value": value}) == [("10 euros", "X")]


def test_gold_entities_are_stripped(write_file):
    assert read_entities("up ten percent now", [2, 15, "X"], [3, 14, "X"]) == [("ten percent", "X")]
    write_file("a.txt", "up ten percent now")
    (record,) = read_records("tag", write_file("a.ann", "T1\tX 3 15\tten percent \n"))
    assert get_span_texts(record) == [("ten percent", "X")]


def test_label_studio_spans_are_read():
    span = {"start": 0, "end": 3, "text": "Ana", "labels": ["PER"]}
    rows = [{"text": "Ana va", "label": [span], "annotation_id": 1}, {"text": "no va", "annotation_id": 2}]
    assert list(map(get_span_texts, read_records("tag", rows))) == [[("Ana", "PER")], []]
    with pytest.raises(ClozekitError, match="the types 'PER', 'ORG'"):
        read_entities("Ana va", span | {"labels": ["PER", "ORG"]})


@pytest.mark.parametrize(
    ("context", "answer", "start", "expected"),
    [
        ("son 10\xa0euros", "10 euros", 4, (4, 12)),
        ("son 10 \r\n euros", "10 euros", None, (4, 15)),
        ("10 euros o 10\u3000euros", "10 euros", 11, (11, 19)),
        ("😀" * 8 + " mar y sol y mar", "mar", 29, (21, 24)),
    ],
)
def test_answer_is_located_despite_whitespace_and_offset_unit(context, answer, start, expected):
    (record,) = read_records("qa", [{"context": context, "question": "?", "answer": answer, "answer_start": start}])
    assert record.answer_spans == ((*expected, ""),)


@pytest.mark.parametrize(
    "span",
    [
        {"startOffset": 3, "endOffset": 6, "category": "X", "value": "ana"},
        {"start_char": 2, "end_char": 5, "label": "X", "source": "y"},
        [3, 6, "X", "Ana"],
    ],
)
def test_span_notations_yield_equal_entities(span):
    assert read_entities("😀 Ana y Ana", span) == [("Ana", "X")]


def test_annotated_text_may_have_another_normalization_form():
    assert read_entities("Jose\u0301 va", {"start": 0, "end": 5, "label": "X", "text": "José"}) == [("Jose\u0301", "X")]
    (record,) = read_records("qa", [{"context": "y Jose\u0301", "question": "?", "answer": "José"}])
    assert get_span_texts(record, "answer_spans") == [("Jose\u0301", "")]
