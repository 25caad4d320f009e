"""Trains on 60 classes of Banking77, and measures how well `score` separates them from the other 17."""

import argparse
import random
import tempfile
from pathlib import Path
from statistics import fmean

from sklearn.metrics import roc_auc_score

import clozekit
from benchmarks.quality.few_labels import ENGLISH_MODEL, read_dataset, sample_per_class
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments

KNOWN_CLASS_COUNT = 60


def measure_auroc(all_rows, test_rows, rows_per_class, seed):
    known_classes = random.Random(seed).sample(sorted({row["label"] for row in all_rows}), KNOWN_CLASS_COUNT)
    train_rows = sample_per_class([row for row in all_rows if row["label"] in known_classes], rows_per_class, seed)
    with tempfile.TemporaryDirectory() as directory:
        model_directory = Path(directory, "model")
        clozekit.finetune("classify", model=ENGLISH_MODEL, train=train_rows, out=model_directory, seed=seed, quiet=True)
        predictions = clozekit.load(model_directory).predict([row["text"] for row in test_rows])
    is_known = [row["label"] in known_classes for row in test_rows]
    return roc_auc_score(is_known, [prediction["score"] for prediction in predictions])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows-per-class", type=int, nargs="+", default=[5, 16])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Each selects other classes and rows.")
    arguments = parse_arguments(parser)
    rows = read_dataset("banking77", arguments.data)
    print_header("Rows per class", "AUROC", "Range")
    for rows_per_class in arguments.rows_per_class:
        scores = [measure_auroc(*rows, rows_per_class, seed) for seed in arguments.seeds]
        print_row(rows_per_class, f"{fmean(scores):.3f}", f"{min(scores):.3f} to {max(scores):.3f}")


if __name__ == "__main__":
    main()
