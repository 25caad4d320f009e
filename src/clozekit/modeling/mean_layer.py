"""The encoder layer of `pooled_head.py`, computed as a mean instead of with its constant weight matrices."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor, nn

from clozekit.modeling.config import EncoderConfig
from clozekit.modeling.inputs import NetworkInputs
from clozekit.modeling.pooling import pool_sequence_means

_MEAN_WEIGHT = 64.0  # relative to the first token's residual; small enough for fp16


def iter_mean_layer_weights(config: EncoderConfig) -> Iterator[tuple[str, Tensor]]:
    """Yield the weight matrices, by module name, of a layer with uniform attention and a zero feed-forward block."""
    size, identity = config.hidden_size, torch.eye(config.hidden_size)
    yield "attention_out", identity * _MEAN_WEIGHT
    yield "qkv", torch.cat([torch.zeros(2 * size, size), identity])
    yield "ffn_in", torch.zeros(config.intermediate_size, size)
    yield "ffn_out", torch.zeros(size, config.intermediate_size)


def is_mean_layer(layer: nn.Module, config: EncoderConfig) -> bool:
    """Compare the weights, because another library may have trained the layer of a pooled head."""
    has_position_dependent_scores = bool(config.rope_thetas or config.window_sizes)
    return not (config.pre_norm or has_position_dependent_scores) and all(
        torch.equal(layer.get_parameter(f"{name}.weight").cpu().float(), expected)
        for name, expected in iter_mean_layer_weights(config)
    )


class MeanLayer(nn.Module):
    """Has the outputs and the parameter names of the `EncoderLayer` that it replaces. It is frozen, without dropout."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        for name, module in layer.named_children():
            self.add_module(name, module.requires_grad_(False))

    def forward(self, x: Tensor, inputs: NetworkInputs, output_indices: Tensor | None) -> Tensor:
        sequence_indices = inputs.tensors["owners"]
        values = self._add_bias(pool_sequence_means(x, inputs), "qkv")
        attention_output = self._add_bias(values * _MEAN_WEIGHT, "attention_out")
        if output_indices is not None:
            x, sequence_indices = x.index_select(0, output_indices), sequence_indices.index_select(0, output_indices)
        x = self.get_submodule("attention_norm")(x + attention_output.index_select(0, sequence_indices))
        return cast(Tensor, self.get_submodule("ffn_norm")(self._add_bias(x, "ffn_out")))

    def _add_bias(self, x: Tensor, module_name: str) -> Tensor:
        """Add the last `hidden_size` elements of the module's bias. In `qkv`, they are those of the values."""
        bias = cast(Tensor | None, self.get_submodule(module_name).bias)
        return x if bias is None else x + bias[-x.shape[1] :]
