"""Writes the files of an export, in the layout of Optimum, transformers.js and sentence-transformers."""

import logging
import shutil
from pathlib import Path

from clozekit.batching.flat import build_onnx_inputs
from clozekit.inference.inference_spec import enable_truncation
from clozekit.inference.loading import compute_probe_logits
from clozekit.inference.model import LoadedModel
from clozekit.inference.model_directory import save_model_tokenizer
from clozekit.inference.model_linker import ModelLinker
from clozekit.inference.onnx_backend import OnnxBackend
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import EncoderConfig
from clozekit.modeling.heads import EmbeddingHead
from clozekit.modeling.serialization.embedding_modules import save_embedding_modules
from clozekit.modeling.serialization.onnx_export import save_graphs, trace_network
from clozekit.modeling.serialization.standard_graph import StandardInterface
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.schemas.manifest import LINKER_DIRECTORY, UNPADDED_GRAPH_FILE, ExportSpec, Manifest, TaskSpec
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.model_files import list_sentence_transformers_files
from clozekit.storage.output_directory import write_manifest
from clozekit.tasks.base import Task
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD

log = logging.getLogger(__name__)

# `dtype` only selects the file name. The graph is model.onnx in int8 too, which every library loads by default.
_TRANSFORMERS_JS_SETTINGS = {"transformers.js_config": {"dtype": "fp32", "use_external_data_format": True}}


def write_export(model: LoadedModel, directory: Path, is_int8: bool, config: ModelConfig | None = None) -> Manifest:
    """Write every file except the model card and the manifest, which is returned. `config` replaces the stored one."""
    assert isinstance(model.backend, TorchBackend)
    assert model.manifest.length_limit
    task, network, source_directory = model.task, model.backend.network, resolve_model_path(model.name)
    config = config or ModelConfig.from_directory(source_directory)
    spec, max_length = task.spec, model.manifest.length_limit
    if task.head == EMBEDDING_HEAD:
        spec = enable_truncation(spec, max_length)
        config, max_length = config.with_head(EMBEDDING_HEAD), spec.max_length or max_length
    example_inputs = build_onnx_inputs(task.build_tracing_batch())
    graph = trace_network(network, example_inputs, task.heads, trim_last_layer=not task.reads_all_tokens)
    save_graphs(graph, _build_standard_interface(model, network.config), directory)
    if task.linker or task.inserts_markers:
        # Other libraries would run such a model on the tokenizer's ids alone. Without config.json, they fail to load.
        input_name = "entity tags" if task.linker else "argument markers"
        log.info(f"The export has no config.json for other libraries, because only clozekit adds the {input_name}.")
    else:
        _write_config(config, spec, directory)
        _write_sentence_transformers_files(network, spec, source_directory, directory)
    _write_linker(task, directory)
    probe_logits = compute_probe_logits(task, OnnxBackend(directory / UNPADDED_GRAPH_FILE, 1))
    export = ExportSpec(int8=is_int8, is_published=task.is_third_party, probe=probe_logits, has_standard_graph=True)
    tokenizer = save_model_tokenizer(
        task.tokenizer, config, max_length, directory, is_bi_encoder=task.head == EMBEDDING_HEAD
    )
    changes = {"tokenizer": tokenizer, "export": export, "columns": model.columns}
    if task.spec.task != model.manifest.task:  # the original's metrics do not apply
        changes |= {"result": {}, "data": {}}
    return model.manifest.model_copy(update=dict(task.spec) | changes)


def _build_standard_interface(model: LoadedModel, encoder_config: EncoderConfig) -> StandardInterface:
    task = model.task
    has_pair_rows = len(task.build_example_rows(model.columns)[0]) > 1
    is_published_classifier = task.is_third_party and task.head == "classes"  # its config does not declare its input
    takes_pairs = task.head != EMBEDDING_HEAD and (has_pair_rows or is_published_classifier)
    return StandardInterface(
        task.head,
        task.spec,
        has_token_types=task.tokenizer.uses_segments and encoder_config.type_vocab_size > 1,
        has_entity_tags=bool(task.linker),
        pair_template=task.tokenizer.template if takes_pairs else None,
    )


def _write_config(config: ModelConfig, spec: TaskSpec, directory: Path) -> None:
    if len(config.labels) == 1 and not spec.score_activation:
        config = config.with_identity_activation()
    config.with_settings(**_TRANSFORMERS_JS_SETTINGS).save(directory)


def _write_sentence_transformers_files(
    network: AnyNetwork, spec: TaskSpec, source_directory: Path, directory: Path
) -> None:
    if isinstance(head := dict(network.heads).get(EMBEDDING_HEAD), EmbeddingHead):
        save_embedding_modules(head, spec, directory)
    else:  # a cross-encoder's activation, prompts and maximum length
        for path in list_sentence_transformers_files(source_directory):
            if path.parent == source_directory:
                shutil.copyfile(path, directory / path.name)


def _write_linker(task: Task, directory: Path) -> None:
    """Save the task's linker, if any. A tagging model that serves as the linker is exported too."""
    linker_model = task.linker.load_model(precision="fp32") if isinstance(task.linker, ModelLinker) else None
    if linker_model and not linker_model.manifest.export:
        linker_directory = directory / LINKER_DIRECTORY
        linker_directory.mkdir()
        write_manifest(write_export(linker_model, linker_directory, is_int8=False), linker_directory)
    elif task.linker:
        task.linker.save(directory)
