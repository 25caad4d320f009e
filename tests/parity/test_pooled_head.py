"""The classifier over the mean of the tokens, as transformers runs it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.parity import assert_loads_in_transformers
from support.samples import generate_classification_rows, generate_entity_rows

import clozekit
from clozekit.modeling.mean_layer import MeanLayer
from clozekit.schemas.records import Record

TRAIN_ROWS, TEST_ROWS = generate_classification_rows(30), generate_classification_rows(12, seed=1)


def finetune_classifier(model_directory, output_directory, rows=TRAIN_ROWS, **options):
    options = {"steps": 2, "dev_fraction": 0, "precision": "fp32"} | options
    clozekit.finetune("classify", model=model_directory, train=rows, out=output_directory, **options)
    return output_directory


def tokenize_test_rows(model_directory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    return tokenizer([row["text"] for row in TEST_ROWS], padding=True, return_tensors="pt")


def read_config(model_directory):
    return json.loads((model_directory / "config.json").read_bytes())


def test_transformers_gives_the_same_probabilities(transformers_model, tmp_path):
    directory = finetune_classifier(transformers_model, tmp_path / "classifier")
    assert_loads_in_transformers(directory, "classes", [Record(row["text"]) for row in TEST_ROWS[:3]])
    expected = [prediction["score"] for prediction in clozekit.load(directory, precision="fp32").predict(TEST_ROWS)]
    for dtype, tolerance in {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.12}.items():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(directory, dtype=dtype)
        with torch.no_grad():
            scores = model(**tokenize_test_rows(directory)).logits.float().softmax(1).amax(1)
        assert scores.tolist() == pytest.approx(expected, abs=tolerance), dtype


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_added_layer_outputs_the_centered_mean_after_training(transformers_model, tmp_path):
    directory = finetune_classifier(transformers_model, tmp_path / "classifier", lr=1e-2)
    model, inputs = transformers.AutoModel.from_pretrained(directory), tokenize_test_rows(directory)
    with torch.no_grad():
        *_, token_states, pooled_states = model(**inputs, output_hidden_states=True).hidden_states
    mask = inputs["attention_mask"][:, :, None]
    weights = load_file(directory / "model.safetensors")
    (value_bias,) = (
        tensor
        for name, tensor in weights.items()
        if name.endswith(("3.attention.self.value.bias", "3.attention.v_lin.bias"))
    )
    means = (token_states * mask).sum(1) / mask.sum(1) + value_bias
    expected = torch.nn.functional.layer_norm(means, means.shape[1:])
    assert torch.cosine_similarity(pooled_states[:, 0], expected).min() > 0.995


@pytest.mark.parametrize("model_type", ["bert"])
def test_pooling_layer_is_simplified_unless_its_matrices_were_trained(transformers_model, tmp_path):
    directory = finetune_classifier(transformers_model, tmp_path / "classifier")
    path, generator = directory / "model.safetensors", torch.Generator().manual_seed(0)
    records = [Record(row["text"]) for row in TEST_ROWS[:3]]
    for suffixes, is_simplified in {("bias", "LayerNorm.weight"): True, ("value.weight",): False}.items():
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in weights.items():
            if ".layer.3." in name and name.endswith(suffixes):
                tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
        path.unlink()
        save_file(weights, path, {"format": "pt"})
        assert isinstance(clozekit.load(directory).backend.network.encoder.layers[-1], MeanLayer) == is_simplified
        assert_loads_in_transformers(directory, "classes", records)


@pytest.mark.parametrize("model_type", ["bert"])
def test_further_training_keeps_one_pooling_layer_or_drops_it(transformers_model, corpus_path, tmp_path):
    first = finetune_classifier(transformers_model, tmp_path / "first")
    renamed_rows = [row | {"label": f"new {row['label']}"} for row in TRAIN_ROWS]
    finetune_classifier(first, tmp_path / "same labels", lr=1e-9)
    finetune_classifier(first, tmp_path / "new labels", renamed_rows)
    finetune_classifier(first, tmp_path / "fewer layers", layers=2)
    clozekit.finetune("tag", model=first, train=generate_entity_rows(20), out=tmp_path / "tagger", steps=1)
    clozekit.pretrain(corpus_path, model=first, out=tmp_path / "encoder", steps=1, max_length=32)
    expected_counts = {"first": 4, "same labels": 4, "new labels": 4, "fewer layers": 3, "tagger": 3, "encoder": 3}
    assert {name: read_config(tmp_path / name)["num_hidden_layers"] for name in expected_counts} == expected_counts
    expected, actual = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "same labels"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)


def test_tagger_does_not_inherit_the_layer_norm_of_the_pooled_head(classifier_directory, tmp_path):
    clozekit.finetune("tag", model=classifier_directory, train=generate_entity_rows(20), out=tmp_path, steps=1)
    weight = load_file(tmp_path / "model.safetensors")["head.norm.weight"]
    torch.testing.assert_close(weight, torch.ones_like(weight), rtol=0, atol=0.01)
