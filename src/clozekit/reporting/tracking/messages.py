"""The messages that describe runs. The first run of a command is the parent of its other runs."""

from typing import Any, Literal, NamedTuple

from clozekit.schemas.events import LogEntry

RunStatus = Literal["finished", "failed", "killed"]


class StartMessage(NamedTuple):
    run_id: str  # unchanged when the run resumes
    name: str
    parameters: dict[str, Any]
    is_resumed: bool
    is_parent: bool  # whether the run groups other runs, as a sweep does its trials


class EntryMessage(NamedTuple):
    run_id: str
    entry: LogEntry
    labels: dict[str, str | int]  # keys that `on_event` receives in addition to those of `entry`
    is_restored: bool  # whether the entry was logged before the run resumed
    timestamp: float


class FinishMessage(NamedTuple):
    run_id: str
    status: RunStatus
    metrics: dict[str, float]
    step: int


class CloseMessage(NamedTuple):
    """The last message of a command."""

    status: RunStatus  # for the runs that are still open


Message = StartMessage | EntryMessage | FinishMessage | CloseMessage
