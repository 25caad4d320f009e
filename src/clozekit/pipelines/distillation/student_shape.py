"""Selects the student's shape from an estimate of the inference cost, so that it does not depend on the machine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from clozekit.errors import ClozekitError
from clozekit.modeling.config import EncoderConfig

# Costs per token, in units of one int8 multiply-accumulate.
_OVERHEAD = 1_400_000  # tokenization, batching, embeddings and decoding
_ATTENTION_COST = 5  # per key and hidden channel; attention runs in fp32
_HIDDEN_CHANNEL_COST, _FFN_CHANNEL_COST = 600, 120  # quantization, normalization and activation, per layer

# The width is reduced before the depth goes below these. MiniLM first compares the texts of a pair in its fifth layer,
# and a student without that layer does not learn to.
_MIN_LAYER_COUNT, _MIN_PAIR_LAYER_COUNT = 3, 6
_MIN_FFN_RATIO = 2 / 3  # relative to the hidden size; at equal cost, more layers beat wider feed-forward blocks
_FFN_MULTIPLE = 32


@dataclass(frozen=True)
class Workload:
    sequence_length: float  # the mean over the tokens
    trims_last_layer: bool  # whether the head reads only the first token
    has_pairs: bool = False  # whether a sequence has two texts or arguments that the model must relate

    def estimate_cost(self, config: EncoderConfig) -> float:
        width, ffn = config.hidden_size, config.intermediate_size
        attention_cost = width * (3 * width + _ATTENTION_COST * self.sequence_length + _HIDDEN_CHANNEL_COST / 2)
        output_cost = width * (width + _HIDDEN_CHANNEL_COST / 2) + ffn * (
            (2 + config.gated) * width + _FFN_CHANNEL_COST
        )
        return _OVERHEAD + config.num_layers * (attention_cost + output_cost) - self.trims_last_layer * output_cost


def select_student_shape(
    teacher: EncoderConfig, workload: Workload, speedup: float, keeps_width: bool
) -> EncoderConfig:
    """Return the best shape that is `speedup` times as fast as `teacher`, or raise ClozekitError if there is none."""
    min_layer_count = max(_MIN_PAIR_LAYER_COUNT, teacher.num_layers // 2) if workload.has_pairs else _MIN_LAYER_COUNT
    teacher_cost = workload.estimate_cost(teacher)
    speedups = {
        shape: teacher_cost / workload.estimate_cost(shape)
        for shape in _iter_shapes(teacher, min_layer_count, keeps_width)
    }
    if shape := next((shape for shape in speedups if speedups[shape] >= speedup), None):
        return shape
    raise ClozekitError(
        f"--speedup {speedup:g} is out of reach: the smallest student of this teacher is about "
        f"{int(10 * max(speedups.values())) / 10:g} times as fast on this data. Decrease --speedup, or pass a smaller "
        "--student."
    )


def _iter_shapes(teacher: EncoderConfig, min_layer_count: int, keeps_width: bool) -> Iterator[EncoderConfig]:
    """Yield the candidate shapes, the most accurate first."""
    if teacher.uses_adapter:  # only the depth of these architectures is known to be adjustable
        yield from (replace(teacher, num_layers=count) for count in range(teacher.num_layers, 0, -1))
        return
    has_projection = teacher.embedding_dim != teacher.hidden_size
    head_counts = [
        count
        for count in range(teacher.num_heads, teacher.num_heads // 4, -1)
        if count == teacher.num_heads
        or not (keeps_width or (has_projection and count * teacher.head_dim <= teacher.embedding_dim))
    ]
    layer_counts = range(teacher.num_layers, 0, -1)
    sizes = sorted(product(head_counts, layer_counts), key=lambda size: -min(size[1], min_layer_count))
    for head_count, layer_count in sizes:
        width = head_count * teacher.head_dim
        shape = replace(teacher, num_layers=layer_count, num_heads=head_count, hidden_size=width)
        min_ffn = min(int(_MIN_FFN_RATIO * width * 2 / (2 + teacher.gated)), teacher.intermediate_size)
        for ffn in range(teacher.intermediate_size, min_ffn - 1, -_FFN_MULTIPLE):
            yield replace(shape, intermediate_size=ffn)
