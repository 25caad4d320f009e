"""Trains a tokenizer and a model on Korean film reviews (NSMC), fine-tunes it on their labels, and scores it."""

import argparse
import tempfile
import time
from pathlib import Path

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import parse_arguments, sample_rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, default=0.4, help="Duration of pretraining.")
    parser.add_argument("--rows", type=int, default=20_000, help="Training rows. The test has a quarter as many.")
    arguments = parse_arguments(parser)
    train = sample_rows("classify", arguments.data / "ko/nsmc/train.tsv.gz", arguments.rows)
    test = sample_rows("classify", arguments.data / "ko/nsmc/dev.tsv", arguments.rows // 4)
    start_time, options = time.perf_counter(), {"device": arguments.device, "quiet": True}
    with tempfile.TemporaryDirectory() as directory:
        corpus, base, classifier = (Path(directory, name) for name in ("reviews.txt", "base", "classifier"))
        corpus.write_text("\n\n".join(row["text"] for row in train), encoding="utf-8")
        pretrained = clozekit.pretrain(corpus, out=base, size="mini", minutes=arguments.minutes, **options)
        finetuned = clozekit.finetune(
            "classify", model=base, train=train, test=test, out=classifier, epochs=1, **options
        )
    print_header("Rows", "Pretraining loss", "Test accuracy", "Seconds")
    scores = pretrained["dev"]["metrics"]["loss"], finetuned["test"]["metrics"]["accuracy"]
    print_row(len(train), *(f"{score:.3f}" for score in scores), round(time.perf_counter() - start_time))


if __name__ == "__main__":
    main()
