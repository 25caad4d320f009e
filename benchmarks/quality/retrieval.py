"""`finetune retrieve` beside sentence-transformers' MultipleNegativesRankingLoss, on the same pairs and epochs.

sentence-transformers encodes the test rows with both saved models, and pytrec_eval scores them.
"""

import argparse
import json
import random
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import datasets
import pytrec_eval
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments, read_korquad
from benchmarks.support.stored_runs import measure_once
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.passages import PASSAGE_SCHEMA
from clozekit.data.reader import load_records
from clozekit.modeling.device import cpu_has_bf16
from clozekit.schemas.manifest import TaskSpec
from clozekit.tasks.registry import build_task

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
DATASETS = {
    "squad-es": lambda data: (data / "es/squad-es-v1.1/split" / name for name in ("train.json.gz", "dev.json")),
    "korquad": read_korquad,
    "jaquad": lambda data: (data / "ja/jaquad" / name for name in ("train", "dev")),
}
TEST_PAIR_COUNT = 1400


def read_pairs(source, pair_count):
    """Return the pairs of randomly ordered articles, up to `pair_count`."""
    records = load_records(PASSAGE_SCHEMA, source, "utf-8", ColumnSelection()).rows
    return sorted(records, key=lambda record: random.Random(record.group).random())[:pair_count]


def train_clozekit(pairs, settings, output_directory):
    rows = [{"query": pair.question, "passage": pair.text} for pair in pairs]
    clozekit.finetune("retrieve", model=MODEL, train=rows, dev_fraction=0, out=output_directory, **settings)


def train_reference(pairs, settings, output_directory):
    model = SentenceTransformer(MODEL)
    model.max_seq_length = settings["max_length"]
    model[0].auto_model.get_input_embeddings().requires_grad_(False)
    arguments = SentenceTransformerTrainingArguments(
        output_directory,
        num_train_epochs=settings["epochs"],
        learning_rate=settings["lr"],
        seed=settings["seed"],
        per_device_train_batch_size=32,
        batch_sampler="no_duplicates",
        warmup_steps=0.1,
        weight_decay=0.01,
        optim="adamw_torch_fused",
        bf16=cpu_has_bf16(),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list([{"anchor": pair.question, "positive": pair.text} for pair in pairs])
    SentenceTransformerTrainer(model, arguments, rows, loss=MultipleNegativesRankingLoss(model)).train()
    model.save(str(output_directory))


def score_model(pairs, model_directory):
    model, judgments = SentenceTransformer(str(model_directory)), {}
    passage_ids = {text: str(index) for index, text in enumerate(dict.fromkeys(pair.text for pair in pairs))}
    for pair in pairs:
        judgments.setdefault(pair.question, {})[passage_ids[pair.text]] = 1
    scores = model.similarity(model.encode_query(list(judgments)), model.encode_document(list(passage_ids))).tolist()
    run = {
        query: dict(zip(passage_ids.values(), row, strict=True)) for query, row in zip(judgments, scores, strict=True)
    }
    results = pytrec_eval.RelevanceEvaluator(judgments, {"recall.1", "ndcg_cut.10"}).evaluate(run).values()
    return {name: fmean(result[name] for result in results) for name in ("recall_1", "ndcg_cut_10")}


def print_baselines(name, pairs):
    task = build_task(TaskSpec(task="retrieve"))
    outcomes = task.build_baselines(pairs)["BM25"]([])(pairs)
    weights = [outcome["weight"] for outcome in outcomes]
    bm25_scores = [fmean([outcome[key] for outcome in outcomes], weights) for key in ("recall_at_1", "ndcg_at_10")]
    for method, scores in {"BM25": bm25_scores, "untrained": score_model(pairs, MODEL).values()}.items():
        print_row(name, method, "", *(f"{score:.3f}" for score in scores), "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=DATASETS, help="By default all.")
    parser.add_argument("--pairs", type=int, default=4000, help="The number of training pairs.")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--max-length", type=int, default=384)
    parser.add_argument("--rates", type=float, nargs="*", default=[2e-5, 5e-5, 1.5e-4], help="The reference's.")
    parser.add_argument("--options", type=json.loads, nargs="*", default=[{}], help="clozekit's, each as JSON.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--directory", type=Path, default=Path("runs/retrieval"))
    arguments = parse_arguments(parser)
    methods = [("clozekit", train_clozekit, options) for options in arguments.options]
    methods += [("sentence-transformers", train_reference, {"lr": lr}) for lr in arguments.rates]
    print_header("Data", "Method", "Settings", "Recall@1", "nDCG@10", "CPU seconds")
    for name in arguments.datasets or DATASETS:
        train, test = map(read_pairs, DATASETS[name](arguments.data), (arguments.pairs, TEST_PAIR_COUNT))
        for seed, (method, train_model, options) in product(arguments.seeds, methods):
            settings = {"epochs": arguments.epochs, "max_length": arguments.max_length, "seed": seed} | options
            key = [name, method, arguments.pairs, settings]
            result = measure_once(
                arguments.directory, key, partial(train_model, train, settings), partial(score_model, test)
            )
            scores = (f"{result[metric]:.3f}" for metric in ("recall_1", "ndcg_cut_10"))
            print_row(name, method, json.dumps(settings), *scores, round(result["cpu_seconds"]))
        if not arguments.no_baselines:
            print_baselines(name, test)


if __name__ == "__main__":
    main()
