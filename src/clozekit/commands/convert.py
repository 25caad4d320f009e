"""`clozekit convert`"""

import shutil
from pathlib import Path
from typing import Any

from clozekit.errors import ClozekitError
from clozekit.inference.inference_spec import (
    build_inference_spec,
    enable_truncation,
    find_bi_encoder_spec,
    validate_no_setfit_head,
)
from clozekit.inference.loading import load_stored_linker
from clozekit.inference.model_directory import ModelDirectory, open_model_directory, save_model_tokenizer
from clozekit.modeling.serialization.embedding_modules import save_embedding_modules
from clozekit.modeling.serialization.saving import save_converted_checkpoint
from clozekit.modeling.serialization.tensorflow1 import (
    find_tensorflow_checkpoint,
    list_tensorflow_files,
    read_tensorflow_checkpoint,
)
from clozekit.modeling.serialization.tensors import normalize_tensor_names, read_tensors
from clozekit.modeling.serialization.weights import load_embedding_head
from clozekit.reporting.model_card import write_model_card
from clozekit.schemas.manifest import Manifest, TaskSpec
from clozekit.schemas.option_groups import DeviceOptions
from clozekit.schemas.options import ConvertOptions
from clozekit.storage.fingerprint import compute_file_digests, compute_fingerprint
from clozekit.storage.hub import get_base_model_name, resolve_model_path
from clozekit.storage.model_files import (
    CUSTOM_HEADS_FILE,
    list_dense_weight_files,
    list_sentence_transformers_files,
    list_weight_files,
)
from clozekit.storage.output_directory import execute_run
from clozekit.tokens.words import format_segmenter


def convert(options: ConvertOptions) -> dict[str, Any]:
    tensorflow_prefix = find_tensorflow_checkpoint(Path(options.checkpoint).expanduser())
    path = resolve_model_path(str(tensorflow_prefix.parent) if tensorflow_prefix else options.checkpoint)
    source = open_model_directory(path, options.max_length, options)
    validate_no_setfit_head(source)
    config, tokenizer, max_length = source.config, source.tokenizer, options.max_length or source.length_limit
    if tensorflow_prefix and config.uses_adapter:
        raise ClozekitError(f"{config.source} does not describe Google's BERT, the only supported TensorFlow model.")
    library_config, bi_encoder_spec = source.sentence_transformers_config, _build_bi_encoder_spec(source, options)

    def write_model(directory: Path, _: Path) -> Manifest:
        if tensorflow_prefix:
            tensors = normalize_tensor_names(read_tensorflow_checkpoint(tensorflow_prefix), config.architecture)
            # In Google's BERT, "gelu" is the tanh approximation. In transformers it is the exact function.
            output_config = config.with_settings(hidden_act="gelu_new") if config["hidden_act"] == "gelu" else config
        else:
            tensors, output_config = read_tensors(path, config), config
        if len(config.labels) == 1 and not (bi_encoder_spec or library_config.activation):
            output_config = output_config.with_identity_activation()
        saved_config = save_converted_checkpoint(tensors, output_config, path, directory)
        tokenizer_length = min(options.max_length or library_config.max_length or max_length, max_length)
        tokenizer_spec = save_model_tokenizer(
            tokenizer, config, tokenizer_length, directory, is_bi_encoder=bool(bi_encoder_spec)
        )
        copied_paths = [path / CUSTOM_HEADS_FILE]
        if bi_encoder_spec:
            head = load_embedding_head(path, source.add_embedding_modules(config))
            save_embedding_modules(head, bi_encoder_spec, directory)
        else:
            copied_paths += list_sentence_transformers_files(path)
        for source_path in filter(Path.is_file, copied_paths):
            destination = directory / source_path.relative_to(path)
            destination.parent.mkdir(exist_ok=True)
            shutil.copyfile(source_path, destination)
        if linker := load_stored_linker(source, DeviceOptions()):
            linker.save(directory)
        changes = {
            "length_limit": max_length,
            "max_length": min(max_length, source.manifest.max_length or max_length),
            "tokenizer": tokenizer_spec,
            **(bi_encoder_spec.model_dump(include={"max_length", "truncation_side"}) if bi_encoder_spec else {}),
            "base_model": None if tensorflow_prefix else get_base_model_name(options.checkpoint),
            "result": {
                "architecture": (saved_config.settings.get("architectures") or [saved_config.model_type])[0],
                "vocab_size": tokenizer.vocab_size,
                "segmenter": format_segmenter(tokenizer_spec.rules),
                "max_length": max_length,
            },
        }
        manifest = source.manifest.model_copy(update=changes)
        write_model_card(manifest.model_copy(update=_infer_task_fields(source)), tokenizer, directory)
        return manifest

    weight_paths = list_tensorflow_files(tensorflow_prefix) if tensorflow_prefix else list_weight_files(path)
    weight_paths += list_dense_weight_files(path)
    fingerprint = compute_fingerprint(options, config.settings, tokenizer.digest, compute_file_digests(weight_paths))
    return execute_run(options, fingerprint, write_model, inputs=[path])


def _infer_task_fields(source: ModelDirectory) -> dict[str, Any]:
    """Return the task of a model from another library, for its card. Its manifest has none."""
    if source.manifest.task or not (source.config.task_head or source.is_sentence_transformer):
        return {}
    try:
        return build_inference_spec(source, embed=False).model_dump(exclude={"max_length"})
    except ClozekitError:  # clozekit cannot run this head, but can fine-tune the encoder
        return {}


def _build_bi_encoder_spec(source: ModelDirectory, options: ConvertOptions) -> TaskSpec | None:
    """Return the spec of a converted bi-encoder, or None for any other model."""
    if not (spec := find_bi_encoder_spec(source)):
        return None
    spec = enable_truncation(spec, source.length_limit)
    return spec.model_copy(update={"max_length": options.max_length or spec.max_length})
