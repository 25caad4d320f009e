"""Stores the predictions of a finished fold, so that a resumed run does not train that fold again."""

import json
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from clozekit.storage.output_directory import FOLD_PREDICTIONS_FILE
from clozekit.tasks.base import Logits


class FoldPredictions(NamedTuple):
    logits: list[Logits]  # one entry per holdout record
    seconds: float  # the time that computing `logits` took
    settings: dict[str, Any]  # the main hyperparameters, as in `Trial.used`


def write_fold_predictions(predictions: FoldPredictions, directory: Path) -> None:
    head_logits = {head: [logits[head] for logits in predictions.logits] for head in predictions.logits[0]}
    row_counts = {head: list(map(len, arrays)) for head, arrays in head_logits.items()}
    metadata = {"row_counts": row_counts, "seconds": predictions.seconds, "settings": predictions.settings}
    contents: dict[str, Any] = {head: np.concatenate(arrays) for head, arrays in head_logits.items()}
    np.savez(directory / FOLD_PREDICTIONS_FILE, metadata=json.dumps(metadata), **contents)


def read_fold_predictions(directory: Path) -> FoldPredictions | None:
    """Return None if the fold is unfinished. The archive's index and checksums reveal an incomplete write."""
    try:
        with (directory / FOLD_PREDICTIONS_FILE).open("rb") as file, np.load(file) as archive:
            metadata = json.loads(str(archive["metadata"]))
            head_logits = {
                head: np.split(archive[head], list(accumulate(row_counts[:-1])))
                for head, row_counts in metadata["row_counts"].items()
            }
    except (FileNotFoundError, BadZipFile, EOFError, KeyError, ValueError):
        return None
    logits: list[Logits] = [
        dict(zip(head_logits, arrays, strict=True)) for arrays in zip(*head_logits.values(), strict=True)
    ]
    return FoldPredictions(logits, metadata["seconds"], metadata["settings"])
