"""Compares the default Japanese and Korean tokenizers with MeCab and WordPiece, which segment at inference.

For each language, two models differ only in the tokenizer: they have the same architecture, vocabulary size, corpus and
number of pretraining tokens. Each is fine-tuned on three kinds of task with the same seeds. Every score is appended to
`results.jsonl`, and the same command resumes an interrupted benchmark.
"""

import argparse
import csv
import statistics
import time
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import (
    crop_to_answer_sentence,
    parse_arguments,
    read_corpus,
    read_jsick,
    read_korquad,
    sample_rows,
)
from benchmarks.support.stored_runs import load_or_compute


class Dataset(NamedTuple):
    language: str
    task: str
    train_file: str | None
    test_file: str | None
    epochs: int
    metric: str


VOCAB_SIZE, BATCH_SIZE, LEARNING_RATE = 16_000, 32, 1e-3
MAX_TRAIN_ROWS, MAX_TEST_ROWS, MAX_ROWS_PER_WORK = 10_000, 5_000, 25
PRETRAINING_STEPS = {"ja": 1000, "ko": 600}
TOKENIZER_OPTIONS = {"mecab": {"segmenter": "mecab"}, "default": {}}
DATASETS = {
    "ja/jsick": Dataset("ja", "classify", None, None, 3, "accuracy"),  # split by read_jsick
    "ja/raw-aozora": Dataset("ja", "classify", None, None, 2, "accuracy"),  # split by read_author_rows
    "ja/stockmark-ner": Dataset("ja", "tag", "split/train.json", "split/dev.json", 3, "f1"),
    "ja/jsquad": Dataset("ja", "qa", "test-v1.3.json", "valid-v1.3.json", 1, "f1"),
    "ko/nsmc": Dataset("ko", "classify", "train.tsv.gz", "dev.tsv", 2, "accuracy"),
    "ko/klue-ner": Dataset("ko", "tag", "split/train.tsv.gz", "split/dev.tsv", 3, "f1"),
    "ko/korquad": Dataset("ko", "qa", None, None, 1, "f1"),  # split by read_korquad
}


def write_corpus(language, data_directory, path):
    """Write JaQuAD's Wikipedia paragraphs for Japanese, and news, reviews and petitions for Korean."""
    if language == "ja":
        test_contexts = {
            row["context"].partition("[SEP] ")[2]
            for row in sample_rows("qa", data_directory / "ja/jsquad/valid-v1.3.json", 10**6)
        }
        rows = sample_rows("qa", data_directory / "ja/jaquad/train", 10**6)
        documents = sorted({row["context"] for row in rows} - test_contexts)
    else:
        documents = [read_corpus(data_directory / "ko" / name) for name in ("raw-boddari", "raw-petitions")]
    path.write_text("\n\n".join(documents), encoding="utf-8")


def read_author_rows(corpus_directory):
    """Return training rows and test rows of short paragraphs, labelled by author. Every fourth work is held out."""
    sources = csv.DictReader((corpus_directory / "sources.tsv").read_text("utf-8").splitlines(), delimiter="\t")
    works = zip(sources, read_corpus(corpus_directory).strip().split("\n\n"), strict=True)
    train_rows, test_rows = [], []
    for index, (source, work) in enumerate(works):
        rows = [{"text": line, "label": source["author"]} for line in work.splitlines() if 30 <= len(line) <= 80]
        (train_rows if index % 4 else test_rows).extend(rows[:MAX_ROWS_PER_WORK])
    return train_rows, test_rows


@cache
def load_splits(name, data_directory):
    """Return the training rows and the test rows of the dataset `name`."""
    dataset = DATASETS[name]
    if name == "ko/korquad":
        splits = read_korquad(data_directory)
    elif name == "ja/raw-aozora":
        splits = read_author_rows(data_directory / name)
    elif name == "ja/jsick":
        splits = read_jsick(data_directory, "classify")
    else:
        row_limits = {dataset.train_file: MAX_TRAIN_ROWS, dataset.test_file: MAX_TEST_ROWS}
        splits = [sample_rows(dataset.task, data_directory / name / file, limit) for file, limit in row_limits.items()]
    return [list(map(crop_to_answer_sentence, rows)) for rows in splits] if dataset.task == "qa" else splits


def pretrain_model(language, tokenizer, arguments):
    corpus_path = arguments.out / f"{language}.txt"
    write_corpus(language, arguments.data, corpus_path)
    result = clozekit.pretrain(
        corpus_path,
        out=arguments.out / f"{language}-{tokenizer}",
        size=arguments.size,
        vocab_size=VOCAB_SIZE,
        steps=round(PRETRAINING_STEPS[language] * arguments.scale),
        device=arguments.device,
        threads=arguments.threads,
        **TOKENIZER_OPTIONS[tokenizer],
    )
    return {"result": result}


def finetune_model(name, tokenizer, seed, arguments):
    dataset, (train_rows, test_rows) = DATASETS[name], load_splits(name, arguments.data)
    model_directory = arguments.out / "finetuned"
    options = {"device": arguments.device, "threads": arguments.threads, "quiet": True}
    clozekit.finetune(
        dataset.task,
        model=arguments.out / f"{dataset.language}-{tokenizer}",
        train=train_rows,
        out=model_directory,
        dev_fraction=0.03,
        epochs=dataset.epochs,
        eval_every=10**6,  # evaluates only the last step, so that no score depends on the small dev split
        batch_size=BATCH_SIZE,
        lr=LEARNING_RATE,
        seed=seed,
        overwrite=True,
        **options,
    )
    return {"metrics": clozekit.evaluate(model_directory, test_rows, **options)["metrics"]}


def measure_or_load(measure, key, arguments):
    """Return the stored result of `measure(*key, arguments)`, with its CPU seconds."""

    def measure_with_time():
        start_time = time.process_time()
        return measure(*key, arguments) | {"cpu_seconds": round(time.process_time() - start_time)}

    return load_or_compute(arguments.out / f"{'-'.join(map(str, key)).replace('/', '-')}.json", measure_with_time)


def format_mean(values):
    """Return the mean of `values` and its standard error."""
    return f"{statistics.mean(values):+.2f} ± {statistics.stdev(values) / len(values) ** 0.5:.2f}"


def print_scores(scores, seeds):
    """Print `scores`, which is keyed by dataset, tokenizer and seed."""
    print_header("Data", "Task", "Metric", "`--segmenter mecab`", "Default", "Difference")
    differences = {
        name: [scores[name, "default", seed] - scores[name, "mecab", seed] for seed in seeds] for name in DATASETS
    }
    for name, dataset in DATASETS.items():
        means = [statistics.mean(scores[name, tokenizer, seed] for seed in seeds) for tokenizer in TOKENIZER_OPTIONS]
        print_row(
            name, dataset.task, dataset.metric, *(f"{mean:.1f}" for mean in means), format_mean(differences[name])
        )
    print(
        "\nMean, with the standard error over seeds:",
        format_mean(list(map(statistics.mean, zip(*differences.values(), strict=True)))),
    )
    print("Mean, with the standard error over datasets:", format_mean(list(map(statistics.mean, differences.values()))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/segmenter-free"), help="Directory that keeps the results."
    )
    parser.add_argument("--size", default="tiny", help="The --size of pretrain.")
    parser.add_argument("--scale", type=float, default=1, help="Multiplier for the pretraining steps.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Two or more fine-tuning seeds.")
    parser.add_argument("--device")
    parser.add_argument("--threads", type=int)
    arguments = parse_arguments(parser)
    arguments.out.mkdir(parents=True, exist_ok=True)
    scores = {}
    for seed, (name, dataset), tokenizer in product(arguments.seeds, DATASETS.items(), TOKENIZER_OPTIONS):
        measure_or_load(pretrain_model, (dataset.language, tokenizer), arguments)
        metrics = measure_or_load(finetune_model, (name, tokenizer, seed), arguments)["metrics"]
        scores[name, tokenizer, seed] = 100 * metrics[dataset.metric]
    print_scores(scores, arguments.seeds)


if __name__ == "__main__":
    main()
