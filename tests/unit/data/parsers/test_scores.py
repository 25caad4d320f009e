import pytest
from support.data_readers import read_records, read_source

from clozekit import ClozekitError


def test_scored_pairs_are_parsed(write_file):
    path = write_file("a.csv", "sentence1;sentence2;label;Score\na;b;same;4,2\nc;d;other; -1e-1\n")
    records, columns = read_source("similarity", path)
    assert [(record.text2, record.score, record.label) for record in records] == [("b", 4.2, None), ("d", -0.1, None)]
    with pytest.raises(ClozekitError, match="pair of texts"):
        read_source("similarity", write_file("a.txt", "a\tb\n"), saved=columns, labelled=False)
    with pytest.raises(ClozekitError, match="--text2"):
        read_source("similarity", write_file("a.csv", "text,score\na,1\n"), saved=columns)


@pytest.mark.parametrize(
    ("content", "explicit", "expected"),
    [
        ("text,score\na,1\n", {}, None),
        ("title,body,stars\na,b,1\n", {"text": "title"}, None),
        ("sentence1,sentence2,score\na,b,1\n", {"text": "sentence1"}, "b"),
    ],
)
def test_second_text_is_read_if_the_table_has_one(write_file, content, explicit, expected):
    (record,), _ = read_source("similarity", write_file("a.csv", content), explicit)
    assert (record.text, record.text2, record.score) == ("a", expected, 1)


@pytest.mark.parametrize("header", ["", "uno,dos,nota\n"])
def test_first_row_with_non_numeric_score_is_the_header(write_file, header):
    path = write_file("a.csv", header + "a,b,1\nc,d,2\ne,f,2\n")
    records = read_records("similarity", path, {"text": "1", "text2": "2", "label": "3"})
    assert [record.score for record in records] == [1, 2, 2]


@pytest.mark.parametrize("cell", ["", "nan", "inf", "1e999", "high", "1_0", "1.234,5"])
def test_score_must_be_a_finite_number(write_file, cell):
    with pytest.raises(ClozekitError, match=r"a\.csv, line 3: the score"):
        read_source("similarity", write_file("a.csv", f"text;text2;score\na;b;1\nc;d;{cell}\n"))


def test_totals_row_is_skipped(write_file, caplog):
    path = write_file("a.csv", "text;text2;score\na;b;4,5\nc;d;1\nTotal;;5,5\n")
    assert [record.score for record in read_source("similarity", path).rows] == [4.5, 1]
    assert f"1 of 3 rows are skipped because a text is empty: {path}, line 4" in caplog.text


def test_optional_label_is_kept_as_a_string(write_file):
    records = read_records("texts", write_file("a.csv", "text1,text2,score\na,b,4.5\nc,d,\n"))
    assert [record[:3] for record in records] == [("a", "b", "4.5"), ("c", "d", None)]
    assert read_records("texts", write_file("a.csv", "id,text\n1,a\n"))[0][:3] == ("a", None, None)
    assert [record.text for record in read_records("texts", write_file("a.txt", "a, b\nc\n"))] == ["a, b", "c"]


def read_scores(*cells):
    rows = [{"text": "a", "text2": "b", "score": cell} for cell in cells]
    return [record.score for record in read_records("similarity", rows)]


def test_other_scores_determine_the_meaning_of_a_comma():
    assert read_scores("1,200", "0,125", "3") == [1.2, 0.125, 3]
    assert read_scores("1,200", "1,200,000", "2,500.5", 950) == [1200, 1_200_000, 2500.5, 950]
    with pytest.raises(ClozekitError, match=r"'1,200' is ambiguous.*1200 or 1\.200"):
        read_scores("1,200", 950)


def test_unused_text_column_is_ambiguous(write_file):
    path = write_file("a.csv", "id,language,text,reference,score\nr1,es,uno,one,1\nr2,es,dos,two,2\n")
    with pytest.raises(ClozekitError, match="the column 'reference' may be the second text"):
        read_source("similarity", path)
    assert read_source("similarity", path, {"text2": "reference"}).rows[0].text2 == "one"
    assert read_source("similarity", path, {"text": "text"}).rows[0].text2 is None
