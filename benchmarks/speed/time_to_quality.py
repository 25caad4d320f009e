"""Measures the time that clozekit's defaults need to reach the final test score of a tuned Trainer run.

Trainer gets the best of three or more learning rates, selected on the test rows with the first seed. For each seed,
clozekit then trains for fractions of Trainer's steps, so the two alternate.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

from benchmarks.support import jobs
from benchmarks.support.job_runner import measure_job, score_saved_model
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.processes import build_clozekit_command, time_process
from benchmarks.support.public_data import crop_to_answer_sentence, parse_arguments, read_jsick, sample_rows
from benchmarks.support.stored_runs import load_or_compute
from clozekit.batching.samplers import count_steps_per_epoch
from clozekit.modeling.device import cpu_has_bf16
from clozekit.storage.hub import resolve_model_path

ENGLISH_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORKLOADS = {  # the model and the number of training rows
    "classify": (jobs.MINILM, 960),
    "tag": (jobs.MINILM, 640),
    "similarity": (jobs.MINILM, 640),
    "relation": (ENGLISH_MINILM, 1600),
    "qa": (ENGLISH_MINILM, 960),
}
SPLIT_PATHS = {
    "classify": ("ko/nsmc/train.tsv.gz", "ko/nsmc/dev.tsv"),
    "tag": ("ja/stockmark-ner/split/train.json", "ja/stockmark-ner/split/dev.json"),
    "relation": ("en/semeval2010-task8/TRAIN_FILE.TXT", "en/semeval2010-task8/TEST_FILE_FULL.TXT"),
    "qa": ("en/squad-v2.0/split/train.json", "en/squad-v2.0/split/dev.json"),
}
BATCH_SIZE, REFERENCE_EPOCHS, REFERENCE_LEARNING_RATES = 16, 3, (1e-4, 2e-4)


def sample_splits(task, data_directory, row_count):
    """Return the training rows and the holdout rows. For `qa`, each context is the sentence of the answer."""
    if task == "similarity":
        return [Random(0).sample(rows, row_count) for rows in read_jsick(data_directory, task)]
    paths = [data_directory / path for path in SPLIT_PATHS[task]]
    if task != "qa":
        return [sample_rows(task, path, row_count) for path in paths]
    splits = (
        [crop_to_answer_sentence(row) for row in sample_rows(task, path, 10**6) if row["answers"]] for path in paths
    )
    return [Random(0).sample(rows, min(row_count, len(rows))) for rows in splits]


def measure_reference(job, learning_rate, seed):
    job = job | {"lr": learning_rate, "epochs": REFERENCE_EPOCHS, "seed": seed}
    measurement = measure_job("reference-frozen", job, cpu_has_bf16())
    return {"score": measurement.score, "seconds": measurement.process_seconds}


def measure_clozekit(job, step_count, seed):
    options = {name: job[name] for name in ("model", "train", "dev", "test")} | {
        "out": job["out"].with_name("clozekit")
    }
    command = build_clozekit_command("finetune", job["task"], steps=step_count, seed=seed, overwrite=True, **options)
    return {"seconds": time_process(command).seconds, "score": score_saved_model("clozekit", job | options)}


def load_or_measure(directory, job, measure, *settings):
    path = directory / f"{'-'.join(map(str, [job['task'], measure.__name__, *settings]))}.json"
    return load_or_compute(path, partial(measure, job, *settings))


def select_learning_rate(compute_score):
    """Extend the grid by factors of two, until the best learning rate is neither its lowest nor its highest."""
    rates = list(REFERENCE_LEARNING_RATES)
    while (best_rate := max(rates, key=compute_score)) in (min(rates), max(rates)):
        rates.append(best_rate / 2 if best_rate == min(rates) else best_rate * 2)
    return best_rate


def measure_task(task, arguments, work_directory):
    model, row_count = WORKLOADS[task]
    splits = sample_splits(task, arguments.data, row_count)
    job = jobs.write_finetuning_job(task, resolve_model_path(model), *splits, work_directory)
    job |= {"batch_size": BATCH_SIZE, "device": "cpu", "out": work_directory / "reference"}
    measure = partial(load_or_measure, arguments.directory or work_directory, job)
    learning_rate = select_learning_rate(lambda rate: measure(measure_reference, rate, arguments.seeds[0])["score"])
    epoch_steps = count_steps_per_epoch(row_count, BATCH_SIZE)
    step_counts = [round(fraction * REFERENCE_EPOCHS * epoch_steps) for fraction in arguments.fractions]
    runs = {f"Trainer, {learning_rate:g}": (measure_reference, learning_rate)}
    runs |= {f"clozekit, {count} steps": (measure_clozekit, count) for count in step_counts}
    results_by_seed = [[measure(*run, seed) for run in runs.values()] for seed in arguments.seeds]
    reference_seconds = fmean(results[0]["seconds"] for results in results_by_seed)
    for name, results in zip(runs, zip(*results_by_seed, strict=True), strict=True):
        scores, seconds = [result["score"] for result in results], fmean(result["seconds"] for result in results)
        score_cells = ", ".join(f"{score:.3f}" for score in scores), f"{fmean(scores):.3f}"
        print_row(task, name, *score_cells, round(seconds), f"{reference_seconds / seconds:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(WORKLOADS), metavar="TASK", help=", ".join(WORKLOADS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--fractions", type=float, nargs="+", default=[1 / 6, 1 / 3, 2 / 3, 1])
    parser.add_argument(
        "--directory",
        type=Path,
        help="An existing directory that stores the results, to resume. Empty it after a change.",
    )
    arguments = parse_arguments(parser)
    print_header("Task", "Run", "Score by seed", "Mean", "Seconds", "Ratio")
    for task in arguments.tasks:
        with tempfile.TemporaryDirectory() as work_directory:
            measure_task(task, arguments, Path(work_directory))


if __name__ == "__main__":
    main()
