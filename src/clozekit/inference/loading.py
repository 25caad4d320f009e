"""Loads a PyTorch or an exported model. Loading an exported model does not import torch."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from clozekit.errors import ClozekitError
from clozekit.inference.agreement import compute_relative_error, sample_logits
from clozekit.inference.inference_spec import (
    build_inference_spec,
    convert_to_embedding_spec,
    outputs_embeddings,
)
from clozekit.inference.model import LoadedModel
from clozekit.inference.model_directory import ModelDirectory, open_model_directory
from clozekit.inference.model_linker import ModelLinker
from clozekit.inference.onnx_backend import OnnxBackend
from clozekit.inference.predictor import Backend, iter_record_logits
from clozekit.inference.prompts import apply_prompt_options
from clozekit.linking.gazetteer import Gazetteer
from clozekit.linking.linker import Linker
from clozekit.linking.proper_nouns import ProperNounLinker
from clozekit.schemas.manifest import LINKER_DIRECTORY, MANIFEST_FILE, Manifest, TaskSpec, read_manifest
from clozekit.schemas.option_groups import DecodingOptions, DeviceOptions, InferenceOptions, SegmentationOptions
from clozekit.schemas.tokens import LinkerSpec
from clozekit.storage.hub import resolve_model_path
from clozekit.tasks.base import Task
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tasks.registry import apply_decoding_options, apply_multi_label, build_task
from clozekit.tokens.dictionaries import resolve_dictionary_path
from clozekit.tokens.serialization import load_tokenizer

_PROBE_LOGIT_COUNT = 64
_MAX_PROBE_ERROR = 0.1  # above the int8 rounding differences between instruction sets, and far below an overflow


def load_model(options: InferenceOptions, top_k: int | None = None, embed: bool = False) -> LoadedModel:
    path = resolve_model_path(options.model)
    manifest = read_manifest(path)
    if options.segmenter and manifest and manifest.tokenizer:
        raise ClozekitError(f"{options.model} stores the segmenter that it was trained with. Omit --segmenter.")
    if manifest and manifest.export:
        model = _load_exported_model(path, manifest, options, top_k, embed)
    else:
        model = _load_torch_model(path, options, top_k, embed)
    return replace(model, task=replace(model.task, reports_coverage=dict(options).get("min_score") is not None))


def _load_torch_model(path: Path, options: InferenceOptions, top_k: int | None, embed: bool) -> LoadedModel:
    from clozekit.modeling.backend import TorchBackend
    from clozekit.modeling.device import DeviceContext
    from clozekit.modeling.serialization.weights import load_network

    if options.segmenter:
        overrides = SegmentationOptions(segmenter=options.segmenter, dictionary=options.dictionary)
        directory = open_model_directory(path, options.max_length, overrides)
    else:
        directory = open_model_directory(path, options.max_length, moved_dictionary=options.dictionary)
    task = build_task(
        _apply_options(build_inference_spec(directory, embed), options),
        directory.tokenizer,
        linker=load_stored_linker(directory, options),
        top_k=top_k,
        is_third_party=not directory.manifest.task or directory.manifest.has_published_teacher,
        length_limit=options.max_length or directory.length_limit,
    )
    config = directory.add_embedding_modules(directory.config) if task.head == EMBEDDING_HEAD else directory.config
    backend = TorchBackend(
        load_network(path, config, *task.heads), DeviceContext.from_options(options)
    ).freeze_network()
    manifest = directory.manifest.model_copy(update={"length_limit": directory.length_limit})
    return LoadedModel(options.model, task, backend, manifest, {} if embed else manifest.columns)


def _load_exported_model(
    path: Path, manifest: Manifest, options: InferenceOptions, top_k: int | None, embed: bool
) -> LoadedModel:
    assert manifest.export
    spec = TaskSpec.model_validate(manifest.model_dump())
    if options.device not in (None, "cpu") or options.precision:
        raise ClozekitError(
            f"{path} is an exported model, which runs on a CPU at a fixed precision. Omit --device and --precision."
        )
    if embed and not outputs_embeddings(spec):
        raise ClozekitError(f"{path} was exported with its task head. For embeddings, export the model with --embed.")
    if (options.max_length or 0) > (length_limit := manifest.length_limit or 0):
        raise ClozekitError(f"--max-length {options.max_length} is too long for {path}. Use {length_limit:,} or less.")
    graph_file, _ = manifest.export.onnx_files
    tokenizer, backend = load_tokenizer(path, None, options.dictionary), OnnxBackend(path / graph_file, options.threads)
    linker = _build_linker(path, manifest.linker, options) if manifest.linker else None
    build_model_task = partial(
        build_task, tokenizer=tokenizer, linker=linker, top_k=top_k, is_third_party=manifest.export.is_published
    )

    expected = np.array(manifest.export.probe, np.float32)
    actual = np.array(compute_probe_logits(build_model_task(spec), backend), np.float32)
    if len(actual) != len(expected) or compute_relative_error(expected, actual) > _MAX_PROBE_ERROR:
        raise ClozekitError(
            f"{path} computes different logits on this machine than at export, so its predictions are invalid. "
            "Copy the directory again, or export the model on this type of CPU."
        )
    if embed:
        spec = convert_to_embedding_spec(spec)
    task = build_model_task(_apply_options(spec, options), length_limit=options.max_length or length_limit)
    return LoadedModel(options.model, task, backend, manifest, {} if embed else manifest.columns)


def _apply_options(spec: TaskSpec, options: InferenceOptions) -> TaskSpec:
    if options.max_length:
        spec = spec.model_copy(update={"max_length": options.max_length, "stride": None})
    if (multi_label := dict(options).get("multi_label")) is not None:
        spec = apply_multi_label(spec, multi_label)
    spec = apply_prompt_options(spec, options)
    return apply_decoding_options(spec, options) if isinstance(options, DecodingOptions) else spec


def compute_probe_logits(task: Task, backend: Backend) -> list[float]:
    """Return logits for a fixed record. An export stores them, to detect a CPU that computes different results."""
    task = replace(task, length_limit=None)  # stored logits are those of the record truncated to `max_length`
    ((_, logits),) = iter_record_logits(backend, task.encode_records([task.probe_record]))
    return [round(value, 4) for value in sample_logits(logits, _PROBE_LOGIT_COUNT).tolist()]


def load_stored_linker(directory: ModelDirectory, device_options: DeviceOptions) -> Linker | None:
    """Load the linker that was saved with the model, if it has one."""
    spec = directory.manifest.linker
    if directory.config.entity_types != (spec.types if spec else []):
        raise ClozekitError(
            f"{directory.path} requires entity tags, but {MANIFEST_FILE} names no such linker. Copy all of its files."
        )
    return _build_linker(directory.path, spec, device_options) if spec else None


def _build_linker(path: Path, spec: LinkerSpec, device_options: DeviceOptions) -> Linker:
    linker_path = path / LINKER_DIRECTORY
    if spec.rules:
        return ProperNounLinker(resolve_dictionary_path(spec.rules, linker_path))
    if not linker_path.is_dir():
        raise ClozekitError(
            f"{path} requires entity tags, but lacks its {LINKER_DIRECTORY} directory. Copy all of its files."
        )
    linker = Gazetteer.load(path) if spec.kind == "gazetteer" else ModelLinker(linker_path, device_options, load_model)
    if linker.spec.types != spec.types:
        raise ClozekitError(
            f"The entity types of {linker_path} differ from those in {MANIFEST_FILE}. Copy the model again."
        )
    return linker
