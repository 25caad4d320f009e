"""Workarounds for the defaults and error behavior of third-party libraries."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import tokenizers
import torch

import clozekit
from clozekit import ClozekitError
from clozekit.evaluation.result_store import Trial
from clozekit.pipelines.sweep.halving import HalvingPruner
from clozekit.training.distributed import ProcessGroup


@pytest.mark.parametrize("command_name", ["export", "predict"])
def test_onnx_runtime_loads_with_telemetry_disabled(command_name, classifier_directory, exported_directory, tmp_path):
    (tmp_path / "onnxruntime.py").write_text("import os, sys\nsys.exit(f\"off: {os.getenv('ORT_DISABLE_TELEMETRY')}\")")
    arguments = {"export": [classifier_directory, "--out", "out"], "predict": [exported_directory, "--input", "pan"]}[
        command_name
    ]
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-m", "clozekit", command_name, *arguments]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.stderr == "off: 1\n"


def test_onnx_runtime_follows_hub_cache_symlinks_but_rejects_external_data_paths(exported_directory, tmp_path):
    repository = tmp_path / "models--someone--topics"
    blobs, snapshot = repository / "blobs", repository / "snapshots" / ("a" * 40)
    shared_blob = tmp_path / "blobs" / "ab" / ("ab" * 32)  # all repositories store large files here
    for directory in (blobs, snapshot / "onnx", shared_blob.parent):
        directory.mkdir(parents=True)
    for path in [*exported_directory.glob("*.json"), *exported_directory.glob("onnx/*")]:
        link = snapshot / path.relative_to(exported_directory)
        link.symlink_to(os.path.relpath(shutil.copy(path, blobs), link.parent))
    (blobs / "model.onnx_data").rename(shared_blob)
    (blobs / "model.onnx_data").symlink_to(f"../../blobs/ab/{shared_blob.name}")
    assert clozekit.load(snapshot).predict("el pan") == clozekit.load(exported_directory).predict("el pan")

    graph_path = shutil.copytree(exported_directory, tmp_path / "copy") / "onnx/unpadded.pb"
    shutil.copy(shared_blob, tmp_path / "copy/outside.data")
    graph_path.write_bytes(graph_path.read_bytes().replace(b"model.onnx_data", b"../outside.data"))
    with pytest.raises(ClozekitError, match="escapes"):
        clozekit.load(tmp_path / "copy")


def test_bpe_dropout_in_tokenizer_json_is_disabled(corpus_path, tmp_path):
    clozekit.tokenizer(corpus_path, out=tmp_path, algorithm="byte-bpe", vocab_size=400)
    (tmp_path / "clozekit.json").unlink()
    path, text = tmp_path / "tokenizer.json", corpus_path.read_text(encoding="utf-8")[:2000]
    expected = tokenizers.Tokenizer.from_file(str(path)).encode(text, add_special_tokens=False).ids
    tokenizer_json = json.loads(path.read_bytes())
    tokenizer_json["model"]["dropout"] = 0.5
    path.write_text(json.dumps(tokenizer_json))
    assert clozekit.load_tokenizer(tmp_path).encode_to_ids([text]) == [expected]


def test_trial_with_nan_value_does_not_break_pruning_of_next_trial():
    assert HalvingPruner([Trial(seed=0, value=math.nan, rungs={0: 0.5})]).should_stop(0, 0.4)


@pytest.mark.parametrize(
    ("operation", "call_collective"),
    [
        ("broadcast", lambda group: group.broadcast_tensor(torch.ones(1))),
        ("all_reduce", lambda group: group.all_reduce_tensor(torch.ones(1))),
        ("all_reduce", lambda group: group.all_reduce_sum([1])),
        ("all_gather_object", lambda group: group.all_gather(1)),
        ("broadcast_object_list", lambda group: group.broadcast_object(1)),
    ],
)
def test_every_collective_reports_peer_failure(operation, call_collective, monkeypatch):
    def raise_connection_error(*args, **kwargs):
        raise RuntimeError("Connection closed by peer")

    monkeypatch.setattr(torch.distributed, operation, raise_connection_error)
    with pytest.raises(ClozekitError, match=r"Another process .*closed by peer"):
        call_collective(ProcessGroup(world_size=2))


@pytest.mark.parametrize(("error_type", "expected_status"), [("clozekit.ClozekitError", 2), ("MemoryError", 1)])
def test_failure_under_torchrun_skips_blocking_teardown(error_type, expected_status):
    script = f"""
import atexit, clozekit.commands.check
from clozekit.cli.app import main
def raise_error(options):
    atexit.register(print, "teardown")
    raise {error_type}("simulated failure")
clozekit.commands.check.check = raise_error
main(["check", "classify", "--model", "m", "--train", "t"])
"""
    environment = os.environ | {"TORCHELASTIC_RUN_ID": "test-run"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout, "simulated failure" in process.stderr) == (expected_status, "", True)
