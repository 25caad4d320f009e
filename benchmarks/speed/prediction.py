"""Times clozekit's int8 export and the reference implementations, on short and long texts of each task."""

import argparse
import json
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import clozekit
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.processes import RETAINED_MEMORY, build_module_command, time_process
from benchmarks.support.public_data import parse_arguments, read_corpus
from benchmarks.support.row_files import read_tsv, write_jsonl
from benchmarks.support.timing import CLOCKS
from clozekit.modeling.device import cpu_has_bf16
from clozekit.schemas.manifest import STANDARD_GRAPH_FILE, read_manifest
from clozekit.storage.hub import resolve_model_path

MODELS = {
    "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "tag": "dslim/bert-base-NER",
    "qa": "distilbert/distilbert-base-cased-distilled-squad",
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
}
IMPLEMENTATIONS = ["openvino", "export-in-openvino", "onnxruntime", "unquantized", "transformers", "pipeline"]
BATCH_SIZES = {"short": [8, 32], "long": [1, 4]}
CALIBRATION_STRIDE = 16  # OpenVINO is calibrated on these rows of both sets
PREDICT_SCRIPT = """
import json, sys, clozekit
from benchmarks.support.row_files import read_jsonl
from benchmarks.support.timing import measure_latency, measure_throughput
model, rows = clozekit.load(sys.argv[1], threads=int(sys.argv[3])), read_jsonl(sys.argv[2])
result = measure_throughput(model.predict, rows) | {"answers": None}
print(json.dumps(result | {"latency": measure_latency(model.predict, rows)}))
"""


def read_row_sets(data_directory, task):
    if task == "qa":
        articles = json.loads((data_directory / "en/xquad/xquad.en.json").read_bytes())["data"]
        paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
        questions = [(question, paragraph["context"]) for paragraph in paragraphs for question in paragraph["qas"]]
        return {
            "short": [
                {"question": question["question"], "context": find_answer_sentence(question, context)}
                for question, context in questions[::2]
            ],
            "long": [{"question": question["question"], "context": context} for question, context in questions[::10]],
        }
    paths = [data_directory / f"en/sib200/{split}.tsv" for split in ("train", "dev", "test")]
    paragraphs = read_corpus(data_directory / "en/raw-eltec").splitlines()
    return {
        "short": [{"text": row["text"]} for path in paths for row in read_tsv(path)],
        "long": [{"text": paragraph} for paragraph in paragraphs if 600 <= len(paragraph) <= 1600][::30][:120],
    }


def find_answer_sentence(question, context):
    start = question["answers"][0]["answer_start"]
    return context[:start].rpartition(". ")[2] + context[start:].partition(". ")[0]


@dataclass
class TaskBenchmark:
    """Runs each implementation in its own process. Exports and untimed answers are cached in `directory`."""

    task: str
    arguments: argparse.Namespace

    @cached_property
    def directory(self):
        directory = self.arguments.out / self.task
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    @cached_property
    def row_sets(self):
        return read_row_sets(self.arguments.data, self.task)

    @cached_property
    def export_directory(self):
        directory = self.directory / "int8"
        if not read_manifest(directory):
            rows = self.row_sets["short"][:16]
            clozekit.export(MODELS[self.task], out=directory, int8=True, dev=rows, min_agreement=0, quiet=True)
        return directory

    def run_reference(self, function, requires_openvino=False, **job):
        job |= {"function": function, "task": self.task, "model": resolve_model_path(MODELS[self.task])}
        job |= {"threads": self.arguments.threads, "clock": self.arguments.clock}
        job["tokenizer"] = self.export_directory  # it returns only the inputs that the model uses
        job["max_length"] = read_manifest(self.export_directory).max_length
        python, *arguments = build_module_command("reference.prediction", job)
        command = [self.arguments.openvino_python if requires_openvino else python, *arguments]
        return json.loads(time_process(command, RETAINED_MEMORY if job.get("backend") == "torch" else None).last_line)

    def prepare_graph(self, backend):
        """Return the path of the reference's int8 graph for `backend`."""
        fp32_path, is_openvino = self.directory / "fp32.onnx", backend == "openvino"
        path = self.directory / ("openvino.xml" if is_openvino else "onnxruntime.onnx")
        if not fp32_path.exists():
            self.run_reference("export_onnx", output_path=fp32_path)
        if not path.exists():
            rows = [row for rows in self.row_sets.values() for row in rows[::CALIBRATION_STRIDE]]
            job = {"file": write_jsonl(self.directory / "calibration.jsonl", rows), "fp32_path": fp32_path}
            self.run_reference(f"quantize_for_{backend}", is_openvino, output_path=path, **job)
        return path

    def measure_batches(self, path, batch_sizes, backend, measures_latency=True, **job):
        job |= {"file": path, "batch_sizes": batch_sizes, "backend": backend, "measures_latency": measures_latency}
        return self.run_reference("measure_sorted_batches", backend == "openvino", **job)

    def compute_answers(self, path, backend, **job):
        cache_path = path.with_suffix(f".{backend}.json")
        if not cache_path.exists():
            result = self.measure_batches(path, [4], backend, measures_latency=False, **job)
            cache_path.write_text(json.dumps(result["answers"]))
        return json.loads(cache_path.read_text())

    def measure_clozekit(self, model, path):
        command = [sys.executable, "-c", PREDICT_SCRIPT, model, path, self.arguments.threads]
        return json.loads(time_process(command).last_line)

    def measure_implementation(self, name, path, batch_sizes):
        standard_graph_path = self.export_directory / STANDARD_GRAPH_FILE
        match name:
            case "clozekit":  # the answers of its standard graph have the same form as those of the references
                answers = self.compute_answers(path, "onnxruntime", graph_path=standard_graph_path)
                return self.measure_clozekit(self.export_directory, path) | {"answers": answers}
            case "openvino" | "onnxruntime":
                return self.measure_batches(path, batch_sizes, name, graph_path=self.prepare_graph(name))
            case "export-in-openvino":
                return self.measure_batches(path, batch_sizes, "openvino", graph_path=standard_graph_path)
            case "unquantized":
                return self.measure_clozekit(resolve_model_path(MODELS[self.task]), path)
            case "pipeline":
                return self.run_reference("measure_pipeline", file=path)
        dtype = "bfloat16" if cpu_has_bf16() else "float32"
        results = [
            self.measure_batches(path, batch_sizes, "torch", dtype=dtype, attention=attention)
            for attention in ("sdpa", "eager")
        ]
        return min(results, key=lambda result: result[self.arguments.clock])

    def print_table(self, length):
        rows, clock = self.row_sets[length][:: self.arguments.stride], self.arguments.clock
        path = write_jsonl(self.directory / f"{length}-{len(rows)}.jsonl", rows)
        expected_answers = self.compute_answers(path, "torch", dtype="float32", attention="sdpa")
        names = [name for name in self.arguments.implementations if name != "pipeline" or self.task == "classify"]
        results = {name: self.measure_implementation(name, path, BATCH_SIZES[length]) for name in ["clozekit", *names]}
        title = f"{self.task}, {len(rows):,} {length} rows"
        print_header(title, "batch size", "rows/s", "ratio", "one row, ms", "agreement with fp32")
        for name, result in results.items():
            agreement = ""
            if answers := result["answers"]:
                pairs = zip(answers, expected_answers, strict=True)
                agreement = f"{fmean(actual == expected for actual, expected in pairs):.1%}"
            speeds = f"{1 / result[clock]:.1f}", f"{result[clock] / results['clozekit'][clock]:.2f}"
            print_row(name, result.get("batch_size", ""), *speeds, f"{1000 * result['latency'][clock]:.1f}", agreement)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/prediction"), help="Directory that caches the exports.")
    parser.add_argument("--tasks", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--lengths", nargs="+", choices=BATCH_SIZES, default=list(BATCH_SIZES))
    parser.add_argument("--implementations", nargs="*", choices=IMPLEMENTATIONS, default=IMPLEMENTATIONS)
    parser.add_argument("--stride", type=int, default=1, help="Use every Nth row.")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--clock", choices=CLOCKS, default="wall", help="On a busy machine, use cpu with --threads 1.")
    parser.add_argument("--openvino-python", type=Path, default=Path(".tools/openvino/bin/python"))
    arguments = parse_arguments(parser)
    if any("openvino" in name for name in arguments.implementations) and not arguments.openvino_python.exists():
        parser.error(f"{arguments.openvino_python} does not exist. `make bench-prediction` creates it.")
    for task in arguments.tasks:
        benchmark = TaskBenchmark(task, arguments)
        for length in arguments.lengths:
            benchmark.print_table(length)


if __name__ == "__main__":
    main()
