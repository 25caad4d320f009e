"""Compares multilingual BERT with its transfers to a Japanese and a Korean vocabulary, by tokens and task scores.

`transferred` is `pretrain --model --tokenizer`. `random` copies the same shared tokens, draws the other embeddings at
random, and trains longer by the time that this saves. Every duration is CPU time on one thread. Each stage is appended
to `--results`, and skipped if it is already there. The tokenizers and models are saved beside that file.
"""

import argparse
import json
import tempfile
import time
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments, sample_rows
from benchmarks.support.row_files import read_jsonl
from clozekit.modeling.vocabulary_replacement import INPUT_EMBEDDINGS
from clozekit.pipelines.vocabulary_transfer import VocabularyTransfer

MODEL = "google-bert/bert-base-multilingual-cased"
METHODS = ("original", "transferred", "random")
CORPORA = {"ko": ["ko/raw-petitions", "ko/raw-boddari"], "ja": ["ja/raw-aozora"]}
ALGORITHMS = {"ko": "wordpiece", "ja": "bpe"}
# The task, the metric, the training file and the test files.
DATASETS = {
    "ko/sib200": ("classify", "accuracy", "train.tsv", ["dev.tsv", "test.tsv"]),
    "ko/nsmc": ("classify", "accuracy", "train.tsv.gz", ["dev.tsv"]),
    "ja/sib200": ("classify", "accuracy", "train.tsv", ["dev.tsv", "test.tsv"]),
    "ja/jsts": ("similarity", "pearson", "train-v1.3.json.gz", ["valid-v1.3.json"]),
}
RUN_OPTIONS = {"threads": 1, "quiet": True}


def compute_random_embeddings(transfer, source_weights, mapping, corpus_ids):
    """Replace `VocabularyTransfer._compute_embeddings`. The new rows have the source rows' mean and variance."""
    source, rng = source_weights[INPUT_EMBEDDINGS], np.random.default_rng(transfer.context.options.seed)
    random_rows = rng.normal(source.mean(0), source.std(0), (len(mapping), source.shape[1]))
    rows = [source[ids[0]] if len(ids) == 1 else row for ids, row in zip(mapping, random_rows, strict=True)]
    return {INPUT_EMBEDDINGS: np.array(rows, np.float32)}


@contextmanager
def measure_initialization(method):
    """Select the initialization of `method`, and yield a list that receives its duration."""
    durations, initialize = [], VocabularyTransfer._initialize

    def initialize_with_timer(*arguments):
        start_time = time.process_time()
        result = initialize(*arguments)
        durations.append(time.process_time() - start_time)
        return result

    use_random = patch.object(VocabularyTransfer, "_compute_embeddings", compute_random_embeddings)
    with (
        patch.object(VocabularyTransfer, "_initialize", initialize_with_timer),
        use_random if method == "random" else nullcontext(),
    ):
        yield durations


class Experiment:
    def __init__(self, arguments):
        self.arguments, self.directory = arguments, arguments.results.with_suffix("")
        self.directory.mkdir(parents=True, exist_ok=True)

    def run_stage(self, key, measure):
        """Return the stored result for `key`, or store that of `measure`."""
        path = self.arguments.results
        if stored := [result for result in (read_jsonl(path) if path.exists() else []) if result["run"] == key]:
            return stored[0]
        start_time = time.process_time()
        result = {"run": key, **measure(), "cpu_seconds": time.process_time() - start_time}
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(result), file=file)
        return result

    def get_corpus(self, language):
        return [self.arguments.data / name for name in CORPORA[language]]

    def read_rows(self, dataset):
        task, _, train_name, test_names = DATASETS[dataset]
        directory, arguments = self.arguments.data / dataset, self.arguments
        test_rows = [row for name in test_names for row in sample_rows(task, directory / name, arguments.test_rows)]
        return sample_rows(task, directory / train_name, arguments.train_rows), test_rows

    def train_tokenizer(self, language):
        vocab_size = self.arguments.vocab_size
        output_directory = self.directory / f"{language}-{vocab_size}"
        options = {"algorithm": ALGORITHMS[language], "segmenter": "none", "vocab_size": vocab_size}
        clozekit.tokenizer(self.get_corpus(language), out=output_directory, **options, **RUN_OPTIONS)
        return output_directory

    def count_tokens(self, dataset, tokenizer_directory):
        texts = [row["text"] for row in self.read_rows(dataset)[1]]
        return [len(clozekit.load_tokenizer(name).encode_flat(texts).ids) for name in (MODEL, tokenizer_directory)]

    def pretrain_model(self, method, tokenizer_directory, language, seed):
        """Return the stage's result, whose `out` is the model."""
        if method == "original":
            return {"run": [], "out": MODEL}
        minutes, options = self.arguments.minutes, self.arguments.pretrain_options
        key = ["pretrain", tokenizer_directory.name, method, minutes, options, seed]
        if method == "random":
            minutes += self.pretrain_model("transferred", tokenizer_directory, language, seed)["initial_seconds"] / 60

        def measure():
            output_directory = self.directory / f"{tokenizer_directory.name}-{method}-{minutes:.2f}-{seed}"
            cpu_clock = patch("clozekit.training.loop.time", SimpleNamespace(monotonic=time.process_time))
            with cpu_clock, measure_initialization(method) as durations:
                result = clozekit.pretrain(
                    self.get_corpus(language),
                    model=MODEL,
                    tokenizer=tokenizer_directory,
                    out=output_directory,
                    minutes=minutes,
                    seed=seed,
                    **options | RUN_OPTIONS,
                )
            return result | {"initial_seconds": sum(durations)}

        return self.run_stage(key, measure)

    def score_model(self, pretraining, dataset, seed):
        arguments, (task, metric, _, _) = self.arguments, DATASETS[dataset]

        def measure():
            (train_rows, test_rows), options = self.read_rows(dataset), arguments.finetune_options | RUN_OPTIONS
            with tempfile.TemporaryDirectory() as directory:
                result = clozekit.finetune(
                    task,
                    model=pretraining["out"],
                    train=train_rows,
                    test=test_rows,
                    out=directory,
                    seed=seed,
                    **options,
                )
            return {"score": result["test"]["metrics"][metric]}

        settings = [arguments.train_rows, arguments.test_rows, arguments.finetune_options, seed]
        return self.run_stage(["finetune", dataset, *settings, pretraining["run"]], measure)["score"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("languages", nargs="*", choices=CORPORA, help="By default both.")
    parser.add_argument("--datasets", nargs="*", choices=DATASETS, default=list(DATASETS), help="To fine-tune on.")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--minutes", type=float, default=85, help="CPU minutes of training after the initialization.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--vocab-size", type=int, default=24_000)
    parser.add_argument("--train-rows", type=int, default=4000, help="Maximum per dataset.")
    parser.add_argument("--test-rows", type=int, default=2000, help="Maximum per file.")
    parser.add_argument("--pretrain-options", type=json.loads, default={}, help="A JSON object.")
    parser.add_argument("--finetune-options", type=json.loads, default={}, help="A JSON object.")
    parser.add_argument("--results", type=Path, default=Path("runs/vocabulary-transfer.jsonl"))
    arguments = parse_arguments(parser)
    experiment = Experiment(arguments)
    tokenizers = {language: experiment.train_tokenizer(language) for language in arguments.languages or CORPORA}
    languages = {dataset: dataset[:2] for dataset in DATASETS if dataset[:2] in tokenizers}

    print_header("Data", "Original tokens", "New tokens", "Change")
    for dataset, language in languages.items():
        source_count, count = experiment.count_tokens(dataset, tokenizers[language])
        print_row(dataset, source_count, count, f"{count / source_count - 1:+.1%}")
    print_header("Data", "Seed", "Method", "Steps", "Masked-LM loss", "Score")
    datasets = [dataset for dataset in arguments.datasets if dataset in languages]
    for seed, dataset, method in product(arguments.seeds, datasets, arguments.methods):
        pretraining = experiment.pretrain_model(method, tokenizers[languages[dataset]], languages[dataset], seed)
        loss = f"{pretraining['dev']['metrics']['loss']:.2f}" if "dev" in pretraining else ""
        score = experiment.score_model(pretraining, dataset, seed)
        print_row(dataset, seed, method, pretraining.get("steps", ""), loss, f"{score:.3f}")


if __name__ == "__main__":
    main()
