import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.data_readers import get_span_texts, read_records, read_source

from clozekit import ClozekitError
from clozekit.data.spans import strip_span
from clozekit.schemas.records import Span


@pytest.fixture
def read_file(write_file):
    return lambda content, name="a.conll", **options: read_records("tag", write_file(name, content), **options)


WORDS = st.sampled_from(
    ["Ana", "#", "##", "#tag", " ", "\u3000", "\u200b", "\xad", "\ufffd", "東京", ",", "(", '"', "O"]
)
CHUNKS = st.lists(st.tuples(st.sampled_from(["", "PER", "a-b"]), st.lists(WORDS, min_size=1, max_size=3)), min_size=1)
# The markers of a single, first, inner and last word.
MARKERS = {"BIO": "BBII", "BIOES": "SBIE", "BILOU": "UBIL", "BMES": "SBME", "IOB1": "IIII"}


@given(
    sentences=st.lists(CHUNKS, max_size=3),
    scheme=st.sampled_from(sorted(MARKERS)),
    tag_template=st.sampled_from(["{0}-{1}", "{1}-{0}", "{1}_{0}"]),
    separator=st.sampled_from(["\t", " ", " X ", "\tX\t"]),
)
def test_entities_round_trip_in_every_scheme(tmp_path_factory, sentences, scheme, tag_template, separator):
    sentences = [[("PER", ["Ana", "Paz"]), ("", ["vive"] * 30)], *sentences]
    single, first, inner, last = MARKERS[scheme]
    content = ""
    for chunks in sentences:
        previous_label = ""
        for label, words in chunks:
            markers = [single] if len(words) == 1 else [first, *inner * (len(words) - 2), last]
            markers[0] = "B" if scheme == "IOB1" and previous_label == label else markers[0]
            for word, marker in zip(words, markers, strict=True):
                content += f"{word}{separator}{tag_template.format(marker, label) if label else 'O'}\n"
            previous_label = label
        content += "\t\n"
    path = tmp_path_factory.getbasetemp() / "written.conll"
    path.write_bytes(content.encode())
    for record, chunks in zip(read_records("tag", path), sentences, strict=True):
        assert get_span_texts(record, "words") == [(word, "") for _, words in chunks for word in words]
        expected, word_index = [], 0
        for label, words in chunks:
            if label:
                expected.append((record.words[word_index].start, record.words[word_index + len(words) - 1].end, label))
            word_index += len(words)
        assert list(record.entities) == [strip_span(record.text, Span(*entity)) for entity in expected]


@pytest.mark.parametrize(
    "tags", [["-LRB-", "I", "S"], ["NNP+JKS", "名詞-数詞", "O"], ["B", "E", "S"], ["N-S", "V-S", "N-S"]]
)
def test_part_of_speech_tags_are_word_labels(read_file, tags):
    (record,) = read_file("".join(f"w{index}\t{tag}\n" for index, tag in enumerate(tags)))
    assert (record.entities, [word.label for word in record.words]) == (None, tags)


def test_conll_2003_documents_and_saved_columns(read_file, write_file):
    content = "-DOCSTART- -X- O\n\n# a note here\nEU NNP B-ORG\nwins VBZ O\n\n-DOCSTART- -X- O\n\nIt PRP O\n"
    records, columns = read_source("tag", write_file("a.txt", content))
    assert [get_span_texts(record) for record in records] == [[("EU", "ORG")], []]
    assert records[0].group != records[1].group
    assert records[1].location.endswith("a.txt, line 9")
    assert get_span_texts(read_file('{"text": "EU", "spans": [[0, 2, "ORG"]]}', "a.jsonl", saved=columns)[0])
    for unlabelled, texts in ((content, ["EU wins", "It"]), ("EU wins\n\nIt is\n", ["EU wins", "", "It is"])):
        records = read_file(unlabelled, "a.txt", saved=columns, labelled=False)
        assert [(record.text, record.entities) for record in records] == [(text, None) for text in texts]
    _, columns = read_source("tag", write_file("a.conll", content), {"label": "2"})
    assert get_span_texts(read_file(content, saved=columns)[1], "words") == [("It", "PRP")]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffAna\tB-PER \r\nvive\tO\t\r\n\r\n\r\n",
        "Word\tTag\nAna\tB-PER\nvive\tO\n",
        "  Ana   B-PER\n  vive  O",
        "1\tAna\tB-PER\n2\tvive\tO\n",
        "text\tspans\nAna vive\t[[0, 3, 'PER']]\n",
        "tokens\tner_tags\n['Ana' 'vive']\t['B-PER' 'O']\n",
        "sentence\ttags\nAna vive\tB-PER O\n",
    ],
)
def test_tsv_is_detected_as_conll_or_sentence_table(read_file, content):
    (record,) = read_file(content, "a.tsv")
    assert (record.text, get_span_texts(record)) == ("Ana vive", [("Ana", "PER")])


def test_plain_text_lines_that_end_in_o_are_not_conll(read_file):
    assert len(read_file("Tengo sangre tipo O\nElla es tipo O\n", "a.txt", labelled=False)) == 2


@pytest.mark.parametrize("comment", ["", "# text = Voy al mar.\n", "# text = something else\n"])
def test_conll_u_merges_multiword_tokens(read_file, write_file, comment):
    words = ["1 Voy VERB v _", "1.1 yo PRON p _", "2-3 al _ _ _", "2 a ADP s _", "3 el DET d _"]
    words += ["4 mar NOUN n SpaceAfter=No", "5 . PUNCT f _"]
    content = comment + "".join("{}\t{}\t_\t{}\t{}\t_\t0\t_\t_\t{}\n".format(*word.split()) for word in words)
    (record,) = read_file(content)
    assert record.text == "Voy al mar."
    assert get_span_texts(record, "words") == [("Voy", "VERB"), ("al", "ADP+DET"), ("mar", "NOUN"), (".", "PUNCT")]
    _, columns = read_source("tag", write_file("a.conll", content), {"label": "XPOS"})
    assert [word.label for word in read_file(content, saved=columns)[0].words] == ["v", "s+d", "n", "f"]
    assert get_span_texts(read_file(content, labelled=False)[0], "words")[1] == ("al", "")
    with pytest.raises(ClozekitError, match="Put an empty line"):
        read_file(content.removeprefix(comment) * 2)


def test_entity_tags_before_the_last_column_require_explicit_label(read_file):
    with pytest.raises(ClozekitError, match="--label 2 or --label 3"):
        read_file("Ana\tB-PER\tchecked\nva\tO\tchecked\n")


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize("word", ["\u3000", " ", "#", "#tag"])
def test_space_or_hash_can_be_a_word(read_file, word, separator):
    (record,) = read_file(f"{word}{separator}O\nAna{separator}B-PER\n{word}{separator}O\n")
    assert [text for text, _ in get_span_texts(record, "words")] == [word, "Ana", word]


def test_character_rows_are_concatenated(read_file):
    (record,) = read_file("## id\t<서 울:LC>#\n서\tB-LC\n \tI-LC\n울\tI-LC\n#\tO\n", "a.tsv")
    assert (record.text, get_span_texts(record), record.words) == ("서 울#", [("서 울", "LC")], None)


@pytest.mark.parametrize("comment", ["", "#\thttp://a.de\t[2009-10-17]\n", "#\tsource\tdate\t\n", "#\ta\tb\tc\n"])
@pytest.mark.parametrize("inner_tag", ["O", "B-PER"])
def test_germeval_comments_are_skipped_and_all_entity_layers_are_read(read_file, comment, inner_tag):
    content = f"{comment}1\tAna\tB-PER\t{inner_tag}\n2\tRuiz\tI-PER\tO\n3\tgeht\tO\tO\n\n" * 2
    outer, inner = [("Ana Ruiz", "PER")], [("Ana", "PER")] * (inner_tag != "O")
    assert list(map(get_span_texts, read_file(content, "a.tsv"))) == [inner + outer] * 2
    assert list(map(get_span_texts, read_file(content, "a.tsv", explicit={"label": "3"}))) == [outer] * 2
    assert [record.text for record in read_file(content, "a.tsv", labelled=False)] == ["Ana Ruiz geht"] * 2


def test_independent_entity_columns_require_explicit_label(read_file):
    with pytest.raises(ClozekitError, match="--label 2 or --label 3"):
        read_file("Ana\tB-PER\tO\nLima\tO\tB-LOC\n")
    assert get_span_texts(read_file("Ana NNP B-NP B-PER\nva VBZ B-VP O\n")[0]) == [("Ana", "PER")]
