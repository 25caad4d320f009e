"""Delivers a command's messages to `on_event` and to the tracker processes."""

import copy
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from clozekit.reporting.tracking import worker
from clozekit.reporting.tracking.messages import CloseMessage, EntryMessage, Message, RunStatus, StartMessage
from clozekit.reporting.tracking.reporter import MessageSink, log_tracker_failure
from clozekit.schemas.events import EventHandler
from clozekit.schemas.option_groups import CheckpointOptions

log = logging.getLogger(__name__)
log.setLevel(logging.WARNING)  # overrides `suppress_logging`, which is active during a sweep's trials

_STALL_TIMEOUT_SECONDS = 20  # a tracker is unresponsive if one call blocks for this long
_CLOSE_TIMEOUT_SECONDS = 300  # limits the wait for a tracker that responds, but is slow


@contextmanager
def open_dispatcher(
    options: CheckpointOptions, output_directory: Path, on_event: EventHandler | None
) -> Iterator[MessageSink]:
    """Yield a function that delivers a message. The trackers start with the first run, and are flushed on exit."""
    trackers: list[_TrackerProcess] = []
    has_handler_failed = False

    def send_message(message: Message) -> None:
        nonlocal has_handler_failed
        if isinstance(message, StartMessage) and not trackers:
            names = (name for name in options.tracker_names if name in worker.TRACKER_TYPES)
            trackers.extend(_TrackerProcess(name, output_directory) for name in names)
        for tracker in trackers:
            tracker.send_message(message)
        if on_event is not None and isinstance(message, EntryMessage) and not message.is_restored:
            try:
                on_event(copy.deepcopy(message.entry) | message.labels)
            except Exception as error:
                if not has_handler_failed:
                    log.warning(f"on_event raised {error!r}. The run continues; further errors are not shown.")
                has_handler_failed = True

    status: RunStatus = "killed"
    try:
        yield send_message
    except Exception:
        status = "failed"
        raise
    finally:
        send_message(CloseMessage(status))
        with ExitStack() as stack:
            for tracker in trackers:
                stack.callback(tracker.terminate_process)
            for tracker in trackers:
                tracker.wait_for_exit()


def _resolve_outside(directory: Path, output_directory: Path) -> Path:
    """Return `directory`, or the parent of `output_directory` if a tracker would write among the model's files."""
    directory = directory.expanduser().resolve()
    return output_directory.parent if directory.is_relative_to(output_directory) else directory


class _TrackerProcess:
    """Runs one tracker in a subprocess, and never raises or blocks on its behalf.

    In the training process, a tracker could prompt for a login, block on the network, redirect standard output, and
    install exit handlers.
    """

    def __init__(self, name: str, output_directory: Path) -> None:
        self._name, self._has_warned = name, False
        self._process: subprocess.Popen[bytes] | None = None
        self._writer = ThreadPoolExecutor(1)
        self._reader = threading.Thread(target=self._read_errors, daemon=True)
        try:
            self._process = self._start_process(output_directory.resolve())
        except Exception as error:
            self._warn_once(repr(error))
        else:
            self._reader.start()

    def _start_process(self, output_directory: Path) -> subprocess.Popen[bytes]:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        config = worker.TRACKER_TYPES[self._name].build_config(environment)
        if "WANDB_DIR" in environment:
            environment["WANDB_DIR"] = str(_resolve_outside(Path(environment["WANDB_DIR"]), output_directory))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", worker.__name__, self._name, str(_STALL_TIMEOUT_SECONDS), config],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            cwd=_resolve_outside(Path.cwd(), output_directory),  # where the trackers store their files by default
            start_new_session=True,  # without a terminal, so it neither prompts nor receives Ctrl-C
        )

    def send_message(self, message: Message) -> None:
        self._writer.submit(self._write_message, message)  # if the process has exited, `_read_errors` reports that

    def _write_message(self, message: Message) -> None:
        assert self._process
        assert self._process.stdin
        self._process.stdin.write(pickle.dumps(message))
        self._process.stdin.flush()

    def _read_errors(self) -> None:
        assert self._process
        assert self._process.stdout
        for line in self._process.stdout:
            self._warn_once(line.decode(errors="replace").strip())
        if status := self._process.wait():
            self._warn_once(f"its process exited with status {status}")

    def _warn_once(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log_tracker_failure(self._name, cause)

    def wait_for_exit(self) -> None:
        if self._process:
            self._reader.join(_CLOSE_TIMEOUT_SECONDS)
            if self._reader.is_alive():
                self._warn_once(f"it did not finish within {_CLOSE_TIMEOUT_SECONDS} seconds")

    def terminate_process(self) -> None:
        self._has_warned = True
        self._writer.shutdown(wait=False, cancel_futures=True)
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
