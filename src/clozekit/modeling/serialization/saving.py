"""Saves networks and converted checkpoints as Hugging Face model directories."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.heads import build_head_config
from clozekit.modeling.network import Network
from clozekit.modeling.serialization.tensors import write_tensors
from clozekit.modeling.serialization.transformers_io import save_adapter
from clozekit.modeling.serialization.weights import (
    DECODER_WEIGHT_SUFFIXES,
    EMBEDDING_HEAD_PREFIX,
    NEXT_SENTENCE_WEIGHT,
    assign_tensors,
    get_custom_heads,
    load_network,
)
from clozekit.modeling.transformers_adapter import AnyNetwork, TransformersAdapter
from clozekit.storage.model_files import CUSTOM_HEADS_FILE


def save_network(network: AnyNetwork, config: ModelConfig, directory: Path) -> None:
    custom_head_state = get_custom_heads(network).state_dict()
    if custom_head_state:
        write_tensors({name: tensor.cpu() for name, tensor in custom_head_state.items()}, directory, CUSTOM_HEADS_FILE)
    if isinstance(network, TransformersAdapter):
        save_adapter(network, config, directory)
        return
    tensors: dict[str, Tensor] = {}
    for name, tensor in network.eval().state_dict().items():
        is_custom = name.removeprefix("heads.") in custom_head_state
        if not (is_custom or name.startswith(EMBEDDING_HEAD_PREFIX) or name.endswith(".in_use")):
            tensor_names = config.architecture.get_tensor_names(name)
            for tensor_name, chunk in zip(tensor_names, tensor.cpu().chunk(len(tensor_names)), strict=True):
                tensors[tensor_name] = chunk.clone() if len(tensor_names) > 1 else chunk
    is_untied = "words" in network.heads and not config.ties_embeddings
    if is_untied and (bias := network.get_output_projection("words").get("bias")) is not None:
        tensors[f"{config.architecture.decoder_module}.bias"] = bias.detach().cpu().clone()
    config.save(directory)
    write_tensors(tensors, directory)


def save_converted_checkpoint(
    tensors: Mapping[str, Tensor], config: ModelConfig, source_directory: Path, output_directory: Path
) -> ModelConfig:
    """Validate `tensors` against `config`, save them with all heads but no duplicates, and return the saved config."""
    if config.uses_adapter:
        load_network(source_directory, config, config.task_head or "embedding", tensors=tensors)
    else:
        head_name = config.task_head or "words"
        network = Network(config.build_encoder_config(), {head_name: build_head_config(config, head_name)})
        lacks_head = bool(assign_tensors(network, tensors, config, source_directory))
        if not config.task_head:
            suffix = "Model" if lacks_head else "ForPreTraining" if NEXT_SENTENCE_WEIGHT in tensors else "ForMaskedLM"
            class_names = config.settings.get("architectures") if lacks_head else None
            config = config.with_settings(architectures=class_names or [config.architecture.class_prefix + suffix])
    is_tied = config.ties_embeddings and not config.uses_adapter
    redundant_suffixes = ("position_ids", *DECODER_WEIGHT_SUFFIXES, ".decoder.bias") if is_tied else ("position_ids",)
    converted_tensors = {
        name: tensor.float().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
        if not name.endswith(redundant_suffixes)
    }
    config.save(output_directory)
    write_tensors(converted_tensors, output_directory)
    return config


@torch.no_grad()
def rescale_outputs(network: AnyNetwork, head_name: str, scale: float, shift: float) -> None:
    """Fold `shift + scale * output` into the head, so that the saved model predicts unnormalized targets."""
    projection = network.get_output_projection(head_name)
    projection["weight"].mul_(scale)
    projection["bias"].mul_(scale).add_(shift)
