"""Compares the student with its teacher: their scores on the same rows, their throughput and their size."""

import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clozekit.inference.predictor import Backend, iter_record_logits, predict_records, sort_outputs
from clozekit.metrics.bootstrap import compute_difference_interval, iter_resample_counts
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.reporting.logging_config import suppress_logging
from clozekit.schemas import results
from clozekit.schemas.records import Record
from clozekit.storage.model_files import list_dense_weight_files, list_model_files
from clozekit.tasks.base import Task

log = logging.getLogger(__name__)

_TIMED_TOKENS, _TIMED_ROUNDS = 10_000, 2
_MAX_SCORE_LOSS = 0.03


class ComparedModel(NamedTuple):
    task: Task
    backend: Backend
    directory: Path
    config: ModelConfig


def compare_models(
    teacher: ComparedModel, student: ComparedModel, split: str, records: Sequence[Record]
) -> results.TeacherComparison:
    models, scorers = {"teacher": teacher, "student": student}, {}
    with suppress_logging():
        for name, (task, backend, *_) in models.items():
            encoded_records = task.encode_records(records)
            outcomes = task.decode_outcomes(sort_outputs(encoded_records, iter_record_logits(backend, encoded_records)))
            scorers[name] = task.build_bootstrap_scorer(list(zip(records, outcomes, strict=True)))
        # The timed rows are inputs for prediction, without the other passages that an evaluation ranks.
        inputs = task.prepare_export_records(list(records), 0)
        token_count = sum(len(example) for row in task.encode_records(inputs) for example in row.examples)
        throughputs = _measure_throughputs(models, inputs[:: -(-token_count // _TIMED_TOKENS)])
    scores = {name: float(scorer(np.ones((1, len(records))))[0]) for name, scorer in scorers.items()}
    resample_blocks = iter_resample_counts([record.group for record in records])
    differences = np.concatenate(
        [scorers["student"](counts) - scorers["teacher"](counts) for counts in resample_blocks]
    )
    difference = scores["student"] - scores["teacher"]
    low, high = compute_difference_interval(difference, differences, len(records))

    def summarize_model(name: str) -> results.ModelSummary:
        model = models[name]
        paths = [*list_model_files(model.directory), *list_dense_weight_files(model.directory)]
        size = sum(path.stat().st_size for path in paths)
        layer_count = model.config.with_pooled_head(False).build_encoder_config().num_layers
        return {"score": scores[name], "rows_per_second": throughputs[name], "bytes": size, "layers": layer_count}

    return results.TeacherComparison(
        metric=student.task.main_metric,
        split=split,
        rows=len(records),
        teacher=summarize_model("teacher"),
        student=summarize_model("student"),
        difference=difference,
        low=low,
        high=high,
        speedup=throughputs["student"] / throughputs["teacher"],
    )


def _measure_throughputs(models: Mapping[str, ComparedModel], records: Sequence[Record]) -> dict[str, float]:
    """Return the rows per second from text to prediction, in each model's fastest of several alternating rounds."""
    throughputs = dict.fromkeys(models, 0.0)
    for name, model in [*models.items()] * _TIMED_ROUNDS:
        start_time = time.perf_counter()
        predict_records(model.backend, model.task, records)
        throughputs[name] = max(throughputs[name], len(records) / (time.perf_counter() - start_time))
    return throughputs


def flag_score_loss(comparison: results.TeacherComparison) -> list[str]:
    """Return the flag of a student that is clearly and far below its teacher, and log a warning for it."""
    if comparison["difference"] > -_MAX_SCORE_LOSS or comparison["high"] >= 0:
        return []
    log.warning(
        f"The student is far below its teacher: its {comparison['metric']} is {comparison['student']['score']:.3f}, "
        f"and the teacher's {comparison['teacher']['score']:.3f}. Add text like your inputs with --unlabeled, increase "
        "--epochs, or decrease --speedup."
    )
    return ["far_below_teacher"]
