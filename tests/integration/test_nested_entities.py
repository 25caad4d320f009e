import random

import numpy as np
import pytest
from support.interruption import interrupt_at_step
from support.parity import assert_same_weights
from support.task_rows import generate_nested_entity_rows

import clozekit
from clozekit.batching.batch import Batch
from clozekit.batching.spans import LAYER_BOUNDARY_HEAD
from clozekit.data.spans import get_reading_order, select_outermost
from clozekit.schemas.manifest import TaskSpec, read_manifest
from clozekit.schemas.records import Record, Span
from clozekit.tasks.registry import build_task
from clozekit.text.tag_schemes import build_bio_tags


def test_entities_inside_entities_and_tokens_are_learned(get_finetuned_directory):
    model = clozekit.load(get_finetuned_directory("nested"))
    entities = model.predict("de hoy arroz is 東京大学 the gol")["entities"]
    assert [(entity["text"], entity["label"]) for entity in entities] == [
        ("arroz", "food"),
        *[("東京大学", "school"), ("東京", "place"), ("大学", "place"), ("gol", "sport")],
    ]
    assert model.predict({"tokens": ["hoy", "arroz"]})["tags"] == ["O", "B-food"]


@pytest.mark.parametrize("seed", range(20))
def test_targets_decode_to_any_overlapping_spans_across_windows(seed, tokenizer_directory):
    rng, text = random.Random(seed), "el arroz 東京大学 piña 한국김치 match " * 3
    offsets = [index for index, character in enumerate(text) if character != " "]
    bounds = [
        sorted(rng.choices(offsets[start : start + rng.choice([2, 6, 40])], k=2))
        for start in rng.choices(range(60), k=7)
    ]
    spans = {Span(first, last + 1, rng.choice("ab")) for first, last in [*bounds, bounds[0]]}
    record = Record(text, entities=tuple(sorted(spans)))
    spec = TaskSpec(task="tag", variant="nested", labels=build_bio_tags("ab"), exact_spans=True, max_length=10)
    task = build_task(spec, clozekit.load_tokenizer(tokenizer_directory)).fit_limits(None, [record])
    (training,), (encoded,) = task.encode_records([record], with_targets=True), task.encode_records([record])
    assert len(encoded.examples) > 2
    targets = Batch.concatenate(training.examples).head_inputs
    logits = {head: 20 * np.eye(5, dtype=np.float32)[targets[head].targets] for head in task.tag_heads}
    # The rows of the character head are identified by their tokens and their features.
    inputs = Batch.concatenate(encoded.examples).head_inputs[LAYER_BOUNDARY_HEAD]
    rows, boundaries = np.column_stack([inputs.positions, inputs.extras["features"]]), targets[LAYER_BOUNDARY_HEAD]
    matches = (rows[:, None] == np.column_stack([boundaries.positions, boundaries.extras["features"]])).all(axis=2)
    logits[LAYER_BOUNDARY_HEAD] = 20 * (matches @ boundaries.targets).astype(np.float32)
    assert task.get_entities(task.decode_prediction(encoded, logits)) == sorted(spans, key=get_reading_order)


def test_a_run_of_format_1_resumes_with_its_flat_head(pretrained_directory, tmp_path, monkeypatch):
    options = {"model": pretrained_directory, "train": generate_nested_entity_rows(40, 0), "steps": 4}
    with monkeypatch.context() as patch:
        patch.setattr("clozekit.tasks.tag.has_overlap", lambda spans: False)
        clozekit.finetune("tag", **options, out=tmp_path / "expected")
        interrupt_at_step(2, lambda: clozekit.finetune("tag", **options, out=tmp_path / "resumed"))
    next(tmp_path.glob("resumed/**/resolved_settings.json")).unlink()
    clozekit.finetune("tag", **options, out=tmp_path / "resumed")
    assert read_manifest(tmp_path / "resumed").variant is None
    assert_same_weights(tmp_path / "resumed", tmp_path / "expected", tolerance=0)


def test_a_nested_model_links_the_outermost_entities(
    get_finetuned_directory, pretrained_directory, train_csv, tmp_path
):
    directory, text = get_finetuned_directory("nested"), "hoy 東京大学"
    clozekit.finetune(
        "classify", model=pretrained_directory, train=train_csv, entities=directory, steps=1, out=tmp_path
    )
    tagger = clozekit.load(directory)
    spans = tagger.task.get_entities(tagger.predict(text))
    assert clozekit.load(tmp_path).task.linker.find_entities([text]) == [select_outermost(spans)] != [spans]
