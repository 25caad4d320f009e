"""A model card's scores without windows and exact spans equal those of its snippets in transformers."""

import json
import re
from statistics import fmean

import pytest
from support.samples import generate_classification_rows, generate_entity_rows
from support.snippets import read_card_snippets, run_python_snippet
from support.task_rows import TASK_VARIANTS
from transformers import AutoTokenizer, pipeline

import clozekit
from clozekit.metrics.answers import compute_answer_scores
from clozekit.metrics.entities import compute_entity_metrics


def read_ablations(directory):
    return json.loads((directory / "clozekit.json").read_text("utf-8"))["result"]["ablations"]


def test_entity_score_without_exact_spans_equals_the_pipeline_score(get_finetuned_directory):
    directory, rows = get_finetuned_directory("tag"), generate_entity_rows(20, 1)
    tagger = pipeline("token-classification", str(directory), aggregation_strategy="simple")
    predicted = [[(span["start"], span["end"], span["entity_group"]) for span in tagger(row["text"])] for row in rows]
    gold = [[(span["start"], span["end"], span["label"]) for span in row["entities"]] for row in rows]
    scores = read_ablations(directory)
    assert scores["score"] > scores["without_exact_spans"] == compute_entity_metrics(gold, predicted)["f1"] > 0
    assert f"{scores['without_exact_spans'] - scores['score']:+.4f} |" in (directory / "README.md").read_text("utf-8")


def test_answer_score_without_exact_spans_equals_the_snippet_score(get_finetuned_directory):
    directory, f1_scores = get_finetuned_directory("qa"), []
    snippet, rules = read_card_snippets(directory)["transformers"], clozekit.load(directory).task.spec.answer_rules
    for row in TASK_VARIANTS["qa"][1](20, 1):
        code = re.sub("question, context = .*", f"question, context = {row['question'], row['context']}", snippet)
        answers = [answer["text"] for answer in row["answers"]]
        f1_scores.append(compute_answer_scores(rules, run_python_snippet(code), answers)[1])
    assert read_ablations(directory)["without_exact_spans"] == pytest.approx(fmean(f1_scores))


def test_accuracy_without_windows_equals_the_truncating_pipeline_accuracy(classifier_directory, tmp_path):
    rows = generate_classification_rows(24, 1)
    dev = [row | {"text": "el " * 20 * (index % 4) + row["text"]} for index, row in enumerate(rows)]
    train = [row | {"text": "el " * 40 + row["text"]} for row in generate_classification_rows(32, 2)]
    clozekit.finetune("classify", model=classifier_directory, train=train, dev=dev, out=tmp_path, epochs=5)
    classifier, scores = pipeline("text-classification", str(tmp_path), truncation=True), read_ablations(tmp_path)
    assert scores["without_windows"] == fmean(classifier(row["text"])[0]["label"] == row["label"] for row in dev)
    assert scores["without_windows"] < scores["score"]


def test_card_claims_neither_windows_nor_epoch_selection_that_a_model_lacks(pretrained_directory, tmp_path):
    train, dev = (TASK_VARIANTS["relation"][1](count, seed) for count, seed in [(16, 0), (4, 1)])
    clozekit.finetune("relation", model=pretrained_directory, train=train, dev=dev, out=tmp_path, steps=1)
    assert not re.search("windows|selected the epoch", (tmp_path / "README.md").read_text("utf-8"))


def test_special_token_strings_are_ordinary_text_in_transformers(classifier_directory):
    (expected,) = clozekit.load_tokenizer(classifier_directory).encode(["el [SEP] de [MASK]"])
    assert AutoTokenizer.from_pretrained(classifier_directory)("el [SEP] de [MASK]").input_ids == list(expected.ids)
