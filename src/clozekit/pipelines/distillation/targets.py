"""Converts the teacher's outputs to targets of the student's ordinary losses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import FloatArray
from clozekit.batching.batch import IGNORE_INDEX, Batch, HeadInput
from clozekit.modeling.config import STATES_HEAD, LossName
from clozekit.tasks.base import Logits, Task
from clozekit.tasks.common.probabilities import sigmoid, softmax

_GOLD_WEIGHT = 0.5  # the share of the gold annotation in the target of a labelled row
_VARIANCE_SAMPLE_SIZE = 500  # examples


def add_states_input(example: Batch) -> Batch:
    return replace(example, head_inputs=example.head_inputs | {STATES_HEAD: HeadInput(np.arange(len(example)))})


@dataclass(frozen=True)
class TargetBuilder:
    task: Task  # the student's
    losses: Mapping[str, LossName]  # by head
    weights: Mapping[str, float]  # by head, for each column of its loss

    @classmethod
    def from_outputs(cls, task: Task, losses: Mapping[str, LossName], outputs: Sequence[Logits]) -> Self:
        """Weight each squared error so that predicting the mean has a loss of about 1, whatever the outputs' scale."""
        builder, sample = cls(task, losses, {}), outputs[:: -(-len(outputs) // _VARIANCE_SAMPLE_SIZE)]
        weights = {head: 0.5 if loss == "choice" else 1.0 for head, loss in losses.items()}
        for head in (head for head, loss in losses.items() if loss == "mse"):
            rows = np.concatenate([builder._build_soft_targets(head, logits[head]) for logits in sample], dtype=float)
            weights[head] = 1 / (float(rows.var(axis=0).sum()) or 1)
        return replace(builder, weights=weights)

    def build_example(self, example: Batch, teacher_logits: Logits, gold_example: Batch | None = None) -> Batch:
        """Add targets to `example`, which is encoded for inference. `gold_example` is encoded for training."""
        head_inputs = {}
        for head, (positions, _, extras) in example.head_inputs.items():
            row_count, logits = len(positions), teacher_logits[head]
            weights = np.full((row_count, 1), self.weights[head], np.float32)
            pools_windows = head == self.task.head and self.task.predicts_classes and not self.task.is_multi_label
            if pools_windows:
                logits, weights[1:] = np.tile(self.task.pool_windows(teacher_logits), (row_count, 1)), 0
            targets = self._build_soft_targets(head, logits)
            if gold_example and head in gold_example.head_inputs and head != self.task.character_head:
                gold_positions, gold_targets, _ = gold_example.head_inputs[head]
                if gold_targets is not None and np.array_equal(gold_positions, positions):
                    targets = _mix_gold_targets(targets, gold_targets)
            follows = np.full(row_count, pools_windows or self.losses[head] == "choice", np.int8)
            follows[:1] = 0
            head_inputs[head] = HeadInput(positions, targets, {**extras, "follows": follows, "weights": weights})
        return replace(example, head_inputs=head_inputs)

    def _build_soft_targets(self, head: str, logits: FloatArray) -> FloatArray:
        match self.losses[head]:
            case "cross_entropy":
                return softmax(logits).astype(np.float32)
            case "binary_cross_entropy":
                return sigmoid(logits).astype(np.float32)
            case "choice":  # each column is a distribution over the window's positions
                return np.asarray(softmax(logits.T).T, np.float32)
        if head != self.task.head:
            return logits
        scale, shift = self.task.output_transform or (1, 0)
        return np.asarray((logits[:, : self.task.spec.embedding_size] - shift) / scale)


def _mix_gold_targets(soft_targets: FloatArray, gold_targets: NDArray[Any]) -> FloatArray:
    """`gold_targets` has the shape of `soft_targets`, or a class index for each row."""
    if gold_targets.ndim == 1:
        class_indices = gold_targets[:, None]
        one_hot = class_indices == np.arange(soft_targets.shape[1])
        gold_targets = np.where(class_indices == IGNORE_INDEX, soft_targets, one_hot)
    return np.asarray(soft_targets + _GOLD_WEIGHT * (gold_targets - soft_targets), np.float32)
