"""Events that the training loop yields, and their form in the training log."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

LogEntry = dict[str, Any]  # one line of events.jsonl
EventHandler = Callable[[LogEntry], object]  # the `on_event` argument


class ProgressEvent(NamedTuple):
    """Statistics of the `step_count` optimizer steps since the previous progress event."""

    step: int
    step_count: int
    losses: dict[str, float]  # mean loss by head name
    token_count: int
    seconds: float
    learning_rate: float
    progress: float  # completed fraction of the run


def merge_progress_events(events: Sequence[ProgressEvent]) -> ProgressEvent:
    """Combine consecutive events, weighting their losses by `step_count`."""
    last, step_count = events[-1], sum(event.step_count for event in events)
    losses = {head: sum(event.losses[head] * event.step_count for event in events) / step_count for head in last.losses}
    token_count, seconds = sum(event.token_count for event in events), sum(event.seconds for event in events)
    return ProgressEvent(last.step, step_count, losses, token_count, seconds, last.learning_rate, last.progress)


class EvaluationEvent(NamedTuple):
    """An evaluation on the validation split. Checkpoints store it as a list, so the field order is fixed."""

    step: int
    epoch: float
    metrics: dict[str, float]
    details: dict[str, Any]
    is_best: bool  # the run ends with the weights of the last event that has this flag
    progress: float = 0.0  # completed fraction of the run


class ResumeEvent(NamedTuple):
    """The run resumes from the checkpoint of `step`."""

    step: int
    evaluations: list[EvaluationEvent]  # the evaluations before the checkpoint


TrainingEvent = ProgressEvent | EvaluationEvent | ResumeEvent
