"""Changes some labels at random, and measures how many of them `check --label-errors` and cleanlab rank first."""

import argparse
import csv
import random
import tempfile
import time
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import numpy as np
from cleanlab import rank
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments, sample_rows
from clozekit.baselines.word_windows import split_words
from clozekit.inference.model_directory import open_model_directory
from clozekit.inference.span_embeddings import SpanEncoder
from clozekit.schemas.option_groups import DeviceOptions
from clozekit.schemas.records import Record, Span
from clozekit.storage.hub import resolve_model_path
from clozekit.text.tag_schemes import build_word_tags

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DATASETS = {  # the task, the path, the row count and the noise rate
    "banking77": ("classify", "en/banking77/train.csv", None, 0.05),
    "banking77-300": ("classify", "en/banking77/train.csv", 300, 20 / 300),
    "sib200": ("classify", "en/sib200/*.tsv", None, 0.05),
    "sib200-300": ("classify", "en/sib200/*.tsv", 300, 20 / 300),
    "wnut17": ("tag", "en/wnut17/wnut17train.conll", None, 0.05),
}
CLEANLAB_ALPHAS, CLEANLAB_METHODS = (1, 0.1, 0.01), ("self_confidence", "normalized_margin")


def replace_labels(labels, noise_rate, seed):
    """Return `labels` with `noise_rate` of them replaced by a uniformly sampled other label."""
    rng, noisy_labels, classes = random.Random(seed), list(labels), sorted(set(labels))
    for index in rng.sample(range(len(labels)), round(noise_rate * len(labels))):
        noisy_labels[index] = rng.choice([label for label in classes if label != labels[index]])
    return noisy_labels


def add_label_noise(task, rows, noise_rate, seed):
    """Return `rows` with noise in their classes or entity types."""
    if task != "tag":
        labels = replace_labels([row["label"] for row in rows], noise_rate, seed)
        return [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
    labels = iter(replace_labels([span.label for row in rows for span in row["entities"]], noise_rate, seed))
    return [row | {"entities": tuple(span._replace(label=next(labels)) for span in row["entities"])} for row in rows]


def rank_with_clozekit(task, rows):
    """Return the row indices in the order of the CSV file, and the CPU seconds."""
    start_time = time.process_time()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "errors.csv")
        clozekit.check(task, model=MODEL, train=rows, label_errors=path, threads=1, quiet=True)
        with path.open(encoding="utf-8-sig", newline="") as file:
            return [int(row["line"]) - 1 for row in csv.DictReader(file)], time.process_time() - start_time


def label_row(row):
    return [Span(0, len(row["text"]), row["label"])]


def label_words(row):
    words = split_words(Record(row["text"]))
    tags = build_word_tags(words, row["entities"])
    return [word._replace(label=tag[2:]) for word, tag in zip(words, tags, strict=True)]


def embed_for_cleanlab(rows, list_spans):
    encoder = SpanEncoder(open_model_directory(resolve_model_path(MODEL)), 512, DeviceOptions(threads=1))
    embeddings = encoder.embed_spans([row["text"] for row in rows], list(map(list_spans, rows)), iter)
    return np.where(abs(embeddings) < 1e-12, 0, embeddings)  # subnormal products slow down the solver


def iter_cleanlab_rankings(embeddings, row_spans):
    """Yield a ranking for each regularization strength of a logistic regression and each of cleanlab's scores.

    A row's score is the minimum over its spans, which is the default of cleanlab's token classification.
    """
    _, label_ids = np.unique([span.label for spans in row_spans for span in spans], return_inverse=True)
    offsets = np.cumsum(list(map(len, row_spans)))[:-1]
    all_probabilities = [
        cross_val_predict(LogisticRegression(alpha=alpha, max_iter=1000), embeddings, label_ids, method="predict_proba")
        for alpha in CLEANLAB_ALPHAS
    ]
    for probabilities, method in product(all_probabilities, CLEANLAB_METHODS):
        scores = rank.get_label_quality_scores(label_ids, probabilities, method=method)
        yield np.argsort([span_scores.min(initial=1) for span_scores in np.split(scores, offsets)]).tolist()


def format_best_precision(seed_rankings, seed_changes):
    """Return the mean and range over the seeds, for the setting with the highest mean."""
    precisions = [
        [len(changed.intersection(ranking[: len(changed)])) / len(changed) for ranking in rankings]
        for rankings, changed in zip(seed_rankings, seed_changes, strict=True)
    ]
    best = max(zip(*precisions, strict=True), key=fmean)
    return f"{fmean(best):.3f} ({min(best):.3f} to {max(best):.3f})"


def measure_dataset(name, data_directory, seeds):
    task, path, row_count, noise_rate = DATASETS[name]
    rows = sample_rows(task, data_directory / path, row_count)
    noisy_datasets = [add_label_noise(task, rows, noise_rate, seed) for seed in seeds]
    changes = [{index for index, row in enumerate(rows) if row != noisy_rows[index]} for noisy_rows in noisy_datasets]
    rankings, cpu_seconds = zip(*(rank_with_clozekit(task, noisy_rows) for noisy_rows in noisy_datasets), strict=True)
    clozekit_cell = format_best_precision([[ranking] for ranking in rankings], changes)
    units = {"entities": itemgetter("entities"), "words": label_words} if task == "tag" else {"rows": label_row}
    for unit, list_spans in units.items():
        embeddings = embed_for_cleanlab(rows, list_spans)
        rankings = [iter_cleanlab_rankings(embeddings, list(map(list_spans, noisy))) for noisy in noisy_datasets]
        cleanlab_cell = format_best_precision(rankings, changes)
        print_row(name, f"{len(rows):,}", clozekit_cell, cleanlab_cell, unit, f"{max(cpu_seconds):.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=DATASETS, help="By default all.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Seeds of the label noise.")
    arguments = parse_arguments(parser)
    print_header("Data", "Rows", "clozekit", "cleanlab, best setting", "cleanlab's samples", "CPU seconds")
    for name in arguments.datasets or DATASETS:
        measure_dataset(name, arguments.data, arguments.seeds)


if __name__ == "__main__":
    main()
