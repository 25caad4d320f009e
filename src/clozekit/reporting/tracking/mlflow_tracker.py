"""Reports runs to MLflow."""

import re
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from clozekit.reporting.tracking.interface import CurvePoint, Tracker
from clozekit.reporting.tracking.messages import FinishMessage, StartMessage

_ID_TAG = "clozekit.run_id"
_INVALID_KEY_CHARACTERS = re.compile(r"[^/\w.\- ]|(?<![^/])\.")  # a key must also be a normalized path


class _MlflowRun(NamedTuple):
    mlflow_id: str
    prefix: str  # of its keys


class MlflowTracker(Tracker):
    @staticmethod
    def build_config(environment: dict[str, str]) -> str:
        """Return the id of the user's active run, if any."""
        environment.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        if (mlflow := sys.modules.get("mlflow")) and (active_run := mlflow.active_run()):
            environment["MLFLOW_TRACKING_URI"] = mlflow.get_tracking_uri()
            return str(active_run.info.run_id)
        return environment.get("MLFLOW_RUN_ID", "")  # set by `mlflow run`, which also ends the run

    def __init__(self, config: str) -> None:
        import mlflow

        self._mlflow, self._client, self._user_run_id = mlflow, mlflow.MlflowClient(), config
        self._runs: dict[str, _MlflowRun] = {}

    def start_run(self, message: StartMessage) -> dict[str, int]:
        from mlflow.entities import Param

        run = self._client.get_run(self._open_run(message))
        # The user's run may have an earlier training run, whose parameters MLflow cannot replace.
        owner_id = run.data.tags.get(_ID_TAG, message.run_id)
        mlflow_id, prefix = run.info.run_id, "" if owner_id == message.run_id else f"{_format_key(message.name)}/"
        self._client.set_tag(mlflow_id, _ID_TAG, owner_id)
        parameters = (Param(prefix + name, str(value)) for name, value in message.parameters.items())
        self._client.log_batch(mlflow_id, params=[item for item in parameters if item.key not in run.data.params])
        last_steps = {}
        for split in ("train", "dev") if message.is_resumed else ():
            if key := next((key for key in run.data.metrics if key.startswith(f"{prefix}{split}/")), None):
                last_steps[split] = max(metric.step for metric in self._client.get_metric_history(mlflow_id, key))
        self._runs[message.run_id] = _MlflowRun(mlflow_id, prefix)
        return last_steps

    def _open_run(self, message: StartMessage) -> str:
        """Return the MLflow id of the user's run, of an earlier attempt's run, or of a new run."""
        mlflow, parent = self._mlflow, next(iter(self._runs.values()), None)
        if self._user_run_id and not parent:
            return self._user_run_id
        experiment_ids = parent and [self._client.get_run(parent.mlflow_id).info.experiment_id]
        tags, query = {_ID_TAG: message.run_id}, f"tags.`{_ID_TAG}` = '{message.run_id}'"
        for run in mlflow.search_runs(experiment_ids, query, output_format="list"):
            self._client.update_run(run.info.run_id, status="RUNNING")
            return str(run.info.run_id)
        if parent and experiment_ids:
            tags["mlflow.parentRunId"] = parent.mlflow_id
            return str(self._client.create_run(experiment_ids[0], tags=tags, run_name=message.name).info.run_id)
        # Unlike the client, this function selects the experiment from the environment.
        run = mlflow.start_run(run_name=message.name, tags=tags | {"mlflow.source.name": "clozekit"})
        return str(run.info.run_id)

    def log_points(self, run_id: str, points: Sequence[CurvePoint]) -> None:
        from mlflow.entities import Metric

        run = self._runs[run_id]
        metrics = [
            Metric(run.prefix + _format_key(tag), value, int(point.timestamp * 1000), point.step)
            for point in points
            for tag, value in point.values.items()
        ]
        self._client.log_batch(run.mlflow_id, metrics, synchronous=True)

    def finish_run(self, message: FinishMessage) -> None:
        self.log_points(message.run_id, [CurvePoint("final", message.step, message.metrics, time.time())])
        if (mlflow_id := self._runs[message.run_id].mlflow_id) != self._user_run_id:
            self._client.set_terminated(mlflow_id, message.status.upper())


def _format_key(name: str) -> str:
    return _INVALID_KEY_CHARACTERS.sub("_", name)
