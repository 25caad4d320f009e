"""Converts a batch to the flat input arrays of a network."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import IntArray
from clozekit.batching.batch import IGNORE_INDEX, Batch

REQUIRES_EQUAL_LENGTHS = "clozekit.requires_equal_lengths"  # metadata key of an ONNX graph that padding affects


@dataclass(frozen=True)
class BatchShape:
    """The tensor sizes of a batch. A smaller batch is padded to them, and the loss ignores the padding."""

    token_count: int
    sequence_count: int
    max_length: int
    head_row_counts: dict[str, int]  # by head name

    @classmethod
    def from_batch(cls, batch: Batch, pad_to_multiple_of: int = 1) -> "BatchShape":
        """Return the sizes of `batch`, with large token and row counts rounded up to `pad_to_multiple_of`."""

        def round_up(count: int) -> int:
            return count if count < 4 * pad_to_multiple_of else count + -count % pad_to_multiple_of

        token_count, max_length = round_up(len(batch)), int(batch.lengths.max())
        row_counts = {head: round_up(len(head_input.positions)) for head, head_input in batch.head_inputs.items()}
        padding_sequence_count = -(-(token_count - len(batch)) // max_length)
        return cls(token_count, len(batch.lengths) + padding_sequence_count, max_length, row_counts)

    @property
    def should_trim_last_layer(self) -> bool:
        """Whether the last layer should compute only the hidden states that the heads use."""
        return 0 < sum(self.head_row_counts.values()) < 0.75 * self.token_count

    def can_fit(self, batch: Batch) -> bool:
        return (
            0 <= self.token_count - len(batch) <= (self.sequence_count - len(batch.lengths)) * self.max_length
            and int(batch.lengths.max()) <= self.max_length
            and all(
                len(head_input.positions) <= self.head_row_counts[head]
                for head, head_input in batch.head_inputs.items()
            )
        )


def flatten_batch(batch: Batch, shape: BatchShape) -> dict[str, NDArray[Any]]:
    """Pad `batch` to `shape`. Padding tokens form separate sequences, so they do not affect the other tokens."""
    padding = shape.token_count - len(batch)
    padding_lengths = padding - shape.max_length * np.arange(shape.sequence_count - len(batch.lengths))
    lengths = np.concatenate([batch.lengths, np.clip(padding_lengths, 0, shape.max_length)])
    arrays = {name: np.concatenate([values, np.full(padding, values[0])]) for name, values in batch.tokens.items()}
    arrays |= _build_sequence_arrays(lengths)
    rows = []
    for head, (positions, targets, extras) in batch.head_inputs.items():
        row_padding = shape.head_row_counts[head] - len(positions)
        rows += [positions, np.resize(arrays["bounds"][: len(batch.lengths)], row_padding)]
        if targets is not None:
            arrays[f"{head}.targets"] = _pad_rows(targets, row_padding, IGNORE_INDEX)
        arrays |= {f"{head}.{name}": _pad_rows(values, row_padding, 0) for name, values in extras.items()}
    return arrays | {"rows": np.concatenate(rows)}


def _build_sequence_arrays(lengths: IntArray) -> dict[str, NDArray[Any]]:
    bounds = np.zeros(len(lengths) + 1, np.int32)
    bounds[1:] = lengths.cumsum()
    sequence_indices = np.arange(len(lengths)).repeat(lengths)
    positions = np.arange(len(sequence_indices)) - bounds[sequence_indices]
    return {"bounds": bounds, "owners": sequence_indices, "positions": positions}


def _pad_rows(rows: NDArray[Any], count: int, fill_value: int) -> NDArray[Any]:
    return np.concatenate([rows, np.full((count, *rows.shape[1:]), fill_value, rows.dtype)])


def build_onnx_inputs(batch: Batch) -> dict[str, NDArray[Any]]:
    """Return the inputs of an exported ONNX graph, which infers every size from the shape of an input."""
    arrays = batch.tokens | _build_sequence_arrays(batch.lengths) | {"steps": np.arange(batch.lengths.max())}
    for head, (positions, _, extras) in batch.head_inputs.items():
        arrays |= {f"{head}.{name}": values for name, values in {**extras, "rows": positions}.items()}
    return arrays
