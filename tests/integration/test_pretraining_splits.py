"""No document of the dev split is trained on and, with `--pairs`, no sentence."""

import random
from itertools import pairwise, product
from unittest.mock import patch

import numpy as np
import pytest
from support.interruption import interrupt_at_step

import clozekit
from clozekit import ClozekitError
from clozekit.commands import pretrain
from clozekit.pipelines import pretraining_data
from clozekit.schemas.manifest import read_manifest

SENTENCES = [" ".join(words) for words in product(["el", "pan", "gol", "de", "hoy"], repeat=4)][:601]
CHAIN = list(pairwise(SENTENCES[:201]))
SMALL_RUN = {"pairs": True, "layers": 1, "width": 32, "max_length": 32, "batch_size": 2, "steps": 1}


def write_pairs(path, pairs, lines_per_document=None):
    lines = [
        f"{first}\t{second}\n" + "\n" * bool(lines_per_document and number % lines_per_document == 0)
        for number, (first, second) in enumerate(pairs, 1)
    ]
    path.write_text("".join(lines), encoding="utf-8")
    return path


def read_sentences(subset):
    starts, ends = subset.sentences.get_bounds(np.arange(len(subset.sentences)))
    return [tuple(subset.corpus.ids[start:end]) for start, end in zip(starts, ends, strict=True)]


def count_split_pairs(corpus_path, output_directory, **options):
    """Pretrain, assert that the splits share no sentence, and return the numbers of training pairs and dev pairs."""
    with (
        patch.object(pretrain, "build_sequence_plan", wraps=pretrain.build_sequence_plan) as build_plan,
        patch.object(pretrain, "LanguageModelEvaluator", wraps=pretrain.LanguageModelEvaluator) as build_evaluator,
    ):
        clozekit.pretrain(corpus_path, out=output_directory, **SMALL_RUN | options)
    train, dev = read_sentences(build_plan.call_args.args[0]), read_sentences(build_evaluator.call_args.args[0])
    assert set(train).isdisjoint(dev)
    return len(train) // 2, len(dev) // 2


@pytest.mark.parametrize(
    ("pairs", "lines_per_document", "min_train_count"),
    [
        (CHAIN, None, 178),
        (random.Random(0).sample(CHAIN, 200), None, 140),
        ([(SENTENCES[index % 50], SENTENCES[50 + index]) for index in range(200)], None, 180),
        ([(SENTENCES[index ^ 1], SENTENCES[index]) for index in range(200)], None, 180),
        ([*CHAIN[:100], *((sentence, SENTENCES[0]) for sentence in SENTENCES[300:400])], None, 175),
        ([(SENTENCES[index], SENTENCES[300 + index * bool(index % 10)]) for index in range(200)], 10, 160),
    ],
    ids=["chain", "shuffled-chain", "shared-premise", "both-orders", "frequent-sentence", "multi-line-documents"],
)
def test_holdout_shares_no_sentence_and_drops_few_pairs(pairs, lines_per_document, min_train_count, tmp_path):
    corpus_path = write_pairs(tmp_path / "pairs.tsv", pairs, lines_per_document)
    train_count, dev_count = count_split_pairs(corpus_path, tmp_path / "out", dev_fraction=0.1)
    assert train_count >= min_train_count
    assert 18 <= dev_count <= 20


def test_pairs_that_match_an_explicit_dev_file_after_tokenization_are_dropped(tmp_path):
    corpus_path = write_pairs(tmp_path / "pairs.tsv", CHAIN)
    dev_path = write_pairs(tmp_path / "dev.tsv", [(SENTENCES[5].upper(), SENTENCES[400]), SENTENCES[401:403]])
    assert count_split_pairs(corpus_path, tmp_path / "out", dev=dev_path, lowercase=True) == (198, 2)


def test_dev_file_that_covers_the_corpus_is_rejected(tmp_path):
    corpus_path = write_pairs(tmp_path / "pairs.tsv", CHAIN)
    with pytest.raises(ClozekitError, match="200 of 200 training pairs share a sentence"):
        clozekit.pretrain(corpus_path, dev=corpus_path, out=tmp_path / "out", **SMALL_RUN)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_earlier_version", [False, True])
def test_interrupted_run_keeps_its_split(is_earlier_version, tmp_path):
    corpus_path, output_directory = write_pairs(tmp_path / "pairs.tsv", CHAIN), tmp_path / "out"

    def run_pretraining():
        clozekit.pretrain(corpus_path, out=output_directory, **SMALL_RUN | {"steps": 5})

    with patch.object(pretraining_data, "_should_remove_leaks", return_value=not is_earlier_version):
        interrupt_at_step(1, run_pretraining)
    if is_earlier_version:
        next(output_directory.rglob("resolved_settings.json")).unlink()
    interrupt_at_step(1, run_pretraining)
    run_pretraining()
    token_counts = read_manifest(output_directory).data
    assert (sum(token_counts.values()) == 200 * 8) == is_earlier_version


@pytest.mark.parametrize("has_dev_file", [False, True])
def test_duplicates_of_dev_documents_are_dropped(tokenizer_directory, tmp_path, has_dev_file):
    """The documents have equal lengths, and many differ in only one token."""
    documents = [f"{sentence} {sentence[:2]} el el el" for sentence in SENTENCES[:100]]
    (tmp_path / "train.txt").write_text("\n\n".join(documents * 2), encoding="utf-8")
    (tmp_path / "dev.txt").write_text("\n\n".join(documents[:10]), encoding="utf-8")
    options = SMALL_RUN | ({"dev": tmp_path / "dev.txt"} if has_dev_file else {"dev_fraction": 0.05}) | {"pairs": False}
    with (
        patch.object(pretrain, "build_sequence_plan", wraps=pretrain.build_sequence_plan) as build_plan,
        patch.object(pretrain, "LanguageModelEvaluator", wraps=pretrain.LanguageModelEvaluator) as build_evaluator,
    ):
        clozekit.pretrain(tmp_path / "train.txt", tokenizer=tokenizer_directory, out=tmp_path / "out", **options)
    train, dev = (read_sentences(mock.call_args.args[0]) for mock in (build_plan, build_evaluator))
    assert set(train).isdisjoint(dev)
    assert len(train) == 2 * (100 - len(set(dev)))
