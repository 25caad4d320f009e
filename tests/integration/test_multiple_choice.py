from itertools import permutations
from operator import itemgetter

import pytest
import torch
import transformers
from support.result_assertions import assert_close
from support.samples import MODEL_TYPES, save_random_model
from support.task_rows import generate_choice_rows

import clozekit

ROW = {"context": "the año", "question": "de hoy", "choices": ["gol", "el pan de hoy", "台風"]}


def get_scores(model, row):
    candidates = model.predict(row, top_k=len(row["choices"]))["candidates"]
    assert all(row["choices"][candidate["label"]] == candidate["choice"] for candidate in candidates)
    return {candidate["choice"]: candidate["score"] for candidate in sorted(candidates, key=itemgetter("label"))}


@pytest.fixture(scope="module")
def model(get_finetuned_directory):
    return clozekit.load(get_finetuned_directory("multiple-choice"))


def test_rows_with_different_choice_counts_are_learned(model):
    assert model.evaluate(generate_choice_rows(60, 4))["metrics"]["accuracy"] > 0.9


def test_reordering_the_choices_only_reorders_the_scores(model):
    row = ROW | {"context": "el año " * 100}
    expected = get_scores(model, row)
    assert all(get_scores(model, row | {"choices": list(order)}) == expected for order in permutations(row["choices"]))
    assert len(set(expected.values())) == 3  # truncation has kept the choices
    assert model.predict(row)["truncated"]


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "ernie", "data2vec-text", "mpnet"])
def test_saved_model_matches_transformers(model_type, tokenizer_directory, tmp_path):
    settings = {"pad_token_id": 1} if model_type == "mpnet" else {}
    base = save_random_model(model_type, "tags", tokenizer_directory, tmp_path / "base", **settings)
    train = generate_choice_rows(8, 0)
    directory = clozekit.finetune(
        "multiple-choice", model=base, train=train, dev_fraction=0, steps=2, out=tmp_path / "out"
    )["out"]
    reference, report = transformers.AutoModelForMultipleChoice.from_pretrained(directory, output_loading_info=True)
    assert not any(report.values())
    tokenizer, logits = transformers.AutoTokenizer.from_pretrained(directory), []
    for choice in ROW["choices"]:
        inputs = tokenizer(ROW["context"], f"{ROW['question']} {choice}", return_tensors="pt")
        logits.append(reference(**{name: values[None] for name, values in inputs.items()}).logits[0])
    expected = dict(zip(ROW["choices"], torch.cat(logits).softmax(0).tolist(), strict=True))
    assert_close(get_scores(clozekit.load(directory, precision="fp32"), ROW), expected)
    (tmp_path / "out/clozekit.json").unlink()  # as a model of another library
    assert_close(get_scores(clozekit.load(directory, precision="fp32"), ROW), expected)


def test_a_shared_question_can_be_split_and_a_reordered_row_is_a_duplicate(pretrained_directory):
    rows = [row | {"question": "de hoy"} for row in generate_choice_rows(60, 0)]
    assert clozekit.check("multiple-choice", model=pretrained_directory, train=rows)["dev_rows"] in range(4, 9)
    train = [ROW | {"label": 0}, ROW | {"choices": ["pan", "gol"], "label": 0}]
    dev = [ROW | {"choices": ROW["choices"][::-1], "label": 2}]
    assert clozekit.check("multiple-choice", model=pretrained_directory, train=train, dev=dev)["train_rows"] == 1
