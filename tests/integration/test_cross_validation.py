"""`--folds` in `finetune` and `sweep`."""

from contextlib import nullcontext
from statistics import fmean

import pytest
from support.interruption import interrupt_at_step
from support.result_assertions import assert_has_type
from support.samples import generate_classification_rows
from support.task_rows import TASK_VARIANTS

import clozekit
from clozekit import ClozekitError, results
from clozekit.evaluation.result_store import read_results
from clozekit.reporting.tracking.messages import FinishMessage, StartMessage
from clozekit.schemas.manifest import read_manifest
from clozekit.tasks.qa import QuestionAnsweringTask
from clozekit.training import defaults


@pytest.fixture
def arguments(pretrained_directory):
    rows = generate_classification_rows(30)
    return {"task": "classify", "model": pretrained_directory, "train": rows, "folds": 3, "steps": 2}


@pytest.fixture(autouse=True)
def skip_plots_and_garbage_collection(monkeypatch):
    monkeypatch.setattr("clozekit.reporting.event_log.draw_curves", lambda entries, path: path.touch())
    monkeypatch.setattr("clozekit.reporting.plots._render_svg", lambda *_: "")
    monkeypatch.setattr("gc.collect", lambda *_: 0)


def compare_runs(*directories):
    (leaderboard,) = clozekit.compare(directories, out=directories[0].parent / "report.html")["tasks"].values()
    return leaderboard


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_every_task_reports_the_mean_of_its_folds(variant, pretrained_directory, tmp_path):
    task, generate_rows, options = TASK_VARIANTS[variant]
    directory, rows = tmp_path / "model", generate_rows(20, 0)
    result = clozekit.finetune(task, model=pretrained_directory, train=rows, out=directory, folds=2, steps=1, **options)
    assert_has_type(result, results.FinetuneResult)
    folds, manifest = result["folds"], read_manifest(directory)
    assert len(folds["scores"]) == 2
    assert folds["low"] <= folds["mean"] == pytest.approx(fmean(folds["scores"]))
    assert folds["high"] >= folds["mean"]
    assert result["out_of_fold"]["rows"] == manifest.data["train_rows"] == 20
    assert manifest.result["folds"] == folds
    assert f"{folds['low']:.3f} to {folds['high']:.3f}" in (directory / "README.md").read_text("utf-8")
    (model,) = compare_runs(directory)["models"].values()
    assert [model[key] for key in ("mean", "low", "high")] == pytest.approx(
        [folds[key] for key in ("mean", "low", "high")]
    )


def test_only_the_saved_model_fits_its_threshold(pretrained_directory, tmp_path, monkeypatch):
    def fit_decoding(task, outputs):
        fitted_row_counts.append(len(outputs))
        return task.with_spec(null_threshold=1.25)

    fitted_row_counts, rows = [], TASK_VARIANTS["qa"][1](20, 0)
    monkeypatch.setattr(QuestionAnsweringTask, "fit_decoding", fit_decoding)
    result = clozekit.finetune("qa", model=pretrained_directory, train=rows, out=tmp_path, folds=2, steps=1)
    assert fitted_row_counts == [20]
    assert (result["out_of_fold"]["null_threshold"], read_manifest(tmp_path).null_threshold) == (0, 1.25)


def test_compare_merges_seeds_and_prefers_the_test_split(arguments, tmp_path):
    means = [clozekit.finetune(out=tmp_path / str(seed), seed=seed, **arguments)["folds"]["mean"] for seed in (0, 1)]
    leaderboard = compare_runs(tmp_path / "0", tmp_path / "1")
    assert (leaderboard["split"], leaderboard["rows"]) == ("out-of-fold", 30)
    assert [model["scores"] for model in leaderboard["models"].values()] == [pytest.approx(means)]
    result = clozekit.finetune(out=tmp_path / "tested", test_fraction=0.2, **arguments)
    assert (result["out_of_fold"]["rows"], result["test"]["rows"]) == (24, 6)
    assert compare_runs(tmp_path / "tested")["split"] == "test"


@pytest.mark.parametrize(("command", "options"), [("finetune", {}), ("sweep", {"lr": 1e-3, "seeds": 1})])
def test_resumed_run_repeats_no_finished_fold(command, options, arguments, tmp_path, monkeypatch):
    def train(name, **changes):
        return getattr(clozekit, command)(out=tmp_path / name, **arguments | options | changes)

    train("expected")
    interrupt_at_step(3, lambda: train("resumed"))
    with pytest.raises(ClozekitError, match="unfinished run with different --folds"):
        train("resumed", folds=2)
    with monkeypatch.context() as patch:
        patch.setattr(defaults, "_HEAD_LR_MULTIPLIER", 1.0)
        with pytest.raises(ClozekitError, match="started with different defaults: head_boost"):
            train("resumed")
    events = []
    train("resumed", on_event=events.append)
    assert list(dict.fromkeys(event.get("fold") for event in events)) == [2, 3, None]
    assert (events[0]["event"], events[0]["step"]) == ("resumed", 1)
    expected, actual = (read_results(tmp_path / name).entries[0].runs[0] for name in ("expected", "resumed"))
    assert (actual.outcomes, actual.metrics) == (expected.outcomes, expected.metrics)
    assert len({path.read_bytes() for path in tmp_path.rglob("model.safetensors")}) == 1


def test_trackers_get_a_parent_run_and_a_run_per_fold(arguments, tmp_path, monkeypatch):
    messages = []
    monkeypatch.setattr("clozekit.pipelines.training_run.open_dispatcher", lambda *_: nullcontext(messages.append))
    result = clozekit.finetune(out=tmp_path / "topics", report_to="tensorboard", **arguments)
    starts = [message for message in messages if isinstance(message, StartMessage)]
    assert [(start.name, start.is_parent) for start in starts] == [
        ("topics", True),
        *((f"topics-fold-{number}", False) for number in (1, 2, 3)),
    ]
    final_metrics = {message.run_id: message.metrics for message in messages if isinstance(message, FinishMessage)}
    assert final_metrics[starts[0].run_id]["final/folds/mean"] == result["folds"]["mean"]
    assert [final_metrics[start.run_id]["final/holdout/accuracy"] for start in starts[1:]] == result["folds"]["scores"]
    assert len(list((tmp_path / "topics/curves").glob("fold-*/curves.tfevents"))) == 3


def test_sweep_scores_each_point_by_its_mean_over_the_folds(arguments, tmp_path):
    directory = tmp_path / "sweep"
    result = clozekit.sweep(out=directory, vary={"lr": [1e-3, 1e-5]}, seeds=2, **arguments)
    assert_has_type(result, results.SweepResult)
    assert (result["split"], result["rows"], result["trials"]) == ("out-of-fold", 30, 3)
    assert "optimistic" in result["basis"]
    entry, *baselines = read_results(directory).entries
    assert result["models"][entry.name]["scores"] == pytest.approx(
        [trial.dev["accuracy"] for trial in entry.best_point_trials]
    )
    assert {tuple(model.runs[0].fold_indices) for model in baselines} == {tuple(entry.runs[0].fold_indices)}
    assert [model.name for model in baselines] == ["majority class", "TF-IDF SVM", f"linear probe on {entry.name}"]
    manifest = read_manifest(directory / "best")
    assert manifest.data == {"train_rows": 30}
    assert manifest.result["folds"]["mean"] == pytest.approx(max(result["models"][entry.name]["scores"]))
    assert compare_runs(directory)["models"] == result["models"]


def test_halving_prunes_a_trial_between_folds(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("clozekit.pipelines.sweep.halving.HalvingPruner.should_stop", lambda *_: bool(finished_runs))
    finished_runs, events = [], []

    def record_event(event):
        events.append((event["trial"], event.get("fold")))
        finished_runs.extend([] if "fold" in event else [event])

    options = {"vary": {"lr": [1e-3, 1e-5]}, "search": "halving", "seeds": 1, "baselines": False}
    clozekit.sweep(out=tmp_path, on_event=record_event, test_fraction=0.2, **arguments, **options)
    assert [fold for _, fold in dict.fromkeys(events)] == [1, 2, 3, None, 1]
    stored_results = read_results(tmp_path)
    assert (stored_results.split, [trial.status for trial in stored_results.entries[0].trials]) == (
        "test",
        ["done", "stopped"],
    )


def test_class_with_one_row_is_reported_and_saved(arguments, tmp_path, caplog):
    rows = [*arguments["train"], {"text": "una fila sola", "label": "rare"}]
    result = clozekit.finetune(out=tmp_path, **arguments | {"train": rows, "class_weights": {"rare": 2}})
    assert "Labels that occur in only one fold: 'rare'" in caplog.text
    assert result["out_of_fold"]["classes"]["rare"]["support"] == 1
    assert "rare" in read_manifest(tmp_path).labels


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "--folds"),
        ({"folds": 31}, "--folds 31 is too many for 30 training rows"),
        ({"dev": generate_classification_rows(5, 1)}, "omit --dev,"),
        ({"dev_fraction": 0.2}, "omit --dev-fraction"),
        ({"vary": "folds=2,3"}, "changes the evaluation data"),
    ],
)
def test_invalid_options_are_rejected(options, message, arguments, tmp_path):
    with pytest.raises(ClozekitError, match=message):
        clozekit.sweep(out=tmp_path, **arguments | options)
