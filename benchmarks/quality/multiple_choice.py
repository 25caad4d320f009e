"""`finetune multiple-choice` beside transformers' Trainer on JCommonsenseQA. transformers scores both saved models."""

import argparse
import json
import random
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import transformers

import clozekit
from benchmarks.reference.trainer import train_and_save
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments
from benchmarks.support.row_files import read_jsonl
from benchmarks.support.step_timer import StepTimer
from benchmarks.support.stored_runs import measure_once
from clozekit.modeling.device import cpu_has_bf16

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CHOICE_COUNT = 5


def load_reference(model, rows):
    """Return the tokenizer, the model, the collator, and the features of `rows`."""
    tokenizer, features = transformers.AutoTokenizer.from_pretrained(model), []
    for row in rows:
        inputs = tokenizer([row["question"]] * CHOICE_COUNT, [row[f"choice{index}"] for index in range(CHOICE_COUNT)])
        features.append({**inputs, "label": row["label"]})
    network = transformers.AutoModelForMultipleChoice.from_pretrained(model)
    return tokenizer, network, transformers.DataCollatorForMultipleChoice(tokenizer), features


def train_clozekit(rows, settings, output_directory):
    clozekit.finetune("multiple-choice", model=MODEL, train=rows, dev_fraction=0, out=output_directory, **settings)


def train_reference(rows, settings, output_directory):
    transformers.set_seed(settings["seed"])
    tokenizer, model, collator, features = load_reference(MODEL, rows)
    model.get_input_embeddings().requires_grad_(False)
    job = settings | {"out": output_directory, "device": "cpu", "batch_size": 16, "tuned": True, "bf16": cpu_has_bf16()}
    lengths = [max(map(len, feature["input_ids"])) for feature in features]
    # Trainer's own length grouping would measure the number of choices.
    sampler = transformers.trainer_pt_utils.LengthGroupedSampler(job["batch_size"], lengths=lengths)
    with patch.object(transformers.Trainer, "_get_train_sampler", return_value=sampler):
        splits, options = {"train": features, "dev": None}, {"num_train_epochs": settings["epochs"]}
        train_and_save(job, StepTimer("cpu"), tokenizer, model, collator, splits, options)


def score_model(rows, model_directory):
    _, model, collator, features = load_reference(model_directory, sorted(rows, key=lambda row: len(row["question"])))
    arguments = transformers.TrainingArguments(model_directory, use_cpu=True, report_to=[], disable_tqdm=True)
    logits, labels, _ = transformers.Trainer(model, arguments, collator).predict(features)
    return {"accuracy": float((logits.argmax(axis=1) == labels).mean())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="The number of training rows. By default all.")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="*", default=[3e-5, 5e-5, 1e-4], help="The reference's.")
    parser.add_argument("--options", type=json.loads, nargs="*", default=[{}], help="clozekit's, each as JSON.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--directory", type=Path, default=Path("runs/multiple-choice"))
    arguments = parse_arguments(parser)
    train, test = (read_jsonl(arguments.data / f"ja/jcommonsenseqa/{name}-v1.3.json") for name in ("train", "valid"))
    train = random.Random(0).sample(train, arguments.rows or len(train))
    methods = [("clozekit", train_clozekit, options) for options in arguments.options]
    methods += [("transformers", train_reference, {"lr": lr}) for lr in arguments.rates]
    print_header("Method", "Settings", "Accuracy", "CPU seconds")
    for seed, (method, train_model, options) in product(arguments.seeds, methods):
        settings = {"epochs": arguments.epochs, "seed": seed} | options
        key = [method, len(train), settings]
        result = measure_once(
            arguments.directory, key, partial(train_model, train, settings), partial(score_model, test)
        )
        print_row(method, json.dumps(settings), f"{result['accuracy']:.3f}", round(result["cpu_seconds"]))


if __name__ == "__main__":
    main()
