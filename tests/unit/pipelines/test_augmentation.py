import random

import numpy as np
import pytest
from support.samples import generate_sentence

from clozekit.pipelines.distillation.augmentation import Augmenter
from clozekit.schemas.records import Record, Span
from clozekit.tokens.serialization import load_tokenizer


@pytest.fixture(scope="module")
def augment_records(tokenizer_directory):
    tokenizer = load_tokenizer(tokenizer_directory)
    embeddings = np.random.default_rng(0).normal(size=(tokenizer.vocab_size, 8)).astype(np.float32)
    return lambda records, count, seed=0: list(Augmenter(tokenizer, embeddings, seed).iter_records(records, count))


def generate_texts(count):
    rng = random.Random(0)
    return [generate_sentence(rng, "food") for _ in range(count)]


def test_augmented_records_are_new_unlabelled_and_seeded(augment_records):
    records = [Record(text, text2=text[::-1], label="food") for text in generate_texts(20)]
    augmented = augment_records(records, 200)
    assert augmented == augment_records(records, 200) != augment_records(records, 200, seed=1)
    assert len({record.inputs for record in augmented} - {record.inputs for record in records}) > 180
    assert all(record.label is None and record.text.strip() and record.text2.strip() for record in augmented)


def test_relation_arguments_keep_their_text_and_type(augment_records):
    rng, records = random.Random(0), []
    for index, text in enumerate(generate_texts(50)):
        starts = (rng.randrange(len(text) - 3) for _ in range(2))  # inside tokens, overlapping, and in any order
        records.append(Record(text, arguments=tuple(Span(start, start + 3, str(index)) for start in starts)))
    for record in augment_records(records, 500):
        source = records[int(record.arguments[0].label)]
        expected = [(source.text[start:end], label) for start, end, label in source.arguments]
        assert [(record.text[start:end], label) for start, end, label in record.arguments] == expected


def test_texts_without_tokens_are_kept(augment_records):
    records = [Record("\u200b"), Record(" ", question="pan"), Record("")]
    assert {record.text for record in augment_records(records, 30)} >= {"", " "}
