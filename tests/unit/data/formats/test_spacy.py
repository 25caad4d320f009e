"""Each file is written by spaCy."""

import json
import zlib

import pytest
from spacy.tokens import Doc, DocBin
from spacy.training import docs_to_json
from spacy.vocab import Vocab
from support.data_readers import get_span_texts, read_input_rows, read_records

from clozekit import ClozekitError

WORDS, SPACES = ["😀", "Ana", "Ruiz", "\n", "va", "."], [True, True, False, False, False, False]
POS_TAGS = ["SYM", "PROPN", "PROPN", "SPACE", "VERB", "PUNCT"]
ENTITY_TAGS = ["O", "B-PER", "I-PER", "O", "O", "O"]


def build_document(**annotations):
    return Doc(Vocab(), WORDS, SPACES, sent_starts=[True] + [False] * 5, **annotations)


@pytest.fixture(params=["DocBin", "to_json", "training JSON"])
def write_documents(request, write_file):
    def write_documents(*documents):
        if request.param == "DocBin":
            return write_file("a.spacy", DocBin(docs=documents).to_bytes())
        if request.param == "to_json":
            return write_file("a.jsonl", "\n".join(json.dumps(document.to_json()) for document in documents))
        return write_file("a.json", json.dumps([docs_to_json(list(documents))]))

    return write_documents


def test_entities_are_read(write_documents):
    path = write_documents(build_document(ents=ENTITY_TAGS, pos=POS_TAGS), build_document(ents=["O"] * 6))
    assert list(map(get_span_texts, read_records("tag", path))) == [[("Ana Ruiz", "PER")], []]
    assert [row.record.text for row in read_input_rows("tag", path)] == ["😀 Ana Ruiz\nva."] * 2


@pytest.mark.parametrize(
    ("annotations", "explicit"),
    [({"pos": POS_TAGS}, {}), ({"tags": POS_TAGS, "pos": ["X"] * 6, "ents": ENTITY_TAGS}, {"label": "tag"})],
)
def test_word_tags_are_read_without_whitespace_tokens(write_documents, annotations, explicit):
    (record,) = read_records("tag", write_documents(build_document(**annotations)), explicit)
    assert get_span_texts(record, "words") == [pair for pair in zip(WORDS, POS_TAGS, strict=True) if pair[0] != "\n"]


def test_categories_are_read(write_documents):
    documents = build_document(), build_document()
    documents[0].cats, documents[1].cats = {"pos": 1.0, "neg": 0.0}, {"pos": False, "neg": True}
    assert [record.label for record in read_records("classify", write_documents(*documents))] == ["pos", "neg"]


@pytest.mark.parametrize("explicit", [{}, {"label": "spans.sc"}])
def test_span_group_is_read(write_file, explicit):
    document = build_document()
    document.spans["sc"] = [document.char_span(2, 10, "PER"), document.char_span(2, 5, "NAME")]
    (record,) = read_records("tag", write_file("a.spacy", DocBin(docs=[document]).to_bytes()), explicit)
    assert get_span_texts(record) == [("Ana", "NAME"), ("Ana Ruiz", "PER")]


@pytest.mark.parametrize(
    "content", [b"", b"text", zlib.compress(b"\x80"), zlib.compress(b"\x01"), DocBin().to_bytes()[:-9]]
)
def test_invalid_docbin_is_rejected(write_file, content):
    with pytest.raises(ClozekitError, match="cannot be read as a spaCy DocBin"):
        read_records("tag", write_file("a.spacy", content))
