import json

import pytest
from support.data_readers import read_input_rows, read_records
from support.samples import write_beir_dataset

from clozekit import ClozekitError
from clozekit.data.folds import split_folds
from clozekit.data.splits import select_split, split_holdout


@pytest.mark.parametrize(
    "rows",
    [
        [{"query": "q", "passage": "p", "negative": ["m", "n"]}],
        [{"Anchor": " q", "Positive": "p", "negative_1": "m", "negative_2": "n", "negative_3": None}],
        [{"query": "q", "pos": ["p"], "neg": json.dumps(["m", "n"])}],
        [{"question": "q", "text": text, "label": int(text == "p")} for text in "mpn"],
        [{"query": "q", "passage": "p", "negatives": ["m", "", "n"], "label": "a topic"}],
    ],
)
def test_layouts_give_the_same_record(rows):
    assert [(row.question, row.text, row.negatives) for row in read_records("retrieve", rows)] == [
        ("q", "p", ("m", "n"))
    ]


def test_squad_questions_are_queries_unless_they_are_unanswerable():
    questions = [{"question": "q", "answers": [{"text": "p"}]}, {"question": "r", "answers": [], "is_impossible": True}]
    questions += [{"question": "s", "answers": []}, {"question": "t", "answers": {"text": [], "answer_start": []}}]
    document = {"data": [{"title": "t", "paragraphs": [{"context": "p", "qas": questions}]}]}
    assert [(row.question, row.text) for row in read_records("retrieve", document)] == [("q", "p")]


def test_a_query_without_a_passage_is_named(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("query,passage\nq,p\nr,\n")
    with pytest.raises(ClozekitError, match=r"pairs\.csv, line 3: the query or its passage is empty"):
        read_records("retrieve", path)
    assert [(row.record.question, row.record.text) for row in read_input_rows("queries", path)] == [
        ("q", "p"),
        ("r", ""),
    ]


def test_beir_evaluation_splits_cover_the_corpus(tmp_path):
    judgments = {"train": [(0, 0, 1)], "test": [(1, 1, 2), (1, 2, 0), (2, 3, 1)]}
    write_beir_dataset(tmp_path, ["q0", "q1", "q2"], [f"p{index}" for index in range(6)], judgments)
    train, test = (select_split(read_records("retrieve", tmp_path), name) for name in judgments)
    assert [(row.texts, len(row.distractors)) for row in train] == [(["p0", "q0"], 5)]
    assert [(row.text, row.score, row.negatives) for row in test] == [("p1", 2, ("p2",)), ("p3", 1, ())]
    assert sorted(text for row in test for text in row.distractors) == ["p0", "p2", "p4", "p5"]
    assert read_records("retrieve", tmp_path / "qrels/test.tsv") == test
    write_beir_dataset(tmp_path, ["q0"], ["p0"], {"train": [(0, 9, 1)], "test": []})
    with pytest.raises(ClozekitError, match=r"train\.tsv, line 2: the id 'd9' is not in corpus\.jsonl"):
        read_records("retrieve", tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_no_passage_or_query_is_on_both_sides_of_a_split(seed):
    rows = [
        {"query": f"q{index // 2}", "passage": f"p{(index + 1) // 6}", "negative": f"p{index * 7 % 30}"}
        | {"title": f"t{(index + 1) // 6}"}
        for index in range(120)
        if index % 12 != 11
    ]
    records = read_records("retrieve", rows)
    for train, holdout, _ in [split_holdout(records, 0.2, seed), *split_folds(records, 3, seed)]:
        assert holdout
        assert any(row.negatives for row in train)
        assert {text for row in train for text in row.texts}.isdisjoint(text for row in holdout for text in row.texts)


def test_a_held_out_part_of_a_beir_split_ranks_all_untrained_passages(tmp_path):
    passages, judgments = [f"p{index}" for index in range(50)], [(index, index, 1) for index in range(10)]
    write_beir_dataset(tmp_path, [f"q{index}" for index in range(10)], passages, {"train": judgments})
    train, holdout, _ = split_holdout(read_records("retrieve", tmp_path), 0.2, seed=0)
    ranked = [text for row in holdout for text in (row.text, *row.distractors)]
    assert sorted(ranked + [row.text for row in train]) == sorted(passages)


def test_prediction_reads_passages_as_training_does():
    rows = [{"_id": "1", "title": "t", "text": "p"}, ("q", "p"), {"passage": '["p"]'}, {"passage": ["p", "r"]}]
    *records, error = (row.record for row in read_input_rows("queries", rows))
    assert [(record.question, record.text) for record in records] == [("", "t p"), ("q", "p"), ("", "p")]
    assert "has 2 passages" in str(error)
