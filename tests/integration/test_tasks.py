"""Each task, trained on a tiny model through the public functions."""

import gzip
import json
import random
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.parity import assert_loads_in_transformers
from support.samples import (
    TOPIC_WORDS,
    generate_classification_rows,
    generate_entity_rows,
    generate_qa_rows,
    generate_sentence,
    save_random_model,
)

import clozekit
from clozekit import ClozekitError
from clozekit.schemas.records import Record


def run_finetune(task, pretrained_directory, rows, out, steps=150, **options):
    return clozekit.finetune(
        task, model=pretrained_directory, train=rows, out=out, steps=steps, eval_every=steps, **options
    )


def get_spans(entities):
    return [(entity["start"], entity["end"], entity["label"]) for entity in entities]


def generate_scored_pairs(count, seed=0):
    """Score a pair 80 if both texts have the same topic, and 20 otherwise."""
    rng = random.Random(seed)
    topics = [rng.choices(["food", "sport"], k=2) for _ in range(count)]
    return [
        {
            "text": generate_sentence(rng, first),
            "text2": generate_sentence(rng, second),
            "score": 80 if first == second else 20,
        }
        for first, second in topics
    ]


@pytest.fixture(scope="module")
def tagger(pretrained_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("tagger")
    run_finetune("tag", pretrained_directory, generate_entity_rows(200), out)
    return out


@pytest.fixture(scope="module")
def qa_model(pretrained_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("reader")
    rows = generate_qa_rows(300, unanswerable_fraction=0.3) + generate_qa_rows(30, word_count_range=(60, 90))
    run_finetune("qa", pretrained_directory, rows, out, dev=generate_qa_rows(60, seed=2, unanswerable_fraction=0.3))
    return out


def test_entity_offsets_are_exact_for_any_text_length(tagger):
    rows = generate_entity_rows(20, seed=1) + generate_entity_rows(1, seed=2, word_count_range=(700, 700))
    for row, prediction in zip(rows, clozekit.predict(tagger, [{"text": row["text"]} for row in rows]), strict=True):
        assert get_spans(prediction["entities"]) == get_spans(row["entities"])
    assert clozekit.evaluate(tagger, rows)["metrics"]["f1"] == 1
    assert clozekit.load(tagger).predict("") == {"entities": []}


def test_boundaries_follow_tokens_without_exact_spans(tagger):
    assert clozekit.load(tagger).predict("el 東京大学")["entities"][0]["text"] == "東京"
    assert clozekit.load(tagger, exact_spans=False).predict("el 東京大学")["entities"][0]["text"] == "東京大学"


def test_missing_character_head_file_is_an_error(tagger, tmp_path):
    (shutil.copytree(tagger, tmp_path / "copy") / "heads.safetensors").unlink()
    with pytest.raises(ClozekitError, match=r"heads\.safetensors is missing"):
        clozekit.load(tmp_path / "copy")


def test_finetune_and_convert_preserve_the_character_head(tagger, tmp_path):
    run_finetune("tag", tagger, generate_entity_rows(50), tmp_path / "again", steps=1, lr=1e-12)
    clozekit.convert(tagger, out=tmp_path / "converted")
    for directory in ("again", "converted"):
        assert clozekit.load(tmp_path / directory).predict("el 東京大学")["entities"][0]["text"] == "東京"


def test_overlapping_entities_are_reported_and_scored(tagger, caplog):
    entities = [{"start": 0, "end": 3, "label": "food"}, {"start": 1, "end": 3, "label": "sport"}]
    assert clozekit.evaluate(tagger, [{"text": "pan", "entities": entities}])["metrics"]["recall"] == 0.5
    assert "row 1 of the in-memory data: 'an' overlaps 'pan'" in caplog.text


def test_word_tagging_tags_words_and_segments_raw_text(pretrained_directory, tmp_path):
    tags = {"東京": "PROPN", "大学": "NOUN", "el": "DET", "pan": "NOUN", "is": "VERB"}
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(["東京 大学", "el", "pan", "is"], k=5)).split() for _ in range(100)]
    rows = [{"tokens": words, "tags": [tags[word] for word in words]} for words in sentences]
    rows.insert(0, {"tokens": [], "tags": []})
    assert run_finetune("tag", pretrained_directory, rows, tmp_path)["dev"]["metrics"]["accuracy"] == 1
    entities = clozekit.load(tmp_path).predict("el pan is東京大学")["entities"]
    assert [(entity["text"], entity["label"]) for entity in entities] == [
        (word, tags[word]) for word in ["el", "pan", "is", "東京", "大学"]
    ]
    with pytest.raises(ClozekitError, match="has entities, and the model predicts a tag for every word"):
        clozekit.evaluate(tmp_path, generate_entity_rows(5))

    run_finetune("tag", tmp_path, [*rows, {"tokens": ["de"], "tags": ["ADP"]}], tmp_path / "more", steps=1, lr=1e-12)
    assert clozekit.load(tmp_path / "more").predict("el pan is東京大学")["entities"] == entities


def test_answer_offsets_are_exact_for_any_passage_length(qa_model):
    rows = generate_qa_rows(30, seed=1, unanswerable_fraction=0.3) + generate_qa_rows(
        10, seed=1, word_count_range=(200, 300)
    )
    for row, prediction in zip(rows, clozekit.predict(qa_model, rows, top_k=3), strict=True):
        gold = row["answers"][0] if row["answers"] else {"text": "", "answer_start": None}
        assert (prediction["answer"], prediction["start"]) == (gold["text"], gold["answer_start"])
        scores = [candidate["score"] for candidate in prediction["candidates"]]
        assert len({(candidate["start"], candidate["end"]) for candidate in prediction["candidates"]}) == 3
        assert 1 >= scores[0] >= scores[1] >= scores[2] > 0
    assert clozekit.load(qa_model).predict({"question": "de", "context": ""})["answer"] == ""


def test_null_threshold_is_fitted_on_dev_and_stored(pretrained_directory, tmp_path):
    # No dev question has an answer, so only a threshold that is fitted on dev predicts null for all of them.
    dev = [row | {"answers": []} for row in generate_qa_rows(40, seed=1)]
    test = generate_qa_rows(20, seed=1)
    result = run_finetune(
        "qa", pretrained_directory, generate_qa_rows(200, unanswerable_fraction=0.3), tmp_path, dev=dev, test=test
    )
    stored = json.loads((tmp_path / "clozekit.json").read_text("utf-8"))["null_threshold"]
    assert stored == result["dev"]["null_threshold"] == result["test"]["null_threshold"] < 0
    for scores in (result["test"], clozekit.evaluate(tmp_path, test)):
        assert (scores["metrics"]["f1"], scores["metrics"]["f1_without_threshold"]) == (0, 1)
    assert clozekit.evaluate(tmp_path, test, null_threshold=0)["metrics"]["f1"] == 1


def test_metric_option_selects_the_answer_scoring_rules(qa_model):
    rows = [{"question": "de hoy", "context": "el 東京大学 de", "answer": "東京大"}]
    scores = {name: clozekit.evaluate(qa_model, rows, metric=name) for name in ("squad", "JSQuAD")}
    assert [(result["metric"], result["metrics"]["f1"]) for result in scores.values()] == [
        ("squad", 0),
        ("jsquad", 0.8),
    ]
    with pytest.raises(ClozekitError, match="Did you mean 'korquad'"):
        clozekit.evaluate(qa_model, rows, metric="korqad")


def test_invalid_answer_offsets_are_repaired_or_excluded_from_training(pretrained_directory, tmp_path):
    shifted_row = {"question": "de", "context": "el pan de hoy", "answers": [{"text": "pan", "answer_start": 9}]}
    unmatched_row = {"question": "de", "context": "el gol de hoy", "answers": [{"text": "pan", "answer_start": 3}]}
    rows = [*generate_qa_rows(14), shifted_row, unmatched_row]
    result = clozekit.finetune(
        "qa",
        model=pretrained_directory,
        train=rows,
        dev=[row | {"question": "el"} for row in rows],
        out=tmp_path,
        epochs=1,
        batch_size=1,
    )
    row_counts = {finding["kind"]: finding["rows"] for finding in result["findings"] if finding["split"] == "train"}
    assert (result["steps"], result["dev"]["rows"], row_counts) == (15, 16, {"moved_answers": 1, "lost_answers": 1})


def test_similarity_scores_keep_the_data_scale_in_transformers(pretrained_directory, tmp_path):
    rows = [
        {"text": "el", "text2": row["text"], "score": 4.2 if row["label"] == "food" else 1}
        for row in generate_classification_rows(200)
    ]
    assert run_finetune("similarity", pretrained_directory, rows, tmp_path)["dev"]["metrics"]["pearson"] > 0.95
    actual = clozekit.load(tmp_path, precision="fp32").predict({"text": "el", "text2": "el pan de arroz."})["score"]
    expected = transformers.pipeline("text-classification", tmp_path, device="cpu")(
        {"text": "el", "text_pair": "el pan de arroz."}
    )
    assert actual == pytest.approx(4.2, abs=0.4)
    assert actual == pytest.approx(expected["score"], abs=1e-4)


def test_siamese_model_embeds_each_text_separately(pretrained_directory, tmp_path):
    result = run_finetune("similarity", pretrained_directory, generate_scored_pairs(200), tmp_path, siamese=True)
    assert result["dev"]["metrics"]["pearson"] > 0.95
    assert result["dev"]["metrics"]["rmse"] < 10
    model, texts = clozekit.load(tmp_path, precision="fp32"), ["el pan de arroz.", "the soup"]
    first, second = (np.array(prediction["embedding"]) for prediction in model.predict(texts))
    assert model.predict([tuple(texts)])[0]["score"] == pytest.approx(20 + 60 * first @ second, abs=1e-3)

    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(texts[0], return_tensors="pt")
    mean = transformers.AutoModel.from_pretrained(tmp_path)(**inputs).last_hidden_state[0].mean(0)
    assert torch.nn.functional.normalize(mean, dim=0).tolist() == pytest.approx(first, abs=1e-4)


def test_any_model_outputs_unit_embeddings(pretrained_directory, tagger):
    for model in (pretrained_directory, tagger):
        predictions = clozekit.predict(model, [{"text": "el pan"}, {"text": "el gol " * 99}], embed=True)
        assert [np.linalg.norm(prediction["embedding"]) for prediction in predictions] == pytest.approx(
            [1, 1], abs=1e-5
        )


def test_relation_depends_on_the_marked_arguments(pretrained_directory, tmp_path):
    def generate_row(rng):
        first, *middle, last = rng.sample(["pan", "gol", "el", "de"], 4)
        subject, object_text, label = rng.choice([(first, last, "before"), (last, first, "no_relation")])
        return {"text": " ".join([first, *middle, last]), "subject": subject, "object": object_text, "label": label}

    rng = random.Random(0)
    rows = [generate_row(rng) for _ in range(300)]
    assert run_finetune("relation", pretrained_directory, rows, tmp_path)["dev"]["metrics"]["f1"] == 1
    assert [prediction["label"] for prediction in clozekit.predict(tmp_path, rows[:30])] == [
        row["label"] for row in rows[:30]
    ]


def test_relation_uses_argument_types_and_warns_without_them(pretrained_directory, tmp_path, caplog):
    rows = [
        {
            "text": f"pan gol {'el ' * count}",
            "subject": {"text": "pan", "type": argument_type},
            "object": "gol",
            "label": argument_type,
        }
        for count in range(20)
        for argument_type in ("hoy", "the")
    ]
    assert (
        run_finetune("relation", pretrained_directory, rows, tmp_path, 80, dev=rows[-8:-4])["dev"]["metrics"][
            "accuracy"
        ]
        == 1
    )
    assert "no types" not in caplog.text
    clozekit.predict(tmp_path, [rows[0] | {"subject": "pan"}])
    assert "row 1 of the in-memory data: the arguments have no types" in caplog.text


def test_classifier_uses_the_end_of_a_long_document(pretrained_directory, tmp_path):
    def generate_long_rows(count, seed):
        return [row | {"text": "el de hoy is " * 25 + row["text"]} for row in generate_classification_rows(count, seed)]

    run_finetune("classify", pretrained_directory, generate_long_rows(100, 0), tmp_path, steps=200)
    assert clozekit.evaluate(tmp_path, generate_long_rows(50, 1))["metrics"]["accuracy"] > 0.9


def test_multi_label_classification(pretrained_directory, tmp_path):
    rng = random.Random(0)
    label_sets = [rng.sample(list(TOPIC_WORDS), rng.randint(0, 2)) for _ in range(300)]
    rows = [
        {"text": " ".join(["el", *(generate_sentence(rng, topic) for topic in labels)]), "labels": labels}
        for labels in label_sets
    ]
    assert run_finetune("classify", pretrained_directory, rows, tmp_path)["dev"]["metrics"]["f1"] > 0.95
    model = clozekit.load(tmp_path)
    long_text = " ".join(generate_sentence(rng, topic) for topic in ["food"] * 15 + ["sport"] * 5)
    assert sorted(model.predict(long_text)["labels"]) == ["food", "sport"]
    assert model.predict("el") == {"labels": [], "scores": []}


def test_class_weights_shift_the_predicted_probability(pretrained_directory, tmp_path):
    rows = [{"text": "el pan", "label": "rare" if index % 5 == 0 else "common"} for index in range(80)]

    def predict_rare_probability(weights):
        run_finetune(
            "classify",
            pretrained_directory,
            rows,
            tmp_path,
            60,
            dev=[{"text": "pan", "label": "rare"}],
            class_weights=weights,
            overwrite=True,
        )
        scores = clozekit.load(tmp_path, top_k=2).predict("el pan")["candidates"]
        return next(candidate["score"] for candidate in scores if candidate["label"] == "rare")

    probabilities = [predict_rare_probability(weights) for weights in (None, "balanced", {"rare": 16})]
    assert probabilities == pytest.approx([0.2, 0.5, 0.8], abs=0.1)


def test_label_missing_from_train_is_reported_and_scored(pretrained_directory, tmp_path, caplog):
    dev = [*generate_classification_rows(9, seed=1), {"text": "el", "label": "music"}]
    scores = run_finetune("classify", pretrained_directory, generate_classification_rows(100), tmp_path, 60, dev=dev)[
        "dev"
    ]
    assert (scores["metrics"]["accuracy"], scores["classes"]["music"]["support"]) == (0.9, 1)
    assert "row 10 of the in-memory data: 'music'" in caplog.text


def test_constant_predictions_are_flagged(pretrained_directory, tmp_path, caplog):
    rows = [{"text": "el pan", "label": "ab"[index % 4 == 0]} for index in range(40)]
    dev = [row | {"text": "el pan de"} for row in rows]
    assert run_finetune("classify", pretrained_directory, rows, tmp_path, 20, dev=dev)["flags"] == ["one_answer"]
    assert "predicts one class or answer (a)" in caplog.text


def test_undertrained_run_is_flagged(pretrained_directory, tmp_path, caplog):
    result = clozekit.finetune(
        "tag", model=pretrained_directory, train=generate_entity_rows(400), out=tmp_path, steps=15, warmup=0.9
    )
    assert result["flags"] == ["still_climbing"]
    assert "still improving" in caplog.text


def test_max_length_is_inferred_from_each_runs_data(tokenizer_directory, tmp_path):
    checkpoint = save_random_model("bert", "words", tokenizer_directory, tmp_path / "0", max_position_embeddings=256)
    lengths = []
    for word_count in (1, 150, 300):
        rows = [*generate_classification_rows(20), {"text": "el " * word_count, "label": "food"}]
        checkpoint = run_finetune("classify", checkpoint, rows, tmp_path / str(word_count), steps=1)["out"]
        lengths.append(clozekit.load(checkpoint).task.spec.max_length)
    assert lengths == [128, 160, 256]


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert", "electra"])
@pytest.mark.parametrize(("task", "head"), [("tag", "tags"), ("qa", "answers")])
def test_span_models_load_in_transformers(model_type, task, head, tokenizer_directory, tmp_path):
    checkpoint = save_random_model(model_type, "words", tokenizer_directory, tmp_path / "start")
    run_finetune(
        task, checkpoint, generate_entity_rows(30) if task == "tag" else generate_qa_rows(30), tmp_path / "out", steps=2
    )
    assert_loads_in_transformers(tmp_path / "out", head, [Record("el 東京大学 [SEP] de pan", question="de hoy")])


def test_electra_trains_as_a_siamese_model(tokenizer_directory, tmp_path):
    checkpoint = save_random_model("electra", "words", tokenizer_directory, tmp_path / "start")
    dev = generate_scored_pairs(20, seed=1)
    result = run_finetune(
        "similarity",
        checkpoint,
        generate_scored_pairs(40),
        tmp_path / "out",
        2,
        dev=dev,
        siamese=True,
        precision="fp32",
    )
    evaluation = clozekit.evaluate(tmp_path / "out", dev, precision="fp32")
    assert evaluation["metrics"] == pytest.approx(result["dev"]["metrics"], abs=1e-4)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("tag", {"siamese": True}, "--siamese is for similarity"),
        ("classify", {"class_weights": "fod=2"}, "Did you mean 'food'"),
        ("classify", {"class_weights": "food=-1"}, "CLASS=WEIGHT above 0"),
        ("classify", {"metric": "pearson"}, "--metric cannot be 'pearson'"),
        ("classify", {"stride": 48}, "--stride 48"),
    ],
)
def test_invalid_task_options_are_rejected(task, options, message, pretrained_directory, tmp_path):
    with pytest.raises(ClozekitError, match=message):
        run_finetune(task, pretrained_directory, generate_classification_rows(30), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_mined_pairs_are_valid_training_data(run_cli, pretrained_directory, train_csv, tmp_path):
    status, out, _ = run_cli(
        "mine", train_csv, "--model", pretrained_directory, "--out", tmp_path / "hard.csv", "--json"
    )
    mined = json.loads(out)
    assert (status, mined["labelled_pairs"]) == (0, mined["pairs"])
    for task in ("classify", "similarity"):
        run_finetune(task, pretrained_directory, tmp_path / "hard.csv", tmp_path / task, 2)
        assert clozekit.evaluate(tmp_path / task, tmp_path / "hard.csv")["rows"] == mined["pairs"] > 50


def test_split_column_selects_train_dev_and_test_rows(pretrained_directory, tmp_path):
    splits = ["train"] * 30 + ["dev"] * 6 + ["test"] * 4
    rows = [row | {"part": part} for row, part in zip(generate_classification_rows(40), splits, strict=True)]
    result = run_finetune("classify", pretrained_directory, rows, tmp_path, 2, split=3)
    assert (result["dev"]["rows"], result["test"]["rows"]) == (6, 4)
    assert [clozekit.evaluate(tmp_path, rows, part=part)["rows"] for part in (None, "dev", "all")] == [4, 6, 40]
    assert clozekit.mine(rows, model=pretrained_directory, split="part", out=tmp_path / "hard.jsonl")["rows"] == 30
    with pytest.raises(ClozekitError, match="marked as test"):
        clozekit.evaluate(tmp_path, generate_classification_rows(9), part="test")
    assert "test" not in run_finetune(
        "classify",
        pretrained_directory,
        rows[-4:] * 9 + [rows[-1] | row for row in generate_classification_rows(9)],
        tmp_path,
        2,
        split="part",
        overwrite=True,
    )


@pytest.mark.parametrize(
    "dev", [[{"text": f"el de {index}", "entities": []} for index in range(12)], generate_entity_rows(2)]
)
def test_uninformative_dev_split_keeps_the_last_epoch(pretrained_directory, dev, tmp_path):
    result = clozekit.finetune(
        "tag", model=pretrained_directory, train=generate_entity_rows(40), dev=dev, out=tmp_path, epochs=4
    )
    assert result["best_step"] == result["steps"]


def test_pair_model_rejects_a_single_text(pretrained_directory, tmp_path):
    run_finetune("similarity", pretrained_directory, generate_scored_pairs(30), tmp_path, 1)
    for text, message in (("el pan", "pair of texts"), ('{"text": "el", "text2": "pan"', "not valid JSON")):
        with pytest.raises(ClozekitError, match=message):
            clozekit.predict(tmp_path, input=text)


@pytest.mark.parametrize("model_type", ["bert", "modernbert", "electra"])
def test_tagging_drops_the_top_layers_of_a_sentence_embedding_model(model_type, tokenizer_directory, tmp_path):
    checkpoint = save_random_model(model_type, "words", tokenizer_directory, tmp_path / "start", num_hidden_layers=6)
    (checkpoint / "modules.json").write_text("[]")
    for layers, expected_layers in ((None, 5), (6, 6)):
        run_finetune(
            "tag", checkpoint, generate_entity_rows(30), tmp_path / str(expected_layers), steps=1, layers=layers
        )
        assert (
            transformers.AutoConfig.from_pretrained(tmp_path / str(expected_layers)).num_hidden_layers
            == expected_layers
        )
    assert_loads_in_transformers(tmp_path / "5", "tags", [Record("el pan de hoy")])


def test_class_directories_train_from_the_command_line(run_cli, pretrained_directory, tmp_path):
    for index, row in enumerate(generate_classification_rows(120)):
        directory = tmp_path / "text" / row["label"]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "LICENSE.txt").write_text("free")
        article = f"http://news.livedoor.com/{index}/\n2012-01-01T10:00:00+0900\ntitle\n{row['text']}\n"
        (directory / f"{index}.txt").write_text(article, encoding="utf-8")
    command = ["finetune", "classify", "--model", pretrained_directory, "--train", tmp_path / "text", "--epochs", "6"]
    status, out, _ = run_cli(*command, "--class-weights", "--out", tmp_path / "out")
    assert status == 0
    assert re.search(r"confusion.*\n\(1\) food +\d +\. +\.\n", out)
    assert run_cli(*command, "--class-weights", "balanced", "--out", tmp_path / "out")[:2] == (0, out)
    assert clozekit.evaluate(tmp_path / "out", tmp_path / "text")["rows"] == 120


def test_rcqa_is_split_by_year(pretrained_directory, tmp_path):
    documents = [{"text": "el pan de hoy", "score": 4}, {"text": "el gol, el pan", "score": 1}]
    rows = [
        {
            "qid": index,
            "question": f"de {index}",
            "answer": "pan",
            "timestamp": f"{year}/03/01",
            "documents": documents,
        }
        for index, year in enumerate([2005] * 8 + [2009] * 5 + [2011] * 3)
    ]
    (tmp_path / "all.json.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    result = run_finetune("qa", pretrained_directory, tmp_path / "all.json.gz", tmp_path / "out", 2)
    assert (result["dev"]["rows"], result["test"]["rows"]) == (10, 6)
    assert clozekit.evaluate(tmp_path / "out", tmp_path / "all.json.gz")["rows"] == 6
