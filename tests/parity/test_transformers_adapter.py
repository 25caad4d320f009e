"""Architectures that run in `TransformersAdapter`."""

import sys

import pytest
import torch
from support.model_files import update_json_file
from support.parity import assert_loads_in_transformers
from support.samples import generate_classification_rows, save_random_model

import clozekit
from clozekit import ClozekitError
from clozekit.schemas.records import Record

ADAPTER_MODEL_TYPES = ["albert", "deberta", "deberta-v2", "mpnet"]


@pytest.fixture(params=ADAPTER_MODEL_TYPES)
def source_directory(request, tokenizer_directory, tmp_path):
    changes = {"pad_token_id": 1} if request.param == "mpnet" else {}
    return save_random_model(request.param, "words", tokenizer_directory, tmp_path / "source", **changes)


def test_masked_lm_logits_match_transformers(source_directory):
    assert_loads_in_transformers(
        source_directory, "words", [Record("el [MASK] de hoy"), Record("[MASK] pan pan pan [MASK]")]
    )


def test_finetuning_converges_and_transfers_class_weights_by_label(source_directory, train_csv, tmp_path):
    result = clozekit.finetune(
        "classify", model=source_directory, train=train_csv, out=tmp_path / "a", steps=100, lr=3e-3, dropout=0
    )
    assert result["dev"]["metrics"]["accuracy"] > 0.9
    assert_loads_in_transformers(
        tmp_path / "a", "classes", [Record("el pan"), Record("gol", "de 한국"), Record("pan " * 30)]
    )

    rows = [row for row in generate_classification_rows(60) if row["label"] != "food"]
    clozekit.finetune(
        "classify", model=tmp_path / "a", train=rows, out=tmp_path / "b", steps=1, lr=1e-12, dev_fraction=0
    )
    networks = [clozekit.load(tmp_path / name, precision="fp32").backend.network for name in "ab"]
    source_weight, weight = (network.get_output_projection("classes")["weight"] for network in networks)
    assert torch.allclose(weight, source_weight[1:])


def test_missing_dependency_and_remote_code_are_reported(tokenizer_directory, tmp_path, monkeypatch):
    model_directory = save_random_model("albert", "words", tokenizer_directory, tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ClozekitError, match="pip install transformers"):
        clozekit.load(model_directory)
    monkeypatch.undo()
    update_json_file(model_directory / "config.json", auto_map={"AutoModel": "custom.Model"})
    with pytest.raises(ClozekitError, match="never runs"):
        clozekit.load(model_directory)
