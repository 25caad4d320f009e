"""`distill`. test_task_contract.py runs it for every task."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support.distillation import use_small_distillation
from support.interruption import interrupt_at_step
from support.parity import assert_loads_in_transformers, assert_same_weights
from support.samples import generate_classification_rows, generate_entity_rows, save_random_model
from support.task_rows import generate_similarity_rows
from support.tokenizer_builders import run_tokenizer_command
from support.waiting import TIMEOUT_SECONDS

import clozekit
from clozekit import ClozekitError
from clozekit.pipelines.distillation import student, teacher_outputs, transfer_set
from clozekit.pipelines.distillation.targets import TargetBuilder
from clozekit.schemas.records import Record

TOPICS = {"id2label": dict(enumerate(["food", "sport", "weather"])), "num_labels": 3}
RECORDS = [Record(row["text"]) for row in generate_classification_rows(5, 9)]


@pytest.fixture(autouse=True)
def scale_constants(monkeypatch):
    use_small_distillation(monkeypatch)


@pytest.fixture
def options(classifier_directory, train_csv, tmp_path):
    return {"teacher": classifier_directory, "train": train_csv, "out": tmp_path / "student", "precision": "fp32"}


@pytest.fixture(scope="module")
def other_tokenizer_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("other_tokenizer")
    texts = [row["text"] for row in generate_classification_rows(200)]
    tokenizer_directory = run_tokenizer_command(directory, texts, vocab_size=110)
    return save_random_model("bert", "words", tokenizer_directory, directory / "model")


def test_command_prints_both_models_and_writes_them_to_the_model_card(options, run_cli):
    flags = ["--train", options["train"], "--out", options["out"], "--steps", 5]
    status, stdout, _ = run_cli("distill", options["teacher"], *flags, "--speedup", 2)
    assert status == 0
    for text in (stdout, (options["out"] / "README.md").read_text("utf-8")):
        assert all(word in text for word in ("teacher", "student", "rows/s", "MB", "95% confidence interval"))
    (leaderboard,) = clozekit.compare([options["teacher"], options["out"]], out=options["out"].with_suffix(".md"))[
        "tasks"
    ].values()
    assert len(leaderboard["models"]) == 2


@pytest.mark.parametrize(("dev_label", "is_reported"), [("weather", False), ("politics", True)])
def test_dev_label_is_unseen_only_if_the_teacher_lacks_it(options, dev_label, is_reported):
    train = [row for row in generate_classification_rows(60) if row["label"] != "weather"]
    dev = [*generate_classification_rows(12, 5), {"text": "llueve hoy", "label": dev_label}]
    result = clozekit.distill(**options | {"train": train}, dev=dev, speedup=2, steps=1)
    assert ("unseen_labels" in {finding["kind"] for finding in result["findings"]}) == is_reported


def test_student_of_each_architecture_loads_in_transformers(model_type, options, tokenizer_directory, tmp_path):
    sizes = {"n_heads" if model_type == "distilbert" else "num_attention_heads": 4}
    teacher = save_random_model(model_type, "classes", tokenizer_directory, tmp_path / "teacher", **TOPICS, **sizes)
    clozekit.distill(**options | {"teacher": teacher}, speedup=2, steps=2)
    assert clozekit.load(options["out"]).backend.network.config.num_heads < 4
    assert_loads_in_transformers(options["out"], "classes", RECORDS)


def test_student_with_a_pooling_layer_and_fewer_heads_loads_in_transformers(options, tokenizer_directory, tmp_path):
    base_model = save_random_model("bert", "words", tokenizer_directory, tmp_path / "base", num_attention_heads=4)
    clozekit.finetune("classify", model=base_model, train=options["train"], steps=2, out=tmp_path / "teacher")
    clozekit.distill(**options | {"teacher": tmp_path / "teacher"}, speedup=2.5, steps=2)
    encoder = clozekit.load(options["out"]).backend.network.encoder
    assert (encoder.config.num_heads < 4, type(encoder.layers[-1]).__name__) == (True, "MeanLayer")
    assert_loads_in_transformers(options["out"], "classes", RECORDS)


def test_teacher_that_runs_in_the_adapter_loses_layers(options, tokenizer_directory, tmp_path):
    teacher = save_random_model("mpnet", "classes", tokenizer_directory, tmp_path / "teacher", **TOPICS)
    result = clozekit.distill(**options | {"teacher": teacher}, speedup=2, steps=2)
    assert (result["comparison"]["teacher"]["layers"], result["comparison"]["student"]["layers"]) == (3, 1)
    assert_loads_in_transformers(options["out"], "classes", RECORDS)


def test_student_decodes_the_tags_of_a_published_teacher_like_the_teacher(options, tokenizer_directory, tmp_path):
    labels = dict(enumerate(["I-food", "O", "I-sport", "I-place"]))  # IOB1, in an arbitrary order
    teacher = save_random_model(
        "bert", "tags", tokenizer_directory, tmp_path / "teacher", id2label=labels, num_labels=4
    )
    rows = generate_entity_rows(40)
    clozekit.distill(teacher, train=rows, out=options["out"], speedup=1, steps=1, lr=1e-9, precision="fp32")
    expected, actual = (
        clozekit.predict(path, rows, precision="fp32", min_score=0) for path in (teacher, options["out"])
    )
    spans = [
        [[entity["start"], entity["end"], entity["label"]] for entity in row["entities"]] for row in expected + actual
    ]
    assert any(spans)
    assert sum(first == second for first, second in zip(spans[:40], spans[40:], strict=True)) >= 38


def test_vocabulary_is_pruned_by_default(options, monkeypatch, tmp_path):
    monkeypatch.setattr(student, "DEFAULT_VOCAB_SIZE", 1)
    monkeypatch.setattr("clozekit.tokens.pruning.prune_tokenizer.__defaults__", ((), 1, None))
    rows = [row for row in generate_classification_rows(90) if row["label"] != "weather"]
    directories = {True: options["out"], False: tmp_path / "unpruned"}
    for is_pruned, directory in directories.items():
        clozekit.distill(**options | {"train": rows, "out": directory}, speedup=2, steps=2, prune_vocabulary=is_pruned)
    sizes = [clozekit.load_tokenizer(path).vocab_size for path in (*directories.values(), options["teacher"])]
    assert sizes[0] < sizes[1] == sizes[2]
    assert_loads_in_transformers(options["out"], "classes", RECORDS)


def test_student_with_another_tokenizer_learns_a_classifier(options, other_tokenizer_model):
    result = clozekit.distill(**options, student=other_tokenizer_model, test=generate_classification_rows(40, 5))
    assert result["comparison"]["student"]["score"] > 0.8
    assert_loads_in_transformers(options["out"], "classes", RECORDS)


def test_unlabeled_rows_are_trained_on_unless_they_are_held_out(options, tmp_path, monkeypatch):
    test_rows, unlabeled_rows = generate_classification_rows(10, 5), generate_classification_rows(10, 6)
    path = tmp_path / "unlabeled.txt"
    path.write_text("\n".join(row["text"].upper() for row in test_rows + unlabeled_rows * 2), "utf-8")
    build_transfer_set, texts = transfer_set.TransferEncoder.build_transfer_set, []

    def record_unlabeled_texts(encoder, train, unlabeled, *arguments):
        texts.extend(record.text for record in unlabeled)
        return build_transfer_set(encoder, train, unlabeled, *arguments)

    monkeypatch.setattr(transfer_set.TransferEncoder, "build_transfer_set", record_unlabeled_texts)
    clozekit.distill(**options, unlabeled=path, test=test_rows, speedup=2, steps=1)
    assert texts == [row["text"].upper() for row in unlabeled_rows]


def test_held_out_texts_reach_training_through_neither_pairs_nor_whitespace(
    get_finetuned_directory, tmp_path, monkeypatch
):
    train, dev, sources = generate_similarity_rows(30, 0), generate_similarity_rows(12, 1), []
    first, second, _ = dev[0]
    unlabeled = [{first: row[second], second: row[first]} for row in dev + generate_similarity_rows(5, 2)]
    respaced = [row | {first: row[first].replace(" ", "  ")} for row in dev]
    build_transfer_set = transfer_set.TransferEncoder.build_transfer_set

    def record_sources(encoder, *arguments):
        sources.extend(arguments[:2])
        return build_transfer_set(encoder, *arguments)

    monkeypatch.setattr(transfer_set.TransferEncoder, "build_transfer_set", record_sources)
    teacher = get_finetuned_directory("siamese")
    clozekit.distill(teacher, train=train + respaced, dev=dev, unlabeled=unlabeled, out=tmp_path, speedup=2, steps=1)
    assert list(map(len, sources)) == [30, 5]


def test_windows_of_a_document_share_the_target_of_its_pooled_logits(classifier_directory):
    task = clozekit.load(classifier_directory).task
    (encoded,) = task.encode_records([Record("el año de hoy " * 20)])
    (example,) = task.join_pooled_windows(encoded.examples)
    logits = np.zeros((len(encoded.examples), 3), np.float32)
    logits[0], logits[1] = [3, 0, 0], [10, 20, 10]  # the second window dominates
    builder = TargetBuilder(task, {"classes": "cross_entropy"}, {"classes": 1})
    head_input = builder.build_example(example, {"classes": logits}).head_inputs["classes"]
    assert head_input.target_count == head_input.extras["weights"].sum() == 1
    assert head_input.targets[0] == pytest.approx([0, 1, 0], abs=1e-3)


def test_student_far_below_its_teacher_is_flagged(options, caplog):
    result = clozekit.distill(**options, test=generate_classification_rows(60, 5), speedup=2, steps=4, lr=0.5)
    assert "far_below_teacher" in result["flags"]
    assert "--unlabeled" in caplog.text


def test_dev_rows_that_the_teacher_may_have_trained_on_are_reported(options, caplog):
    clozekit.distill(**options, speedup=2, steps=1)
    assert "teacher's dev split" not in caplog.text
    clozekit.distill(**options, speedup=2, steps=1, seed=1, overwrite=True)
    assert "teacher's dev split" in caplog.text


def test_resumed_run_has_the_same_weights_and_does_not_run_the_teacher_again(options, tmp_path, monkeypatch):
    options |= {"speedup": 2, "steps": 12}
    clozekit.distill(**options | {"out": tmp_path / "expected"})
    interrupt_at_step(5, lambda: clozekit.distill(**options))
    monkeypatch.delattr(teacher_outputs, "_write_chunk")
    clozekit.distill(**options)
    assert_same_weights(options["out"], tmp_path / "expected", tolerance=0)


@pytest.mark.slow
def test_two_processes_match_one(options, tmp_path, monkeypatch):
    monkeypatch.undo()
    options |= {"speedup": 1.02, "steps": 4, "adam_epsilon": 1e-4}
    expected = clozekit.distill(**options | {"out": tmp_path / "expected"})
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", *torchrun, "-m", "clozekit", "distill", "--json", *flags]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["dev"]["metrics"] == pytest.approx(expected["dev"]["metrics"], abs=1e-3)
    assert_same_weights(options["out"], tmp_path / "expected", tolerance=1e-3)


def test_invalid_requests_fail_before_any_output(
    options, pretrained_directory, exported_directory, other_tokenizer_model, get_finetuned_directory, tmp_path
):
    tagging = {"teacher": get_finetuned_directory("tag"), "train": generate_entity_rows(30)}
    similarity = {"teacher": get_finetuned_directory("siamese"), "train": generate_similarity_rows(30, 0)}
    empty_path = tmp_path / "empty.txt"
    empty_path.write_text(" \n")
    for changes, message in [
        ({"teacher": pretrained_directory}, "has no task head"),
        ({"teacher": exported_directory}, "is exported"),
        ({"speedup": 1000}, "--speedup 1000 is out of reach"),
        ({"speedup": 0.5}, "--speedup"),
        ({"speedup": 2, "student": pretrained_directory}, "omit --speedup"),
        (tagging | {"student": other_tokenizer_model}, "into other tokens than the teacher"),
        (similarity | {"student": other_tokenizer_model}, "embeddings of size 32"),
        ({"train": [{"text": f"pan {index}", "label": f"x{index % 2}"} for index in range(30)]}, "x0"),
        ({"unlabeled": empty_path}, "empty"),
    ]:
        with pytest.raises(ClozekitError, match=message):
            clozekit.distill(**options | changes)
        assert not options["out"].exists()
