"""Times the BERT paper's grid of 18 configurations on SIB-200, as a loop over Trainer, against `clozekit sweep`."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.support.jobs import MINILM
from benchmarks.support.processes import RETAINED_MEMORY, build_clozekit_command, build_module_command, time_process
from benchmarks.support.public_data import parse_arguments
from clozekit.evaluation.result_store import read_results
from clozekit.modeling.device import cpu_has_bf16
from clozekit.storage.hub import resolve_model_path

SWEEP_OPTIONS = {
    "default": {},
    "halving": {"grid": "full"},
    "grid": {"grid": "full", "search": "grid"},
    "grid-2-workers": {"grid": "full", "search": "grid", "workers": 2},
}
CASE_NAMES = [*SWEEP_OPTIONS, "reference"]


def measure_reference(job):
    process = time_process(build_module_command("reference.sweep", job | {"bf16": cpu_has_bf16()}), RETAINED_MEMORY)
    return json.loads(process.last_line) | {"seconds": round(process.seconds, 1)}


def measure_clozekit(job):
    process = time_process(build_clozekit_command("sweep", "classify", seeds=1, **job))
    model_result = read_results(job["out"]).entries[0]
    return {
        "dev": model_result.winner.dev["accuracy"],
        "test": model_result.runs[0].metrics["accuracy"],
        "best_configuration": model_result.winner.point,
        "seconds": round(process.seconds, 1),
        "epochs": round(sum(trial.curve[-1][0] for trial in model_result.trials), 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=CASE_NAMES, metavar="NAME", help=", ".join(CASE_NAMES))
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--language", default="ja", choices=["ja", "ko", "es", "en"])
    arguments = parse_arguments(parser)
    split_paths = {
        split: arguments.data / f"{arguments.language}/sib200/{split}.tsv" for split in ("train", "dev", "test")
    }
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as work_directory:
            job = {"model": resolve_model_path(arguments.model), "out": Path(work_directory, "out"), **split_paths}
            result = measure_reference(job) if name == "reference" else measure_clozekit(job | SWEEP_OPTIONS[name])
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
