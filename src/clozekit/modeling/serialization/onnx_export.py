"""Exports a network as two ONNX graphs with one weights file. Like the network, they pad only inside attention."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor, nn

from clozekit.batching.flat import REQUIRES_EQUAL_LENGTHS, BatchShape
from clozekit.errors import ClozekitError, get_first_line, translate_write_errors
from clozekit.modeling.encoder import split_qkv_projections
from clozekit.modeling.export_attention import ExportAttention
from clozekit.modeling.inputs import NetworkInputs
from clozekit.modeling.serialization.standard_graph import HIDDEN_STATES_OUTPUT, StandardInterface, build_standard_model
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.schemas.manifest import ONNX_WEIGHTS_FILE, STANDARD_GRAPH_FILE, UNPADDED_GRAPH_FILE

_OPSET_VERSION = 20  # the first that has Gelu


@dataclass(frozen=True)
class _TracedShape(BatchShape):
    """A shape with symbolic sizes, so `should_trim_last_layer` cannot depend on them."""

    trim_last_layer: bool

    @property
    def should_trim_last_layer(self) -> bool:
        return self.trim_last_layer


class _ExportWrapper(nn.Module):
    def __init__(
        self, network: AnyNetwork, input_names: list[str], head_names: list[str], trim_last_layer: bool
    ) -> None:
        super().__init__()
        self.network, self._input_names, self._head_names = network, input_names, head_names
        self._trim_last_layer = trim_last_layer
        self._outputs_hidden_states = head_names == ["embedding"]
        self.output_names = [f"{name}.outputs" for name in head_names]
        self.output_names += [HIDDEN_STATES_OUTPUT] * self._outputs_hidden_states

    def forward(self, arrays: list[Tensor]) -> tuple[Tensor, ...]:
        tensors = dict(zip(self._input_names, arrays, strict=True))
        tensors["rows"] = torch.cat([tensors[f"{name}.rows"] for name in self._head_names])
        cu_seqlens, max_seqlen = tensors["bounds"], tensors["steps"].shape[0]
        row_counts = {name: tensors[f"{name}.rows"].shape[0] for name in self._head_names}
        token_count, sequence_count = tensors["ids"].shape[0], cu_seqlens.shape[0] - 1
        shape = _TracedShape(token_count, sequence_count, max_seqlen, row_counts, self._trim_last_layer)
        num_heads = self.network.config.num_heads
        # A classifier has one query per sequence. Other heads may have one per token.
        has_few_queries = self._head_names in (["classes"], ["choices"])
        output_attention = ExportAttention(tensors, num_heads, tensors["rows"]) if has_few_queries else None
        inputs = NetworkInputs(tensors, shape, ExportAttention(tensors, num_heads), output_attention)
        encoder_outputs: list[Any] = []
        with self.network.get_encoder().register_forward_hook(lambda *arguments: encoder_outputs.append(arguments[-1])):
            logits = self.network.compute_logits(inputs).values()
        if not self._outputs_hidden_states:
            return tuple(logits)
        (hidden_states,) = encoder_outputs
        if self.network.config.uses_adapter:
            hidden_states = hidden_states.last_hidden_state[tensors["owners"], tensors["positions"]]
        return *logits, hidden_states


def trace_network(
    network: AnyNetwork,
    example_inputs: Mapping[str, NDArray[Any]],
    head_names: list[str],
    *,
    trim_last_layer: bool,
) -> onnx_ir.Model:
    """Return the unpadded graph. With `trim_last_layer`, that layer computes only the tokens that the heads use."""
    split_qkv_projections(network)
    wrapper = _ExportWrapper(network, list(example_inputs), head_names, trim_last_layer).eval()
    tensors = [torch.tensor(array) for array in example_inputs.values()]
    try:
        with _suppress_exporter_output(), torch.no_grad():
            program = torch.onnx.export(
                wrapper,
                (tensors,),
                input_names=list(example_inputs),
                output_names=wrapper.output_names,
                dynamic_shapes=([{0: torch.export.Dim.AUTO}] * len(tensors),),
                opset_version=_OPSET_VERSION,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = get_first_line(error.__cause__ or error)
        raise ClozekitError(f"torch cannot export this architecture ({cause}). Use the PyTorch model.") from None
    assert program
    program.model.graph.metadata_props.clear()
    if network.is_padding_sensitive:
        program.model.metadata_props[REQUIRES_EQUAL_LENGTHS] = "true"
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    return program.model


def save_graphs(model: onnx_ir.Model, interface: StandardInterface, directory: Path) -> None:
    """Write the result of `trace_network`, the standard graph and their weights. This modifies `model`."""
    weights_path = directory / ONNX_WEIGHTS_FILE
    weights_path.parent.mkdir()
    with translate_write_errors(weights_path):
        onnx_ir.external_data.unload_from_model(model, weights_path.parent, weights_path.name, size_threshold_bytes=256)
        onnx_ir.save(build_standard_model(model, interface), directory / STANDARD_GRAPH_FILE)
        if model.graph.outputs[-1].name == HIDDEN_STATES_OUTPUT:
            model.graph.outputs.pop()
        onnx_ir.save(RemoveUnusedNodesPass()(model).model, directory / UNPADDED_GRAPH_FILE)


@contextlib.contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
