"""A classifier's fitted head, its training on all of a few rows, and its calibration."""

import json
import math
import random

import pytest
import torch
from safetensors.torch import load_file
from support.interruption import interrupt_at_step
from support.samples import generate_classification_rows, write_csv
from support.task_rows import generate_multi_label_rows

import clozekit
from clozekit import ClozekitError
from clozekit.schemas.manifest import read_manifest

ROWS, TEST_ROWS = generate_classification_rows(24), generate_classification_rows(90, seed=1)


@pytest.fixture
def finetune(pretrained_directory, tmp_path):
    def run_finetune(train=ROWS, name="model", **options):
        return clozekit.finetune("classify", model=pretrained_directory, train=train, out=tmp_path / name, **options)

    return run_finetune


def add_label_noise(rows, seed):
    """Replace half of the labels at random, which limits the accuracy to 2/3."""
    rng, labels = random.Random(seed), sorted({row["label"] for row in rows})
    return [row | {"label": rng.choice(labels)} if rng.random() < 0.5 else row for row in rows]


def test_few_rows_are_all_trained_on(finetune, pretrained_directory, run_cli, tmp_path):
    path, directory = write_csv(tmp_path / "rows.csv", ROWS), tmp_path / "model"
    status, stdout, _ = run_cli(
        "finetune", "classify", "--model", pretrained_directory, "--train", path, "--out", directory
    )
    assert status == 0
    assert read_manifest(directory).data == {"train_rows": 24}
    assert "dev (estimate)" in stdout
    assert "`dev` is an estimate" in (directory / "README.md").read_text("utf-8")
    dev = finetune(path)["dev"]
    assert (dev["rows"], dev["is_estimate"]) == (24, True)
    assert clozekit.check("classify", model=pretrained_directory, train=path)["train_rows"] == 24
    assert clozekit.evaluate(directory, TEST_ROWS)["metrics"]["accuracy"] > 0.9
    (leaderboard,) = clozekit.compare(directory, out=tmp_path / "report.html")["tasks"].values()
    (model,) = leaderboard["models"].values()
    assert model["mean"] == pytest.approx(dev["metrics"]["accuracy"])
    assert "before fine-tuning" in model["notes"][0]


@pytest.mark.parametrize("options", [{"epochs": 1}, {"dev_fraction": 0.25}, {"dev": TEST_ROWS[:6]}], ids=str)
def test_training_or_dev_option_gives_a_dev_split(finetune, options):
    dev = finetune(**options)["dev"]
    assert "is_estimate" not in dev
    assert dev["rows"] <= 6


def test_estimate_is_not_inflated_by_duplicates(finetune):
    rng = random.Random(0)
    rows = [row | {"label": rng.choice("ab")} for row in generate_classification_rows(16)]
    rows += [row | {"text": f"{row['text']} "} for row in rows]
    assert finetune(rows)["dev"]["metrics"]["accuracy"] < 0.75


@pytest.mark.parametrize("generate_rows", [generate_classification_rows, generate_multi_label_rows])
def test_head_classifies_before_the_encoder_is_trained(finetune, generate_rows):
    metrics = finetune(generate_rows(60, 0), dev=generate_rows(60, 1), steps=1, lr=1e-9)["dev"]["metrics"]
    assert metrics["macro_f1"] > 0.7


@pytest.mark.parametrize("options", [{"dev": add_label_noise(TEST_ROWS, 1)}, {"folds": 2}], ids=["dev", "folds"])
def test_scores_of_an_overfitted_model_match_its_accuracy(finetune, options, tmp_path):
    result = finetune(
        add_label_noise(generate_classification_rows(120), 0), epochs=8, lr=3e-3, eval_every=999, **options
    )
    test_rows = add_label_noise(generate_classification_rows(400, seed=2), 2)
    model = clozekit.load(tmp_path / "model")
    mean_score = sum(prediction["score"] for prediction in model.predict(test_rows)) / len(test_rows)
    assert mean_score == pytest.approx(model.evaluate(test_rows)["metrics"]["accuracy"], abs=0.1)
    if "dev" in options:
        assert result["dev"]["metrics"] == pytest.approx(model.evaluate(options["dev"])["metrics"], abs=0.02)


def test_interrupted_run_ends_with_the_same_weights(finetune, tmp_path):
    interrupt_at_step(3, finetune)
    assert finetune()["dev"] == finetune(name="expected")["dev"]
    actual, expected = (load_file(tmp_path / name / "model.safetensors") for name in ("model", "expected"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_one_row_per_class_is_enough(finetune, tmp_path, caplog):
    rows = list({row["label"]: row for row in ROWS}.values())
    finetune(rows)
    predictions = clozekit.load(tmp_path / "model").predict([row["text"] for row in rows])
    assert [prediction["label"] for prediction in predictions] == [row["label"] for row in rows]
    assert min(prediction["score"] for prediction in predictions) > 0.9
    assert "estimate is therefore too low" in caplog.text


def test_label_that_occurs_in_one_fold_gives_finite_scores(finetune, tmp_path):
    rows = [{"text": row["text"], "labels": ["rare"] * (index == 0)} for index, row in enumerate(ROWS[:8])]
    assert math.isfinite(finetune(rows)["dev"]["metrics"]["loss"])
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "model/model.safetensors").values())


def test_too_many_classes_get_a_random_head_and_a_dev_split(finetune, monkeypatch):
    monkeypatch.setattr("clozekit.pipelines.finetuning_plan.MAX_CLASS_COUNT", 2)
    assert "is_estimate" not in finetune(ROWS[:12])["dev"]


def test_trial_that_keeps_the_stored_head_does_not_affect_later_trials(classifier_directory, tmp_path):
    options = {"vary": ["layers=2,1"], "lr": 1e-4, "steps": 1, "seeds": 1, "baselines": False, "keep_weights": True}
    clozekit.sweep("classify", model=classifier_directory, train=ROWS, out=tmp_path, **options)
    configs = [json.loads(path.read_bytes()) for path in tmp_path.glob("trials/*/config.json")]
    assert [config.get("mean_pooled_head") for config in configs] == [True, True]


def test_single_class_is_an_error(finetune):
    with pytest.raises(ClozekitError, match="food"):
        finetune([row | {"label": "food"} for row in ROWS])
