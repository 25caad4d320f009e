"""Converts a batch to the network's input tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from clozekit.batching.batch import Batch
from clozekit.batching.flat import BatchShape, flatten_batch
from clozekit.modeling.attention import Attention, FlashAttention, PaddedAttention, probe_flash_attention
from clozekit.modeling.config import EncoderConfig
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.grouped_attention import GroupedAttention

HeadTensors = Mapping[str, Tensor]  # the `targets` and `extras` of a `HeadInput`, by name


@dataclass(frozen=True)
class NetworkInputs:
    """The keys of `tensors` are also ONNX input names.

    `bounds` is cu_seqlens, `owners` each token's sequence index, and `rows` the heads' token indices, concatenated.
    """

    tensors: dict[str, Tensor]
    shape: BatchShape
    attention: Attention
    output_attention: Attention | None = None  # takes queries only at `rows`; set where that is faster

    def get_head_tensors(self, head_name: str) -> HeadTensors:
        prefix = f"{head_name}."
        return {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items() if name.startswith(prefix)}

    def split_by_head(self, values: Tensor) -> dict[str, Tensor]:
        """Split `values`, which has an entry for each element of `rows`."""
        return dict(
            zip(self.shape.head_row_counts, values.split(list(self.shape.head_row_counts.values())), strict=True)
        )


def build_input_tensors(batch: Batch, shape: BatchShape) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in flatten_batch(batch, shape).items()}


@dataclass(frozen=True)
class InputBuilder:
    config: EncoderConfig
    device: torch.device
    attention_type: Literal["grouped", "flash", "padded"]

    @classmethod
    def from_device_context(cls, context: DeviceContext, config: EncoderConfig) -> Self:
        window_size = next(filter(None, config.window_sizes), None)
        probe_arguments = context.device, context.dtype, config.head_dim, window_size
        if context.supports_flash_attention(config) and probe_flash_attention(*probe_arguments):
            return cls(config, context.device, "flash")
        return cls(config, context.device, "padded" if context.is_gpu or config.uses_adapter else "grouped")

    def __call__(self, batch: Batch, shape: BatchShape | None = None) -> NetworkInputs:
        # oneDNN builds a kernel for each new row count, so sizes are rounded up on a CPU.
        shape = shape or BatchShape.from_batch(batch, 16 if self.attention_type == "grouped" else 1)
        tensors = build_input_tensors(batch, shape)
        if self.device.type == "cuda":
            tensors = {name: tensor.pin_memory().to(self.device, non_blocking=True) for name, tensor in tensors.items()}
        if self.attention_type == "flash":
            return NetworkInputs(tensors, shape, FlashAttention(tensors["bounds"], shape.max_length))
        if self.attention_type == "padded":
            attention = PaddedAttention(tensors["bounds"], shape.max_length, tensors["owners"], tensors["positions"])
            return NetworkInputs(tensors, shape, attention)
        lengths, num_heads = np.diff(tensors["bounds"].numpy()).astype(np.int64), self.config.num_heads
        output_attention = (
            GroupedAttention(lengths, num_heads, tensors["rows"].numpy()) if shape.should_trim_last_layer else None
        )
        return NetworkInputs(tensors, shape, GroupedAttention(lengths, num_heads), output_attention)
