"""Loads and saves a bi-encoder's head, and a cross-encoder's prompt, in the layout of sentence-transformers."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clozekit.errors import ClozekitError
from clozekit.modeling.architectures.embedding_modules import POOLING_FLAGS
from clozekit.modeling.heads import DenseLayer, EmbeddingHead
from clozekit.modeling.serialization.tensors import read_tensor_file, write_tensors
from clozekit.schemas.manifest import TaskSpec
from clozekit.storage.model_files import (
    MODULES_FILE,
    POOLING_CONFIG_FILE,
    SENTENCE_TRANSFORMERS_FILE,
    TRANSFORMER_MODULE_FILE,
    get_module_directory_name,
    list_weight_files,
)

_FIRST_LAYER_INDEX = 2  # in modules.json, after Transformer and Pooling
_CROSS_ENCODER_SETTINGS = {
    "transformer_task": "sequence-classification",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}


def load_dense_weights(head: EmbeddingHead, directory: Path) -> None:
    for layer_directory, layer in _iter_dense_layers(head, directory):
        path = list_weight_files(layer_directory)[0]
        try:
            layer.load_state_dict(read_tensor_file(path))
        except RuntimeError:
            raise ClozekitError(f"{path} does not match its config.json. Copy all model files again.") from None


def save_embedding_modules(head: EmbeddingHead, spec: TaskSpec, directory: Path) -> None:
    """Write the files with which sentence-transformers computes the embeddings that `head` and `spec` define.

    They use the class paths and keys of version 3, which later versions and other runtimes also read.
    """
    layer_names = ["Dense" if isinstance(layer, DenseLayer) else "Normalize" for layer in head.layers]
    names = ["Transformer", "Pooling", *layer_names, *([] if spec.skips_normalization else ["Normalize"])]
    # Lowercasing is part of the saved tokenizer.
    transformer_settings: dict[str, Any] = {"max_seq_length": spec.max_length, "do_lower_case": False}
    if spec.truncation_side == "left":
        transformer_settings["tokenizer_args"] = {"truncation_side": "left"}
    _write_module_list(names, directory)
    _write_json(directory / TRANSFORMER_MODULE_FILE, transformer_settings)
    _write_json(directory / SENTENCE_TRANSFORMERS_FILE, _build_model_settings(spec))
    _write_json(directory / POOLING_CONFIG_FILE, _build_pooling_settings(head))
    for layer_directory, layer in _iter_dense_layers(head, directory):
        settings = asdict(layer.config) | {"activation_function": f"torch.nn.{layer.config.activation_function}"}
        if not layer.config.use_residual:
            del settings["use_residual"]
        _write_json(layer_directory / "config.json", settings)
        write_tensors({name: tensor.cpu() for name, tensor in layer.state_dict().items()}, layer_directory)


def save_cross_encoder_prompt(spec: TaskSpec, directory: Path) -> None:
    """Write the files with which `CrossEncoder` prepends `spec.prompt`. It ignores prompts without modules.json."""
    _write_module_list(["Transformer"], directory)
    _write_json(directory / TRANSFORMER_MODULE_FILE, _CROSS_ENCODER_SETTINGS)
    _write_json(directory / SENTENCE_TRANSFORMERS_FILE, {"model_type": "CrossEncoder", **_build_prompt_settings(spec)})


def _write_module_list(names: list[str], directory: Path) -> None:
    modules = [
        {
            "idx": index,
            "name": str(index),
            "path": get_module_directory_name(index, name),
            "type": f"sentence_transformers.models.{name}",
        }
        for index, name in enumerate(names)
    ]
    _write_json(directory / MODULES_FILE, modules)


def _iter_dense_layers(head: EmbeddingHead, directory: Path) -> Iterator[tuple[Path, DenseLayer]]:
    for index, layer in enumerate(head.layers, _FIRST_LAYER_INDEX):
        if isinstance(layer, DenseLayer):
            yield directory / get_module_directory_name(index, "Dense"), layer


def _build_prompt_settings(spec: TaskSpec) -> dict[str, Any]:
    prompts, default_name = dict(spec.prompts), None
    if spec.prompt:
        default_name = next((name for name, prompt in prompts.items() if prompt == spec.prompt), "default")
        prompts[default_name] = spec.prompt
    return {"prompts": prompts, "default_prompt_name": default_name}


def _build_model_settings(spec: TaskSpec) -> dict[str, Any]:
    return {
        "model_type": "SentenceTransformer",
        **_build_prompt_settings(spec),
        "similarity_fn_name": spec.similarity_function or "cosine",
        **({"truncate_dim": spec.embedding_size} if spec.embedding_size else {}),
    }


def _build_pooling_settings(head: EmbeddingHead) -> dict[str, Any]:
    modes = head.embedding_config.pooling_modes
    settings = {
        "word_embedding_dimension": head.hidden_size,
        "include_prompt": not head.embedding_config.excludes_prompt,
    }
    if modes != tuple(mode for mode in POOLING_FLAGS if mode in modes):  # the flags cannot express another order
        return settings | {"pooling_mode": modes}
    return settings | {key: mode in modes for mode, key in POOLING_FLAGS.items()}


def _write_json(path: Path, content: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
