import json

import pytest
from support.samples import generate_classification_rows, generate_entity_rows, generate_qa_rows, write_csv

import clozekit


def get_findings(task, model, **options):
    findings = clozekit.check(task, model=model, **options)["findings"]
    return {(finding["kind"], finding["split"]): finding for finding in findings}


def test_clean_data_has_no_findings(run_cli, pretrained_directory, train_csv):
    status, stdout, _ = run_cli("check", "classify", "--model", pretrained_directory, "--train", train_csv)
    assert (status, stdout.splitlines()[-1]) == (0, "No issues were found.")


def test_each_finding_has_a_row_count_an_example_and_a_remedy(run_cli, pretrained_directory, tmp_path, caplog):
    problem_rows = [{"text": "ฉันชอบอ่าน " * 3, "label": "food"}, {"text": "el " * 99, "label": "rare"}]
    train = write_csv(tmp_path / "train.csv", problem_rows + generate_classification_rows(40))
    dev = write_csv(tmp_path / "dev.csv", [generate_classification_rows(40)[0], {"text": "el", "label": "new"}])
    arguments = ("classify", "--model", pretrained_directory, "--train", train, "--dev", dev)
    status, stdout, _ = run_cli("check", *arguments, "--json")
    findings = {finding["kind"]: finding for finding in json.loads(stdout)["findings"]}
    assert status == 0
    assert {name: (finding["rows"], finding["examples"][-1:]) for name, finding in findings.items()} == {
        "unknown_tokens": (1, [f"first at {train}, line 2"]),
        "past_length": (1, [f"{train}, line 3: 99 tokens in 3 windows"]),
        "rare_labels": (1, [f"{train}, line 3: 'rare' occurs only once"]),
        "unseen_labels": (1, [f"{dev}, line 3: 'new'"]),
        "small_dev": (2, []),
    }
    stdout = run_cli("check", *arguments)[1]
    assert all(finding["remedy"] in stdout and finding["message"] in stdout for finding in findings.values())

    assert run_cli("finetune", *arguments, "--out", tmp_path / "out")[0] == 0
    assert "41 train, 2 dev rows" in caplog.text
    assert f"dropped to prevent data leakage. The first is {train}, line 4." in caplog.text
    assert all(finding["message"] in caplog.text for finding in findings.values() if finding["serious"])
    assert findings["unseen_labels"]["serious"]
    assert str(tmp_path) not in (tmp_path / "out/clozekit.json").read_text("utf-8")


def test_evaluated_rows_are_never_trained_on(pretrained_directory, train_csv):
    rows = [
        row | {"text": f"{row['text']} {'el ' * index}"} for index, row in enumerate(generate_classification_rows(60))
    ]
    result = clozekit.check("classify", model=pretrained_directory, train=rows[:40], test=rows[20:], threads=1)
    assert (result["train_rows"], result["test_rows"]) == (20, 40)
    with pytest.raises(clozekit.ClozekitError, match=r"line 2 and every other training row are also in dev or test"):
        clozekit.check("classify", model=pretrained_directory, train=train_csv, dev=train_csv)


@pytest.mark.parametrize(("lowercase", "expected_count"), [(True, 30), (False, 40)])
def test_rows_with_the_token_ids_of_an_evaluated_row_are_dropped(pretrained_directory, lowercase, expected_count):
    rows = [
        row | {"text": f"{row['text']} {'el ' * index}"} for index, row in enumerate(generate_classification_rows(40))
    ]
    dev = [row | {"text": row["text"].upper().replace(" ", "  ")} for row in rows[:10]]
    result = clozekit.check("classify", model=pretrained_directory, train=rows, dev=dev, lowercase=lowercase)
    assert result["train_rows"] == expected_count


def test_spans_that_do_not_align_with_tokens_are_reported(pretrained_directory):
    data = {"train": generate_entity_rows(50), "dev": generate_entity_rows(12, seed=1)}
    assert not get_findings("tag", pretrained_directory, **data)
    finding = get_findings("tag", pretrained_directory, exact_spans=False, **data)["unreachable_spans", "train"]
    assert finding["rows"] == sum("東京大学" in row["text"] for row in data["train"])
    assert finding["examples"][0].endswith("'東京' can only be predicted as '東京大学'")


def test_answers_that_are_too_long_are_reported(pretrained_directory):
    rows = [
        {"question": "de", "context": "el pan " * 50, "answer": "el pan " * size, "answer_start": 0} for size in (6, 40)
    ]
    findings = get_findings("qa", pretrained_directory, train=rows, dev=generate_qa_rows(5), max_answer_length=10)
    assert (findings["long_answers", "train"]["rows"], findings["unheld_answers", "train"]["rows"]) == (1, 1)


def test_default_answer_length_covers_the_training_answers(pretrained_directory, tmp_path):
    rows = [
        {"question": "de", "context": "el pan " * size, "answer": "el pan " * size, "answer_start": 0}
        for size in (6, 18)
    ]
    data = {"train": rows, "dev": generate_qa_rows(5)}
    assert ("long_answers", "train") not in get_findings("qa", pretrained_directory, **data)
    clozekit.finetune("qa", model=pretrained_directory, out=tmp_path, steps=1, **data)
    assert clozekit.load(tmp_path).task.spec.max_answer_length == 36
