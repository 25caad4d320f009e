"""The tracker process: reads pickled messages from standard input, and prints its errors to standard output."""

import os
import pickle
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from queue import SimpleQueue
from typing import BinaryIO, TextIO

from clozekit.reporting.curves import extract_values
from clozekit.reporting.tracking.interface import CurvePoint, Tracker
from clozekit.reporting.tracking.messages import CloseMessage, EntryMessage, FinishMessage, Message, StartMessage
from clozekit.reporting.tracking.mlflow_tracker import MlflowTracker
from clozekit.reporting.tracking.wandb_tracker import WandbTracker

TRACKER_TYPES: dict[str, type[Tracker]] = {"mlflow": MlflowTracker, "wandb": WandbTracker}

_RETRY_INTERVAL_SECONDS = 60
_MIN_CPU_LOAD = 0.05  # above it a call is not blocked: importing MLflow and creating its database take seconds
_MAX_ERROR_LENGTH = 300


class TrackerWorker:
    def __init__(self, create_tracker: Callable[[], Tracker], stall_timeout: float, error_stream: TextIO) -> None:
        self._create_tracker, self._stall_timeout, self._error_stream = create_tracker, stall_timeout, error_stream
        self._queue: SimpleQueue[Message] = SimpleQueue()
        self._is_closing = threading.Event()
        self._last_steps: dict[str, dict[str, int]] = {}  # by the id of each open run, then by split
        self._call_start_time: float | None = None

    @cached_property
    def _tracker(self) -> Tracker:
        return self._create_tracker()

    def process_messages(self, stream: BinaryIO) -> None:
        """Deliver the messages of `stream` until it closes. Consecutive entries are batched if the tracker lags."""
        threading.Thread(target=self._read_messages, args=(stream,), daemon=True).start()
        entries: list[EntryMessage] = []
        while not isinstance(message := self._queue.get(), CloseMessage):
            if isinstance(message, EntryMessage):
                entries.append(message)
                if not self._queue.empty():
                    continue
            self._flush_entries(entries)
            if isinstance(message, StartMessage):
                self._call_with_retries(partial(self._start_run, message))
            elif isinstance(message, FinishMessage):
                self._finish_run(message)
        self._flush_entries(entries)
        for run_id in reversed(list(self._last_steps)):
            self._finish_run(FinishMessage(run_id, message.status, {}, 0))

    def _start_run(self, message: StartMessage) -> None:
        self._last_steps[message.run_id] = self._tracker.start_run(message)

    def _flush_entries(self, messages: list[EntryMessage]) -> None:
        """Log the entries that the tracker lacks, and clear `messages`. A resumed run sends all entries again."""
        points_by_run = defaultdict(list)
        for message in messages:
            split, step, values = message.entry["event"], message.entry["step"], extract_values(message.entry)
            if values and step > self._last_steps[message.run_id].get(split, -1):
                points_by_run[message.run_id].append(CurvePoint(split, step, values, message.timestamp))
        for run_id, points in points_by_run.items():
            self._call_with_retries(partial(self._tracker.log_points, run_id, points))
        messages.clear()

    def _finish_run(self, message: FinishMessage) -> None:
        if message.run_id in self._last_steps:  # a trial can fail before it starts
            self._call_with_retries(partial(self._tracker.finish_run, message))
            del self._last_steps[message.run_id]

    def _call_with_retries(self, function: Callable[[], None]) -> None:
        """Retry until the command ends, so that an outage during a long run loses nothing."""
        while True:
            is_last_attempt = self._is_closing.is_set()
            self._call_start_time = time.monotonic()
            try:
                return function()
            except Exception as error:
                self._report_error(f"{type(error).__name__}: {error}")
                if is_last_attempt:
                    raise
            finally:
                self._call_start_time = None
            self._is_closing.wait(_RETRY_INTERVAL_SECONDS)

    def _read_messages(self, stream: BinaryIO) -> None:
        while not self._is_closing.is_set():
            try:
                message = pickle.load(stream)
            except (EOFError, pickle.UnpicklingError):  # the training process was killed
                message = CloseMessage("killed")
            self._queue.put(message)
            if isinstance(message, CloseMessage):
                self._is_closing.set()

    def monitor_calls(self) -> None:
        """Report a call that blocks, and abandon it if the command has ended."""
        interval, cpu_time, last_busy_time = self._stall_timeout / 20, 0.0, 0.0
        while True:
            time.sleep(interval)
            now, previous_cpu_time, cpu_time = time.monotonic(), cpu_time, time.process_time()
            if cpu_time - previous_cpu_time > _MIN_CPU_LOAD * interval:
                last_busy_time = now
            if (start_time := self._call_start_time) and now - max(start_time, last_busy_time) > self._stall_timeout:
                self._report_error(f"no response within {self._stall_timeout:g} seconds")
                if self._is_closing.is_set():
                    os._exit(1)

    def _report_error(self, text: str) -> None:
        with suppress(BrokenPipeError):  # the training process was killed
            print(" ".join(text.split())[:_MAX_ERROR_LENGTH], file=self._error_stream, flush=True)


def main() -> None:
    name, stall_timeout, config = sys.argv[1:]
    del sys.argv[1:]  # wandb records the arguments
    error_stream = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="replace")
    os.dup2(2, 1)  # discards what the tracker prints
    worker = TrackerWorker(partial(TRACKER_TYPES[name], config), float(stall_timeout), error_stream)
    threading.Thread(target=worker.monitor_calls, daemon=True).start()
    status = 1
    try:
        worker.process_messages(sys.stdin.buffer)
        status = 0
    finally:
        os._exit(status)  # the trackers' exit handlers can block, and MLflow's marks an interrupted run as finished


if __name__ == "__main__":
    main()
