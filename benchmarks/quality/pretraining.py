"""Pretrains size mini on Spanish novels with clozekit and with Trainer, and compares loss and fine-tuned scores.

All runs share one tokenizer. A short calibration run measures Trainer's seconds per step, and its learning rate
schedule is then set to the number of steps that fit in the budget. Trainer gets the best of three configurations,
selected with the first seed. clozekit runs for the same time, and for a fraction of it. The same command resumes.
"""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.processes import RETAINED_MEMORY, build_module_command, time_process
from benchmarks.support.public_data import crop_to_answer_sentence, parse_arguments, read_corpus, sample_rows
from benchmarks.support.stored_runs import load_or_compute
from clozekit.modeling.device import cpu_has_bf16
from clozekit.storage.fingerprint import compute_digest
from clozekit.tokens.tokenizer import Tokenizer


class ReferenceConfig(NamedTuple):
    learning_rate: float
    batch_size: int


class Dataset(NamedTuple):
    task: str
    train_path: str
    test_path: str
    epochs: int
    metric: str


MAX_LENGTH, CALIBRATION_STEPS, QA_ROWS = 128, 20, 1200
MODEL_SHAPE = {"num_hidden_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 384}
REFERENCE_CONFIGS = [ReferenceConfig(8e-4, 8), ReferenceConfig(4e-4, 8), ReferenceConfig(1.4e-3, 16)]
DATASETS = {
    "SIB-200": Dataset("classify", "es/sib200/train.tsv", "es/sib200/test.tsv", 2, "accuracy"),
    "UD GSD": Dataset("tag", "es/ud-gsd/es_gsd-ud-dev.conllu.gz", "es/ud-gsd/es_gsd-ud-test.conllu", 1, "accuracy"),
    "SQuAD": Dataset("qa", "es/squad-es-v1.1/split/train.json.gz", "es/squad-es-v1.1/split/dev.json", 1, "f1"),
}


def prepare_corpus(data_directory, work_directory):
    """Write the splits, the tokenizer and the prepared corpus, unless they exist. Every 64th document is held out."""
    if (work_directory / "corpus").exists():
        return
    work_directory.mkdir(parents=True, exist_ok=True)
    documents = read_corpus(data_directory / "es/raw-eltec").split("\n\n")
    for split, is_dev in (("train", False), ("dev", True)):
        text = "\n\n".join(document for index, document in enumerate(documents) if (index % 64 == 32) == is_dev)
        (work_directory / f"{split}.txt").write_text(text, encoding="utf-8")
    train_path, tokenizer_directory = work_directory / "train.txt", work_directory / "tokenizer"
    clozekit.tokenizer(train_path, out=tokenizer_directory, algorithm="byte-bpe", vocab_size=8192, quiet=True)
    clozekit.prepare(train_path, tokenizer=tokenizer_directory, out=work_directory / "corpus", quiet=True)


def build_model_config(tokenizer: Tokenizer):
    pad_id, cls_id, sep_id = map(tokenizer.get_special_token_id, ("pad", "cls", "sep"))
    return {
        "model_type": "modernbert",
        **MODEL_SHAPE,
        "pad_token_id": pad_id,
        **dict.fromkeys(["bos_token_id", "cls_token_id"], cls_id),
        **dict.fromkeys(["eos_token_id", "sep_token_id"], sep_id),
        "vocab_size": tokenizer.vocab_size,
        "max_position_embeddings": MAX_LENGTH,
    }


def train_reference(job, steps, thread_count):
    """Pretrain with Trainer and the schedule of ModernBERT's paper, and return the seconds per step."""
    training_arguments = {
        "weight_decay": 1e-5,
        "lr_scheduler_type": "warmup_stable_decay",
        "lr_scheduler_kwargs": {"num_decay_steps": int(0.3 * steps), "decay_type": "1-sqrt"},
    }
    command = build_module_command(
        "reference.trainer", job | {"steps": steps, "training_arguments": training_arguments}
    )
    process = time_process(command, RETAINED_MEMORY | {"OMP_NUM_THREADS": str(thread_count)})
    return json.loads(process.last_line)["seconds_per_step"]


def pretrain_reference(directory, arguments, seed, config):
    job = {
        "corpus": arguments.out / "dev.txt",
        "dev": arguments.out / "dev.txt",
        "tokenizer": arguments.out / "tokenizer",
        "model_config": arguments.out / "config.json",
        "out": directory,
        "device": "cpu",
        "seed": seed,
        "tuned": True,
        "bf16": cpu_has_bf16(),
        "lr": config.learning_rate,
        "batch_size": config.batch_size,
        "max_length": MAX_LENGTH,
        "mask_rate": 0.3,
    }
    job["model_config"].write_text(json.dumps(build_model_config(clozekit.load_tokenizer(job["tokenizer"]))))
    step_seconds = {
        attention: load_or_compute(
            arguments.out / f"calibration-{attention}-{config.batch_size}-{arguments.threads}.json",
            partial(train_reference, job | {"attention": attention}, CALIBRATION_STEPS, arguments.threads),
        )
        for attention in ("sdpa", "eager")
    }
    attention = min(step_seconds, key=step_seconds.get)
    steps = round(60 * arguments.minutes / step_seconds[attention])
    job |= {"attention": attention, "corpus": arguments.out / "train.txt"}
    return {"steps": steps, "seconds": steps * train_reference(job, steps, arguments.threads)}


def pretrain_clozekit(directory, arguments, seed, fraction):
    """The seconds include initialization and evaluation, unlike the reference's."""
    start_time = time.perf_counter()
    options = {"dev": arguments.out / "dev.txt", "threads": arguments.threads, "overwrite": True, "quiet": True}
    minutes = fraction * arguments.minutes
    result = clozekit.pretrain(arguments.out / "corpus", out=directory, minutes=minutes, seed=seed, **options)
    return {"steps": result["steps"], "seconds": time.perf_counter() - start_time}


def score_finetuned_model(directory, dataset, arguments, seed):
    """Fine-tune with clozekit's defaults, whichever implementation pretrained the model."""
    train, test = arguments.data / dataset.train_path, arguments.data / dataset.test_path
    if dataset.task == "qa":
        train, test = (list(map(crop_to_answer_sentence, sample_rows("qa", path, QA_ROWS))) for path in (train, test))
    options = {"epochs": dataset.epochs, "seed": seed, "threads": arguments.threads, "overwrite": True, "quiet": True}
    output_directory = directory.with_name(f"{directory.name}-finetuned")
    result = clozekit.finetune(dataset.task, model=directory, train=train, test=test, out=output_directory, **options)
    return result["test"]["metrics"][dataset.metric]


def measure_run(pretrain, setting, arguments, seed, dataset_names=()):
    """Return the steps, seconds and validation loss of `pretrain`, and the score on each of `dataset_names`."""
    name = f"{pretrain.__name__}-{compute_digest(setting, arguments.minutes, arguments.threads)[:8]}-{seed}"
    directory = arguments.out / name

    def pretrain_and_evaluate():
        result = pretrain(directory, arguments, seed, setting)
        evaluation = clozekit.evaluate(directory, arguments.out / "dev.txt", threads=arguments.threads, quiet=True)
        return result | {"loss": evaluation["metrics"]["loss"]}

    result = load_or_compute(arguments.out / f"{name}.json", pretrain_and_evaluate)
    for dataset_name in dataset_names:
        score_model = partial(score_finetuned_model, directory, DATASETS[dataset_name], arguments, seed)
        result[dataset_name] = load_or_compute(arguments.out / f"{name}-{dataset_name}.json", score_model)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/pretraining"), help="Directory that keeps the models and the results."
    )
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--minutes", type=float, default=6, help="Trainer's time budget.")
    parser.add_argument("--fractions", type=float, nargs="*", default=[1, 1 / 8], help="clozekit's shares of it.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parse_arguments(parser)
    prepare_corpus(arguments.data, arguments.out)
    best_config = min(
        REFERENCE_CONFIGS,
        key=lambda config: measure_run(pretrain_reference, config, arguments, arguments.seeds[0])["loss"],
    )
    runs = {f"Trainer, {best_config}": (pretrain_reference, best_config)}
    runs |= {f"clozekit, {fraction:.3g}": (pretrain_clozekit, fraction) for fraction in arguments.fractions}
    results_by_seed = [
        [measure_run(*run, arguments, seed, DATASETS) for run in runs.values()] for seed in arguments.seeds
    ]
    print_header("Run", "Steps", "Seconds", "Loss by seed", *DATASETS)
    for name, results in zip(runs, zip(*results_by_seed, strict=True), strict=True):
        means = {key: fmean(result[key] for result in results) for key in results[0]}
        losses = ", ".join(f"{result['loss']:.3f}" for result in results)
        scores = (f"{100 * means[dataset_name]:.1f}" for dataset_name in DATASETS)
        print_row(name, round(means["steps"]), round(means["seconds"]), losses, *scores)


if __name__ == "__main__":
    main()
