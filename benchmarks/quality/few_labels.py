"""Learning curves of `finetune classify` with default options, beside the best linear probe and SetFit.

Each run is appended to `--results`, and skipped if it is already there. The plot is saved beside that file.
"""

import argparse
import json
import random
import tempfile
import time
from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import torch
from matplotlib.figure import Figure

import clozekit
from benchmarks.reference.few_labels import embed_rows, run_setfit, score_best_probe
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments, sample_rows
from benchmarks.support.row_files import read_jsonl
from clozekit.storage.hub import resolve_model_path

ENGLISH_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# The model, the training file, the test files, and the maximum number of test rows.
DATASETS = {
    "banking77": (ENGLISH_MODEL, "en/banking77/train.csv", ["en/banking77/test.csv"], None),
    **{
        f"sib200-{language}": (
            ENGLISH_MODEL if language == "en" else MULTILINGUAL_MODEL,
            f"{language}/sib200/train.tsv",
            [f"{language}/sib200/{split}.tsv" for split in ("dev", "test")],
            None,
        )
        for language in ("en", "ko", "ja", "es")
    },
    "nsmc": (MULTILINGUAL_MODEL, "ko/nsmc/*train*", ["ko/nsmc/*dev*"], 1000),
}
METHODS = ("clozekit", "probe", "setfit")


@cache
def read_dataset(name, data_directory):
    _, train_path, test_paths, test_row_count = DATASETS[name]
    test_rows = [row for path in test_paths for row in sample_rows("classify", data_directory / path, test_row_count)]
    test_texts = {row["text"].casefold().strip() for row in test_rows}
    train_rows = sample_rows("classify", data_directory / train_path, None)
    return [row for row in train_rows if row["text"].casefold().strip() not in test_texts], test_rows


def sample_per_class(rows, rows_per_class, seed):
    rows_by_label = defaultdict(list)
    for row in random.Random(seed).sample(rows, len(rows)):
        rows_by_label[row["label"]].append(row)
    return [row for class_rows in rows_by_label.values() for row in class_rows[:rows_per_class]]


def run_clozekit(model_name, train_rows, test_rows, seed):
    with tempfile.TemporaryDirectory() as directory:
        model_directory, start_time = Path(directory, "model"), time.process_time()
        clozekit.finetune(
            "classify", model=model_name, train=train_rows, out=model_directory, seed=seed, threads=1, quiet=True
        )
        cpu_seconds = time.process_time() - start_time
        metrics = clozekit.evaluate(model_directory, test_rows, threads=1, quiet=True)["metrics"]
    return {"accuracy": metrics["accuracy"], "ece": metrics["ece"], "cpu_seconds": cpu_seconds}


def measure_run(data_directory, method, name, rows_per_class, seed):
    (all_rows, test_rows), model_name = read_dataset(name, data_directory), str(resolve_model_path(DATASETS[name][0]))
    train_rows = sample_per_class(all_rows, rows_per_class, seed)
    if method == "clozekit":
        return run_clozekit(model_name, train_rows, test_rows, seed)
    if method == "setfit":
        return dict(zip(("accuracy", "cpu_seconds"), run_setfit(model_name, train_rows, test_rows, seed), strict=True))
    train_labels, test_labels = ([row["label"] for row in rows] for rows in (train_rows, test_rows))
    train_embeddings, test_embeddings = embed_rows(model_name, train_rows), embed_rows(model_name, test_rows)
    return {"accuracy": score_best_probe(train_embeddings, train_labels, test_embeddings, test_labels)}


def read_results(path):
    return {tuple(result["run"]): result for result in read_jsonl(path)} if path.exists() else {}


def print_comparison(results, reference):
    """Print the means over the seeds that both clozekit and `reference` have."""
    pairs_by_cell = defaultdict(list)
    for (method, name, rows_per_class, seed), result in sorted(results.items()):
        if method == "clozekit" and (other := results.get((reference, name, rows_per_class, seed))):
            pairs_by_cell[name, rows_per_class].append((result, other))
    print_header("Data", "Rows per class", "Seeds", "clozekit", reference, "ECE", "CPU seconds", f"of {reference}")
    for cell, pairs in pairs_by_cell.items():
        clozekit_means, reference_means = (
            {key: fmean(run[key] for run in runs) for key in runs[0].keys() - {"run"}}
            for runs in zip(*pairs, strict=True)
        )
        scores = (
            f"{value:.3f}" for value in (clozekit_means["accuracy"], reference_means["accuracy"], clozekit_means["ece"])
        )
        print_row(
            *cell,
            len(pairs),
            *scores,
            *(round(means.get("cpu_seconds", 0)) or "" for means in (clozekit_means, reference_means)),
        )


def plot_learning_curves(results, path):
    """Draw each method's mean accuracy over its seeds, and a dot for each run."""
    figure = Figure(figsize=(9, 5.2), layout="constrained")
    for axes, name in zip(figure.subplots(2, 3).flat, DATASETS, strict=True):
        for method, color in zip(METHODS, ("#0072B2", "#777777", "#D55E00"), strict=True):
            accuracies = defaultdict(list)
            for (*key, rows_per_class, _), result in sorted(results.items()):
                if key == [method, name]:
                    accuracies[rows_per_class].append(result["accuracy"])
                    axes.plot(rows_per_class, result["accuracy"], ".", color=color, alpha=0.35)
            axes.plot(list(accuracies), list(map(fmean, accuracies.values())), "o-", color=color, label=method, ms=4)
        axes.set(title=name, xscale="log")
        axes.set_xticks(ticks := sorted({run[2] for run in results if run[1] == name}), labels=ticks)
        axes.minorticks_off()
    figure.supxlabel("Training rows per class")
    figure.supylabel("Test accuracy")
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=DATASETS, help="By default all.")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--rows-per-class", type=int, nargs="+", default=[5, 16, 64])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="Each samples other training rows.")
    parser.add_argument("--results", type=Path, default=Path("runs/few-labels.jsonl"))
    arguments = parse_arguments(parser)
    torch.set_num_threads(1)
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    for run in product(arguments.methods, arguments.datasets or DATASETS, arguments.rows_per_class, arguments.seeds):
        if run not in read_results(arguments.results):
            result = {"run": run, **measure_run(arguments.data, *run)}
            with arguments.results.open("a", encoding="utf-8") as file:
                print(json.dumps(result), file=file)
    for reference in METHODS[1:]:
        print_comparison(read_results(arguments.results), reference)
    plot_learning_curves(read_results(arguments.results), arguments.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
