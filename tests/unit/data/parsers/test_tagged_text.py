import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data_readers import get_span_texts, read_records

from clozekit import ClozekitError


@given(st.text("ab東😀\ufeffｶﾞ", min_size=1), st.data())
def test_span_notations_yield_equal_entities(text, data):
    offsets = st.tuples(st.integers(0, len(text)), st.integers(0, len(text))).filter(lambda pair: pair[0] != pair[1])
    spans = [(*sorted(pair), "X") for pair in data.draw(st.lists(offsets, max_size=4))]
    named_spans = [{"name": text[start:end], "span": [start, end], "type": label} for start, end, label in spans]
    rows = [
        {"text": text, "entities": named_spans},
        {"text": text, "spans": [{"start": start, "end": end, "label": label} for start, end, label in spans]},
        {"text": text, "label": json.dumps(spans)},
        (text, {"entities": spans}),
    ]
    for row in rows:
        (record,) = read_records("tag", [row])
        assert (record.text, list(record.entities)) == (text, sorted(set(spans)))


@pytest.mark.parametrize(
    ("tokenized_text", "expected"),
    [
        ('He said : " do n\'t ( yet ) ! "', 'He said: "don\'t (yet)!"'),
        ("¿ Qué tal , Ana ?", "¿Qué tal, Ana?"),
        ("東京 で New York 株 を 買う 。", "東京でNew York株を買う。"),
        ("나는 서울 에서 산다 .", "나는 서울 에서 산다."),
    ],
)
def test_words_are_detokenized(tokenized_text, expected):
    assert read_records("tag", [{"tokens": tokenized_text.split()}], labelled=False)[0].text == expected


@pytest.mark.parametrize(
    ("tags", "label"), [("I-P I-P O O O", "P"), ("P P O O O", "P"), ("B I O O O", "entity"), ("P_B P_I - - -", "P")]
)
def test_tags_without_markers_or_types_are_decoded(tags, label):
    (record,) = read_records("tag", [{"tokens": ["Ana", "Paz", "no", "está", "hoy"], "tags": tags.split()}])
    assert get_span_texts(record) == [("Ana Paz", label)]


def test_offsets_count_leading_spaces_and_crlf_in_a_cell(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "spans"], [" Ana", [[1, 4, "P"]]], ["a\r\nAna", [[3, 6, "P"]]]])
    records = read_records("tag", tmp_path / "a.csv")
    assert [record.text[record.entities[0].start :] for record in records] == ["Ana", "Ana"]


def test_stockmark_article_id_is_the_default_group():
    rows = [{"curid": article_id, "author": "x", "text": "a", "entities": []} for article_id in (1, 2)]
    assert [record.group for record in read_records("tag", rows)] == ["1", "2"]
    assert [record.group for record in read_records("tag", rows, {"group": "author"})] == ["x", "x"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "a O\nb O\nNew York B-LOC\n", "line 3: 3 columns"),
        ("a.conll", "Ana B-PER\nva 0\nya 0\n", "line 2: the tag '0'"),
        ("a.conll", "Ana\nva\n", "line 1: column 1 would be both"),
        ("a.conll", "Ana\tO\n\tO\n", "line 2: the word is empty"),
        ("a.tsv", '"Ana"\t"B-PER"\n', "line 1: the tags are in quotes"),
        ("a.ANN", "T1\tP 0 2\tAna\n", "line 1: the span 0-2 is 'An'"),
        ("a.conll", "# only a note\n", "is empty"),
        ("a.jsonl", '\n{"text": "Ana", "spans": [[0, 4, "P"]]}', "line 2: the span 0-4 is outside"),
        ("a.jsonl", '{"text": "Ana", "spans": [[1, 1, "P"]]}', "line 1: the span 1-1 is empty"),
        ("a.jsonl", '{"text": "Ana", "spans": [[0, 1.5, "P"]]}', "not an integer"),
        ("a.jsonl", '{"text": "Ana", "spans": [[0, 3]]}', "has no type"),
        ("a.json", '[{"text": "Ana", "entities": [{"span": [0, 2], "name": "Ana", "type": "P"}]}]', "item 1: .*'An'"),
        ("a.jsonl", '{"tokens": ["Ana", "va"], "tags": ["O"]}', "2 words, but 1 tags"),
        ("a.ann", "T1\tP 0 3;7 9\tAna va\n", "line 1: the fragments are 'Ana ya'"),
        ("a.ann", "T1\tP 0 3\tAna\nT2\tP 1 3\tAna\n", "line 2: the span 1-3 is 'na'"),
        ("a.ann", "T1\tP zero\n", "line 1: not a brat annotation"),
    ],
)
def test_invalid_annotation_error_has_location_and_cause(write_file, name, content, message):
    write_file("a.txt", "Ana va ya")
    with pytest.raises(ClozekitError, match=message) as error_info:
        read_records("tag", write_file(name, content))
    assert name in str(error_info.value)
