"""Converts one run's options, log entries and result to messages."""

import logging
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clozekit.evaluation.result_store import shorten_paths
from clozekit.reporting.curves import extract_values
from clozekit.reporting.tracking.messages import EntryMessage, FinishMessage, Message, StartMessage
from clozekit.reporting.tracking.tensorboard_file import write_event_file
from clozekit.schemas.events import LogEntry
from clozekit.schemas.option_groups import CheckpointOptions
from clozekit.schemas.option_types import FingerprintRole
from clozekit.storage.atomic_write import write_atomically
from clozekit.storage.output_directory import TENSORBOARD_FILE
from clozekit.text.file_discovery import get_source_paths

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # overrides `suppress_logging`, which is active during a sweep's trials

MessageSink = Callable[[Message], None]
FinalMetrics = Mapping[str, Mapping[str, float]]  # by split, then by name

_RUN_ID_FILE = "tracking_id"
_UNREPORTED_OPTIONS = {"out", "overwrite", "quiet", "report_to", "tensorboard", "vary"}  # a trial has its `vary` values


@dataclass
class RunReporter:
    send_message: MessageSink
    options: CheckpointOptions
    name: str
    labels: dict[str, str | int] = field(default_factory=dict)  # added to the events that `on_event` receives
    is_parent: bool = False

    def __post_init__(self) -> None:
        self._run_id = uuid.uuid4().hex
        self._parameters: dict[str, Any] = {}
        self._entries: list[LogEntry] = []
        self._has_tensorboard_failed = False

    def create_child(self, suffix: str, labels: Mapping[str, str | int]) -> "RunReporter":
        return RunReporter(self.send_message, self.options, f"{self.name}-{suffix}", {**self.labels, **labels})

    def start_run(self, scratch_directory: Path, can_resume: bool, settings: Mapping[str, Any]) -> None:
        """Start a run, or with `can_resume` continue that of `scratch_directory`. `settings` has resolved defaults."""
        if self._parameters or not self.options.tracker_names:  # a run with folds starts before them
            return
        id_path, stored_id = scratch_directory / _RUN_ID_FILE, ""
        with suppress(FileNotFoundError):
            stored_id = id_path.read_text("ascii") if can_resume else ""
        self._run_id = stored_id or self._run_id
        with write_atomically(id_path) as file:
            file.write(self._run_id)
        self._parameters = _build_parameters(self.options, settings)
        self.send_message(StartMessage(self._run_id, self.name, self._parameters, bool(stored_id), self.is_parent))

    def report_entry(self, entry: LogEntry, is_restored: bool) -> None:
        self._entries.append(entry)
        self.send_message(EntryMessage(self._run_id, entry, self.labels, is_restored, time.time()))

    def finish_run(self, metrics: FinalMetrics, tensorboard_directory: Path) -> None:
        self.write_tensorboard(metrics, tensorboard_directory)
        self.send_message(FinishMessage(self._run_id, "finished", _flatten_metrics(metrics), self._last_step))

    def fail_run(self) -> None:
        self.send_message(FinishMessage(self._run_id, "failed", {}, self._last_step))

    def write_tensorboard(self, metrics: FinalMetrics, directory: Path) -> None:
        """Write the curves so far, `metrics` and the parameters, if the run reports to TensorBoard."""
        if "tensorboard" not in self.options.tracker_names:
            return
        points = [
            (tag, entry["step"], value) for entry in self._entries for tag, value in extract_values(entry).items()
        ]
        points += [(tag, self._last_step, value) for tag, value in _flatten_metrics(metrics).items()]
        try:
            write_event_file(directory / TENSORBOARD_FILE, self._parameters, points)
        except Exception as error:  # importing tensorboard raises if the installed protobuf is incompatible
            if not self._has_tensorboard_failed:
                log_tracker_failure("tensorboard", repr(error))
            self._has_tensorboard_failed = True

    @property
    def _last_step(self) -> int:
        return int(self._entries[-1]["step"]) if self._entries else 0


def log_tracker_failure(name: str, cause: str) -> None:
    log.warning(
        f"--report-to {name} failed: {cause.rstrip('.')}. The run is not affected, and events.jsonl has its curves."
    )


def _flatten_metrics(metrics: FinalMetrics) -> dict[str, float]:
    return {f"final/{split}/{name}": value for split in metrics for name, value in metrics[split].items()}


def _build_parameters(options: CheckpointOptions, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options and settings as scalars. Inputs are reduced to file names, and in-memory rows are omitted."""
    values: dict[str, Any] = {}
    for name, option in type(options).model_fields.items():
        value = getattr(options, name)
        if FingerprintRole.INPUT in option.metadata or name == "dictionary":
            value = shorten_paths(get_source_paths(value))
        if name not in _UNREPORTED_OPTIONS:
            values[option.alias or name] = value
    values |= {name: value for name, value in settings.items() if value is not None}
    return {name: _convert_to_scalar(value) for name, value in values.items() if value not in (None, [], ())}


def _convert_to_scalar(value: object) -> object:
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return value if isinstance(value, int | float) else str(value)
