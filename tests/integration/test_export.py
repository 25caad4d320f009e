import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import ModelCard
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS, filter_repo_objects
from safetensors.torch import load_file, save_file
from support.model_files import update_tensors
from support.result_assertions import assert_close
from support.samples import generate_classification_rows, generate_entity_rows, save_random_model, write_csv
from support.snippets import assert_snippets_match_clozekit
from support.standard_graph import assert_standard_graph_matches_transformers, run_standard_graph
from support.task_rows import TASK_VARIANTS

import clozekit
from clozekit import ClozekitError
from clozekit.modeling import int8
from clozekit.schemas.records import Record

TEXTS = [row["text"] for row in generate_classification_rows(40, 5)] + ["", "pan " * 300]


def test_exported_pretrained_model_matches_masks_pairs_and_loss(corpus_path, tokenizer_directory, tmp_path):
    model, out = tmp_path / "model", tmp_path / "out"
    size_options = {"layers": 2, "width": 64, "max_length": 48}
    clozekit.pretrain(
        corpus_path, out=model, tokenizer=tokenizer_directory, next_sentence=True, steps=8, **size_options
    )
    assert clozekit.export(model, out=out, dev=corpus_path, limit=30)["checked_on"] == "30 dev rows"
    rows = ["el [MASK] de [MASK]", ("el pan.", "el gol."), "[MASK]"]
    assert_close(clozekit.load(out).predict(rows), clozekit.load(model, precision="fp32").predict(rows))
    assert_close(clozekit.evaluate(out, corpus_path), clozekit.evaluate(model, corpus_path, precision="fp32"), 0.05)
    assert_standard_graph_matches_transformers(out, model, "words")


@pytest.mark.parametrize(
    ("model_type", "embed"),
    [("roberta", False), ("modernbert", False), ("distilbert", True), ("albert", False), ("mpnet", True)],
)
def test_export_of_a_transformers_model(model_type, embed, tokenizer_directory, tmp_path):
    model = save_random_model(model_type, "classes", tokenizer_directory, tmp_path / "model")
    int8_options = {"int8": True, "min_agreement": 0.9} if model_type == "albert" else {}  # random logits have ties
    clozekit.export(model, out=tmp_path / "out", embed=embed, **int8_options)
    expected = clozekit.load(model, precision="fp32", embed=embed).predict(TEXTS)
    actual = clozekit.load(tmp_path / "out").predict(TEXTS)
    if model_type == "albert":
        assert_close([row["score"] for row in actual], [row["score"] for row in expected], 0.05)
    else:
        assert_close(actual, expected)
    tolerance = 0.1 if model_type == "albert" else 1e-4
    assert_standard_graph_matches_transformers(tmp_path / "out", model, "embedding" if embed else "classes", tolerance)


def test_int8_is_accurate_with_outlier_channels(tokenizer_directory, tmp_path):
    """As in XLM-R, LayerNorm outputs two outlier channels, for which the following weights are small."""
    source = save_random_model("bert", "classes", tokenizer_directory, tmp_path / "source")
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    tensors["bert.embeddings.LayerNorm.bias"][:2] = torch.tensor([200.0, -200.0])
    tensors["bert.encoder.layer.0.attention.output.dense.bias"][:2] = torch.tensor([-200.0, 200.0])
    for name in ("query", "key", "value"):
        tensors[f"bert.encoder.layer.0.attention.self.{name}.weight"][:, :2] = 0
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    result = clozekit.export(
        source, out=tmp_path / "out", int8=True, dev=generate_classification_rows(30), min_agreement=0
    )
    assert result["output_error"] < 0.03


def test_built_in_rows_that_exceed_max_length_are_skipped(pretrained_directory, tmp_path):
    command = [
        sys.executable,
        "-m",
        "clozekit",
        "export",
        pretrained_directory,
        "--out",
        tmp_path,
        "--max-length=24",
        "--int8",
    ]
    stderr = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert stderr == "Running the original model on 300 rows.\nExporting.\n"  # triton could add a leak report


def test_int8_without_dev_rejects_a_classifier_whose_logits_barely_vary(tokenizer_directory, tmp_path):
    """Every generated row keeps its label, but rows near a decision boundary would not."""
    source = save_random_model(
        "bert", "classes", tokenizer_directory, tmp_path / "source", num_labels=2, num_hidden_layers=1
    )
    names = [f"bert.embeddings.{kind}_embeddings.weight" for kind in ("word", "position")]
    update_tensors(source, lambda tensors: tensors.update({name: 0.02 * tensors[name] for name in names}))
    with pytest.raises(ClozekitError, match=r"as few as [5-7]\d\.\d% of its predictions .* Pass --dev"):
        clozekit.export(source, out=tmp_path / "out", int8=True)
    assert not (tmp_path / "out").exists()


def test_int8_keeps_the_labels_and_is_independent_of_the_batch(exported_directory, classifier_directory):
    model = clozekit.load(exported_directory)
    batch_predictions = model.predict(TEXTS)
    assert [row["label"] for row in batch_predictions] == [
        row["label"] for row in clozekit.load(classifier_directory).predict(TEXTS)
    ]
    assert_close(batch_predictions, [model.predict(text) for text in TEXTS], 2e-3)


def test_int8_weights_cannot_overflow_without_vnni(exported_directory):
    graph = onnx.load(exported_directory / "onnx/model.onnx").graph
    initializers = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = [initializers[node.input[1]] for node in graph.node if node.op_type == "MatMulIntegerToFloat"]
    assert len(weights) == 2 * 6
    for weight in weights:
        pair_sums = weight[::2].astype(int) + weight[1::2]  # the first axis has the input channels
        assert 255 * np.abs(pair_sums).max() < 2**15
        assert np.abs(weight).max() > 64


def test_both_graphs_share_one_weights_file(exported_directory):
    sizes = {path.name: path.stat().st_size for path in (exported_directory / "onnx").iterdir()}
    assert sizes.keys() == {"model.onnx", "unpadded.pb", "model.onnx_data"}
    assert sizes["model.onnx"] < sizes["unpadded.pb"] + 10_000 < sizes["model.onnx_data"]


def test_probe_mismatch_or_missing_weights_fail_loading(exported_directory, tmp_path):
    directory = shutil.copytree(exported_directory, tmp_path / "copy")
    manifest = json.loads((directory / "clozekit.json").read_text())
    manifest["export"]["probe"] = [value + 1 for value in manifest["export"]["probe"]]
    (directory / "clozekit.json").write_text(json.dumps(manifest))
    with pytest.raises(ClozekitError, match="different logits on this machine"):
        clozekit.load(directory)
    (directory / "onnx/model.onnx_data").unlink()
    with pytest.raises(ClozekitError, match="cannot be opened"):
        clozekit.load(directory)


def test_export_with_low_agreement_is_rejected(classifier_directory, tmp_path, monkeypatch):
    quantize_rows = int8._quantize_rows
    monkeypatch.setattr(int8, quantize_rows.__name__, lambda *tensors: quantize_rows(*(x.roll(1, 0) for x in tensors)))
    with pytest.raises(ClozekitError, match=r"failed verification: on 300 generated rows, .* omit --int8"):
        clozekit.export(classifier_directory, out=tmp_path / "out", int8=True)
    assert not (tmp_path / "out").exists()


def test_export_includes_its_linker_and_runs_without_torch(pretrained_directory, get_finetuned_directory, tmp_path):
    model, out, rows = tmp_path / "model", tmp_path / "out", generate_classification_rows(40)
    tagger = shutil.copytree(get_finetuned_directory("tag"), tmp_path / "tagger")
    clozekit.finetune("classify", model=pretrained_directory, entities=tagger, train=rows, out=model, epochs=2)
    clozekit.export(model, out=out)
    original = clozekit.load(model, precision="fp32")
    expected = original.predict(TEXTS[:9])
    (example,) = original.task.encode_records([Record("el pan de hoy, el gol")])[0].examples
    ids, entity_tags = example.tokens["ids"][None], example.tokens["entities"][None]
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    assert entity_tags.any()
    logits = run_standard_graph(out, inputs | {"entity_tag_ids": entity_tags})["logits"]
    assert_close(logits.tolist(), original.backend.compute_logits(example)["classes"].tolist(), 1e-5)
    with pytest.raises(ValueError, match="entity_tag_ids"):
        run_standard_graph(out, inputs)
    assert not (out / "config.json").exists()
    shutil.rmtree(model)
    shutil.rmtree(tagger)
    csv_path = write_csv(tmp_path / "rows.csv", rows)
    script = f"""
import json, sys
sys.modules.update(dict.fromkeys(["torch", "safetensors", "matplotlib", "scipy", "sklearn", "optuna", "onnx"]))
import clozekit
from clozekit.commands.serve import build_model_app
from clozekit.schemas.options import ServeOptions
model = clozekit.load({str(out)!r})
build_model_app(model, ServeOptions(model="-"))
assert clozekit.evaluate({str(out)!r}, {str(csv_path)!r})["rows"] == 40
print(json.dumps(model.predict({TEXTS[:9]!r})))
try:
    clozekit.load({str(pretrained_directory)!r})
except clozekit.ClozekitError as error:
    assert "a serving install omits" in str(error)
else:
    sys.exit(1)
"""
    process = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True)
    assert_close(json.loads(process.stdout), expected)


def test_unsupported_operations_on_an_export_are_rejected(exported_directory, tmp_path, train_csv):
    for message, operation in {
        "already exported": lambda: clozekit.export(exported_directory, out=tmp_path / "out"),
        "supports only inference": lambda: clozekit.finetune(
            "classify", model=exported_directory, train=train_csv, out=tmp_path / "out"
        ),
        "export the model with --embed": lambda: clozekit.load(exported_directory, embed=True),
        "runs on a CPU": lambda: clozekit.load(exported_directory, device="cuda"),
        "is too long": lambda: clozekit.load(exported_directory, max_length=5000),
    }.items():
        with pytest.raises(ClozekitError, match=message):
            operation()


def test_uploaded_files_contain_no_user_data(pretrained_directory, exported_directory, tmp_path):
    secret = "Zyxwvuts"
    rows = [row | {"text": f"{row['text']} {secret}"} for row in generate_entity_rows(30)]
    path = tmp_path / f"{secret}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    clozekit.finetune("tag", model=pretrained_directory, train=path, out=tmp_path / "finetuned", epochs=1, save_every=1)
    clozekit.sweep("tag", model=pretrained_directory, train=path, out=tmp_path / "sweep", epochs=1, lr=1e-3, seeds=1)
    for directory in (pretrained_directory, exported_directory, tmp_path / "finetuned", tmp_path / "sweep"):
        all_paths = [path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file()]
        uploaded_paths = list(filter_repo_objects(all_paths, ignore_patterns=DEFAULT_IGNORE_PATTERNS))
        assert any(name.endswith("README.md") for name in uploaded_paths)
        assert not any(name.endswith((".gz", ".bin")) or "checkpoint" in name for name in uploaded_paths)
        for name in uploaded_paths:
            contents = (directory / name).read_bytes()
            assert not any(
                text.encode() in contents for text in (secret, str(tmp_path.parent), "site-packages", "/src/")
            ), name


@pytest.mark.parametrize("variant", [*TASK_VARIANTS, "pretrained", "exported"])
def test_model_card_has_settings_metrics_and_a_runnable_example(
    get_finetuned_directory, pretrained_directory, exported_directory, variant
):
    directory = (
        get_finetuned_directory(variant)
        if variant in TASK_VARIANTS
        else {"pretrained": pretrained_directory, "exported": exported_directory}[variant]
    )
    card = ModelCard.load(directory / "README.md")
    manifest = json.loads((directory / "clozekit.json").read_text())
    assert card.data.pipeline_tag
    assert f"| learning rate | {manifest['settings']['lr']:.4g} |" in card.text
    assert ("| training tokens |" if variant == "pretrained" else "| train rows |") in card.text
    assert all(f"| {name} | {value:.4g} |" in card.text for name, value in manifest["result"]["dev"]["metrics"].items())
    assert_snippets_match_clozekit(directory)


def test_built_in_rows_cause_no_data_warning(pretrained_directory, tmp_path, caplog):
    text, subject, target = "Ana vive en Lima", {"text": "Ana", "type": "PER"}, {"text": "Lima", "type": "LOC"}
    rows = [
        {"text": f"{text} {index}", "subject": subject, "object": target, "label": "ab"[index % 2]}
        for index in range(20)
    ]
    clozekit.finetune("relation", model=pretrained_directory, train=rows, out=tmp_path / "model", steps=1)
    clozekit.export(tmp_path / "model", out=tmp_path / "out")
    assert "have no types" not in caplog.text
    clozekit.load(tmp_path / "out").predict({"text": text, "subject": "Ana", "object": "Lima"})
    assert "have no types" in caplog.text


def test_int8_export_is_verified_on_the_evaluated_rows(classifier_directory, tmp_path):
    data = {"train": generate_classification_rows(20, 1), "dev": generate_classification_rows(60, 2)}
    clozekit.finetune("classify", model=classifier_directory, out=tmp_path / "model", steps=1, **data)
    result = clozekit.export(tmp_path / "model", out=tmp_path / "out", int8=True)
    assert result["checked_on"] == "60 dev rows of its fine-tuning run"
