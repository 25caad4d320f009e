"""Renders a model card's code snippets, for the runtimes that can run the saved files."""

import json
import math
import shlex
from pathlib import Path
from typing import NamedTuple

from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.heads import build_head_config
from clozekit.schemas.manifest import Manifest
from clozekit.tasks.base import Task
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tokens.serialization import is_loadable_in_transformers


class RuntimeSupport(NamedTuple):
    runtimes: list[str]
    limitation: str = ""  # why other runtimes are missing, or what they require


def render_usage(task: Task, manifest: Manifest, directory: Path) -> str:
    """Return Markdown. `task` must have its tokenizer."""
    from jinja2 import Environment, PackageLoader

    row = task.build_example_rows(manifest.columns)[0]
    environment = Environment(loader=PackageLoader(__package__), trim_blocks=True, lstrip_blocks=True)
    environment.filters["literal"] = _format_literal
    return environment.get_template("usage.jinja").render(
        task=task,
        manifest=manifest,
        row=row if len(row) > 1 else row["text"],
        shell_input=shlex.quote(json.dumps(row) if len(row) > 1 else row["text"]),
        texts=task.format_tokenizer_inputs(row),
        **_find_runtimes(task, manifest, directory)._asdict(),
    )


def _find_runtimes(task: Task, manifest: Manifest, directory: Path) -> RuntimeSupport:
    if manifest.linker:
        return RuntimeSupport([], "Only clozekit runs this model, because its input includes entity tags.")
    if not is_loadable_in_transformers(directory):
        limitation = "Only clozekit runs this model's tokenizer. `clozekit.load_tokenizer` gives its token ids."
        return RuntimeSupport([], limitation)
    runtimes = ["sentence-transformers"] if task.pipeline_tag == "text-ranking" or task.head == EMBEDDING_HEAD else []
    if manifest.excludes_prompt:  # a graph's inputs do not identify the tokens of a prompt
        return RuntimeSupport(runtimes)
    if manifest.export:
        runtimes.append("onnxruntime")
        # transformers.js has no class for multiple choice.
        if task.head != "choices" and all((directory / name).is_file() for name in ("config.json", "tokenizer.json")):
            runtimes.append("transformers.js")
    elif task.head != EMBEDDING_HEAD and build_head_config(ModelConfig.from_directory(directory), task.head).is_custom:
        return RuntimeSupport([], "transformers has no such head for this architecture. Export the model to ONNX.")
    elif not runtimes:
        runtimes.append("transformers")
    return RuntimeSupport(runtimes, task.describe_input_format())


def _format_literal(value: object) -> str:
    """Format a string, number, list or dict for Python and JavaScript."""
    is_infinite = isinstance(value, float) and math.isinf(value)
    return str(value).replace("inf", "1e999") if is_infinite else json.dumps(value, ensure_ascii=False)
