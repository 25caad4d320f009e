import pytest
from support.data_readers import read_input_rows, read_records

from clozekit import ClozekitError


def read_table(tmp_path, *lines):
    (path := tmp_path / "rows.csv").write_text("\n".join(lines), encoding="utf-8")
    return read_records("multiple-choice", path)


@pytest.mark.parametrize(
    "lines",
    [
        ["question,choice0,choice1,choice2,label", "Q,tea,soup,rice,2", "R,up,down,,0"],
        ["Question;A;B;C;Answer", "Q;tea;soup;rice;c", "R;up;down;;(A)"],
        ["question,option_1,option_2,option_3,answer", "Q,tea,soup,rice,3", "R,up,down,,1"],
        ["question,Choice A,Choice B,Choice C,correct", "Q,tea,soup,rice, Rice", "R,up,down,,up"],
        ["question,choices,label", "Q,\"['tea', 'soup', 'rice']\",2.0", 'R,"[""up"", ""down""]",0'],
        ["question,choice2,choice1,choice0,label", "Q,rice,soup,tea,2", "R,,down,up,0"],
    ],
)
def test_layouts_give_the_same_records(lines, tmp_path):
    expected = [("Q", ("tea", "soup", "rice"), "2"), ("R", ("up", "down"), "0")]
    assert [(row.text, row.choices, row.label) for row in read_table(tmp_path, *lines)] == expected


@pytest.mark.parametrize(
    ("row", "context"),
    [
        ({"startphrase": "C Q", "sent1": "C", "sent2": "Q", "ending0": "x", "ending1": "y", "label": 1}, "C"),  # SWAG
        ({"article": "C", "question": "Q", "options": ["x", "y"], "answer": "B"}, "C"),  # RACE
        ({"question": "Q", "choices": {"label": ["1", "2"], "text": ["x", "y"]}, "answerKey": "2"}, None),  # ARC
        ({"question": "Q", "options": {"A": "x", "B": "y"}, "answer": "B"}, None),
        ({"question": {"stem": "Q", "choices": [{"text": "x"}, {"text": "y"}]}, "answerKey": "B"}, None),
        ({"goal": "Q", "context": None, "sol1": "x", "sol2": "y", "label": 2}, None),
    ],
)
def test_published_layouts(row, context):
    (record,) = read_records("multiple-choice", [row])
    assert (record.text, record.text2, record.choices, record.label) == ("Q", context, ("x", "y"), "1")


def test_other_rows_decide_whether_a_number_is_an_index_or_a_text(tmp_path):
    header, row = "question,choice0,choice1,label", "Q,1,0,0"
    assert read_table(tmp_path, header, row, "R,7,9,1")[0].label == "0"
    assert read_table(tmp_path, header, row, "R,7,9,9")[0].label == "1"
    with pytest.raises(ClozekitError, match=r"line 2: the label '0' can mean '1' .* or '0'"):
        read_table(tmp_path, header, row)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["question,A,B,label", "Q,x,y,0", "R,x,y,2"], "line 3: the label '2' is none of the choices.* index from 0"),
        (["question,A,B,C,label", "Q,5,7,9,7", "R,4,6,8,8", "S,5,7,9,2"], "line 4: the label '2' is none .* its text"),
        (["question,A,B,C,label", "Q,x,y,,C"], "line 2: the label 'C' is none"),
        (["question,option1,option2,label", "Q,x,y,2", "R,x,y,7"], "line 3: the label '7' .* number from 1"),
        (["question,option1,option2,label", "Q,x,y,1"], "line 2: the label '1' can mean"),
        (["question,A,B,C,label", "Q,x,,z,A"], "line 2: the question or a choice is empty"),
        (["question,choices,label", "Q,x,0"], "line 2: the number of choices is 1"),
        (["question,A,B,D,label", "Q,x,y,z,A"], "the choice after 'B' is missing"),
        (["question,first,second,label", "Q,x,y,0"], "no column has the choices"),
    ],
)
def test_invalid_rows_are_named(lines, message, tmp_path):
    with pytest.raises(ClozekitError, match=message):
        read_table(tmp_path, *lines)


def test_a_few_incomplete_rows_are_skipped_in_training_and_are_errors_in_prediction(tmp_path, caplog):
    records = read_table(tmp_path, "question,A,B,label", *["Q,x,y,A"] * 5, "R,,y,B", "S,x,y,")
    assert [record.text for record in records] == ["Q"] * 5
    assert all(f"line {number}" in caplog.text for number in (7, 8))
    rows = read_input_rows("multiple-choice", tmp_path / "rows.csv")
    assert [isinstance(row.record, ClozekitError) for row in rows[4:]] == [False, True, False]
