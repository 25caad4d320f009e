import html
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import create_autospec

import pytest
from support.samples import generate_classification_rows, generate_entity_rows, write_csv
from support.task_rows import (
    generate_multi_label_rows,
    generate_relation_rows,
    generate_similarity_rows,
    generate_squad2_rows,
    generate_word_tag_rows,
)

import clozekit
from clozekit import ClozekitError
from clozekit.evaluation.leaderboard import Leaderboard
from clozekit.evaluation.result_store import read_results
from clozekit.pipelines import finetuning, finetuning_plan
from clozekit.pipelines.classifier_head import ClassifierHead
from clozekit.pipelines.sweep import trial_runner
from clozekit.schemas.manifest import WORK_DIRECTORY
from clozekit.storage.output_directory import TRIAL_RESULT_FILE
from clozekit.tokens.tokenizer import Tokenizer

TRAIN_ROWS = generate_classification_rows(48)
DEV_ROWS = generate_classification_rows(24, seed=1)
TEST_ROWS = generate_classification_rows(30, seed=2)
FAST_OPTIONS = {"train": TRAIN_ROWS, "dev": DEV_ROWS, "epochs": 2, "baselines": False, "seeds": 1}


@pytest.fixture(autouse=True)
def disable_plots(monkeypatch):
    """Plots take longer than these trials, and test_compare.py covers them."""
    monkeypatch.setattr("clozekit.reporting.plots._render_svg", lambda *_: "")


@pytest.fixture
def second_model(pretrained_directory, tmp_path):
    """A copy of the pretrained model with another dropout rate."""
    directory = shutil.copytree(pretrained_directory, tmp_path / "second")
    config = json.loads((directory / "config.json").read_text()) | {"mlp_dropout": 0.3}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def read_best_weights(sweep_directory):
    return (sweep_directory / "best/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "learning-rate=1,2"}, "no such option. Did you mean 'lr'"),
        ({"vary": "lr"}, "write NAME=VALUE"),
        ({"vary": "lr=1e-4,fast"}, "--lr cannot be 'fast'"),
        ({"vary": "lr=1e-4,"}, "--lr cannot be ''"),
        ({"vary": ["lr=1e-4", "lr=1e-3"]}, "a name is repeated"),
        ({"vary": "lr=1e-4", "lr": 1e-3}, "both set and varied"),
        ({"vary": "dev-fraction=0.1,0.2"}, "changes the evaluation data"),
        ({"vary": "seed=1,2"}, "--seeds"),
        ({"vary": ["steps=5,6", "epochs=1,2"]}, "both set the training duration"),
        ({"vary": "min-score=0,0.5"}, "is for a trained classify model"),
        ({"vary": {"steps": list(range(1, 41)), "batch_size": list(range(1, 41))}}, "1,600 trials"),
        ({"vary": "entities=default,missing.csv"}, "missing.csv: no such file"),
        ({"test": "missing.csv"}, "missing.csv: no such file"),
    ],
)
def test_invalid_grid_is_rejected_before_any_trial(pretrained_directory, tmp_path, options, message):
    with pytest.raises(ClozekitError, match=message):
        clozekit.sweep("classify", model=pretrained_directory, train=TRAIN_ROWS, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_only_the_best_model_is_saved_and_it_equals_finetune(pretrained_directory, second_model, tmp_path):
    out = tmp_path / "out"
    options = FAST_OPTIONS | {"seeds": 2, "test": TEST_ROWS}
    result = clozekit.sweep("classify", model=[pretrained_directory, second_model], out=out, **options)
    model_results = read_results(out).entries
    assert (result["trials"], result["split"]) == (8, "test")
    for model_result in model_results:
        assert model_result.winner.value == max(trial.value for trial in model_result.search_trials)
        assert [run.seed for run in model_result.runs] == [0, 1]
    best_result = max(
        model_results, key=lambda model_result: sum(trial.value for trial in model_result.best_point_trials)
    )
    best_trial = max(best_result.best_point_trials, key=lambda trial: trial.value)
    assert result["best_on_dev"] == best_result.name
    assert [path.parent.name for path in out.rglob("*.safetensors")] == ["best"]

    model = second_model if best_result.name == "second" else pretrained_directory
    options = {"train": TRAIN_ROWS, "dev": DEV_ROWS, "epochs": 2, "seed": best_trial.seed} | best_trial.point
    clozekit.finetune("classify", model=model, out=tmp_path / "finetuned", **options)
    assert (tmp_path / "finetuned/model.safetensors").read_bytes() == read_best_weights(out)
    expected_metrics = pytest.approx(best_result.runs[best_trial.seed].metrics, rel=1e-12)  # the order of sums differs
    assert clozekit.evaluate(out, TEST_ROWS)["metrics"] == expected_metrics
    with pytest.raises(ClozekitError, match="contains an input of this run"):
        clozekit.finetune("classify", model=out, train=TRAIN_ROWS, out=out, overwrite=True)


def test_test_split_does_not_affect_model_selection(pretrained_directory, tmp_path):
    permutation = {"food": "sport", "sport": "weather", "weather": "food"}
    permuted_rows = [row | {"label": permutation[row["label"]]} for row in TEST_ROWS]
    test_splits = {"original": TEST_ROWS, "permuted": permuted_rows, "none": None}
    for name, rows in test_splits.items():
        result = clozekit.sweep("classify", model=pretrained_directory, test=rows, out=tmp_path / name, **FAST_OPTIONS)
    assert len({read_best_weights(tmp_path / name) for name in test_splits}) == 1
    assert result["split"] == "dev"
    assert "no test set" in result["basis"]
    assert "no test set" in (tmp_path / "none/report.html").read_text()


def test_each_text_is_tokenized_once_for_all_trials(pretrained_directory, second_model, tmp_path, monkeypatch):
    tokenized_texts, original_encode = [], Tokenizer.encode_to_ids

    def record_texts(tokenizer, texts):
        tokenized_texts.extend(texts)
        return original_encode(tokenizer, texts)

    monkeypatch.setattr(Tokenizer, Tokenizer.encode_to_ids.__name__, record_texts)
    options = FAST_OPTIONS | {"vary": ["max-length=16,32", "lr=1e-3,2e-3"], "keep_weights": True}
    clozekit.sweep("classify", model=[pretrained_directory, second_model], out=tmp_path / "out", **options)
    assert {tokenized_texts.count(row["text"]) for row in TRAIN_ROWS + DEV_ROWS} == {1}
    trial_directories = sorted((tmp_path / "out/trials").iterdir())
    assert [clozekit.load(directory).task.spec.max_length for directory in trial_directories] == [16, 16, 32, 32] * 2


def test_trials_share_the_features_of_the_fitted_head(pretrained_directory, tmp_path, monkeypatch):
    compute_features = create_autospec(ClassifierHead._compute_features, side_effect=ClassifierHead._compute_features)
    monkeypatch.setattr(ClassifierHead, "_compute_features", compute_features)
    options = {"model": pretrained_directory, "train": TRAIN_ROWS, "dev": DEV_ROWS, "epochs": 1}
    axes = ["layers=2,1", "lr=1e-3,2e-3"]
    clozekit.sweep(
        "classify", out=tmp_path / "sweep", vary=axes, keep_weights=True, seeds=1, baselines=False, **options
    )
    assert compute_features.call_count == 2
    clozekit.finetune("classify", out=tmp_path / "model", layers=1, lr=2e-3, **options)
    (weights_path,) = tmp_path.glob("sweep/trials/*layers=1_lr=0.002*/model.safetensors")
    assert weights_path.read_bytes() == (tmp_path / "model/model.safetensors").read_bytes()


def test_varying_limit_does_not_change_the_evaluation_rows(pretrained_directory, tmp_path):
    result = clozekit.sweep(
        "classify", model=pretrained_directory, out=tmp_path, vary="limit=16,default", **FAST_OPTIONS
    )
    assert result["rows"] == 24
    assert [len(trial.curve) for trial in read_results(tmp_path).entries[0].trials] == [2, 2]


def test_failed_model_is_reported_and_the_sweep_continues(
    pretrained_directory, second_model, tmp_path, run_cli, train_csv, caplog
):
    (second_model / "model.safetensors").write_bytes(b"version https://git-lfs")
    flags = [
        "--model",
        second_model,
        "--model",
        tmp_path / "missing",
        "--model",
        pretrained_directory,
        "--train",
        train_csv,
    ]
    flags += ["--vary", "lr=1e-3,1e30", "--epochs", 1, "--seeds", 1, "--clip", 0]
    status, stdout, _ = run_cli("sweep", "classify", "--out", tmp_path / "out", *flags)
    assert status == 0
    for expected in ("second failed", "Git LFS", "missing failed", "1 of 2 trials failed", "TF-IDF"):
        assert expected in stdout
    for expected in ("Trials: 4", "diverged", "Skipping missing", "remaining"):
        assert expected in caplog.text

    with pytest.raises(ClozekitError, match=r"No model could be trained.\n  second: .* corrupt"):
        clozekit.sweep("classify", model=second_model, out=tmp_path / "none", **FAST_OPTIONS)
    assert not (tmp_path / "none").exists()


def test_shared_files_contain_no_user_directories(pretrained_directory, tmp_path, monkeypatch):
    home = tmp_path / "my secret"
    (home / "empty").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    train_path = write_csv(home / "rows.csv", TRAIN_ROWS)
    gazetteer_paths = [home / "names.csv", Path("my secret/more.csv")]
    for path in gazetteer_paths:
        write_csv(path, [{"name": "pan", "type": "food"}])

    def fail_with_dropout(options, base_model, data, *arguments):
        if options.dropout:
            location = data.splits["train"][0].location
            raise ClozekitError(f"{location}: an error in '{train_path.relative_to(tmp_path)}'.")
        return finetuning_plan.build_finetune_plan(options, base_model, data, *arguments)

    monkeypatch.setattr(trial_runner, "build_finetune_plan", fail_with_dropout)
    axes = {
        "dictionary": ["default", "my secret/empty", home / "no secret/lost"],
        "entities": gazetteer_paths,
        "dropout": [0, 0.1],
    }
    options = FAST_OPTIONS | {"train": train_path, "epochs": 1, "vary": axes, "keep_weights": True}
    clozekit.sweep("classify", model=[pretrained_directory, home / "no secret/model"], out="out", **options)

    for path in Path("out").rglob("*"):
        if ".cache" not in path.parts:
            assert "secret" not in str(path)
            assert not (path.is_file() and b"secret" in path.read_bytes()), path
    model_result = read_results(Path("out")).entries[0]
    assert "secret" not in repr([model_result.trials, model_result.winner])
    assert model_result.winner in model_result.best_point_trials
    report = html.unescape(Path("out/report.html").read_text("utf-8"))
    for expected in (
        "rows.csv, line 2: an error in 'rows.csv'",
        "empty contains no",
        "--dictionary lost is",
        "entities more.csv",
    ):
        assert expected in report


def test_full_disk_aborts_the_sweep_without_failing_the_trial(pretrained_directory, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(finetuning, "save_network", raise_disk_full)
        with pytest.raises(ClozekitError, match="No space left"):
            clozekit.sweep("classify", model=pretrained_directory, out=tmp_path, **FAST_OPTIONS)
    assert not clozekit.sweep("classify", model=pretrained_directory, out=tmp_path, **FAST_OPTIONS)["failed"]


def test_halving_prunes_low_scoring_trials_and_selects_the_same_point(pretrained_directory, tmp_path):
    options = FAST_OPTIONS | {"epochs": 6, "vary": "lr=2e-3,1e-6,2e-6,3e-6"}
    best_points = []
    for search in ("grid", "halving"):
        clozekit.sweep("classify", model=pretrained_directory, out=tmp_path / search, search=search, **options)
        (model_result,) = read_results(tmp_path / search).entries
        best_points.append(model_result.winner.point)
    statuses_and_epochs = [(trial.status, trial.curve[-1][0]) for trial in model_result.trials]
    assert statuses_and_epochs == [("done", 6), *[("stopped", 1)] * 3]
    assert best_points == [{"lr": 2e-3}] * 2


@pytest.mark.parametrize(
    ("options", "expected_status"),
    [
        ({}, "stopped"),
        ({"max_length": 10_000}, "stopped"),
        ({"keep_weights": True}, "done"),
        ({"vary": "lr=1e-3,1e-4"}, "done"),
    ],
)
def test_default_search_is_halving_unless_every_trial_is_requested(
    options, expected_status, pretrained_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(trial_runner.HalvingPruner, "should_stop", lambda *_: any(tmp_path.rglob(TRIAL_RESULT_FILE)))
    clozekit.sweep("classify", model=pretrained_directory, out=tmp_path, **FAST_OPTIONS, **options)
    assert [trial.status for trial in read_results(tmp_path).entries[0].trials[:2]] == [expected_status, "done"]


def test_killed_sweep_resumes_without_repeating_trials(pretrained_directory, tmp_path, run_cli, caplog):
    train_path, test_path = write_csv(tmp_path / "train.csv", TRAIN_ROWS), write_csv(tmp_path / "test.csv", TEST_ROWS)
    killed, uninterrupted = tmp_path / "killed", tmp_path / "uninterrupted"
    command = [
        "sweep",
        "classify",
        "--model",
        pretrained_directory,
        "--train",
        train_path,
        "--test",
        test_path,
        "--epochs",
        8,
    ]
    command += ["--vary", "lr=1e-4,3e-4,1e-3,2e-3", "--seeds", 2, "--no-baselines", "--out"]
    process = subprocess.Popen([sys.executable, "-m", "clozekit", *map(str, command), killed])
    while len(list((killed / WORK_DIRECTORY).glob("scratch/trials/*/*/outcome.json"))) < 2:
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert "unfinished run" in run_cli(*command, killed, "--warmup", 0.2)[2]
    assert [run_cli(*command, killed)[0] for _ in range(2)] == [0, 0]
    assert caplog.text.count("(completed earlier)") >= 2
    assert caplog.text.count("nothing to do") == 1
    run_cli(*command, uninterrupted)
    assert read_results(killed).entries[0].trials == read_results(uninterrupted).entries[0].trials
    assert read_best_weights(killed) == read_best_weights(uninterrupted)


def test_transient_failures_are_retried_on_resume(pretrained_directory, second_model, tmp_path, monkeypatch, caplog):
    options = FAST_OPTIONS | {"model": [pretrained_directory, tmp_path / "late"], "vary": "lr=2e-3,1e-9", "seeds": 2}

    def fail_at_high_learning_rate(context, plan):
        if context.options.lr == 2e-3:
            raise MemoryError
        return finetuning.FinetuneJob(context, plan)

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trial_runner, "FinetuneJob", fail_at_high_learning_rate)
        patch.setattr("clozekit.commands.sweep._write_output", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            clozekit.sweep("classify", out=tmp_path / "out", **options)
    assert caplog.messages[-1].endswith("Run the same command to resume.")
    second_model.rename(tmp_path / "late")
    assert not clozekit.sweep("classify", out=tmp_path / "out", **options)["failed"]
    for model_result in read_results(tmp_path / "out").entries:
        assert [trial.used["lr"] for trial in model_result.trials] == [2e-3, 1e-9, 2e-3]


def test_parallel_workers_match_a_serial_sweep(pretrained_directory, tmp_path):
    events = {1: [], 2: []}
    for workers in (1, 2):
        options = FAST_OPTIONS | {"seeds": 2, "search": "grid", "workers": workers, "on_event": events[workers].append}
        clozekit.sweep("classify", model=pretrained_directory, out=tmp_path / str(workers), **options)
    expected, actual = (read_results(tmp_path / name).entries[0].trials for name in "12")
    assert [trial.point for trial in actual] == [trial.point for trial in expected]
    assert [trial.value for trial in actual] == pytest.approx([trial.value for trial in expected], abs=0.05)
    serial_evaluations, parallel_evaluations = (
        sorted((event["trial"], event["step"]) for event in items if event["event"] == "dev")
        for items in events.values()
    )
    assert parallel_evaluations == serial_evaluations
    assert len(set(serial_evaluations)) == 4 * FAST_OPTIONS["epochs"]


TEXT_BASELINES, TAGGING_BASELINES = ["majority class", "TF-IDF SVM"], ["majority class", "word-window SVM"]


@pytest.mark.parametrize(
    ("task", "generate_rows", "metrics", "baselines"),
    [
        ("classify", generate_classification_rows, ["accuracy", "macro_f1", "matthews"], TEXT_BASELINES),
        ("classify", generate_multi_label_rows, ["f1", "macro_f1", "accuracy"], TEXT_BASELINES),
        ("similarity", generate_similarity_rows, ["pearson", "spearman"], ["TF-IDF cosine"]),
        ("relation", generate_relation_rows, ["auprc", "f1", "macro_f1", "accuracy"], TEXT_BASELINES),
        ("tag", generate_entity_rows, ["f1", "macro_f1", "character_macro_f1", "precision"], TAGGING_BASELINES),
        ("tag", generate_word_tag_rows, ["accuracy", "macro_f1"], TAGGING_BASELINES),
        ("tag", generate_word_tag_rows, ["raw_text_f1"], []),
        ("qa", generate_squad2_rows, ["f1", "exact_match"], ["majority class"]),
    ],
)
def test_stored_outcomes_reproduce_the_metrics(pretrained_directory, tmp_path, task, generate_rows, metrics, baselines):
    data = {"train": generate_rows(80, 0), "dev": generate_rows(20, 1), "test": generate_rows(60, 2)}
    result = clozekit.sweep(
        task, model=pretrained_directory, out=tmp_path, lr=5e-4, epochs=2, seeds=1, metric=metrics[0], **data
    )
    results = read_results(tmp_path)
    probes = [f"linear probe on {pretrained_directory.name}"] if task == "classify" else []
    assert [model_result.name for model_result in results.entries[1:]] == baselines + probes
    assert all(result["models"][name]["mean"] > result["models"]["majority class"]["mean"] for name in probes)
    if len(baselines) == 2:
        assert result["models"][baselines[1]]["mean"] > max(0.8, result["models"][baselines[0]]["mean"])
    elif task == "similarity":
        assert result["models"][baselines[0]]["mean"] > 0.3
    for metric in metrics:
        results.spec.metric = metric
        (model_row,) = [row for row in Leaderboard("", results).ranking if not row.model.is_baseline]
        assert model_row.mean == pytest.approx(results.entries[0].runs[0].metrics[metric])
        assert model_row.low <= model_row.mean <= model_row.high
