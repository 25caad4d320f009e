import pandas
import pytest
from support.data_readers import get_span_texts, read_input_rows, read_records, read_source

from clozekit import ClozekitError

WORDS, TAGS = ["Ana", "Ruiz", "vive", "Lima", "crece"], ["B-PER", "I-PER", "O", "B-LOC", "O"]
EXPECTED = [("Ana Ruiz vive", [("Ana Ruiz", "PER")]), ("Lima crece", [("Lima", "LOC")])]


def read_sentences(source, explicit=None, **options):
    return [(record.text, get_span_texts(record)) for record in read_records("tag", source, explicit, **options)]


@pytest.mark.parametrize(
    ("names", "ids"),
    [
        (["sentence_id", "words", "labels"], [0, 0, 0, 1, 1]),
        (["sent_id", "token", "tag"], [1, 1, 1, 2, 2]),
        (["Sentence #", "Word", "Tag"], ["Sentence: 1", None, None, "Sentence: 2", None]),
        (["sentence", "word", "ner"], [1, 1, 1, 2, 2]),
        (["sentence_id", "text", "label"], list("aaabb")),
        (["doc_id", "tokens", "ner_tags"], list("aaabb")),
    ],
)
def test_words_are_grouped_by_sentence_id(write_file, names, ids):
    frame = pandas.DataFrame(dict(zip(names, (ids, WORDS, TAGS), strict=True)))
    sources = [
        frame,
        *(write_file(name, frame.to_csv(index=False)) for name in ("a.csv", "b.txt")),
        write_file("a.jsonl", frame.to_json(orient="records", lines=True)),
        *(write_file(name, frame.to_csv(index=False, sep="\t")) for name in ("a.tsv", "a.txt")),
    ]
    for source in sources:
        _, columns = read_source("tag", source)
        assert read_sentences(source) == read_sentences(source, saved=columns) == EXPECTED
        assert [row.record.text for row in read_input_rows("tag", source)] == [text for text, _ in EXPECTED]


def test_sentence_id_is_unique_within_a_document():
    frame = pandas.DataFrame({"doc_id": list("aaabb"), "sentence_id": 0, "w": WORDS, "t": TAGS, "pos": "N"})
    _, columns = read_source("tag", frame, explicit := {"text": "w", "label": "t"})
    assert read_sentences(frame, explicit) == read_sentences(frame, saved=columns) == EXPECTED


@pytest.mark.parametrize(
    ("ids", "message"), [({"sentence_id": [0, 0, 1, 0, 1]}, "row 4 .*Sort the rows"), ({}, "Add a 'sentence_id'")]
)
def test_undefined_sentence_boundaries_are_rejected(ids, message):
    with pytest.raises(ClozekitError, match=message):
        read_records("tag", pandas.DataFrame(ids | {"words": WORDS, "labels": TAGS}))


def test_sentence_rows_with_equal_ids_are_not_grouped():
    for row in ({"text": "東京", "label": [[0, 2, "LOC"]]}, {"tokens": ["Ana"], "tags": ["B-PER"]}):
        assert len(read_records("tag", [{"sentence_id": 1, **row}] * 2)) == 2


def test_list_of_strings_is_a_word_list():
    assert [row.record.text for row in read_input_rows("tag", [["Ana", "va"], WORDS[:3]])] == [
        "Ana va",
        "Ana Ruiz vive",
    ]


@pytest.mark.parametrize(
    ("columns", "explicit"),
    [(["id", "text", "label"], {}), (["utterance_id", "word", "bio"], {}), (["key", "word", "tag"], {"group": "key"})],
)
def test_other_id_columns_delimit_sentences(columns, explicit):
    rows = [dict(zip(columns, row, strict=True)) for row in [(0, "Ana", "B-P"), (0, "Ruiz", "I-P"), (1, "va", "O")]]
    assert [record.text for record in read_records("tag", rows, explicit)] == ["Ana Ruiz", "va"]
