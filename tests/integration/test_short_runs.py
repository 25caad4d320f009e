import json
from unittest.mock import Mock

import pytest
from support.samples import generate_classification_rows, save_random_model

import clozekit
from clozekit.evaluation.result_store import read_results
from clozekit.pipelines import classifier_head
from clozekit.training import defaults

ROWS = {"train": generate_classification_rows(48), "dev": generate_classification_rows(24, seed=1)}  # 60 default steps
BASE_LR = 1e-5


@pytest.fixture(autouse=True)
def use_low_base_learning_rate(monkeypatch):
    """That of the tests' tiny model is already the maximum."""
    for module in (defaults.__name__, "clozekit.pipelines.sweep.candidate"):
        monkeypatch.setattr(f"{module}.compute_finetuning_lr", lambda *_: BASE_LR)


def finetune_and_read_settings(model, directory, **options):
    clozekit.finetune("classify", model=model, out=directory, **ROWS, **options)
    settings = json.loads((directory / "clozekit.json").read_bytes())["settings"]
    return settings["lr"], settings["adam_beta1"], settings["disables_dropout"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"steps": 31}, (BASE_LR, 0.9, False)),
        ({"epochs": 5}, (2 * BASE_LR, 0.6, True)),
        ({"steps": 1}, (4 * BASE_LR, 0.6, True)),
        ({"steps": 1, "lr": 3e-6, "dropout": 0.1}, (3e-6, 0.6, False)),
    ],
)
def test_short_run_adapts_the_settings_that_are_not_passed(options, expected, pretrained_directory, tmp_path):
    assert finetune_and_read_settings(pretrained_directory, tmp_path, **options) == expected


def test_short_run_of_a_trained_classifier_keeps_the_defaults(classifier_directory, tmp_path):
    assert finetune_and_read_settings(classifier_directory, tmp_path, steps=1) == (BASE_LR, 0.9, False)


def test_short_run_trains_without_dropout_and_saves_the_models_probability(tokenizer_directory, tmp_path):
    base = save_random_model("bert", "words", tokenizer_directory, tmp_path / "base", hidden_dropout_prob=0.3)
    for name, dropout in {"default": None, "zero": 0}.items():
        finetune_and_read_settings(base, tmp_path / name, steps=2, dropout=dropout)
    assert (tmp_path / "default/model.safetensors").read_bytes() == (tmp_path / "zero/model.safetensors").read_bytes()
    assert json.loads((tmp_path / "default/config.json").read_bytes())["hidden_dropout_prob"] == 0.3


def test_sweep_centers_its_rates_on_that_of_a_short_run(pretrained_directory, tmp_path):
    clozekit.sweep("classify", model=pretrained_directory, out=tmp_path, epochs=5, seeds=1, baselines=False, **ROWS)
    assert [trial.used["lr"] for trial in read_results(tmp_path).entries[0].trials] == [4e-5, 2e-5, 1e-5]


@pytest.mark.parametrize(("steps", "expected_count"), [(1, 10), (4, 16), (50, 40)])
def test_head_is_fitted_on_no_more_rows_than_the_run_trains_on(
    steps, expected_count, pretrained_directory, tmp_path, monkeypatch
):
    fit_linear_head = Mock(wraps=classifier_head.fit_linear_head)
    monkeypatch.setattr(classifier_head, "fit_linear_head", fit_linear_head)
    monkeypatch.setattr(classifier_head, "_MAX_SAMPLE_SIZE", 40)
    finetune_and_read_settings(pretrained_directory, tmp_path, steps=steps, batch_size=4)
    assert len(fit_linear_head.call_args.args[0].targets) == expected_count
