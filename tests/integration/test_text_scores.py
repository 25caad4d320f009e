"""A head with one output gives a score per text. tests/integration/test_task_contract.py covers the other commands."""

import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from support.samples import save_random_model
from support.task_rows import generate_text_score_rows

import clozekit
from clozekit import ClozekitError
from clozekit.baselines.tfidf import fit_tfidf_ridge
from clozekit.commands.serve import build_model_app
from clozekit.schemas.options import ServeOptions
from clozekit.schemas.records import Record

ROWS = generate_text_score_rows(30, 5)
TEXTS = [row["text"] for row in ROWS[:4]]


def assert_scores_match_transformers(directory):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    inputs = transformers.AutoTokenizer.from_pretrained(directory)(TEXTS, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(**inputs).logits[:, 0].tolist()
    scores = [row["score"] for row in clozekit.load(directory, precision="fp32").predict(TEXTS)]
    assert scores == pytest.approx(expected, abs=1e-4)
    return scores


def test_published_head_scores_single_texts_and_pairs(tokenizer_directory, tmp_path):
    directory = save_random_model("bert", "classes", tokenizer_directory, tmp_path, num_labels=1)
    assert_scores_match_transformers(directory)
    model = clozekit.load(directory)
    assert set(model.evaluate(ROWS)["metrics"]) == {"pearson", "spearman"}
    with TestClient(build_model_app(model, ServeOptions(model="-"))) as client:
        response = client.post("/predict", json={"inputs": ["el pan", {"text": "el pan", "text2": "de"}]})
    single_text, pair = response.json()["results"]
    assert single_text["score"] != pair["score"]


def test_trained_model_scores_single_texts_on_the_scale_of_the_data(get_finetuned_directory):
    directory = get_finetuned_directory("single-text")
    assert all(5 < score < 95 for score in assert_scores_match_transformers(directory))
    with pytest.raises(ClozekitError, match="expects one text"):
        clozekit.load(directory).predict({"sentence1": "el pan", "sentence2": "de arroz"})


def test_rating_without_a_text_is_skipped(pretrained_directory, tmp_path, caplog):
    path = tmp_path / "reviews.csv"
    path.write_text("".join(["review,rating\n", *(f"{row['text']},{row['score']}\n" for row in ROWS), ",1500\n"]))
    clozekit.check("similarity", model=pretrained_directory, train=path)
    assert "1 of 31 rows are skipped because a text is empty" in caplog.text


def test_siamese_requires_pairs(pretrained_directory):
    with pytest.raises(ClozekitError, match="--siamese requires a pair"):
        clozekit.check("similarity", model=pretrained_directory, train=ROWS, siamese=True)


def test_ridge_baseline_predicts_the_scores():
    compute_scores = fit_tfidf_ridge(
        [Record(row["text"], score=row["score"]) for row in generate_text_score_rows(90, 0)]
    )
    assert compute_scores([Record(row["text"]) for row in ROWS]) == pytest.approx(
        [row["score"] for row in ROWS], abs=20
    )
