"""Runs the code blocks of a model card or a manual page."""

import json
import re
import subprocess
from operator import itemgetter
from pathlib import Path

import numpy as np
import torch

import clozekit
from clozekit.schemas.manifest import read_manifest
from support.result_assertions import assert_close

RUNTIMES_DIRECTORY = Path(__file__).parents[1] / "runtimes"
HAS_TRANSFORMERS_JS = (RUNTIMES_DIRECTORY / "node_modules").is_dir()


def read_card_snippets(directory):
    """Return the first Python or JavaScript block under each heading, with `directory` as the model."""
    sections = re.split(r"^##+ ", (Path(directory) / "README.md").read_text("utf-8"), flags=re.MULTILINE)
    matches = {
        section.partition("\n")[0]: re.search(r"(?s)```(?:python|js)\n(.*?)```", section) for section in sections
    }
    return {heading: match[1].replace('"MODEL', f'"{directory}') for heading, match in matches.items() if match}


def run_python_snippet(code):
    """Return the value that `code` prints."""
    values = []
    exec(code, {"print": values.append})
    (value,) = values
    return value


def run_javascript_snippet(code):
    """Return the value that `code` logs."""
    prelude = "console.log = (value) => process.stdout.write(JSON.stringify(value));\n"
    command = ["node", "--input-type=module", "--eval", prelude + code]
    return json.loads(subprocess.run(command, cwd=RUNTIMES_DIRECTORY, stdout=subprocess.PIPE, check=True).stdout)


def assert_snippets_match_clozekit(directory):
    """Run each snippet of the model card. Optimum has its own test, since it needs another environment."""
    snippets, is_exported = read_card_snippets(directory), bool(read_manifest(directory).export)
    model = clozekit.load(directory, precision=None if is_exported else "fp32")
    expected = run_python_snippet(snippets.pop("Usage"))
    if is_exported:
        snippets.pop("sentence-transformers", None)
        assert "ONNX Runtime" in snippets
    if not HAS_TRANSFORMERS_JS:
        snippets.pop("transformers.js", None)
    assert snippets
    row = model.task.build_example_rows(model.columns)[0]
    assert_close(expected, model.predict(row), 0.05)  # the snippet may run in bf16
    # In a tiny vocabulary, the example pair needs several windows.
    for key in ["text"] if "text2" in row else row.keys() & {"passage"}:
        snippets = {runtime: code.replace(row[key], "el pan") for runtime, code in snippets.items()}
        row[key] = "el pan"
    for runtime, code in snippets.items():
        output = (run_javascript_snippet if runtime == "transformers.js" else run_python_snippet)(code)
        _assert_output_matches(model, row, output, runtime)


def _assert_output_matches(model, row, output, runtime):
    kind = model.task.pipeline_tag
    if "query" in row and runtime == "sentence-transformers":
        assert_close(float(output), model.predict(row)["score"])
    elif model.task.head == "embedding":
        first_text = dict([next(iter(row.items()))])
        assert_close(np.ravel(output[0]).tolist(), model.predict(first_text)["embedding"])
    elif kind == "multiple-choice":
        scores = output[0] if runtime == "transformers" else torch.tensor(output[0][0]).softmax(0)
        candidates = sorted(model.predict(row, top_k=len(scores))["candidates"], key=itemgetter("label"))
        assert_close(scores.tolist(), [candidate["score"] for candidate in candidates])
    elif runtime == "ONNX Runtime" and model.task.head != "classes":
        assert all(np.isfinite(logits).all() and logits.ndim > 1 for logits in output)
    elif model.task.problem_type == "regression":
        score = output[0]["score"] if runtime == "transformers" else float(np.ravel(output)[0])
        assert_close(score, model.predict(row)["score"])
    elif kind == "text-classification":
        candidates = model.predict(row, top_k=len(model.labels))["candidates"]
        if runtime == "ONNX Runtime":
            assert model.labels[np.argmax(output)] == candidates[0]["label"]
        else:
            assert_close(output, candidates)
    elif kind == "token-classification":  # test_ablation.py compares spans and answers
        assert {span.get("entity_group") or span["entity"] for span in output} <= set(model.task.known_labels)
    elif kind == "question-answering":
        assert output in row["context"] if runtime == "transformers" else 0 < output["score"] <= 1
    else:
        assert_close(output[0]["score"], model.predict(row)["candidates"][0]["score"])
