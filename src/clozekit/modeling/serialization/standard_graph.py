"""Derives the graph that other libraries run, with padded `input_ids` and `attention_mask`, from the unpadded graph.

Operators are added before and after the unpadded graph, so the network is traced once and both use the same weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import cast

from onnx_ir import DataType, Model, Shape, Value
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnxscript import GraphBuilder

from clozekit.schemas.manifest import TaskSpec
from clozekit.tokens.subwords import SequenceTemplate

HIDDEN_STATES_OUTPUT = "hidden_states"  # an output of the traced graph, with a row per token
_BATCH_AXIS = "batch_size"
_TOKEN_AXES, _CHOICE_AXES = (_BATCH_AXIS, "sequence_length"), (_BATCH_AXIS, "num_choices")
_PADDING_SPAN_LOGIT = -1e4


@dataclass(frozen=True)
class StandardInterface:
    head_name: str
    spec: TaskSpec
    has_token_types: bool
    has_entity_tags: bool
    pair_template: SequenceTemplate | None  # if set, a row whose `token_type_ids` are all 0 gets those of the template


class _Padding:
    """Emits the operators that convert between `[batch_size, sequence_length, ...]` and `[token_count, ...]`."""

    def __init__(self, builder: GraphBuilder, attention_mask: Value) -> None:
        op = self._op = builder.op
        # A fully masked row is computed as if it were unmasked, because a sequence cannot be empty.
        self.is_token = op.Equal(attention_mask, op.ReduceMax(attention_mask, [1]))
        mask = op.Cast(self.is_token, to=DataType.INT64)
        coordinates = op.NonZero(mask)
        self._coordinates = op.Transpose(coordinates)
        self.sequence_indices = op.Gather(coordinates, 0)
        self.position_ids = self.unpad(op.CumSum(mask, 1, exclusive=1))
        self.cu_seqlens = op.Pad(op.CumSum(op.ReduceSum(mask, [1], keepdims=0), 0), [1, 0])
        self.steps = op.Range(0, op.Gather(op.Shape(mask), 1), 1)
        self.first_token_indices = op.Slice(self.cu_seqlens, [0], [-1])
        self.token_indices = op.Range(0, op.Gather(self.cu_seqlens, -1), 1)
        self._pad_indices = op.Reshape(op.Sub(op.CumSum(op.Reshape(mask, [-1]), 0), 1), op.Shape(mask))

    def unpad(self, values: Value) -> Value:
        return cast(Value, self._op.GatherND(values, self._coordinates))

    def pad(self, values: Value, fill_value: float = 0.0) -> Value:
        op = self._op
        return cast(Value, op.Where(op.Unsqueeze(self.is_token, [2]), op.Gather(values, self._pad_indices), fill_value))


def build_standard_model(traced_model: Model, interface: StandardInterface) -> Model:
    """Return a copy of `traced_model` with the inputs and outputs of the corresponding transformers class."""
    model, head_name = traced_model.clone(), interface.head_name
    graph = model.graph
    flat_inputs, flat_outputs = list(graph.inputs), {str(output.name): output for output in graph.outputs}
    graph.inputs.clear()
    graph.outputs.clear()
    builder = GraphBuilder(graph)
    builder.push_module("standard")
    add_input = partial(_add_choice_input if head_name == "choices" else _add_input, builder)
    input_ids, attention_mask = add_input("input_ids"), add_input("attention_mask")
    padding = _Padding(builder, attention_mask)
    replacements = {
        "ids": padding.unpad(input_ids),
        "bounds": padding.cu_seqlens,
        "owners": padding.sequence_indices,
        "positions": padding.position_ids,
        "steps": padding.steps,
        f"{head_name}.rows": padding.first_token_indices
        if head_name in ("classes", "choices")
        else padding.token_indices,
    }
    if interface.has_token_types:
        replacements["segments"] = padding.unpad(
            _infer_token_types(builder, add_input("token_type_ids"), input_ids, padding, interface.pair_template)
        )
    if interface.has_entity_tags:
        replacements["entities"] = padding.unpad(add_input("entity_tag_ids"))
    for flat_input in flat_inputs:
        name = str(flat_input.name)
        replacement = replacements[name] if name in replacements else _build_zeros(builder, flat_input, padding)
        flat_input.replace_all_uses_with(builder.op.Cast(replacement, to=flat_input.dtype))
    _add_outputs(builder, flat_outputs, padding, interface)
    graph.sort()
    return NameFixPass()(RemoveUnusedNodesPass()(model).model).model


def _add_input(builder: GraphBuilder, name: str) -> Value:
    return builder.input(name, DataType.INT64, _TOKEN_AXES)


def _add_choice_input(builder: GraphBuilder, name: str) -> Value:
    """Add an input with an axis of choices, and return it with one row per choice."""
    return cast(Value, builder.op.Flatten(builder.input(name, DataType.INT64, (*_CHOICE_AXES, _TOKEN_AXES[1])), axis=2))


def _infer_token_types(
    builder: GraphBuilder,
    token_type_ids: Value,
    input_ids: Value,
    padding: _Padding,
    pair_template: SequenceTemplate | None,
) -> Value:
    """transformers.js passes zeros for a pair, because its generic tokenizer class returns no `token_type_ids`."""
    op = builder.op
    if not (pair_template and pair_template.separator_ids):
        return token_type_ids
    is_separator = op.And(op.Equal(input_ids, pair_template.separator_ids[0]), padding.is_token)
    is_second_text = op.Sign(op.CumSum(op.Cast(is_separator, to=DataType.INT64), 1, exclusive=1))
    is_omitted = op.Equal(op.ReduceMax(token_type_ids, [1]), 0)
    return cast(Value, op.Where(is_omitted, op.Mul(is_second_text, pair_template.second_segment_id), token_type_ids))


def _build_zeros(builder: GraphBuilder, flat_input: Value, padding: _Padding) -> Value:
    """Return zeros for an input that is per token, or that belongs to a head which only clozekit runs."""
    assert flat_input.shape
    rows = padding.first_token_indices if "." in str(flat_input.name) else padding.token_indices
    op, trailing_sizes = builder.op, [[size] for size in flat_input.shape[1:]]
    return cast(Value, op.ConstantOfShape(op.Concat(op.Shape(rows), *trailing_sizes, axis=0)))


def _add_outputs(
    builder: GraphBuilder, flat_outputs: Mapping[str, Value], padding: _Padding, interface: StandardInterface
) -> None:
    def add_output(values: Value, name: str, *shape: int | str) -> None:
        values.dtype, values.shape = DataType.FLOAT, Shape(shape)  # Optimum allocates its buffers from the shape
        builder.add_output(values, name)

    op, spec, head_output = builder.op, interface.spec, flat_outputs[f"{interface.head_name}.outputs"]
    output_size = _get_row_size(head_output)
    match interface.head_name:
        case "classes":
            add_output(head_output, "logits", _BATCH_AXIS, output_size)
        case "choices":
            add_output(op.Reshape(head_output, op.Shape(builder.graph.inputs[0], end=2)), "logits", *_CHOICE_AXES)
        case "answers":
            span_logits = padding.pad(head_output, _PADDING_SPAN_LOGIT)
            for index, name in enumerate(("start_logits", "end_logits")):
                add_output(op.Gather(span_logits, index, axis=2), name, *_TOKEN_AXES)
        case "embedding":
            hidden_states = flat_outputs[HIDDEN_STATES_OUTPUT]
            add_output(padding.pad(hidden_states), "last_hidden_state", *_TOKEN_AXES, _get_row_size(hidden_states))
            if not spec.excludes_prompt:  # the inputs do not identify the tokens of a prompt
                embeddings = op.Gather(head_output, padding.first_token_indices)
                embeddings = embeddings if spec.skips_normalization else op.LpNormalization(embeddings)
                size = min(spec.embedding_size or output_size, output_size)
                add_output(op.Slice(embeddings, [0], [size], [1]), "sentence_embedding", _BATCH_AXIS, size)
        case _:
            add_output(padding.pad(head_output), "logits", *_TOKEN_AXES, output_size)


def _get_row_size(values: Value) -> int:
    assert values.shape
    size = values.shape[1]
    assert isinstance(size, int)
    return size
