"""Exports give the same outputs in transformers.js, Optimum and the ONNX backend of sentence-transformers."""

import json
import os
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from support.result_assertions import assert_close
from support.samples import save_random_model
from support.snippets import HAS_TRANSFORMERS_JS, RUNTIMES_DIRECTORY
from support.standard_graph import SECOND_TEXTS, TEXTS

import clozekit


@pytest.fixture(scope="module")
def models_directory(exported_directory, tokenizer_directory, tmp_path_factory):
    """A directory with the exports `classifier`, which is in int8, `answerer` and `embedder`, and two originals."""
    directory = tmp_path_factory.mktemp("models")
    shutil.copytree(exported_directory, directory / "classifier")
    answerer = save_random_model(
        "bert", "answers", tokenizer_directory, directory / "qa", num_hidden_layers=1, num_labels=2
    )
    modules = [Transformer(str(answerer)), Pooling(32), Dense(32, 16), Normalize()]
    SentenceTransformer(modules=modules, truncate_dim=12).save(str(directory / "dense"), create_model_card=False)
    clozekit.export(answerer, out=directory / "answerer")
    clozekit.export(directory / "dense", out=directory / "embedder")
    return directory


@pytest.fixture
def models_url(models_directory):
    """Serve the exports over HTTP. As from the Hub, a client then gets only the files that it requests by name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=models_directory)) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def run_script(executable, script_name, **settings):
    stdin = json.dumps({"texts": TEXTS, "questions": SECOND_TEXTS, **settings})
    command, environment = [executable, RUNTIMES_DIRECTORY / script_name], os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    process = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    return json.loads(process.stdout)


def assert_outputs_match_originals(outputs, models_directory):
    assert_close(outputs["classes"], clozekit.load(models_directory / "classifier").predict(TEXTS))
    expected_embeddings = SentenceTransformer(str(models_directory / "dense"), device="cpu").encode(TEXTS)
    assert_close(outputs["embeddings"], expected_embeddings.tolist(), 1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(models_directory / "qa")
    reference = transformers.AutoModelForQuestionAnswering.from_pretrained(models_directory / "qa")
    for question, text, start_logits in zip(SECOND_TEXTS, TEXTS, outputs["start_logits"], strict=True):
        (expected,) = reference(**tokenizer(question, text, return_tensors="pt")).start_logits.tolist()
        assert_close(start_logits[: len(expected)], expected, 1e-4)


@pytest.mark.skipif(not HAS_TRANSFORMERS_JS, reason="`make test` installs it with npm")
def test_transformers_js(models_directory, models_url, tmp_path):
    outputs = run_script("node", "run_transformers.js", url=models_url, cacheDirectory=str(tmp_path))
    assert_outputs_match_originals(outputs, models_directory)
    encoder = SentenceTransformer(str(models_directory / "qa"), device="cpu")
    assert_close(outputs["pooled_embeddings"], encoder.encode(TEXTS).tolist(), 1e-4)


@pytest.mark.skipif("OPTIMUM_PYTHON" not in os.environ, reason="run `make test-optimum`")
def test_optimum_and_sentence_transformers(models_directory):
    outputs = run_script(os.environ["OPTIMUM_PYTHON"], "run_optimum.py", directory=str(models_directory))
    assert_outputs_match_originals(outputs, models_directory)
