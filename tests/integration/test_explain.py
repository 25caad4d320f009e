"""`predict --explain`"""

import csv
import io
import json
import math
from unittest.mock import patch

import pytest
from support.result_assertions import assert_close, assert_has_type

import clozekit
from clozekit import ClozekitError
from clozekit.schemas import results

MIXED_TEXT = " 😀👩\u200d🔬 an\u0303o ＡＢ、東京大学でご飯 한국 ที่นี่\r\n[SEP] arroz! "
FILLER = "el año de hoy the "


def compute_log_odds(model, row, label):
    (score,) = [item["score"] for item in model.predict(row, top_k=9)["candidates"] if item["label"] == label]
    return math.log(score / (1 - score))


def get_scores(attributions):
    return [word["score"] for word in attributions]


def assert_words_cover_text(text, attributions):
    assert all(text[word["start"] : word["end"]] == word["text"] for word in attributions)
    assert "".join(word["text"] for word in attributions) == "".join(text.split())


@pytest.fixture(scope="module")
def classifier(classifier_directory):
    return clozekit.load(classifier_directory, precision="fp32")


@pytest.mark.parametrize("variant", ["classify", "multi-label"])
def test_score_is_the_decrease_in_log_odds_without_the_word(variant, get_finetuned_directory):
    model, words = clozekit.load(get_finetuned_directory(variant), precision="fp32"), ["el", "arroz", "de", "gol"]
    prediction = model.predict(" ".join(words), top_k=1, explain=True)
    label = prediction["candidates"][0]["label"]
    texts = [" ".join(word for word in words if word != deleted) for deleted in (None, *words)]
    log_odds, *remainders = (compute_log_odds(model, text, label) for text in texts)
    assert get_scores(prediction["attributions"]) == pytest.approx([log_odds - value for value in remainders], abs=1e-4)


@pytest.mark.parametrize("variant", ["similarity", "siamese"])
def test_score_of_a_pair_is_explained_for_both_texts(variant, get_finetuned_directory):
    model = clozekit.load(get_finetuned_directory(variant), precision="fp32")
    pairs = [("el pan", "gol"), ("pan", "gol"), ("el", "gol"), ("el pan", "")]
    rows = [{"text": first, "text2": second} for first, second in pairs]
    score, *remainders = get_scores(model.predict(rows))
    prediction = model.predict(rows[0], explain=True)
    actual = get_scores(prediction["attributions"] + prediction["attributions2"])
    assert actual == pytest.approx([score - value for value in remainders], abs=1e-4)


def test_relation_arguments_follow_the_deleted_words_and_offsets_include_markers(get_finetuned_directory):
    model = clozekit.load(get_finetuned_directory("relation"), precision="fp32")
    text = "hoy <e1>Ana María</e1> gol <e2>Eva</e2>s"
    prediction = model.predict(text, explain=True)
    words = [text[word["start"] : word["end"]] for word in prediction["attributions"]]
    assert words == ["hoy", "Ana", "María", "gol", "Eva", "s"]
    log_odds = compute_log_odds(model, text, prediction["label"])
    for word in prediction["attributions"][:4]:
        expected = log_odds - compute_log_odds(model, text.replace(word["text"], ""), prediction["label"])
        assert word["score"] == pytest.approx(expected, abs=1e-4)


def test_offsets_are_exact_in_every_script_and_an_export_agrees(classifier, exported_directory):
    prediction = classifier.predict(MIXED_TEXT, explain=True)
    assert_has_type(prediction, results.Prediction)
    assert_words_cover_text(MIXED_TEXT, prediction["attributions"])
    assert_close(clozekit.load(exported_directory, explain=True).predict(MIXED_TEXT), prediction, 0.2)
    assert {key: prediction[key] for key in ("label", "score")} == classifier.predict(MIXED_TEXT)


def test_empty_texts_have_no_attributions(classifier, get_finetuned_directory):
    assert [row["attributions"] for row in classifier.predict(["", " \n"], explain=True)] == [[], []]
    prediction = clozekit.load(get_finetuned_directory("similarity")).predict(
        {"text": "", "text2": "pan"}, explain=True
    )
    assert (prediction["attributions"], len(prediction["attributions2"])) == ([], 1)


def test_abstention_does_not_change_the_attributions(classifier, classifier_directory):
    prediction = clozekit.load(classifier_directory, precision="fp32", min_score=1).predict("el pan", explain=True)
    assert prediction == classifier.predict("el pan", explain=True) | {"label": None}


@pytest.mark.parametrize(
    "row",
    [{"text": FILLER * 600}, {"text": "東京大学" * 1500}, {"text": FILLER * 5, "text2": FILLER * 300}],
    ids=["spaced", "unspaced", "pair"],
)
def test_cost_of_a_long_document_is_two_predictions_and_the_budget(row, get_finetuned_directory):
    model = clozekit.load(get_finetuned_directory("similarity" if "text2" in row else "classify"))

    def count_tokens(explain):
        token_counts, iter_logits = [], model.backend.iter_logits

        def iter_counted_logits(batches):
            batches = list(batches)
            token_counts.extend(batch.lengths.sum() for batch in batches)
            return iter_logits(batches)

        with patch.object(model.backend, "iter_logits", iter_counted_logits):
            return model.predict(row, explain=explain), sum(token_counts)

    (_, prediction_cost), (prediction, explanation_cost) = count_tokens(False), count_tokens(True)
    assert explanation_cost <= 2.1 * prediction_cost + 20_000
    assert_words_cover_text(row["text"], prediction["attributions"])
    assert_words_cover_text(row.get("text2", ""), prediction.get("attributions2", []))


def test_explain_applies_to_one_call_and_to_csv_output(classifier, classifier_directory, run_cli):
    expected = classifier.predict("el pan", explain=True)
    assert clozekit.predict(classifier, input="el pan", explain=True) == [expected]
    assert "attributions" not in classifier.predict("el pan")
    arguments = ["--input", "el pan", "--explain", "--format", "csv", "--precision", "fp32"]
    (row,) = csv.DictReader(io.StringIO(run_cli("predict", classifier_directory, *arguments)[1]))
    assert (row["id"], json.loads(row["attributions"])) == ("", expected["attributions"])


def test_other_outputs_cannot_be_explained(pretrained_directory, get_finetuned_directory):
    for options, task in [({}, "fill-mask"), ({"embed": True}, "embed")]:
        with pytest.raises(ClozekitError, match=f"predicts a class or a score, and the task is {task}"):
            clozekit.predict(pretrained_directory, input="el [MASK]", explain=True, **options)
    model = clozekit.load(get_finetuned_directory("siamese"), explain=True)
    with pytest.raises(ClozekitError, match="has one text, whose embedding cannot be explained"):
        model.predict("el pan")
