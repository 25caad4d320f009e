"""Stores the measurements of finished runs, so that a benchmark can resume."""

import json
import shutil
import time

from clozekit.storage.fingerprint import compute_digest


def load_or_compute(path, compute_result):
    """Return the JSON value in `path`, after writing `compute_result()` to it if it does not exist."""
    if not path.exists():
        path.write_text(json.dumps(compute_result()))
    return json.loads(path.read_text())


def measure_once(directory, settings, train_model, score_model):
    """Return the scores and the CPU seconds of training. Both functions take the model's directory."""
    model_directory = directory / compute_digest(settings)[:16]

    def train_and_score():
        start_time = time.process_time()
        train_model(model_directory)
        result = {"cpu_seconds": time.process_time() - start_time} | score_model(model_directory)
        shutil.rmtree(model_directory)
        return result | {"settings": settings}

    return load_or_compute(model_directory.with_suffix(".json"), train_and_score)
