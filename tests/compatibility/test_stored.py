"""Directories written by older versions still work, and newer formats are rejected. See stored/make.py."""

import gzip
import json
import shutil
import zlib
from functools import reduce
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from compatibility.stored.make import ELECTRA_COMMANDS
from safetensors.torch import load_file

import clozekit
from clozekit import ClozekitError
from clozekit.batching.masking import MaskingConfig
from clozekit.commands import pretrain
from clozekit.schemas.manifest import read_manifest
from clozekit.training import defaults
from clozekit.training.optimizer import Optimizer

FORMAT_DIRECTORIES = sorted(path.parent for path in (Path(__file__).parent / "stored").glob("*/known.json"))
FP32 = {"precision": "fp32", "device": "cpu"}


@pytest.fixture(autouse=True, params=FORMAT_DIRECTORIES, ids=lambda path: path.name)
def expected_outputs(request, tmp_path, monkeypatch):
    """Change to a copy of one stored format directory, and return the outputs that were recorded with it."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("known.json").read_bytes())


@pytest.fixture
def optimizer_step():
    """Yield a mock that records calls to `Optimizer.step`."""
    with patch.object(Optimizer, "step", autospec=True, side_effect=Optimizer.step) as step:
        yield step


@pytest.fixture
def expected_predictions():
    """Decompress the models of parts.toml, and return their recorded predictions."""
    for path in list(Path().rglob("*.packed")):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
    return json.loads(Path("parts.json").read_bytes())


def approx_rows(rows):
    return [pytest.approx(row, abs=1e-4) for row in rows]


def assert_predictions_match(model, predictions_by_text):
    assert model.predict(list(predictions_by_text)) == approx_rows(predictions_by_text.values())


def run_recipe_until(step):
    return clozekit.run("recipe.toml", out="run", profile=f"until-{step}")["steps"][step]


def resume_step(step):
    shutil.rmtree(f"run/{step}")
    shutil.copytree(f"stopped/{step}", f"run/{step}")
    return run_recipe_until(step)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != "lock"}


@pytest.mark.parametrize("directory", ["tokenizer", "corpus", "model", "sweep", "export"])
def test_stored_tokenizer_reproduces_ids(directory, expected_outputs):
    rows = clozekit.load_tokenizer(f"run/{directory}").encode(list(expected_outputs["classes"]))
    assert [row.ids.tolist() for row in rows] == expected_outputs["ids"]


def test_stored_model_reproduces_mask_candidates(expected_outputs):
    prediction = clozekit.load("run/model", **FP32).predict("el pan hoy [MASK]")
    assert prediction["candidates"] == approx_rows(expected_outputs["candidates"])


@pytest.mark.parametrize(("directory", "device_options"), [("run/sweep", FP32), ("run/export", {})])
def test_stored_classifier_reproduces_predictions(directory, device_options, expected_outputs):
    assert_predictions_match(clozekit.load(directory, **device_options), expected_outputs["classes"])


def test_finished_recipe_is_not_rerun(expected_outputs, caplog):
    initial_files = read_all_files()
    assert clozekit.run("recipe.toml", out="run")["steps"] == expected_outputs["steps"]
    assert caplog.text.count("nothing to do") == len(expected_outputs["steps"])
    assert read_all_files() == initial_files


@pytest.mark.parametrize("name", ["linked", "nouns"])
def test_stored_classifier_with_linker_reproduces_predictions(name, expected_predictions):
    assert_predictions_match(clozekit.load(f"parts/{name}", **FP32), expected_predictions[name])


@pytest.mark.parametrize(("name", "device_options", "tolerance"), [("tagger", FP32, 1e-4), ("int8", {}, 1e-2)])
def test_stored_character_head_reproduces_entity_spans(name, device_options, tolerance, expected_predictions):
    model = clozekit.load(f"parts/{name}", **device_options)
    for text, prediction in expected_predictions[name].items():
        assert model.predict(text)["entities"] == [
            pytest.approx(entity, abs=tolerance) for entity in prediction["entities"]
        ]


def test_finished_models_with_auxiliary_files_are_not_retrained(expected_predictions, caplog):
    clozekit.run("parts.toml", out="parts")
    assert caplog.text.count("nothing to do") == len(expected_predictions)


def test_pretraining_on_stored_corpus_reproduces_loss(expected_outputs, monkeypatch):
    monkeypatch.setattr(pretrain, "_initialize_from_corpus", lambda *_: None)  # as in the stored run
    shutil.rmtree("run/model")
    # SOAP amplifies rounding differences between CPUs. The loss of an untrained model is 0.7 higher.
    expected_loss = expected_outputs["steps"]["model"]["dev"]["metrics"]["loss"]
    assert run_recipe_until("model")["dev"]["metrics"]["loss"] == pytest.approx(expected_loss, abs=0.1)


def test_stored_checkpoint_resumes(expected_outputs, optimizer_step):
    expected_loss = expected_outputs["steps"]["model"]["dev"]["metrics"]["loss"]
    assert resume_step("model")["dev"]["metrics"]["loss"] == pytest.approx(expected_loss, abs=0.02)
    assert optimizer_step.call_count == 20 - 11


def test_pretraining_checkpoint_keeps_settings_when_defaults_change(
    expected_outputs, optimizer_step, monkeypatch, caplog
):
    monkeypatch.setitem(defaults._PRETRAINING_SCHEDULES, "soap", (1e-6, 0.5, 0.1))
    monkeypatch.setattr(pretrain, "build_masking_config", lambda *_: MaskingConfig(first_rate=0.9, last_rate=0.9))
    expected_settings = read_manifest(Path("run/model")).settings
    expected_loss = expected_outputs["steps"]["model"]["dev"]["metrics"]["loss"]
    assert resume_step("model")["dev"]["metrics"]["loss"] == pytest.approx(expected_loss, abs=0.02)
    assert read_manifest(Path("run/model")).settings == expected_settings | {
        "adam_beta1": 0.9,
        "disables_dropout": False,
        "negative_count": None,
    }
    assert "lr 0.003 (now 1.5e-06)" in caplog.text
    assert "first_rate 0.4 (now 0.9)" in caplog.text


def assert_resumed_weights_match(command):
    """Compare all weights, but ignore the scale of a classifier's logits, which calibration sets."""
    actual, expected = (load_file(f"electra/{state}-{command}/model.safetensors") for state in ("stopped", "finished"))
    for name in [name for name in expected if name.startswith("classifier.out_proj")]:
        actual[name] *= expected[name].norm() / actual[name].norm()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_finetuning_checkpoint_keeps_settings_when_defaults_change(monkeypatch, caplog):
    monkeypatch.setattr(defaults, "_HEAD_LR_MULTIPLIER", 1.0)
    ELECTRA_COMMANDS["finetune"]("electra/stopped-finetune")
    assert_resumed_weights_match("finetune")
    assert "head_boost 10.0 (now 1.0)" in caplog.text


@pytest.mark.parametrize("section", ["", "tokenizer", "tokenizer.rules", "linker", "export"])
def test_unknown_manifest_key_is_rejected(section, expected_predictions):
    path = Path("parts/int8/clozekit.json")
    manifest = json.loads(path.read_bytes())
    reduce(dict.get, filter(None, section.split(".")), manifest)["temperature"] = 2
    path.write_text(json.dumps(manifest))
    with pytest.raises(ClozekitError, match=f"has the key '{f'{section}.temperature'.strip('.')}'"):
        clozekit.load(path.parent)


@pytest.mark.parametrize(("old_name", "new_name"), [(b"positions", b"locations"), (b"classes.rows", b"classes.idxs")])
def test_unknown_graph_input_is_rejected(old_name, new_name):
    graph_path = Path("run/export/model.onnx")
    graph_path.write_bytes(graph_path.read_bytes().replace(old_name, new_name))
    with pytest.raises(ClozekitError, match=f"has the input '{new_name.decode()}'"):
        clozekit.load(graph_path.parent)


def test_stored_sweep_resumes_in_second_trial(expected_outputs, optimizer_step):
    result = resume_step("sweep")
    assert optimizer_step.call_count == 32 - 10
    expected_ties, actual_ties = (
        [(name, model["tied_with_best"]) for name, model in leaderboard["models"].items() if "probe" not in name]
        for leaderboard in (expected_outputs["steps"]["sweep"], result)
    )
    assert (result["trials"], actual_ties) == (2, expected_ties)
    assert_predictions_match(clozekit.load("run/sweep", **FP32), expected_outputs["classes"])


def test_compare_reproduces_stored_sweep_scores(expected_outputs):
    (leaderboard,) = clozekit.compare("run/sweep", out="report.html")["tasks"].values()
    for name, expected in expected_outputs["steps"]["sweep"]["models"].items():
        assert leaderboard["models"][name]["scores"] == pytest.approx(expected["scores"])
        assert name in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize("command", ELECTRA_COMMANDS)
def test_resumed_electra_run_reproduces_stored_weights(command, optimizer_step):
    ELECTRA_COMMANDS[command](f"electra/stopped-{command}")
    assert optimizer_step.call_count == 12 - 6
    assert_resumed_weights_match(command)
    assert not clozekit.load(f"electra/finished-{command}").backend.network.config.uses_adapter


def set_future_format_version(path):
    decompress, compress = (gzip.decompress, gzip.compress) if path.suffix == ".gz" else (bytes, bytes)
    path.write_bytes(compress(json.dumps(json.loads(decompress(path.read_bytes())) | {"format_version": 99}).encode()))
    if (checksums_path := path.with_name("checksums.json")).exists():
        checksums = json.loads(checksums_path.read_bytes()) | {path.name: zlib.crc32(path.read_bytes())}
        checksums_path.write_text(json.dumps(checksums))


LOADERS_BY_VERSIONED_FILE = {
    "run/tokenizer/clozekit.json": lambda: clozekit.load_tokenizer("run/tokenizer"),
    "run/corpus/clozekit.json": lambda: clozekit.pretrain("run/corpus", out="new", size="tiny", steps=1),
    "run/model/clozekit.json": lambda: clozekit.finetune("classify", model="run/model", train="rows.csv", out="new"),
    "run/sweep/clozekit.json": lambda: clozekit.load("run/sweep"),
    "run/sweep/**/clozekit-results.json.gz": lambda: clozekit.compare("run/sweep", out="report.html"),
    "run/export/clozekit.json": lambda: clozekit.load("run/export"),
    "run/.steps/score.json": lambda: clozekit.run("recipe.toml", out="run"),
    "stopped/model/**/state.json": lambda: resume_step("model"),
    "stopped/sweep/**/run.json": lambda: resume_step("sweep"),
}


@pytest.mark.parametrize("pattern", LOADERS_BY_VERSIONED_FILE)
def test_newer_format_is_rejected(pattern):
    (path,) = Path().glob(pattern)
    set_future_format_version(path)
    with pytest.raises(ClozekitError, match=r"is from a newer clozekit.* Upgrade clozekit"):
        LOADERS_BY_VERSIONED_FILE[pattern]()
