"""Soft labels, numeric labels and label spellings, from training to serving."""

import json
import shutil

import pytest
import torch
from fastapi.testclient import TestClient
from safetensors.torch import load_file
from support.samples import generate_classification_rows, write_csv
from support.task_rows import TASK_VARIANTS
from torch.nn import functional

import clozekit
from clozekit.commands.serve import build_model_app
from clozekit.modeling.losses import compute_loss_sum
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.options import ServeOptions
from clozekit.schemas.records import Record
from clozekit.tasks.registry import build_task

# Class 2 is never the most probable one.
PROBABILITIES = {"food": [0.7, 0.2, 0.1], "sport": [0.1, 0.6, 0.3], "weather": [0.5, 0.1, 0.4]}


def generate_soft_rows(count, seed):
    return [row | {"label": PROBABILITIES[row["label"]]} for row in generate_classification_rows(count, seed)]


@pytest.fixture(scope="module")
def soft_model_directory(pretrained_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("soft")
    train = write_csv(directory / "train.csv", generate_soft_rows(120, 0))
    clozekit.finetune("classify", model=pretrained_directory, train=train, out=directory / "model", steps=60)
    return directory / "model"


def test_model_learns_the_probabilities(soft_model_directory):
    rows = generate_soft_rows(20, 1)
    model = clozekit.load(soft_model_directory, precision="fp32")
    scores = [{item["label"]: item["score"] for item in row["candidates"]} for row in model.predict(rows, top_k=3)]
    actual = torch.tensor([[row[label] for label in range(3)] for row in scores])
    expected = torch.tensor([row["label"] for row in rows])
    assert (actual - expected).abs().mean() < 0.06
    assert model.evaluate(rows)["metrics"]["loss"] == pytest.approx(
        functional.cross_entropy(actual.log(), expected).item()
    )


@pytest.mark.parametrize("variant", [None, "multi-label"])
def test_class_weights_with_soft_labels_match_pytorch(variant):
    task = type(build_task(spec := TaskSpec(task="classify", variant=variant, labels=["a", "b"])))(
        spec, class_weights={"b": 3}
    )
    target, weights = task._build_target(Record("", probabilities=(("a", 0.25), ("b", 0.75))))
    logits, probabilities, class_weights = torch.tensor([[[0.3, -1.0]], [[0.25, 0.75]], [[1, 3]]])
    if variant:
        loss_name, weight_option = "binary_cross_entropy", {"pos_weight": class_weights[0]}
        expected = functional.binary_cross_entropy_with_logits(logits, probabilities, reduction="sum", **weight_option)
    else:
        loss_name, expected = "cross_entropy", functional.cross_entropy(logits, probabilities, class_weights[0])
    tensors = {"targets": torch.tensor(target)[None], "weights": torch.tensor(weights), "follows": torch.tensor([0])}
    torch.testing.assert_close(compute_loss_sum(loss_name, logits, tensors), expected)


def test_integer_labels_are_served_as_integers(soft_model_directory):
    model = clozekit.load(soft_model_directory)
    with TestClient(build_model_app(model, ServeOptions(model="-"))) as client:
        (prediction,) = client.post("/predict", json={"inputs": "el gol", "top_k": 3}).json()["results"]
    assert sorted(candidate["label"] for candidate in prediction["candidates"]) == model.labels == [0, 1, 2]


def test_model_without_label_type_predicts_strings(soft_model_directory, tmp_path):
    manifest_path = shutil.copytree(soft_model_directory, tmp_path / "model") / "clozekit.json"
    manifest = json.loads(manifest_path.read_bytes())
    assert manifest.pop("label_type") == "integer"
    manifest_path.write_text(json.dumps(manifest))
    assert clozekit.load(manifest_path.parent).predict("el gol")["label"] in ("0", "1", "2")


def test_sweep_scores_multi_label_probabilities(pretrained_directory, tmp_path):
    rows = [row | {"label": [min(2 * value, 1) for value in row["label"]]} for row in generate_soft_rows(60, 0)]
    result = clozekit.sweep("classify", model=pretrained_directory, train=rows, out=tmp_path, steps=4, lr=1e-3, seeds=1)
    assert result["metric"] == "f1"
    assert result["models"]["TF-IDF SVM"]["mean"] > 0.8
    assert set(clozekit.load(tmp_path).predict("el gol")["labels"]) <= {0, 1, 2}


def swap_label_case(value, is_label=False):
    if isinstance(value, dict):
        return {
            key: swap_label_case(item, key in ("label", "labels", "tags") or key == "entities")
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [swap_label_case(item, is_label) for item in value]
    return value.swapcase() if is_label and isinstance(value, str) else value


@pytest.mark.parametrize("variant", ["classify", "multi-label", "relation", "tag", "words"])
def test_evaluation_ignores_the_case_of_labels(get_finetuned_directory, variant):
    model, rows = clozekit.load(get_finetuned_directory(variant)), TASK_VARIANTS[variant][1](20, 2)
    assert swap_label_case(rows) != rows
    assert model.evaluate(swap_label_case(rows)) == model.evaluate(rows)


@pytest.mark.parametrize("variant", ["classify", "words"])
def test_finetuning_keeps_the_head_of_labels_in_another_case(get_finetuned_directory, variant, tmp_path):
    source, (task, generate_rows, _) = get_finetuned_directory(variant), TASK_VARIANTS[variant]
    rows = swap_label_case(generate_rows(30, 2))
    clozekit.finetune(task, model=source, train=rows, out=tmp_path, steps=1, lr=1e-12, dev_fraction=0)
    assert clozekit.load(tmp_path).labels == [label.swapcase() for label in clozekit.load(source).labels]
    for path in source.glob("*.safetensors"):
        actual, expected = load_file(tmp_path / path.name), load_file(path)
        for name in expected.keys() - {"word_starts.features"}:  # this tensor has its own learning rate
            torch.testing.assert_close(actual[name], expected[name])
