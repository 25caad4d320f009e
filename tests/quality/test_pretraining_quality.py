"""Validation loss of a tiny Korean model, and its test scores after fine-tuning. See conftest.py for the method."""

import pytest

import clozekit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pretraining_result(data_directory, tmp_path_factory):
    return clozekit.pretrain(
        data_directory / "ko/raw-boddari",
        out=tmp_path_factory.mktemp("korean"),
        limit=400,
        dev_fraction=0.1,
        vocab_size=4000,
        size="tiny",
        steps=200,
        device="cpu",
        precision="fp32",
    )


def test_pretraining_validation_loss(pretraining_result):
    assert pretraining_result["dev"]["metrics"]["loss"] < 5.6  # 5.13 to 5.43; lr/10 6.81; untrained 8.31
    assert pretraining_result["flags"] == []


def test_korean_sentiment_accuracy(pretraining_result, finetune_and_evaluate):
    files, model = ("ko/nsmc/train.tsv.gz", "ko/nsmc/dev.tsv"), pretraining_result["out"]
    metrics = finetune_and_evaluate("classify", *files, test_row_count=1000, model=model, epochs=1, limit=4000)
    assert metrics["accuracy"] > 0.70  # 0.722 to 0.746; lr/10 0.624; untrained 0.512


def test_korean_relation_f1(pretraining_result, finetune_and_evaluate):
    files, model = ("ko/klue-re/split/train.csv.gz", "ko/klue-re/split/dev.csv"), pretraining_result["out"]
    metrics = finetune_and_evaluate("relation", *files, test_row_count=1000, model=model, epochs=1, limit=4000)
    assert metrics["f1"] > 0.11  # 0.144 to 0.284; lr/10 0; untrained 0.041
    assert metrics["auprc"] > 0.085  # 0.096 to 0.114; lr/10 0.058; untrained 0.038
