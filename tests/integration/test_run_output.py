"""The output directory of real commands: reruns, kills and full disks."""

import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.file_snapshots import snapshot_files

import clozekit
from clozekit import ClozekitError


def test_identical_run_is_skipped_and_different_run_requires_overwrite(pretrained_directory, train_csv, tmp_path):
    output_directory = tmp_path / "out"
    options = {"model": pretrained_directory, "train": train_csv, "out": output_directory, "steps": 2}
    result, initial_snapshot = clozekit.finetune("classify", **options), snapshot_files(output_directory)
    assert set(initial_snapshot) - {"README.md", ".gitignore", "clozekit-results.json.gz"} == {
        "clozekit.json",
        "config.json",
        "curves.png",
        "events.jsonl",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert str(tmp_path.parent).encode() not in b"".join(content for content, _ in initial_snapshot.values())

    copied_csv = Path(shutil.copy(train_csv, tmp_path))
    assert (
        clozekit.finetune("classify", **options | {"train": copied_csv, "precision": "fp32", "quiet": True}) == result
    )
    copied_csv.write_text(copied_csv.read_text(encoding="utf-8") + "pan,food\n", encoding="utf-8")
    for overrides in ({"train": copied_csv}, {"seed": 1}, {"lr": 0.1}):
        with pytest.raises(ClozekitError, match="--overwrite"):
            clozekit.finetune("classify", **options | overrides)
    assert snapshot_files(output_directory) == initial_snapshot

    clozekit.finetune("classify", **options | {"seed": 1, "overwrite": True})
    assert snapshot_files(output_directory)["model.safetensors"][0] != initial_snapshot["model.safetensors"][0]


def test_output_directory_cannot_be_the_input_model(pretrained_directory, train_csv):
    with pytest.raises(ClozekitError, match="contains an input of this run"):
        clozekit.finetune(
            "classify", model=pretrained_directory, train=train_csv, out=pretrained_directory, overwrite=True
        )


def test_killed_commands_complete_when_rerun():
    script = Path(__file__).parents[2] / "faults/kills.py"
    process = subprocess.run([sys.executable, script, "prepare=3", "finetune=2"], capture_output=True, text=True)
    assert process.stdout.endswith("0 of 5 failed.\n"), process.stdout + process.stderr


@pytest.mark.parametrize("model_type", ["bert", "electra"])
def test_full_disk_is_reported_and_preserves_previous_result(
    transformers_model, classifier_directory, train_csv, tmp_path
):
    output_directory = shutil.copytree(classifier_directory, tmp_path / "out")
    initial_snapshot, limits = snapshot_files(output_directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # only the weights are larger
    try:
        with pytest.raises(ClozekitError, match=r"stage.* could not be written.*Free some disk space"):
            clozekit.finetune(
                "classify", model=transformers_model, train=train_csv, out=output_directory, steps=1, overwrite=True
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot_files(output_directory) == initial_snapshot


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_on_stdout_is_reported():
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(
            [sys.executable, "-m", "clozekit", "--version"], stdout=full_device, stderr=subprocess.PIPE
        )
    assert (process.returncode, process.stderr.count(b"\n"), b"No space left" in process.stderr) == (2, 1, True)


def test_newer_manifest_format_is_rejected(classifier_directory, tmp_path):
    path = shutil.copytree(classifier_directory, tmp_path / "copy") / "clozekit.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(ClozekitError, match="Upgrade clozekit"):
        clozekit.load(path.parent)
