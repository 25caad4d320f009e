"""Reports runs to Weights & Biases."""

import json
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from clozekit.reporting.tracking.interface import CurvePoint, Tracker
from clozekit.reporting.tracking.messages import FinishMessage, StartMessage
from clozekit.storage.atomic_write import write_atomically

_ID_KEY = "clozekit_run_id"
_SPLITS = ("train", "dev")
_EXIT_CODES = {"finished": 0, "failed": 1, "killed": 255}
# A user can pass these to `wandb.init`, and they then also apply to the trials of a sweep.
_INHERITED_SETTINGS = ("mode", "base_url", "entity", "project", "root_dir", "run_group")
# `save_code` would upload the uncommitted changes of the user's repository, which may contain their data. wandb's
# metadata has the absolute paths of the working directory, the interpreter and the tracker process's script.
_PRIVACY_SETTINGS = {"console": "off", "save_code": False, "x_disable_meta": True}


@dataclass
class _WandbRun:
    handle: Any
    prefix: str  # of its keys
    last_steps: dict[str, int]
    steps_path: Path | None  # stores `last_steps` for an offline run, which cannot read back its history
    defined_keys: set[str] = field(default_factory=set)


class WandbTracker(Tracker):
    @staticmethod
    def build_config(environment: dict[str, str]) -> str:
        """Return the settings of the user's active run, if any, and the run as a pickle that attaches to it."""
        environment.setdefault("WANDB_ERROR_REPORTING", "false")
        if not (run := getattr(sys.modules.get("wandb"), "run", None)):
            environment.pop("WANDB_SERVICE", None)  # an unreachable server must not block the user's wandb service
            return json.dumps({"settings": {}, "run": ""})
        settings = {name: value for name in _INHERITED_SETTINGS if (value := getattr(run.settings, name))}
        return json.dumps({"settings": settings, "run": "" if run.disabled else pickle.dumps(run).hex()})

    def __init__(self, config: str) -> None:
        import wandb

        values = json.loads(config)
        self._wandb, self._user_run = wandb, values["run"] and pickle.loads(bytes.fromhex(values["run"]))
        if self._user_run:
            self._user_run.settings  # noqa: B018 - reading a property attaches the run, which creates its `summary`
        self._settings = values["settings"] | _PRIVACY_SETTINGS | {"x_stats_pid": os.getppid()}
        self._runs: dict[str, _WandbRun] = {}

    def start_run(self, message: StartMessage) -> dict[str, int]:
        handle = self._open_run(message)
        # The user's run may have an earlier training run.
        owner_id = handle.summary.get(_ID_KEY, message.run_id) if handle is self._user_run else message.run_id
        prefix = "" if owner_id == message.run_id else f"{message.name}/"
        if handle is self._user_run:
            handle.summary[_ID_KEY] = owner_id
        parameters = {prefix + name: value for name, value in message.parameters.items()}
        handle.config.update(parameters, allow_val_change=True)
        # wandb's own step must increase with each call, so each split has the optimizer step as a separate axis.
        for split in _SPLITS:
            handle.define_metric(f"{prefix}{split}/step", hidden=True)
        steps_path = None
        if handle.offline and handle is not self._user_run:
            steps_path = Path(handle.settings.wandb_dir, f"clozekit-{message.run_id}.json")
        last_steps = self._read_last_steps(handle, prefix, steps_path) if message.is_resumed else {}
        self._runs[message.run_id] = _WandbRun(handle, prefix, dict(last_steps), steps_path)
        return last_steps

    def _open_run(self, message: StartMessage) -> Any:
        is_trial = bool(self._runs)
        if message.is_parent and "WANDB_RUN_GROUP" not in os.environ:
            self._settings.setdefault("run_group", f"{message.name}-{message.run_id[:8]}")
        if self._user_run and not is_trial:
            return self._user_run
        environment = {} if is_trial else os.environ
        return self._wandb.init(
            id=environment.get("WANDB_RUN_ID", message.run_id),
            name=environment.get("WANDB_NAME", message.name),
            resume="allow",
            reinit="create_new",
            settings=self._settings,
        )

    @staticmethod
    def _read_last_steps(handle: Any, prefix: str, steps_path: Path | None) -> dict[str, int]:
        if steps_path:
            return dict(json.loads(steps_path.read_bytes())) if steps_path.exists() else {}
        return {split: handle.summary.get(f"{prefix}{split}/step", -1) for split in _SPLITS}

    def log_points(self, run_id: str, points: Sequence[CurvePoint]) -> None:
        run = self._runs[run_id]
        for point in points:
            step_key = f"{run.prefix}{point.split}/step"
            values = {run.prefix + tag: value for tag, value in point.values.items()}
            for key in values.keys() - run.defined_keys:
                run.handle.define_metric(key, step_metric=step_key)
                run.defined_keys.add(key)
            run.handle.log(values | {step_key: point.step})
            run.last_steps[point.split] = point.step
        if run.steps_path:
            with write_atomically(run.steps_path) as file:
                json.dump(run.last_steps, file)

    def finish_run(self, message: FinishMessage) -> None:
        run = self._runs[message.run_id]
        run.handle.summary.update({run.prefix + name: value for name, value in message.metrics.items()})
        if run.handle is self._user_run:
            run.handle.summary.get(_ID_KEY)  # a round trip, which flushes the earlier calls
        else:
            run.handle.finish(_EXIT_CODES[message.status])
        if run.steps_path and message.status == "finished":
            run.steps_path.unlink(missing_ok=True)
