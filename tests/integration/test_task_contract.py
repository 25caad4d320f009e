"""The contract that every registered task must meet, in every command."""

import gzip
import json
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from support.distillation import use_small_distillation
from support.result_assertions import assert_close, assert_has_type
from support.snippets import assert_snippets_match_clozekit
from support.standard_graph import assert_standard_graph_matches_transformers
from support.task_rows import TASK_VARIANTS

import clozekit
from clozekit import results
from clozekit.commands.serve import build_model_app
from clozekit.evaluation.result_store import read_results
from clozekit.schemas.manifest import RESULTS_FILE
from clozekit.schemas.options import ServeOptions
from clozekit.tasks.registry import FINETUNING_TASKS


@pytest.fixture(scope="module", params=FINETUNING_TASKS, ids=lambda key: key[1] or key[0])
def task_key(request):
    return request.param


@pytest.fixture(scope="module")
def variant(task_key):
    """The key in TASK_VARIANTS. A newly registered task fails here until it has a row generator."""
    return task_key[1] or task_key[0]


@pytest.fixture(scope="module")
def arguments(variant, pretrained_directory):
    task, generate_rows, options = TASK_VARIANTS[variant]
    splits = {"train": generate_rows(40, 0), "dev": generate_rows(12, 1), "test": generate_rows(20, 2)}
    return {"task": task, "model": pretrained_directory, **splits, **options}


@pytest.fixture(scope="module")
def finetune_result(arguments, tmp_path_factory):
    return clozekit.finetune(out=tmp_path_factory.mktemp("model"), steps=12, precision="fp32", **arguments)


@pytest.fixture(scope="module")
def sweep_result(arguments, tmp_path_factory):
    return clozekit.sweep(out=tmp_path_factory.mktemp("sweep"), steps=12, lr=1e-3, seeds=1, **arguments)


@pytest.fixture(scope="module")
def model(finetune_result):
    return clozekit.load(finetune_result["out"], precision="fp32")


def get_annotated_spans(record):
    return [*(record.entities or ()), *(record.words or ()), *(record.arguments or ()), *record.answer_spans]


def test_check_reports_the_findings_of_finetune(arguments, finetune_result):
    result = clozekit.check(**arguments)
    assert_has_type(result, results.CheckResult)
    assert (result["dev_rows"], result["test_rows"]) == (12, 20)
    assert 0 < result["train_rows"] <= 40  # duplicates of dev and test rows are removed
    assert [row["kind"] for row in result["findings"]] == [row["kind"] for row in finetune_result["findings"]]


def test_finetune_saves_the_registered_task(task_key, finetune_result, model):
    assert_has_type(finetune_result, results.FinetuneResult)
    assert (model.task.spec.task, model.task.spec.variant) == task_key
    assert set(model.task.metric_names) <= set(finetune_result["test"]["metrics"])


def test_evaluate_reproduces_the_test_metrics(arguments, finetune_result, model):
    result = clozekit.evaluate(model, arguments["test"])
    assert_has_type(result, results.SplitResult)
    assert result == model.evaluate(arguments["test"])
    assert result == clozekit.evaluate(finetune_result["out"], arguments["test"], precision="fp32")
    assert result["metrics"] == pytest.approx(finetune_result["test"]["metrics"], rel=1e-3, abs=1e-4)


def test_predictions_match_the_output_schema(arguments, finetune_result, model):
    predictions = model.predict(arguments["test"], top_k=2)
    assert_has_type(predictions, list[results.Prediction])
    assert predictions == clozekit.predict(finetune_result["out"], arguments["test"], top_k=2, precision="fp32")
    for prediction in predictions:
        assert model.task.output_schema.model_validate(prediction).model_dump(exclude_unset=True) == prediction


def test_sweep_recomputes_the_main_metric_from_stored_outcomes(sweep_result):
    assert_has_type(sweep_result, results.SweepResult)
    entry, *baselines = read_results(Path(sweep_result["out"])).entries
    assert sweep_result["models"][entry.name]["mean"] == pytest.approx(entry.runs[0].metrics[sweep_result["metric"]])
    assert baselines
    assert set(sweep_result["models"]) == {entry.name, *(baseline.name for baseline in baselines)}


def test_output_directories_contain_no_text_of_the_rows(finetune_result, sweep_result):
    for directory in (Path(finetune_result["out"]), Path(sweep_result["out"])):
        stored_results = read_results(directory)
        # The tokenizer's files contain the vocabulary, which has the rows' words.
        documents = [
            gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
            for path in directory.rglob("*")
            if path.is_file() and path.name != "tokenizer.json"
        ]
        texts = {text for row in stored_results.rows for text in (row.text, row.text2, row.question, row.location)}
        for text in filter(None, texts):
            spellings = text.encode(), json.dumps(text).encode()
            assert not any(spelling in document for spelling in spellings for document in documents), text
        stored_strings = set(re.findall(r'"(.*?)"', gzip.decompress((directory / RESULTS_FILE).read_bytes()).decode()))
        spans = {row.text[start:end] for row in stored_results.rows for start, end, _ in get_annotated_spans(row)}
        assert not stored_strings & ({json.dumps(span)[1:-1] for span in spans} - set(stored_results.spec.labels))


def test_compare_gives_the_same_scores_without_the_private_cache(sweep_result, tmp_path, monkeypatch):
    expected = clozekit.compare(sweep_result["out"], out=tmp_path / "report.html")
    assert next(iter(expected["tasks"].values()))["models"] == sweep_result["models"]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert clozekit.compare(sweep_result["out"], out=tmp_path / "report.html") == expected
    assert "your cache does not have these rows" in (tmp_path / "report.html").read_text("utf-8")


def test_export_matches_the_original_predictions_and_metrics(get_finetuned_directory, variant, tmp_path):
    original, rows = get_finetuned_directory(variant), TASK_VARIANTS[variant][1](60, 3)
    if variant in ("tag", "nested", "qa"):  # a text of several windows
        rows += [rows[0] | {key: rows[0][key] + " el año" * 80} for key in rows[0].keys() & {"text", "context"}]
    result = clozekit.export(original, out=tmp_path, dev=rows)
    assert_has_type(result, results.ExportResult)
    assert (result["agreement"], result["checked_on"]) == (1, f"{len(rows)} dev rows")
    assert result["output_error"] < 1e-4
    assert_close(clozekit.predict(tmp_path, rows), clozekit.predict(original, rows, precision="fp32"))
    assert_close(clozekit.evaluate(tmp_path, rows), clozekit.evaluate(original, rows, precision="fp32"))
    if variant in ("tag", "nested", "qa"):
        expected = clozekit.predict(original, rows, exact_spans=False, precision="fp32")
        assert_close(clozekit.predict(tmp_path, rows, exact_spans=False), expected)
    assert_standard_graph_matches_transformers(tmp_path, original, clozekit.load(tmp_path).task.head)
    assert (tmp_path / "config.json").exists() == (variant != "relation")
    assert_snippets_match_clozekit(tmp_path)


def test_distill_saves_a_smaller_model_of_the_same_task(get_finetuned_directory, variant, tmp_path, monkeypatch):
    use_small_distillation(monkeypatch)
    teacher, generate_rows = get_finetuned_directory(variant), TASK_VARIANTS[variant][1]
    splits = {"train": generate_rows(160, 0), "dev": generate_rows(20, 1), "test": generate_rows(60, 3)}
    result = clozekit.distill(teacher, **splits, out=tmp_path, speedup=2, steps=30, precision="fp32")
    assert_has_type(result, results.DistillResult)
    comparison = result["comparison"]
    for name, directory in {"teacher": teacher, "student": tmp_path}.items():
        metrics = clozekit.evaluate(directory, splits["test"], precision="fp32")["metrics"]
        assert comparison[name]["score"] == pytest.approx(metrics[comparison["metric"]], abs=1e-5)
    assert comparison["student"]["bytes"] < comparison["teacher"]["bytes"]
    assert comparison["low"] < comparison["difference"] < comparison["high"]
    assert comparison["difference"] > -0.15


def test_server_predicts_the_example_rows(model):
    rows = model.task.build_example_rows(model.columns)
    with TestClient(build_model_app(model, ServeOptions(model="-"))) as client:
        assert client.post("/predict", json={"inputs": rows}).json() == {"results": model.predict(rows)}
