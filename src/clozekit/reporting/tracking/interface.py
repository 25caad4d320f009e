"""The operations that the tracker process requires of MLflow and of Weights & Biases."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from clozekit.reporting.tracking.messages import FinishMessage, StartMessage


class CurvePoint(NamedTuple):
    """The values of one log entry."""

    split: str  # train or dev
    step: int
    values: dict[str, float]  # by tag, such as `dev/accuracy`
    timestamp: float


class Tracker(ABC):
    """A method that raises is retried with the same arguments."""

    @staticmethod
    @abstractmethod
    def build_config(environment: dict[str, str]) -> str:
        """In the training process: update the tracker process's `environment`, and return its constructor argument."""

    @abstractmethod
    def __init__(self, config: str) -> None: ...

    @abstractmethod
    def start_run(self, message: StartMessage) -> dict[str, int]:
        """Create or reopen a run. For a resumed run, return the last step that the tracker has for each split."""

    @abstractmethod
    def log_points(self, run_id: str, points: Sequence[CurvePoint]) -> None: ...

    @abstractmethod
    def finish_run(self, message: FinishMessage) -> None:
        """Log the final metrics, and end the run unless the user started it."""
