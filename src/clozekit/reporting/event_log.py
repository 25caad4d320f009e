"""Writes a run's events.jsonl, reports each entry, and keeps the training curves up to date."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from clozekit.reporting.curves import draw_curves
from clozekit.reporting.tracking.reporter import RunReporter
from clozekit.schemas.events import (
    EvaluationEvent,
    LogEntry,
    ProgressEvent,
    ResumeEvent,
    TrainingEvent,
    merge_progress_events,
)
from clozekit.storage.output_directory import (
    CURVES_FILE,
    CURVES_TEMPORARY_FILE,
    EVENTS_FILE,
)

# Progress events are merged into one entry until either limit is reached, which keeps a long run's log small.
_MAX_ENTRY_SECONDS = 60
_MAX_ENTRY_PROGRESS = 1 / 300
_PLOT_INTERVAL_SECONDS = 30


class EventLog:
    def __init__(self, directory: Path, reporter: RunReporter) -> None:
        self._directory, self._reporter = directory, reporter
        self.entries: list[LogEntry] = []
        self._pending_events: list[ProgressEvent] = []
        self._last_plot_time = time.monotonic()

    def record_events(self, events: Iterable[TrainingEvent]) -> Iterator[TrainingEvent]:
        """Log each event, then yield it."""
        for event in events:
            if isinstance(event, ResumeEvent):
                self._truncate_after(event.step)
                self._append_entry({"event": "resumed", "step": event.step})
            elif isinstance(event, EvaluationEvent):
                self._flush_progress()
                if event.metrics:  # empty without a dev split
                    self._append_entry({"event": "dev", "step": event.step, "epoch": event.epoch, **event.metrics})
            else:
                self._pending_events.append(event)
                pending_seconds = sum(pending.seconds for pending in self._pending_events)
                logged_progress = next((entry["done"] for entry in reversed(self.entries) if "done" in entry), -1.0)
                if pending_seconds >= _MAX_ENTRY_SECONDS or event.progress - logged_progress >= _MAX_ENTRY_PROGRESS:
                    self._flush_progress()
            if time.monotonic() - self._last_plot_time >= _PLOT_INTERVAL_SECONDS:
                self.write_curves()
            yield event

    def write_curves(self) -> None:
        self._flush_progress()
        if not self.entries:
            return
        temporary_path = self._directory / CURVES_TEMPORARY_FILE
        draw_curves(self.entries, temporary_path)
        temporary_path.replace(self._directory / CURVES_FILE)
        self._reporter.write_tensorboard({}, self._directory)
        self._last_plot_time = time.monotonic()

    def copy_files(self, directory: Path) -> None:
        for filename in (EVENTS_FILE, CURVES_FILE):
            shutil.copyfile(self._directory / filename, directory / filename)

    def _flush_progress(self) -> None:
        events, self._pending_events = self._pending_events, []
        if not events:
            return
        total = merge_progress_events(events)
        entry = {
            "event": "train",
            "step": total.step,
            "losses": total.losses,
            "done": total.progress,
            "rate": total.learning_rate,
        }
        self._append_entry(entry | {"tokens_per_second": round(total.token_count / total.seconds)})

    def _append_entry(self, entry: LogEntry) -> None:
        with (self._directory / EVENTS_FILE).open("a" if self.entries else "w", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
        self.entries.append(entry)
        self._reporter.report_entry(entry, is_restored=False)

    def _truncate_after(self, checkpoint_step: int) -> None:
        """Load the entries up to the checkpoint, and delete the rest: the resumed run logs them again."""
        path, byte_count = self._directory / EVENTS_FILE, 0
        path.touch()
        for line in path.read_bytes().split(b"\n")[:-1]:  # a killed process may have left an incomplete last line
            try:
                entry = json.loads(line)
            except ValueError:
                break
            # A checkpoint is written before the evaluation of its step.
            if entry["step"] > checkpoint_step or (entry["step"] == checkpoint_step and entry["event"] == "dev"):
                break
            self.entries.append(entry)
            self._reporter.report_entry(entry, is_restored=True)
            byte_count += len(line) + 1
        os.truncate(path, byte_count)  # unlike rewriting the file, this is atomic and needs no free disk space
