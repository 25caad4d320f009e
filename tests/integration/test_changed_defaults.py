"""Resuming a run or a sweep after a default has changed."""

import pytest
from support.interruption import interrupt_at_step
from support.samples import generate_classification_rows

import clozekit
from clozekit import ClozekitError
from clozekit.evaluation.result_store import read_results
from clozekit.schemas.manifest import read_manifest
from clozekit.tasks.classify import ClassificationTask

DATA = {"train": generate_classification_rows(48), "dev": generate_classification_rows(24, seed=1)}


def change_task_defaults(monkeypatch, **changes):
    monkeypatch.setattr(ClassificationTask, "defaults", ClassificationTask.defaults._replace(**changes))


def has_resumed(output_directory):
    return '"resumed"' in (output_directory / "events.jsonl").read_text()


@pytest.mark.parametrize("overwrite", [False, True])
def test_finetune_detects_a_changed_max_length(pretrained_directory, tmp_path, monkeypatch, overwrite):
    def run(**options):
        clozekit.finetune("classify", model=pretrained_directory, out=tmp_path, steps=4, **DATA, **options)

    interrupt_at_step(2, run)
    change_task_defaults(monkeypatch, max_length=24)
    with pytest.raises(ClozekitError, match=r"max_length 48 \(now 24\).*--overwrite"):
        run()
    if not overwrite:
        monkeypatch.undo()
    run(overwrite=overwrite)
    assert (read_manifest(tmp_path).max_length, has_resumed(tmp_path)) == ((24, False) if overwrite else (48, True))


def test_pretrain_detects_a_changed_max_length(corpus_path, tokenizer_directory, tmp_path, monkeypatch):
    def run(**options):
        clozekit.pretrain(
            corpus_path, tokenizer=tokenizer_directory, out=tmp_path, layers=1, width=32, steps=4, **options
        )

    interrupt_at_step(2, run)
    monkeypatch.setattr("clozekit.commands.pretrain._get_default_max_length", lambda *_: 32)
    with pytest.raises(ClozekitError, match=r"max_length 128 \(now 32\).*--overwrite"):
        run()
    run(overwrite=True)
    assert (read_manifest(tmp_path).max_length, has_resumed(tmp_path)) == (32, False)


@pytest.mark.parametrize(
    ("vary", "interrupted_step", "has_settings_files"),
    [(None, 6, True), ("dropout=0,0.1", 6, True), ("dropout=0,0.1", 2, True), ("dropout=0,0.1", 6, False)],
    ids=["grid-axis", "after-first-trial", "during-first-trial", "released-format"],
)
def test_sweep_detects_a_changed_learning_rate(
    pretrained_directory, tmp_path, monkeypatch, vary, interrupted_step, has_settings_files
):
    def run(**options):
        clozekit.sweep(
            "classify",
            model=pretrained_directory,
            out=tmp_path,
            steps=4,
            seeds=1,
            baselines=False,
            vary=vary,
            **DATA,
            **options,
        )

    interrupt_at_step(interrupted_step, run)
    if not has_settings_files:
        for path in list(tmp_path.rglob("resolved_settings.json")):
            path.unlink()
    change_task_defaults(monkeypatch, learning_rate=1e-7)
    with pytest.raises(ClozekitError, match=r"different defaults: .*lr.*--overwrite"):
        run()
    run(overwrite=True)
    assert max(trial.used["lr"] for trial in read_results(tmp_path).entries[0].trials) < 1e-4
