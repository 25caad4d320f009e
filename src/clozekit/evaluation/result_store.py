"""The results file that `finetune` and `sweep` write and `compare` reads. Field names are its stored keys."""

import gzip
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from clozekit.errors import ClozekitError
from clozekit.schemas.manifest import RESULTS_FILE, TaskSpec, validate_format_version
from clozekit.schemas.record_serialization import serialize_record
from clozekit.schemas.records import Record
from clozekit.storage.fingerprint import compute_digest
from clozekit.storage.private_cache import read_private_document, write_private_document
from clozekit.tasks.base import Outcomes, Prediction, Task
from clozekit.tasks.diagnostics import Finding
from clozekit.tasks.registry import build_task

FORMAT_VERSION = 2
OUT_OF_FOLD_SPLIT = "out-of-fold"  # the training rows, each predicted by the model of the fold that held it out


class StoredModel(BaseModel):
    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")


class Trial(StoredModel):
    """One training run and its dev scores."""

    seed: int
    status: Literal["done", "stopped", "failed"] = "done"
    error: str = ""
    point: dict[str, Any] = {}  # the value of each option that the sweep varies
    used: dict[str, Any] = {}  # the main hyperparameters, including defaults
    dev: dict[str, float] = {}  # the metrics of the selected checkpoint, or their means over the folds
    value: float = 0.0  # the objective that ranks trials: the main metric with a tie-breaker
    curve: list[tuple[float, dict[str, float]]] = []  # the epoch and dev metrics of each evaluation
    rungs: dict[int, float] = {}  # the objective at each rung of successive halving

    @property
    def settings(self) -> dict[str, Any]:
        return self.used | {name: value for name, value in self.point.items() if value is not None}


class EvaluatedRun(StoredModel):
    """The predictions and metrics of one trained model on the evaluated rows."""

    seed: int = 0
    metrics: dict[str, float] = {}
    outcomes: list[Prediction]  # the result of `Task.decode_outcome` for each row
    null_threshold: float | None = None
    flags: list[str] = []
    rows_per_second: float | None = None
    fold_indices: list[int] = []  # for out-of-fold outcomes, the fold of each row


class ModelResult(StoredModel):
    """The trials and runs of one model or baseline on one set of rows."""

    name: str
    setup: str  # a fingerprint, equal for runs that differ only in their seed
    is_baseline: bool = False
    winner: Trial | None = None  # the best search trial
    trials: list[Trial] = []  # the search trials, then the best settings with additional seeds
    runs: list[EvaluatedRun] = []  # with the best settings, one per seed
    findings: list[Finding] = []

    @property
    def search_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.seed == self.trials[0].seed]

    @property
    def best_point_trials(self) -> list[Trial]:
        """The trials with the best settings, including failed ones."""
        return [trial for trial in self.trials if self.winner and trial.point == self.winner.point]


class EvaluationResults(StoredModel):
    format_version: int = FORMAT_VERSION
    spec: TaskSpec
    split: str
    rows: list[Record]  # the gold records of `split`
    entries: list[ModelResult]
    rows_digest: str = ""  # identifies `rows` before redaction
    cache_key: str = Field("", pattern="^[0-9a-f]*$")  # of the `_QuotedText`; empty unless the rows are redacted

    def model_post_init(self, context: object) -> None:
        self.rows_digest = self.rows_digest or compute_digest(list(map(serialize_record, self.rows)))

    @property
    def metric(self) -> str:
        return build_task(self.spec).main_metric

    @property
    def is_redacted(self) -> bool:
        return bool(self.cache_key)

    def get_task_and_outcomes(self, run: EvaluatedRun) -> tuple[Task, Outcomes]:
        """Return the task with the run's threshold, and each gold record with the run's outcome."""
        task = build_task(self.spec).with_spec(null_threshold=run.null_threshold)
        return task, list(zip(self.rows, run.outcomes, strict=True))


class _QuotedText(StoredModel):
    """The parts of the results that contain the user's text and paths."""

    rows: list[Record]
    findings: list[list[Finding]]  # for each entry


def write_results(results: EvaluationResults, staging_directory: Path) -> None:
    """Write the labels, offsets and scores to `staging_directory`, and the user's text to their private cache."""
    task = build_task(results.spec)
    quoted_text = _QuotedText(rows=results.rows, findings=[entry.findings for entry in results.entries])
    group_ids = {group: str(index) for index, group in enumerate(dict.fromkeys(row.group for row in results.rows))}
    entries = [
        entry.model_copy(update={"findings": [finding | {"examples": []} for finding in entry.findings]})
        for entry in _redact_outcomes(results)
    ]
    rows = [task.redact_record(row)._replace(group=row.group and group_ids[row.group]) for row in results.rows]
    cache_key = write_private_document(json.dumps(quoted_text.model_dump()))
    redacted = results.model_copy(update={"rows": rows, "entries": entries, "cache_key": cache_key})
    document = json.dumps(redacted.model_dump(exclude_defaults=True) | {"format_version": FORMAT_VERSION})
    (staging_directory / RESULTS_FILE.name).write_bytes(gzip.compress(document.encode(), compresslevel=3, mtime=0))


def read_results(directory: Path) -> EvaluationResults:
    """Read the results, with the user's text if their private cache has it."""
    path = directory / RESULTS_FILE
    if not path.is_file():
        raise ClozekitError(
            f"{directory} lacks {RESULTS_FILE}, which stores its predictions and is not uploaded with a model. Pass "
            "the original --out directory of finetune or sweep, or copy it with its hidden files."
        )
    try:
        document = json.loads(gzip.decompress(path.read_bytes()))
        validate_format_version(path, document, FORMAT_VERSION)
        results = EvaluationResults.model_validate(document)
    except (ValueError, AttributeError, EOFError, zlib.error, gzip.BadGzipFile):
        raise ClozekitError(f"{path} is corrupt. Copy it again, or repeat the run with --overwrite.") from None
    if not results.is_redacted:  # format 1 contains the text
        results.entries = _redact_outcomes(results)
    elif cached_document := read_private_document(results.cache_key):
        quoted_text = _QuotedText.model_validate(json.loads(cached_document))
        results.rows, results.cache_key = quoted_text.rows, ""
        for entry, findings in zip(results.entries, quoted_text.findings, strict=True):
            entry.findings = findings
    return results


def _redact_outcomes(results: EvaluationResults) -> list[ModelResult]:
    task = build_task(results.spec)

    def redact_run(run: EvaluatedRun) -> EvaluatedRun:
        return run.model_copy(update={"outcomes": list(map(task.redact_outcome, results.rows, run.outcomes))})

    return [entry.model_copy(update={"runs": list(map(redact_run, entry.runs))}) for entry in results.entries]


def shorten_paths(names: Sequence[str]) -> list[str]:
    """Return for each path or Hub name the fewest trailing components that distinguish it from the others."""
    paths = [(Path(name).resolve() if Path(name).is_dir() else Path(name)).parts for name in names]

    def get_unique_suffix(path: tuple[str, ...]) -> str:
        others = [other for other in paths if other != path]
        counts = (count for count in range(1, len(path)) if all(other[-count:] != path[-count:] for other in others))
        return Path(*path[-next(counts, len(path)) :]).as_posix()

    return list(map(get_unique_suffix, paths))
