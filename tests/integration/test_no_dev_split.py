"""`--dev-fraction 0`: training on all rows, without a dev split."""

import json

import pytest
from support.interruption import interrupt_at_step
from support.result_assertions import assert_has_type
from support.samples import generate_classification_rows
from support.task_rows import TASK_VARIANTS

import clozekit
from clozekit import ClozekitError, results
from clozekit.schemas.manifest import read_manifest


@pytest.fixture
def arguments(pretrained_directory):
    rows = generate_classification_rows(30)
    return {"task": "classify", "model": pretrained_directory, "train": rows, "dev_fraction": 0}


@pytest.fixture(autouse=True)
def skip_curve_rendering(monkeypatch):
    monkeypatch.setattr("clozekit.reporting.event_log.draw_curves", lambda entries, path: path.touch())


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_every_task_trains_on_all_rows(variant, pretrained_directory, tmp_path):
    task, generate_rows, options = TASK_VARIANTS[variant]
    rows, events = generate_rows(20, 0), []
    options = options | {"model": pretrained_directory, "train": rows, "dev_fraction": 0}
    result = clozekit.finetune(task, out=tmp_path, steps=2, on_event=events.append, **options)
    assert_has_type(result, results.FinetuneResult)
    assert result.keys() == {"out", "steps", "best_step", "flags", "findings"}
    assert result["best_step"] == 2
    assert {event["event"] for event in events} == {"train"}
    manifest = read_manifest(tmp_path)
    assert manifest.data == {"train_rows": 20}
    assert manifest.null_threshold == (0 if variant == "qa" else None)
    assert "trained on all rows" in (tmp_path / "README.md").read_text("utf-8")
    assert len(clozekit.predict(tmp_path, rows)) == 20


def test_compare_requires_a_test_split(arguments, tmp_path):
    clozekit.finetune(out=tmp_path / "unscored", steps=2, **arguments)
    with pytest.raises(ClozekitError, match="--dev-fraction 0 and without --test"):
        clozekit.compare(tmp_path / "unscored", out=tmp_path / "report.html")
    result = clozekit.finetune(out=tmp_path / "scored", steps=2, test_fraction=0.3, **arguments)
    (leaderboard,) = clozekit.compare(tmp_path / "scored", out=tmp_path / "report.html")["tasks"].values()
    assert [model["mean"] for model in leaderboard["models"].values()] == [result["test"]["metrics"]["accuracy"]]


def test_rows_marked_as_dev_are_training_rows(arguments):
    splits = ["train"] * 20 + ["dev"] * 6 + ["test"] * 4
    rows = [row | {"split": split} for row, split in zip(arguments["train"], splits, strict=True)]
    result = clozekit.check(**arguments | {"train": rows})
    assert_has_type(result, results.CheckResult)
    assert {name: result[name] for name in result if name.endswith("_rows")} == {"train_rows": 26, "test_rows": 4}


def test_resumed_run_has_the_same_weights(arguments, tmp_path):
    def train(name):
        return clozekit.finetune(out=tmp_path / name, steps=6, **arguments)

    train("expected")
    interrupt_at_step(4, lambda: train("resumed"))
    train("resumed")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("expected", "resumed")}) == 1
    entries = map(json.loads, (tmp_path / "resumed/events.jsonl").read_text("utf-8").splitlines())
    assert {entry["event"] for entry in entries} == {"train", "resumed"}


def test_sweep_and_pretrain_require_dev_rows(arguments, corpus_path, tmp_path):
    with pytest.raises(ClozekitError, match="--dev-fraction 0 leaves none"):
        clozekit.sweep(out=tmp_path, **arguments)
    with pytest.raises(ClozekitError, match="--dev-fraction"):
        clozekit.pretrain(corpus_path, out=tmp_path, dev_fraction=0)
