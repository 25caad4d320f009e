"""Measures `--explain`: the decrease in the predicted class's probability after deleting a fifth of the words."""

import argparse
import random
import time
from statistics import fmean

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.public_data import sample_rows

RANDOM_DRAW_COUNT = 5


def delete_words(text, words):
    for word in sorted(words, key=lambda word: -word["start"]):
        text = text[: word["start"]] + text[word["end"] :]
    return " ".join(text.split())


def compute_decreases(model, text, prediction, rng):
    """Return the decrease for the highest fifth and for a random fifth. Punctuation is in neither."""
    words = [word for word in prediction["attributions"] if any(map(str.isalnum, word["text"]))]
    count = min(len(words), max(1, round(len(words) / 5)))
    selections = [sorted(words, key=lambda word: -word["score"])[:count]]
    selections += [rng.sample(words, count) for _ in range(RANDOM_DRAW_COUNT)]
    highest_decrease, *random_decreases = (
        prediction["score"] - candidate["score"]
        for result in model.predict([delete_words(text, words) for words in selections], top_k=len(model.labels))
        for candidate in result["candidates"]
        if candidate["label"] == prediction["label"]
    )
    return highest_decrease, fmean(random_decreases)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="Labelled single texts, in any format of `classify`.")
    parser.add_argument("models", nargs="+", help="Single-label classifiers: directories or Hub names.")
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    texts = [row["text"] for row in sample_rows("classify", arguments.file, arguments.rows)]
    print_header("Model", "Highest fifth", "Random fifth", "Ratio", "CPU ms per row")
    for name in arguments.models:
        model, rng = clozekit.load(name, threads=arguments.threads), random.Random(0)
        start_time = time.process_time()
        predictions = model.predict(texts, explain=True)
        milliseconds = 1000 * (time.process_time() - start_time) / len(texts)
        decreases = [compute_decreases(model, *pair, rng) for pair in zip(texts, predictions, strict=True)]
        highest, baseline = map(fmean, zip(*decreases, strict=True))
        print_row(name, f"{highest:.3f}", f"{baseline:.3f}", f"{highest / baseline:.1f}", f"{milliseconds:.0f}")


if __name__ == "__main__":
    main()
