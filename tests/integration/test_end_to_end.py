"""Pretraining, fine-tuning, evaluation and prediction through the Python API."""

import json
import math

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.parity import assert_loads_in_transformers
from support.samples import generate_classification_rows, generate_corpus_text, write_csv

import clozekit
from clozekit import ClozekitError
from clozekit.schemas.records import Record

SMALL_MODEL_OPTIONS = {"layers": 1, "width": 32, "max_length": 32, "steps": 3}
MASKED_RECORDS = [Record("el [MASK] de hoy ガラス"), Record("[MASK] 한국 [MASK]")]
TEXT_RECORDS = [Record("El año [SEP] <s> 東京大学 😀"), Record(""), Record("pan " * 12)]
PAIR_RECORDS = [Record("el pan", "한국 축구"), Record("pan " * 6, "gol " * 3)]


@pytest.mark.parametrize("algorithm", ["wordpiece", "byte-bpe"])
@pytest.mark.parametrize("arch", ["modern", "roberta", "bert"])
def test_pretrained_and_finetuned_models_load_in_transformers(arch, algorithm, corpus_path, train_csv, tmp_path):
    clozekit.pretrain(
        corpus_path, out=tmp_path / "base", arch=arch, algorithm=algorithm, lr=0.01, **SMALL_MODEL_OPTIONS
    )
    assert_loads_in_transformers(tmp_path / "base", "words", MASKED_RECORDS)
    clozekit.finetune("classify", model=tmp_path / "base", train=train_csv, out=tmp_path / "tuned", steps=3, lr=0.01)
    assert_loads_in_transformers(tmp_path / "tuned", "classes", TEXT_RECORDS + PAIR_RECORDS)


def test_third_party_models_load_in_transformers_after_finetuning(transformers_model, train_csv, tmp_path):
    clozekit.finetune(
        "classify", model=transformers_model, train=train_csv, out=tmp_path / "tuned", steps=3, dropout=0.2
    )
    assert_loads_in_transformers(tmp_path / "tuned", "classes", TEXT_RECORDS + PAIR_RECORDS)


def test_pretraining_reduces_the_loss_and_evaluation_is_deterministic(pretrained_directory, corpus_path):
    first, second = (clozekit.evaluate(pretrained_directory, corpus_path, seed=seed) for seed in (0, 1))
    assert first == second
    assert first["rows"] == 150
    assert first["metrics"]["loss"] < 4
    assert first["metrics"]["perplexity"] == pytest.approx(math.exp(first["metrics"]["loss"]))


def test_text_and_prepared_corpus_train_the_same_model(corpus_path, tokenizer_directory, tmp_path):
    dev_path, options = tmp_path / "dev.txt", {"device": "cpu", **SMALL_MODEL_OPTIONS}
    dev_path.write_text(generate_corpus_text(20), encoding="utf-8")
    for name, path in {"train": corpus_path, "dev": dev_path}.items():
        clozekit.prepare(path, tokenizer=tokenizer_directory, out=tmp_path / name)
    result = clozekit.pretrain(corpus_path, tokenizer=tokenizer_directory, dev=dev_path, out=tmp_path / "a", **options)
    clozekit.pretrain(tmp_path / "train", dev=tmp_path / "dev", out=tmp_path / "b", **options)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()
    assert clozekit.evaluate(tmp_path / "a", dev_path)["metrics"] == pytest.approx(result["dev"]["metrics"], rel=1e-3)

    clozekit.tokenizer(corpus_path, out=tmp_path / "other", lowercase=True)
    with pytest.raises(ClozekitError, match="another tokenizer"):
        clozekit.pretrain(tmp_path / "train", tokenizer=tmp_path / "other", out=tmp_path / "c", **SMALL_MODEL_OPTIONS)


def test_roberta_with_pad_id_3_accepts_512_tokens(corpus_path, tmp_path):
    special_tokens = ["<s>", "</s>", "<unk>", "<pad>"]
    clozekit.pretrain(
        corpus_path,
        out=tmp_path,
        arch="roberta",
        special_tokens=special_tokens,
        **SMALL_MODEL_OPTIONS | {"max_length": 512, "batch_size": 4},
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert (config.pad_token_id, config.max_position_embeddings) == (3, 516)
    assert_loads_in_transformers(tmp_path, "words", [Record("[MASK]" + " pan" * 509)])


def test_google_config_sets_the_architecture_and_options_override_it(corpus_path, tmp_path):
    google_config = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 40}
    google_config |= {"vocab_size": 150, "max_position_embeddings": 24, "hidden_act": "gelu", "directionality": "bidi"}
    (tmp_path / "bert_config.json").write_text(json.dumps(google_config))
    clozekit.pretrain(corpus_path, out=tmp_path / "out", model_config=tmp_path / "bert_config.json", layers=1, steps=2)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out").to_dict()
    assert config.items() >= (google_config | {"model_type": "bert", "num_hidden_layers": 1}).items()


def test_classifier_learns_and_predicts_in_input_order(classifier_directory):
    rows = generate_classification_rows(80, seed=1)
    predictions = clozekit.predict(classifier_directory, rows)
    accuracy = sum(
        prediction["label"] == row["label"] for prediction, row in zip(predictions, rows, strict=True)
    ) / len(rows)
    assert accuracy > 0.95
    assert clozekit.evaluate(classifier_directory, rows)["metrics"]["accuracy"] == accuracy

    model = clozekit.load(classifier_directory, precision="fp32")
    batch_predictions = model.predict([row["text"] for row in rows])
    assert model.predict(rows[7]["text"]) == model.predict(rows[7]) == pytest.approx(batch_predictions[7], abs=1e-5)
    assert model.predict([]) == []


def test_scores_match_transformers_pipelines(classifier_directory, pretrained_directory):
    expected = transformers.pipeline("text-classification", classifier_directory, top_k=3, device="cpu")("el pan")[0]
    actual = clozekit.load(classifier_directory, precision="fp32", top_k=3).predict("el pan")["candidates"]
    assert actual == [pytest.approx(candidate, abs=1e-5) for candidate in expected]

    expected = transformers.pipeline("fill-mask", pretrained_directory, device="cpu")("el [MASK] de pan")
    for mask in ("[MASK]", "<mask>"):
        actual = clozekit.load(pretrained_directory, precision="fp32").predict(f"el {mask} de pan")["candidates"]
        assert [candidate["score"] for candidate in actual] == pytest.approx(
            [candidate["score"] for candidate in expected], abs=1e-5
        )
        assert (actual[0]["token"], actual[0]["text"]) == (expected[0]["token_str"], expected[0]["sequence"])


def test_pair_model_stores_its_column_names(pretrained_directory, tmp_path):
    rows = [
        {"uno": "el", "dos": row["text"], "tipo": row["label"], "label": "unused"}
        for row in generate_classification_rows(40)
    ]
    path = write_csv(tmp_path / "pairs.csv", rows[30:])
    out = tmp_path / "out"
    result = clozekit.finetune(
        "classify",
        model=pretrained_directory,
        train=write_csv(tmp_path / "train.csv", rows[:30]),
        test=path,
        out=out,
        text="uno",
        text2="dos",
        label="tipo",
        steps=20,
    )
    assert clozekit.evaluate(out, path)["metrics"] == pytest.approx(result["test"]["metrics"], abs=1e-3)
    model = clozekit.load(out)
    assert model.predict(rows[0]) == model.predict({"text": "el", "text2": rows[0]["dos"]})
    assert model.predict([("el", rows[0]["dos"])]) == model.predict(rows[:1])
    with pytest.raises(ClozekitError, match="expects pairs"):
        model.predict("alone")


def test_dev_and_test_fractions_split_the_training_rows(pretrained_directory, tmp_path):
    rows = [{"text": f"pan {index}", "label": index % 2} for index in range(100)]
    result = clozekit.finetune(
        "classify",
        model=pretrained_directory,
        train=rows,
        out=tmp_path,
        dev_fraction=0.2,
        test_fraction=0.3,
        epochs=1,
        batch_size=5,
    )
    assert (result["dev"]["rows"], result["test"]["rows"], result["steps"]) == (20, 30, 10)


def test_finetuning_a_classifier_keeps_its_head_only_for_known_classes(classifier_directory, tmp_path):
    rows, options = generate_classification_rows(60), {"model": classifier_directory, "steps": 1, "lr": 1e-12}
    known_rows = [row for row in rows if row["label"] != "food"]
    clozekit.finetune("classify", train=known_rows, out=tmp_path / "known", dev_fraction=0, **options)
    old_weight, new_weight = (
        load_file(directory / "model.safetensors")["classifier.weight"]
        for directory in (classifier_directory, tmp_path / "known")
    )
    assert torch.allclose(new_weight, old_weight[1:])
    new_rows = [row | {"label": row["label"].replace("weather", "clima")} for row in rows]
    result = clozekit.finetune("classify", train=new_rows, out=tmp_path / "new", **options)
    assert result["dev"]["classes"]["clima"]["f1"] == 1


@pytest.mark.parametrize("variant", ["Food", "food.", "ｆｏｏｄ"])
def test_label_spelling_variant_is_reported(variant, pretrained_directory, tmp_path):
    rows = [{"text": "pan", "label": variant}, *generate_classification_rows(20)]
    with pytest.raises(ClozekitError, match=f"row 1 .*{variant!r} looks like another spelling of 'food'"):
        clozekit.finetune("classify", model=pretrained_directory, train=rows, out=tmp_path)
