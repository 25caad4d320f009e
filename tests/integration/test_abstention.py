"""`--min-score` for classifiers, and accuracy against coverage."""

import json
from itertools import pairwise
from statistics import fmean, median

import pytest
from support.result_assertions import assert_has_type
from support.samples import generate_classification_rows, write_csv
from support.task_rows import generate_relation_rows

import clozekit
from clozekit import ClozekitError
from clozekit.schemas import results

# Every third label is replaced, so that the accuracy depends on which rows are answered.
ROWS = [
    row | {"label": "food"} if index % 3 == 0 else row for index, row in enumerate(generate_classification_rows(30, 5))
]


@pytest.fixture(params=["classifier", "export", "relation"])
def directory_and_rows(request, classifier_directory, exported_directory, get_finetuned_directory):
    if request.param == "relation":
        return get_finetuned_directory("relation"), generate_relation_rows(30, 5)
    return classifier_directory if request.param == "classifier" else exported_directory, ROWS


def test_label_is_null_below_min_score_and_evaluate_scores_the_answered_rows(directory_and_rows):
    directory, rows = directory_and_rows
    default_model = clozekit.load(directory)
    default_predictions = default_model.predict(rows, top_k=2)
    min_score = median(prediction["score"] for prediction in default_predictions)
    model = clozekit.load(directory, min_score=min_score)
    predictions = model.predict(rows, top_k=2)
    assert_has_type(predictions, list[results.Prediction])
    assert predictions == [row | {"label": None} if row["score"] < min_score else row for row in default_predictions]

    label_pairs = [(row["label"], prediction["label"]) for row, prediction in zip(rows, predictions, strict=True)]
    accuracy = fmean(gold == predicted for gold, predicted in label_pairs if predicted is not None)
    result, default_metrics = model.evaluate(rows), default_model.evaluate(rows)["metrics"]
    assert_has_type(result, results.SplitResult)
    assert "coverage" not in default_metrics
    assert result["metrics"] == default_metrics | {"coverage": 0.5, "answered_accuracy": pytest.approx(accuracy)}


def test_ece_of_one_row_is_the_error_of_its_score(classifier_directory):
    model = clozekit.load(classifier_directory)
    prediction = model.predict(ROWS[0])
    for label in model.labels:
        expected = abs((label == prediction["label"]) - prediction["score"])
        assert model.evaluate([ROWS[0] | {"label": label}])["metrics"]["ece"] == pytest.approx(expected)


def test_printed_threshold_reproduces_its_coverage(classifier_directory, tmp_path, run_cli):
    ambiguous_rows = [row | {"text": f"{row['text']} {other['text']}"} for row, other in pairwise(ROWS)]
    path = write_csv(tmp_path / "rows.csv", ambiguous_rows)
    _, stdout, _ = run_cli("evaluate", classifier_directory, path)
    (table,) = [block for block in stdout.split("\n\n") if block.startswith("--min-score")]
    min_score, coverage, accuracy = table.splitlines()[-1].split()
    _, stdout, _ = run_cli("evaluate", classifier_directory, path, "--min-score", min_score, "--json")
    metrics = json.loads(stdout)["metrics"]
    assert metrics["coverage"] < 1
    assert [f"{metrics[name]:.4f}" for name in ("coverage", "answered_accuracy")] == [coverage, accuracy]


@pytest.mark.parametrize(("min_score", "coverage"), [(0, 1), (1, 0)])
def test_extreme_thresholds_answer_all_rows_or_none(min_score, coverage, classifier_directory):
    metrics = clozekit.evaluate(classifier_directory, ROWS, min_score=min_score)["metrics"]
    assert (metrics["coverage"], metrics["answered_accuracy"]) == (coverage, coverage * metrics["accuracy"])


def test_csv_output_has_an_empty_label(classifier_directory, run_cli):
    _, stdout, _ = run_cli("predict", classifier_directory, "--input", "pan", "--min-score", 1, "--format", "csv")
    assert stdout.splitlines()[1].startswith('"","",0.')


def test_min_score_is_rejected_where_it_has_no_effect(classifier_directory, train_csv, tmp_path):
    with pytest.raises(ClozekitError, match="this one is multi-label"):
        clozekit.load(classifier_directory, multi_label=True, min_score=0.5)
    with pytest.raises(ClozekitError, match="is for classify and tag and relation, and the task is embed"):
        clozekit.load(classifier_directory, embed=True, min_score=0.5)
    with pytest.raises(ClozekitError, match="Pass it to evaluate, predict or serve"):
        clozekit.finetune("classify", model=classifier_directory, train=train_csv, out=tmp_path, min_score=0.5)


def test_report_plots_accuracy_against_coverage(classifier_directory, tmp_path):
    clozekit.compare(classifier_directory, out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert all(text in page for text in ("Accuracy by coverage", "dev answered accuracy", "Coverage by minimum score"))
