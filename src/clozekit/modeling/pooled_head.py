"""A linear classifier over the mean of the tokens, built only from the modules of a standard checkpoint.

Most classes in transformers read the first token. They therefore get one more encoder layer, whose attention is uniform
and whose feed-forward block is zero. The dense layer of the head stays in the linear range of its activation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from clozekit.arrays import Float64Array
from clozekit.batching.batch import Batch
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import EncoderConfig, HeadConfig
from clozekit.modeling.encoder import EncoderLayer
from clozekit.modeling.heads import ProjectionHead
from clozekit.modeling.mean_layer import iter_mean_layer_weights
from clozekit.modeling.network import Network
from clozekit.modeling.transformers_adapter import AnyNetwork, TransformersAdapter

CLASS_HEAD = "classes"

# Inputs of unit variance and this scale are in the linear range of tanh and GELU, and of ReLU after this shift.
_FEATURE_SCALE, _RELU_SHIFT = 1 / 8, 1 / 2


def build_pooled_head_parameters(config: EncoderConfig, head_config: HeadConfig) -> dict[str, Tensor]:
    """Return the constant parameters of the head, and of the last layer if it pools, by their names in `Network`."""
    size = config.hidden_size
    identity, zeros, ones = torch.eye(size), torch.zeros(size), torch.ones(size)
    modules = {"dense": (identity * _FEATURE_SCALE, ones * _get_dense_shift(head_config))}
    modules |= {"norm": (ones * _FEATURE_SCALE, zeros)} if head_config.has_norm else {}
    modules = {f"heads.{CLASS_HEAD}.{name}": tensors for name, tensors in modules.items()}
    if not head_config.pools_tokens:
        layer_modules = {name: (weight, torch.zeros(len(weight))) for name, weight in iter_mean_layer_weights(config)}
        layer_modules |= dict.fromkeys(["attention_norm", "ffn_norm"], (ones, zeros))
        modules |= {f"encoder.layers.{config.num_layers - 1}.{name}": value for name, value in layer_modules.items()}
    return {
        f"{name}.{key}": tensor.clone()
        for name, tensors in modules.items()
        for key, tensor in zip(("weight", "bias"), tensors, strict=True)
        if config.norm_bias or not (key == "bias" and name.endswith("norm"))
    }


def _get_dense_shift(head_config: HeadConfig) -> float:
    return _RELU_SHIFT if head_config.activation == "relu" else 0.0


def _get_pooling_layer(network: Network) -> nn.Module | None:
    return None if network.head_configs[CLASS_HEAD].pools_tokens else network.encoder.layers[-1]


def freeze_pooling(network: AnyNetwork) -> None:
    """Exclude the pooling layer and the head's dense layer from training, and disable the dropout above the encoder."""
    if isinstance(network, TransformersAdapter):  # keeps the head of its class, which reads the first token
        for module in network.get_head_modules().values():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
        return
    for module in network.heads[CLASS_HEAD].children():
        module.requires_grad_(False)
    network.encoder.simplify_mean_layer()
    if isinstance(layer := _get_pooling_layer(network), EncoderLayer):  # another library trained its weights
        layer.requires_grad_(False)
        layer.config = replace(layer.config, attention_dropout=0.0, attention_output_dropout=0.0)


@torch.no_grad()
def center_features(backend: TorchBackend, batch: Batch) -> list[Tensor]:
    """Subtract the mean hidden state of `batch` before pooling, and return the modified parameters.

    In encoders that were not trained for embeddings, that mean is far larger than the differences between texts.
    """
    network = backend.network
    if isinstance(network, TransformersAdapter):
        return []
    layer, outputs = _get_pooling_layer(network), list[Tensor]()
    source = network.encoder.layers[-2] if layer else network.encoder
    with source.register_forward_hook(lambda *arguments: outputs.append(arguments[-1])):
        backend.compute_logits(batch)
    mean = outputs[0][: len(batch)].float().mean(0)
    if layer:
        biases = [layer.get_parameter("qkv.bias")[-len(mean) :], layer.get_parameter("attention_out.bias")]
        return [bias.copy_(-mean) for bias in biases]
    head = cast(ProjectionHead, network.heads[CLASS_HEAD])
    return [head.get_parameter("dense.bias").copy_(_get_dense_shift(head.config) - head.dense.weight @ mean)]


@contextmanager
def output_features(network: AnyNetwork) -> Iterator[None]:
    """Make the head output the inputs of its output projection."""
    weight, bias = (network.get_output_projection(CLASS_HEAD)[key] for key in ("weight", "bias"))
    original, size = (weight.data, bias.data), weight.shape[1]
    weight.data, bias.data = torch.eye(size, device=weight.device), weight.new_zeros(size)
    try:
        yield
    finally:
        weight.data, bias.data = original


@torch.no_grad()
def set_output_projection(network: AnyNetwork, weight: Float64Array, bias: Float64Array) -> None:
    for key, values in {"weight": weight, "bias": bias}.items():
        network.get_output_projection(CLASS_HEAD)[key].copy_(torch.from_numpy(values))
