"""Resolution of Hub names, using the real huggingface_hub client and a local mock server."""

import json
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, hf_api, hf_hub_download
from safetensors.numpy import save_file
from support.mock_hub import MockHub
from support.model_files import build_module_list, write_json_files
from support.samples import generate_classification_rows, save_random_model

import clozekit
from clozekit import ClozekitError
from clozekit.storage import download
from clozekit.storage.hub import resolve_model_path


@pytest.fixture
def mock_hub(classifier_directory, tmp_path, monkeypatch):
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        settings = {"ENDPOINT": server.endpoint, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": False}
        settings["HF_HUB_ETAG_TIMEOUT"] = 10
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in (settings | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.endpoint)
        server.repositories["org/topics"] = classifier_directory
        yield server
        server.shutdown()


@pytest.fixture
def retry_delays(monkeypatch):
    seconds = []
    monkeypatch.setattr(download, "time", SimpleNamespace(sleep=seconds.append))
    return seconds


@pytest.fixture
def embedder_directory(mock_hub, tokenizer_directory, tmp_path):
    """Return the directory of a sentence-transformers model with CLS pooling, which is served as org/embedder."""
    directory = mock_hub.repositories["org/embedder"] = save_random_model(
        "bert", "words", tokenizer_directory, tmp_path / "source"
    )
    modules = [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Pooling")]
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    return directory


def embed_text(model):
    return clozekit.load(model, embed=True).predict("el pan de hoy")


@pytest.mark.parametrize(
    ("name", "failure", "message"),
    [
        ("org/other", None, "org/other was not found on the Hugging Face Hub"),
        ("org/topics@v2", None, "org/topics has no revision 'v2'"),
        ("org/topics", ("/resolve/", 403, {"X-Error-Code": "GatedRepo"}), "is gated. Request access at .*/org/topics"),
        ("org/topics", ("/api/", 401, {"X-Error-Code": "GatedRepo"}), "is gated"),
        (
            "org/topics",
            ("/api/", 401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
            "Invalid cr",
        ),
        ("org/topics", ("/api/", 503, {}), "HTTP 503.*Try again later"),
        ("org/topics", ("/api/", 429, {"Retry-After": 3600}), r"rate limit was exceeded \(HTTP 429\)"),
    ],
)
def test_hub_error_message_states_cause(mock_hub, name, failure, message, retry_delays):
    mock_hub.get_failure = lambda path: failure[1:] if failure and failure[0] in path else None
    with pytest.raises(ClozekitError, match=message):
        resolve_model_path(name)
    assert retry_delays == []


@pytest.mark.parametrize(
    ("headers", "expected_delays"),
    [({"Retry-After": 7}, [7, 7]), ({"RateLimit": '"api";r=0;t=55'}, [55, 55]), ({}, [2, 4])],
)
def test_rate_limited_request_is_retried(mock_hub, headers, expected_delays, retry_delays):
    mock_hub.get_failure = lambda path: (429, headers) if len(retry_delays) < 2 else None
    assert clozekit.load("org/topics").predict("el pan")["label"] == "food"
    assert retry_delays == expected_delays


def test_very_large_timeout_does_not_overflow(mock_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert (resolve_model_path("org/topics") / "model.safetensors").is_file()


def test_retries_are_bounded_and_skipped_for_cached_model(mock_hub, classifier_directory, retry_delays):
    mock_hub.repositories["org/uncached"], cached_path = classifier_directory, resolve_model_path("org/topics")
    mock_hub.get_failure = lambda path: (429, {})
    assert (resolve_model_path("org/topics"), retry_delays) == (cached_path, [])
    with pytest.raises(ClozekitError, match="HTTP 429"):
        resolve_model_path("org/uncached")
    assert len(retry_delays) == 4


def test_model_loads_from_repository_subdirectory(
    mock_hub, classifier_directory, pretrained_directory, tmp_path, monkeypatch
):
    root = mock_hub.repositories["org/collection"] = tmp_path / "collection"
    shutil.copytree(classifier_directory, root / "tasks/topics")
    shutil.copytree(pretrained_directory, root / "base")
    expected = clozekit.load(classifier_directory).predict("el pan")
    assert clozekit.load("org/collection/tasks/topics@main").predict("el pan") == expected
    assert all(name.startswith("tasks/topics/") for name in mock_hub.downloaded_files)
    for name in ("org/collection", "org/collection/typo"):
        with pytest.raises(ClozekitError, match="Pass one of org/collection/base, org/collection/tasks/topics"):
            resolve_model_path(name)

    clozekit.finetune(
        "classify", model="org/collection/base", train=generate_classification_rows(30), out=tmp_path / "tuned", steps=1
    )
    assert 'base_model: "org/collection"\n' in (tmp_path / "tuned/README.md").read_text()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert clozekit.load("org/collection/tasks/topics").predict("el pan") == expected


def test_uploaded_export_downloads_only_the_graph_that_clozekit_runs(mock_hub, exported_directory):
    mock_hub.repositories["org/fast"] = exported_directory
    assert clozekit.load("org/fast").predict("el pan") == clozekit.load(exported_directory).predict("el pan")
    assert {path.name for path in resolve_model_path("org/fast").glob("onnx/*")} == {"unpadded.pb", "model.onnx_data"}


def test_uploaded_sweep_resolves_to_best_model(mock_hub, classifier_directory, tmp_path):
    root = mock_hub.repositories["org/sweep"] = tmp_path / "sweep"
    shutil.copytree(classifier_directory, root / "best")
    (root / "clozekit.json").write_text(json.dumps({"kind": "sweep"}))
    assert clozekit.load("org/sweep").predict("el pan") == clozekit.load(classifier_directory).predict("el pan")


@pytest.mark.parametrize("missing_file", ["1_Pooling/config.json", "modules.json", "tokenizer_config.json"])
def test_partially_cached_model_is_rejected_offline_and_completed_online(embedder_directory, missing_file, monkeypatch):
    expected = embed_text(embedder_directory)
    (resolve_model_path("org/embedder") / missing_file).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ClozekitError, match=r"nor fully cached.*offline mode"):
        embed_text("org/embedder")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert embed_text("org/embedder") == expected


@pytest.mark.parametrize(("repo_id", "message"), [("org/embedder", "no file listing"), ("org/topics", "lacks 'tok")])
def test_cache_of_single_file_downloads_is_not_assumed_complete(embedder_directory, repo_id, message, monkeypatch):
    for name in ["config.json", "model.safetensors", "tokenizer.json"] + ["clozekit.json"] * (repo_id == "org/topics"):
        hf_hub_download(repo_id, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ClozekitError, match=message):
        embed_text(repo_id)


def test_directory_without_pooling_module_is_rejected(embedder_directory):
    shutil.rmtree(embedder_directory / "1_Pooling")
    with pytest.raises(ClozekitError, match=r"1_Pooling/config\.json is missing"):
        embed_text(embedder_directory)


def test_dense_module_is_downloaded(embedder_directory):
    modules = build_module_list("Transformer", "Pooling", "Dense")
    dense_settings = {"in_features": 32, "out_features": 4, "bias": False}
    write_json_files(embedder_directory, {"modules.json": modules, "2_Dense/config.json": dense_settings})
    save_file({"linear.weight": np.eye(4, 32, dtype=np.float32)}, embedder_directory / "2_Dense/model.safetensors")
    assert len(embed_text("org/embedder")["embedding"]) == 4


def test_sentence_transformers_settings_are_downloaded(embedder_directory):
    settings = {
        "config_sentence_transformers.json": {"prompts": {"query": "de "}, "default_prompt_name": "query"},
        "sentence_bert_config.json": {"max_seq_length": 8},
    }
    write_json_files(embedder_directory, settings)
    spec = clozekit.load("org/embedder").task.spec
    assert (spec.prompt, spec.max_length) == ("de ", 8)


@pytest.mark.parametrize(("file_name", "message"), [("adapter_config.json", "LoRA"), ("model_head.pkl", "SetFit")])
def test_unsupported_component_on_the_hub_is_rejected(embedder_directory, file_name, message):
    write_json_files(embedder_directory, {file_name: {}})
    with pytest.raises(ClozekitError, match=message):
        clozekit.load("org/embedder")


def test_recipe_resolves_hub_names_before_its_first_step(mock_hub, corpus_path, tmp_path, monkeypatch):
    def run_recipe(name, **options):
        step = {"verb": "tokenizer", "corpus": str(corpus_path)}
        steps = {"first": step | {"vocab-size": 400}, "second": step | {"compare": [name]}}
        (tmp_path / "recipe.json").write_text(json.dumps({"steps": steps}))
        return clozekit.run(tmp_path / "recipe.json", out=tmp_path / "out", **options)

    run_recipe("org/topcs", dry_run=True)
    with pytest.raises(ClozekitError, match=r"step second: .*org/topcs"):
        run_recipe("org/topcs")
    assert not (tmp_path / "out").exists()
    resolve_model_path("org/topics", with_weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(run_recipe("org/topics")["steps"]) == ["first", "second"]
