import csv
import json
import subprocess
import sys

import pytest
from support.samples import TOPIC_WORDS, generate_classification_rows, generate_entity_rows, write_csv
from support.task_rows import TASK_VARIANTS, generate_multi_label_rows, generate_relation_rows

import clozekit


def read_ranking(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_other_topic(topic):
    return min(TOPIC_WORDS.keys() - {topic})


@pytest.fixture
def rank_rows(pretrained_directory, tmp_path):
    """Return a function that runs `check` with `label_errors`, and returns the rows of the CSV file."""

    def run_check(task, train, **options):
        path = tmp_path / "errors.csv"
        clozekit.check(task, model=pretrained_directory, train=train, label_errors=path, **options)
        return read_ranking(path)

    return run_check


def test_changed_classes_of_all_splits_rank_first(run_cli, pretrained_directory, tmp_path):
    rows = generate_classification_rows(120)
    noisy_rows = [
        row | {"label": get_other_topic(row["label"])} if index in (3, 50, 110) else row
        for index, row in enumerate(rows)
    ]
    train, test = (
        write_csv(tmp_path / "train.csv", noisy_rows[:100]),
        write_csv(tmp_path / "test.csv", noisy_rows[100:]),
    )
    path = tmp_path / "new/errors.csv"
    arguments = ("--model", pretrained_directory, "--train", train, "--test", test, "--label-errors", path, "--json")
    status, stdout, _ = run_cli("check", "classify", *arguments)
    result, ranking = json.loads(stdout), read_ranking(path)
    assert (status, result["label_errors"], result["likely_label_errors"]) == (0, str(path), 3)
    assert list(ranking[0]) == ["file", "line", "text", "label", "suggested_label", "score"]
    assert {tuple(row.values())[:5] for row in ranking[:3]} == {
        (str(file), str(line), rows[index]["text"], noisy_rows[index]["label"], rows[index]["label"])
        for file, line, index in ((train, 5, 3), (train, 52, 50), (test, 12, 110))
    }
    scores = [float(row["score"]) for row in ranking]
    assert (len(scores), scores) == (120, sorted(scores, reverse=True))


def test_duplicates_do_not_confirm_their_own_label(rank_rows):
    text = "el gol de tenis hoy fútbol"
    duplicates = [{"text": text.replace(" ", " " * count), "label": "food"} for count in range(1, 9)]
    ranking = rank_rows("classify", duplicates + generate_classification_rows(120))
    assert {(int(row["line"]), row["suggested_label"]) for row in ranking[:8]} == {
        (line, "sport") for line in range(1, 9)
    }


def test_missing_and_spurious_labels_of_multi_label_rows_rank_first(rank_rows):
    rows = generate_multi_label_rows(150, 0)
    rows[0] = {"text": "el pan de arroz hoy soup el gol de tenis hoy fútbol the match", "labels": ["food"]}
    rows[1] = {"text": "el pan de arroz hoy soup the piña", "labels": ["food", "weather"]}
    assert {(row["line"], row["label"], row["suggested_label"]) for row in rank_rows("classify", rows)[:2]} == {
        ("1", '["food"]', '["food", "sport"]'),
        ("2", '["food", "weather"]', '["food"]'),
    }


def test_pairs_are_assessed_by_both_texts(rank_rows):
    rows = [{"text": "el año", "text2": row["text"], "label": row["label"]} for row in generate_classification_rows(80)]
    expected_label, rows[7]["label"] = rows[7]["label"], get_other_topic(rows[7]["label"])
    first = rank_rows("classify", rows)[0]
    assert (first["text"], first["suggested_label"]) == (f"el año\n{rows[7]['text2']}", expected_label)


def test_changed_relation_ranks_first(rank_rows):
    rows = generate_relation_rows(80, 0)
    next(row for row in rows if row["label"] == "plays")["label"] = "suffers"
    first = rank_rows("relation", rows)[0]
    assert (first["label"], first["suggested_label"], first["text"].splitlines()[1]) == (
        "suffers",
        "plays",
        "Ana → Eva",
    )


def test_wrong_missing_and_spurious_entities_rank_first(rank_rows):
    rows = [
        {"text": "el gol de hoy", "entities": [{"start": 3, "end": 6, "label": "food"}]},
        {"text": "the arroz is " + "el año " * 40, "entities": []},  # exceeds one window
        {"text": "de hoy el", "entities": [{"start": 3, "end": 6, "label": "sport"}]},
        {"text": "", "entities": []},
    ]
    ranking = rank_rows("tag", rows + generate_entity_rows(70))
    assert {(row["line"], row["label"], row["suggested_label"]) for row in ranking[:3]} == {
        ("1", "food: gol (3-6)", "sport: gol (3-6)"),
        ("2", "O: arroz (4-9)", "food: arroz (4-9)"),
        ("3", "sport: hoy (3-6)", "O: hoy (3-6)"),
    }
    assert len(ranking) == 74


def test_single_entity_type_is_assessed_only_for_missing_and_spurious_entities(rank_rows):
    rows = [{"text": f"el arroz {index}", "entities": [{"start": 3, "end": 8, "label": "food"}]} for index in range(30)]
    first, *others = rank_rows("tag", [{"text": "el arroz hoy", "entities": []}, *rows])
    assert (first["line"], first["suggested_label"]) == ("1", "food: arroz (3-8)")
    assert max(float(row["score"]) for row in others) < 0.05


def test_entities_of_a_single_row_keep_their_types(rank_rows):
    entities = [{"start": 0, "end": 3, "label": "sport"}, {"start": 4, "end": 9, "label": "food"}]
    rows = [{"text": "gol arroz", "entities": entities}, *({"text": f"el {day}", "entities": []} for day in range(12))]
    (row,) = (row for row in rank_rows("tag", rows) if row["line"] == "1")
    assert (row["suggested_label"], row["score"]) == ("sport: gol (0-3); food: arroz (4-9)", "0.05")


def test_single_row_class_empty_text_and_formulas(rank_rows):
    rows = [{"text": "=1+1 el pan", "label": "@rare"}, {"text": "", "label": "food"}, *generate_classification_rows(30)]
    ranking = rank_rows("classify", rows, test=[{"text": "el gol", "label": "sport"}, {"text": "de", "label": "new"}])
    cells = {row["label"]: tuple(row.values())[2:] for row in ranking}
    assert cells["'@rare"] == ("'=1+1 el pan", "'@rare", "'@rare", "0.05")
    assert cells["new"] == ("de", "new", "new", "0.05")
    assert len(ranking) == 34
    assert all(0 <= float(row["score"]) <= 1 for row in ranking)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (generate_classification_rows(9) * 3, "at least 10 distinct texts for cross-validation, and the data has 9"),
        ([row | {"label": "food"} for row in generate_classification_rows(20)], "needs two classes or more"),
    ],
)
def test_insufficient_data_is_rejected(rank_rows, rows, message, tmp_path):
    with pytest.raises(clozekit.ClozekitError, match=message):
        rank_rows("classify", rows)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("variant_name", ["similarity", "words", "qa"])
def test_unsupported_task_is_rejected(rank_rows, variant_name):
    task, generate_rows, _ = TASK_VARIANTS[variant_name]
    with pytest.raises(clozekit.ClozekitError, match="--label-errors supports classes, relations and entities"):
        rank_rows(task, generate_rows(20, 0))


def test_only_an_earlier_result_that_is_not_an_input_is_replaced(rank_rows, tmp_path):
    rows, path = generate_classification_rows(10), tmp_path / "errors.csv"
    original_content = write_csv(path, rows).read_bytes()
    with pytest.raises(clozekit.ClozekitError, match="exists, and `check` did not write it"):
        rank_rows("classify", rows)
    assert path.read_bytes() == original_content
    path.unlink()
    assert rank_rows("classify", rows) == rank_rows("classify", rows)
    with pytest.raises(clozekit.ClozekitError, match=r"--label-errors .* is also an input"):
        rank_rows("classify", rows, dev=path)
    with pytest.raises(clozekit.ClozekitError, match=r"Pass a file that ends in \.csv\."):
        clozekit.check("classify", model="unused", train=rows, label_errors=tmp_path / "errors.xlsx")


def test_check_without_the_option_does_not_import_torch(pretrained_directory, train_csv):
    code = "import clozekit, sys; clozekit.check('classify', model=sys.argv[1], train=sys.argv[2]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, pretrained_directory, train_csv], text=True).split()
    assert {"clozekit", "torch", "sklearn"}.intersection(modules) == {"clozekit"}
