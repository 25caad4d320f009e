"""Displays progress: a live bar on a terminal, and periodic log lines otherwise."""

import logging
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from clozekit.schemas.events import ProgressEvent, ResumeEvent, TrainingEvent, merge_progress_events

log = logging.getLogger(__name__)

ProgressCallback = Callable[[float, str], None]  # takes the completed amount and a description

_LOG_INTERVAL_SECONDS = 10
_MOVING_AVERAGE_EVENTS = 20


@contextmanager
def open_progress_bar(title: str, total: int | None) -> Iterator[ProgressCallback]:
    if not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        last_log_time = time.monotonic()

        def log_progress(completed: float, description: str) -> None:
            nonlocal last_log_time
            if completed == total or time.monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                log.info("%s  %s", title, description)

        yield log_progress
        return

    from rich import progress
    from rich.console import Console

    columns = (title, progress.BarColumn(bar_width=None), "{task.description}")
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False, transient=not total) as bar:
        task_id = bar.add_task("", total=total)
        yield lambda completed, description: bar.update(task_id, completed=completed, description=description)


def show_training_progress(events: Iterable[TrainingEvent]) -> None:
    """Consume and display a run's events."""
    recent_events: deque[ProgressEvent] = deque(maxlen=_MOVING_AVERAGE_EVENTS)
    with open_progress_bar("training", 1) as update_progress:
        for event in events:
            if isinstance(event, ResumeEvent):
                log.info("Resuming from the checkpoint at step %s.", f"{event.step:,}")
            elif isinstance(event, ProgressEvent):
                recent_events.append(event)
                update_progress(event.progress, _format_training_status(list(recent_events)))
            elif event.metrics:  # empty without a dev split
                metrics = "  ".join(f"{name} {value:.4g}" for name, value in event.metrics.items())
                log.info("dev at step %s (epoch %.3g):  %s", f"{event.step:,}", event.epoch, metrics)


def _format_training_status(events: list[ProgressEvent]) -> str:
    first, total = events[0], merge_progress_events(events)
    losses = " + ".join(f"{loss:.3f}" for loss in total.losses.values())
    status = (
        f"{total.progress:4.0%}  step {total.step:,}  loss {losses}  {total.token_count / total.seconds:,.0f} tokens/s"
    )
    if total.progress == first.progress:
        return status
    remaining_seconds = (1 - total.progress) * (total.seconds - first.seconds) / (total.progress - first.progress)
    return f"{status}  {timedelta(seconds=round(remaining_seconds))} remaining"


def track_prediction_progress[Item](chunks: Iterable[list[Item]]) -> Iterator[list[Item]]:
    """Yield chunks of predictions, and display the number of rows so far."""
    with open_progress_bar("predicting", None) as update_progress:
        row_count = 0
        for chunk in chunks:
            row_count += len(chunk)
            update_progress(row_count, f"{row_count:,} rows")
            yield chunk


def track_progress[Item](items: Iterable[Item], title: str, unit: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, and display their number so far."""
    with open_progress_bar(title, None) as update_progress:
        for count, item in enumerate(items, 1):
            if count % 100 == 0:
                update_progress(count, f"{count:,}{f'/{total:,}' if total else ''} {unit}")
            yield item
