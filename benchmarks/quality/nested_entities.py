"""The nested-entity model beside a flat one that is trained on the outermost entities. Both are scored on all entities.

Finished models in `--directory` are reused.
"""

import argparse
from itertools import product
from pathlib import Path

import clozekit
from benchmarks.quality.distillation import measure_throughputs
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments, sample_rows
from clozekit.data.spans import select_outermost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, help="By default that of finetune.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--directory", type=Path, default=Path("runs/nested-entities"))
    arguments = parse_arguments(parser)
    train, test = (sample_rows("tag", arguments.data / "en/litbank" / split, None) for split in ("train", "dev"))
    train_rows = {"nested": train, "flat": [row | {"entities": select_outermost(row["entities"])} for row in train]}
    models = {}
    for seed, name in product(arguments.seeds, train_rows):
        options = {"model": arguments.model, "epochs": arguments.epochs, "seed": seed, "dev_fraction": 0.05}
        result = clozekit.finetune("tag", train=train_rows[name], out=arguments.directory / f"{name}-{seed}", **options)
        models[name, seed] = clozekit.load(result["out"])
    throughputs = measure_throughputs(models, test[:8])
    print_header("Model", "Seed", "F1", "Precision", "Recall", "Documents/s")
    for key, model in models.items():
        metrics = model.evaluate(test)["metrics"]
        print_row(*key, *(f"{metrics[name]:.3f}" for name in ("f1", "precision", "recall")), f"{throughputs[key]:.2f}")


if __name__ == "__main__":
    main()
