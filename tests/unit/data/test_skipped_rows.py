"""Rows that are skipped: those that an annotator did not accept, and a few without a label, score or question."""

import pytest
from support.data_readers import get_span_texts, read_records

from clozekit import ClozekitError

VALID_ROWS = {
    "classify": {"text": "a b", "label": "x"},
    "relation": {"text": "a b", "subject": "a", "object": "b", "label": "x"},
    "similarity": {"text": "a b", "text2": "c", "label": 1},
    "qa": {"context": "a b", "question": "c", "answer": "b"},
}


@pytest.mark.parametrize("blank", ["", " ", None, float("nan")])
@pytest.mark.parametrize("task", VALID_ROWS)
def test_few_unusable_rows_are_skipped_and_many_are_rejected(task, blank, caplog):
    row = VALID_ROWS[task]
    unusable_row = row | {"question" if task == "qa" else "label": blank}
    assert len(read_records(task, [row, unusable_row, row, row])) == 3
    assert "1 of 4 rows are skipped" in caplog.text
    assert "row 2 of" in caplog.text
    with pytest.raises(ClozekitError, match=r"row 31 .* 10 of 40 rows"):
        read_records(task, [row] * 30 + [unusable_row] * 10)


def test_empty_question_is_kept_for_evaluation(caplog):
    rows = [VALID_ROWS["qa"]] * 3 + [VALID_ROWS["qa"] | {"question": ""}]
    assert len(read_records("qa", rows, model_labels=())) == 4
    assert len(read_records("qa", [row | {"split": "test"} for row in rows])) == 4
    assert "1 of 4 rows are scored although the question is empty" in caplog.text


def test_rows_that_were_not_accepted_are_skipped(caplog):
    verdicts = ["accept", "reject", "ignore", "reject"]
    rows = [{"text": verdict, "label": "x", "answer": verdict} for verdict in verdicts]
    assert [record.text for record in read_records("classify", rows)] == ["accept"]
    assert "3 of 4 rows are skipped" in caplog.text
    assert len(read_records("classify", rows, labelled=False)) == 4
    assert [record.label for record in read_records("classify", rows, {"label": "answer"})] == verdicts
    with pytest.raises(ClozekitError, match="3 of 3 rows"):
        read_records("classify", rows[1:])


def test_answer_column_of_questions_is_not_a_verdict():
    (record,) = read_records("qa", [{"context": "They reject it", "question": "What?", "answer": "reject"}])
    assert record.answers == ("reject",)


def test_only_accepted_spans_are_gold():
    spans = [{"start": 0, "end": 3, "label": "PER"}, {"start": 4, "end": 6, "label": "PER", "answer": "reject"}]
    rows = [
        {"text": "Ana va", "spans": spans, "answer": "accept"},
        {"text": "Ana va", "spans": [[0, 99, "PER"]], "answer": "ignore"},
        {"text": "no va", "answer": "accept"},
    ]
    assert list(map(get_span_texts, read_records("tag", rows))) == [[("Ana", "PER")], []]


def test_verdicts_apply_to_questions_with_another_answer_column():
    rows = [
        {"context": "a b", "question": verdict, "answers": ["b"], "answer": verdict} for verdict in ("accept", "reject")
    ]
    assert [record.question for record in read_records("qa", rows)] == ["accept"]


def test_accepted_prodigy_relations_are_read():
    relation = {"head": 0, "child": 1, "head_span": {"start": 0, "end": 3}, "child_span": {"start": 4, "end": 6}}
    rows = [
        {"text": "Ana va", "relations": [relation | {"label": verdict}] * count, "answer": verdict}
        for verdict, count in (("accept", 0), ("accept", 1), ("reject", 1))
    ]
    (record,) = read_records("relation", rows)
    assert (get_span_texts(record, "arguments"), record.label) == ([("Ana", ""), ("va", "")], "accept")


def test_few_texts_without_annotations_are_skipped(caplog):
    rows = [{"text": "a", "entities": entities} for entities in ([], None, [], [])]
    assert len(read_records("tag", rows)) == 3
    assert "1 of 4 rows are skipped because 'entities' has no value" in caplog.text


def test_null_text_equals_an_empty_csv_cell():
    rows = [{"text": text, "label": "x"} for text in ("a", None, float("nan"))]
    assert [record.text for record in read_records("classify", rows)] == ["a", "", ""]
