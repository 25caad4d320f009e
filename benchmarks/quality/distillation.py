"""Students of `distill` beside their teacher, a small model that is fine-tuned directly, and TF-IDF.

Every model is scored and timed as an int8 export. Finished models in `--directory` are reused, so a run can resume.
"""

import argparse
import json
import time
from collections import defaultdict
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments, sample_rows
from clozekit.baselines.interface import MAJORITY_BASELINE
from clozekit.data.columns import ColumnSelection
from clozekit.data.reader import load_records

TEACHER_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SMALL_ENGLISH_MODEL = {"model": "sentence-transformers/paraphrase-MiniLM-L3-v2"}
SMALL_MULTILINGUAL_MODEL = {"model": TEACHER_MODEL, "layers": 2}
TIMED_ROW_COUNT, TIMED_ROUNDS = 1000, 3
INPUT_COLUMNS = {"text", "text2", "question", "context"}


class Dataset(NamedTuple):
    task: str
    train: str
    test: str
    teacher_epochs: int
    dev_fraction: float = 0.05
    small_model: dict = SMALL_MULTILINGUAL_MODEL
    train_row_count: int | None = None  # twice as many other rows of `train` are unlabelled
    test_row_count: int | None = None
    published_teacher: str | None = None  # used without training; it was trained on answerable questions only


DATASETS = {
    "banking77": Dataset(
        "classify", "en/banking77/train.csv", "en/banking77/test.csv", 2, small_model=SMALL_ENGLISH_MODEL
    ),
    "nsmc": Dataset(
        "classify", "ko/nsmc/train.tsv.gz", "ko/nsmc/dev.tsv", 1, train_row_count=8000, test_row_count=3000
    ),
    "klue-ner": Dataset("tag", "ko/klue-ner/split/train.tsv.gz", "ko/klue-ner/split/dev.tsv", 3),
    "jsts": Dataset("similarity", "ja/jsts/train-v1.3.json.gz", "ja/jsts/valid-v1.3.json", 1, dev_fraction=0.03),
    "squad-es": Dataset("qa", "es/squad-es-v1.1/split/train.json.gz", "es/squad-es-v1.1/split/dev.json", 1),
    "squad-en": Dataset(
        "qa",
        "en/squad-v2.0/split/train.json",
        "en/squad-v2.0/split/dev.json",
        0,
        small_model=SMALL_ENGLISH_MODEL,
        published_teacher="distilbert/distilbert-base-cased-distilled-squad",
    ),
}


def remove_annotations(rows):
    return [{name: value for name, value in row.items() if name in INPUT_COLUMNS} for row in rows]


@cache
def read_dataset(name, data_directory):
    """Return the training rows, the unlabelled rows and the test rows, each as a path or a list."""
    dataset, unlabeled = DATASETS[name], None
    train, test = data_directory / dataset.train, data_directory / dataset.test
    if dataset.published_teacher:
        train, test = ([row for row in sample_rows("qa", path, None) if row["answers"]] for path in (train, test))
    if count := dataset.train_row_count:
        rows = np.random.default_rng(0).permutation(sample_rows(dataset.task, train, 3 * count)).tolist()
        train, unlabeled = rows[:count], remove_annotations(rows[count:])
    return train, unlabeled, sample_rows(dataset.task, test, dataset.test_row_count) if dataset.test_row_count else test


def train_model(arguments, name, method, seed):
    """Train and export a model unless its result is stored. `method` is teacher, small, or a speedup such as 5x."""
    dataset, (train, unlabeled, test) = DATASETS[name], read_dataset(name, arguments.data)
    directory = arguments.directory / name / f"{method}-{seed}"
    if (directory / "result.json").exists():
        return
    options = {"train": train, "dev_fraction": dataset.dev_fraction, "out": directory / "model", "seed": seed}
    start_time = time.process_time()
    if method == "teacher" and dataset.published_teacher:
        clozekit.convert(dataset.published_teacher, out=options["out"])
    elif method == "teacher":
        clozekit.finetune(dataset.task, model=TEACHER_MODEL, epochs=dataset.teacher_epochs, **options)
    elif method == "small":
        clozekit.finetune(dataset.task, **dataset.small_model, **options)
    else:
        teacher = arguments.directory / name / "teacher-0/model"
        clozekit.distill(teacher, unlabeled=unlabeled, speedup=float(method.removesuffix("x")), **options)
    cpu_seconds = time.process_time() - start_time
    clozekit.export(directory / "model", out=directory / "int8", int8=True, min_agreement=0, limit=100, overwrite=True)
    model = clozekit.load(directory / "int8")
    score = model.evaluate(test)["metrics"][model.task.main_metric]
    (directory / "result.json").write_text(json.dumps({"score": score, "cpu_seconds": cpu_seconds}))


def score_baselines(model, train, test):
    """Yield the name and score of each of the task's baselines, except the majority class."""
    task = model.task
    train, test = (load_records(task.record_schema, rows, "utf-8", ColumnSelection()).rows for rows in (train, test))
    for name, fit_baseline in task.build_baselines(test).items():
        if name != MAJORITY_BASELINE:
            scorer = task.build_bootstrap_scorer(list(zip(test, fit_baseline(train)(test), strict=True)))
            yield name, scorer(np.ones((1, len(test))))[0]


def measure_throughputs(models, rows):
    """Return each model's rows per second through `predict`, in the fastest of several alternating rounds."""
    rows, throughputs = remove_annotations(rows), defaultdict(float)
    for _, (method, model) in product(range(TIMED_ROUNDS), models.items()):
        start_time = time.perf_counter()
        model.predict(rows)
        throughputs[method] = max(throughputs[method], len(rows) / (time.perf_counter() - start_time))
    return throughputs


def print_dataset(arguments, name):
    results_by_method, exports = defaultdict(list), {}
    for path in sorted((arguments.directory / name).glob("*/result.json"), reverse=True):
        method = path.parent.name.rpartition("-")[0]
        results_by_method[method].append(json.loads(path.read_text()))
        exports[method] = path.parent / "int8"
    models = {method: clozekit.load(directory) for method, directory in exports.items()}
    dataset, (train, _, test) = DATASETS[name], read_dataset(name, arguments.data)
    throughputs = measure_throughputs(models, sample_rows(dataset.task, arguments.data / dataset.test, TIMED_ROW_COUNT))
    for method, results in results_by_method.items():
        size = sum(path.stat().st_size for path in exports[method].rglob("*") if path.is_file())
        scores = ", ".join(f"{result['score']:.3f}" for result in results)
        speeds = round(throughputs[method]), f"{throughputs[method] / throughputs['teacher']:.1f}"
        minutes = round(fmean(result["cpu_seconds"] for result in results) / 60)
        print_row(name, method, scores, *speeds, f"{size / 1e6:.1f}", minutes)
    for baseline, score in score_baselines(models["teacher"], train, test):
        print_row(name, baseline, f"{score:.3f}", *[""] * 4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=DATASETS, help="By default all.")
    parser.add_argument("--methods", nargs="*", default=["5x", "2x", "10x", "small"], help="Speedups, and small.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="The teacher always has the seed 0.")
    parser.add_argument("--directory", type=Path, default=Path("runs/distillation"))
    parser.add_argument("--train-only", action="store_true", help="Do not time the models or print the table.")
    arguments = parse_arguments(parser)
    names = arguments.datasets or DATASETS
    for name, run in product(names, [("teacher", 0), *product(arguments.methods, arguments.seeds)]):
        train_model(arguments, name, *run)
    if not arguments.train_only:
        print_header("Data", "Model", "Score by seed", "Rows/s", "Speedup", "MB", "CPU minutes to train")
        for name in names:
            print_dataset(arguments, name)


if __name__ == "__main__":
    main()
