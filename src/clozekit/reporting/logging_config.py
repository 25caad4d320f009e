"""Configures the `clozekit` logger for the duration of a command."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_package_logger = logging.getLogger("clozekit")
_progress_logger = logging.getLogger(f"{__package__}.progress")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is resolved for each record, because a live progress bar replaces it to print above the bar.
        print(prefix + record.getMessage(), file=sys.stderr)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Log only errors and progress. A sweep's trials would otherwise repeat messages that its report contains."""
    previous_level, previous_progress_level = _package_logger.level, _progress_logger.level
    _progress_logger.setLevel(_progress_logger.getEffectiveLevel())
    _package_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _package_logger.setLevel(previous_level)
        _progress_logger.setLevel(previous_progress_level)


@contextmanager
def configure_logging(quiet: bool, silent: bool = False) -> Iterator[None]:
    """Log to standard error, unless the application has its own handlers. `quiet` keeps warnings; `silent` does not."""
    handler, previous_level = _StderrHandler(), _package_logger.level
    if not _package_logger.hasHandlers():
        _package_logger.addHandler(handler)
    _package_logger.setLevel(logging.ERROR if silent else logging.WARNING if quiet else previous_level or logging.INFO)
    try:
        yield
    finally:
        _package_logger.removeHandler(handler)
        _package_logger.setLevel(previous_level)
