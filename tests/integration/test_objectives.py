"""Whole-word masking, next-sentence prediction and continued pretraining, through the commands."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from support.samples import MODEL_TYPES, TOPIC_WORDS, generate_sentence, save_random_model

import clozekit
from clozekit import ClozekitError
from clozekit.training import defaults

SMALL_MODEL = {"layers": 1, "width": 32, "max_length": 32, "steps": 3}


def test_word_masking_rejects_corpus_without_word_boundaries(tmp_path):
    (tmp_path / "a.txt").write_text("東京大学で自然言語処理を学ぶ\n" * 300, encoding="utf-8")
    clozekit.tokenizer(tmp_path / "a.txt", out=tmp_path / "tokenizer", segmenter="none")
    clozekit.prepare(tmp_path / "a.txt", tokenizer=tmp_path / "tokenizer", out=tmp_path / "corpus")
    with pytest.raises(ClozekitError, match="Prepare it again with --masking word"):
        clozekit.pretrain(tmp_path / "corpus", out=tmp_path / "out", masking="word", **SMALL_MODEL)


def test_single_blank_line_does_not_hold_out_half_the_corpus(tmp_path):
    (tmp_path / "a.txt").write_text("el pan de hoy\n" * 2000 + "\n" + "el gol de hoy\n" * 2000)
    with pytest.raises(ClozekitError, match="takes 50%"):
        clozekit.pretrain(tmp_path / "a.txt", out=tmp_path / "out")


def test_three_word_corpus_has_finite_deterministic_loss(pretrained_directory, tmp_path):
    (tmp_path / "a.txt").write_text("good morning friend\n")
    first, second = (clozekit.evaluate(pretrained_directory, tmp_path / "a.txt") for _ in range(2))
    assert 0 < first["metrics"]["loss"] < 30
    assert first == second


def write_pairs_file(path, count=600):
    rng = random.Random(0)
    lines = [
        f"{generate_sentence(rng, topic)}\t{generate_sentence(rng, topic)}\n"
        for topic in rng.choices(list(TOPIC_WORDS), k=count)
    ]
    path.write_text("sentence1\tsentence2\n" + "".join(lines), encoding="utf-8")
    return path


def test_sentence_pairs_train_both_classes(tokenizer_directory, tmp_path):
    options = {"tokenizer": tokenizer_directory, "layers": 2, "width": 64, "max_length": 40, "dev_fraction": 0.2}
    path = write_pairs_file(tmp_path / "pairs.tsv")
    result = clozekit.pretrain(path, pairs=True, out=tmp_path / "out", steps=300, batch_size=32, **options)
    # A third of the random sentences have the same topic, so the maximum accuracy is 5/6.
    assert result["dev"]["metrics"]["nsp_accuracy"] > 0.72
    assert clozekit.evaluate(tmp_path / "out", path)["rows"] == 600
    rng, model = random.Random(1), clozekit.load(tmp_path / "out")
    for topic, expected in (("food", 1), ("sport", 0)):
        predictions = model.predict(
            [(generate_sentence(rng, "food"), generate_sentence(rng, topic)) for _ in range(50)]
        )
        assert np.mean([prediction["is_next"] for prediction in predictions]) == pytest.approx(expected, abs=0.25)
    assert model.predict("el [MASK]")["candidates"]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["architectures"] == ["ModernBertForMaskedLM"]


def test_bert_next_sentence_score_matches_transformers(corpus_path, tokenizer_directory, tmp_path):
    result = clozekit.pretrain(
        corpus_path, arch="bert", tokenizer=tokenizer_directory, out=tmp_path, lr=0.02, **SMALL_MODEL
    )
    assert {"loss", "nsp_loss", "nsp_accuracy"} <= result["dev"]["metrics"].keys()
    pair = ("el pan de hoy.", "the match is gol.")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(*pair, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.BertForPreTraining.from_pretrained(tmp_path)(**inputs).seq_relationship_logits
    expected = pytest.approx(logits.softmax(-1)[0, 0].item(), abs=1e-5)
    assert clozekit.load(tmp_path, precision="fp32").predict([pair])[0]["score"] == expected
    (tmp_path / "clozekit.json").unlink()
    assert clozekit.load(tmp_path, precision="fp32").predict([pair])[0]["score"] == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("El pan. El gol. " * 400, {"arch": "bert"}, "single document.*--no-next-sentence"),
        (
            "el pan de hoy\n" * 400 + "El pan. El gol.",
            {"next_sentence": True},
            "too few of its documents have two or more sentences",
        ),
        ("el pan\tel gol\nel pan\n", {"pairs": True}, "line 2: expected 2 tab-separated sentences"),
        ("el pan\n" * 400, {"steps": None, "warmup": 5000}, "longer than the run"),
        ("el pan\n" * 5, {}, "too small for a batch"),
        ("el pan\n" * 400, {"line_by_line": True, "next_sentence": True}, "single sequences"),
        ("el pan\n" * 400 + "el gol " * 17_000, {"line_by_line": True}, "lines of up to 32,768 tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unusable_corpus_is_rejected_with_cause(text, options, message, tokenizer_directory, tmp_path):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ClozekitError, match=message):
        clozekit.pretrain(
            tmp_path / "a.txt", tokenizer=tokenizer_directory, out=tmp_path / "out", **SMALL_MODEL | options
        )
    assert not (tmp_path / "out").exists()


def test_model_without_next_sentence_head_rejects_pair(pretrained_directory):
    with pytest.raises(ClozekitError, match="--next-sentence"):
        clozekit.load(pretrained_directory).predict({"text": "el pan", "text2": "el gol"})


@pytest.mark.parametrize("architecture", [*MODEL_TYPES, "electra"])
def test_pretraining_continues_from_each_architecture(architecture, corpus_path, tokenizer_directory, tmp_path):
    base_model = save_random_model(architecture, "words", tokenizer_directory, tmp_path / "base_model")
    options = {"model": base_model, "dev": corpus_path, "max_length": 32, "precision": "fp32", "overwrite": True}
    initial_loss = clozekit.evaluate(base_model, corpus_path, max_length=32, precision="fp32")["metrics"]["loss"]
    untrained_result = clozekit.pretrain(corpus_path, out=tmp_path / "out", steps=1, lr=1e-12, **options)
    assert untrained_result["dev"]["metrics"]["loss"] == pytest.approx(initial_loss, rel=1e-4)
    clozekit.pretrain(corpus_path, out=tmp_path / "out", steps=12, lr=0.01, **options)
    assert clozekit.evaluate(tmp_path / "out", corpus_path, precision="fp32")["metrics"]["loss"] < initial_loss - 0.3


def test_pretraining_continues_from_classifier_with_new_head(classifier_directory, corpus_path, tmp_path):
    clozekit.pretrain(corpus_path, model=classifier_directory, out=tmp_path, steps=2, line_by_line=True, masking="word")
    assert clozekit.load(tmp_path).predict("el [MASK]")["candidates"]


def test_modern_initialization_attends_to_neighbors_in_transformers(corpus_path, tokenizer_directory, tmp_path):
    clozekit.pretrain(corpus_path, tokenizer=tokenizer_directory, out=tmp_path, steps=1, lr=1e-12, layers=2)
    model = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
    for weights in model(torch.arange(10, 110)[None], output_attentions=True).attentions:
        assert (weights[0, :, 50].argmax(-1) - 50).tolist() == [-1, 1, -2, 2]


@pytest.mark.parametrize(("arch", "has_unigram_bias"), [("modern", True), ("roberta", False)])
def test_only_a_modern_model_starts_from_corpus_statistics(
    arch, has_unigram_bias, corpus_path, tokenizer_directory, tmp_path
):
    clozekit.pretrain(corpus_path, arch=arch, tokenizer=tokenizer_directory, out=tmp_path, **SMALL_MODEL)
    model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path)
    (word_id,) = transformers.AutoTokenizer.from_pretrained(tmp_path)(" de", add_special_tokens=False)["input_ids"]
    assert (model.get_output_embeddings().bias[word_id] > 1) == has_unigram_bias
    assert (model.get_input_embeddings().weight[word_id].norm() > 1) == has_unigram_bias


def test_sampled_softmax_is_seeded_and_reaches_the_loss_of_the_full_softmax(
    corpus_path, tokenizer_directory, tmp_path, monkeypatch
):
    options = SMALL_MODEL | {"tokenizer": tokenizer_directory, "steps": 60, "batch_size": 8, "overwrite": True}
    losses = []
    for negative_count in (None, 32, 32):
        monkeypatch.setattr(defaults, "_NEGATIVE_COUNT", negative_count)
        losses.append(clozekit.pretrain(corpus_path, out=tmp_path, **options)["dev"]["metrics"]["loss"])
    assert losses[0] != losses[1] == losses[2]
    assert losses[1] == pytest.approx(losses[0], abs=0.05)
