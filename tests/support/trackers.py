"""Configures the experiment trackers for local use, and reads back what they stored."""

import json
import os
import struct
from collections import defaultdict
from dataclasses import dataclass, field

_BLOCK_SIZE, _FILE_HEADER_SIZE, _CHUNK_HEADER = 32768, 7, struct.Struct("<IHB")
_FINAL_CHUNK_TYPES = (1, 4)  # a whole record, or the last part of one


@dataclass
class TrackedRun:
    name: str = ""
    group: str = ""  # the parent's id in MLflow
    status: str = "running"
    parameters: dict = field(default_factory=dict)
    curves: dict = field(default_factory=lambda: defaultdict(list))  # the steps and values of each tag
    final_metrics: dict = field(default_factory=dict)


def configure_trackers(monkeypatch, directory):
    """Store everything in `directory`, without the user's tracker settings and without system probes."""
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    variables = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{directory}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        **dict.fromkeys(["WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(directory)),
        "NETRC": str(directory / "netrc"),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def read_mlflow_runs(directory, experiment_name):
    from mlflow import MlflowClient

    client, runs = MlflowClient(f"sqlite:///{directory}/mlflow.db"), {}
    for stored in client.search_runs([client.get_experiment_by_name(experiment_name).experiment_id]):
        info, data = stored.info, stored.data
        run = TrackedRun(info.run_name, data.tags.get("mlflow.parentRunId", ""), info.status.lower(), data.params)
        for tag, value in data.metrics.items():
            if "final/" in tag:
                run.final_metrics[tag] = value
            else:
                run.curves[tag] = sorted(
                    (item.step, item.value) for item in client.get_metric_history(info.run_id, tag)
                )
        runs[info.run_id] = run
    return runs


def read_wandb_runs(directory):
    """Return the offline runs by id. The files of a resumed run are merged, as `wandb sync` does."""
    runs = defaultdict(TrackedRun)
    for path in sorted(directory.glob("wandb/offline-run-*/run-*.wandb")):
        run = runs[path.stem.removeprefix("run-")]
        for record in _iter_wandb_records(path):
            run.name, run.group = record.run.display_name or run.name, record.run.run_group or run.group
            run.parameters |= _parse_items(record.config.update)
            run.final_metrics |= {
                key: value for key, value in _parse_items(record.summary.update).items() if "final/" in key
            }
            if record.HasField("exit"):
                run.status = {0: "finished", 1: "failed", 255: "killed"}[record.exit.exit_code]
            row = {key: value for key, value in _parse_items(record.history.item).items() if not key.startswith("_")}
            step = row.pop(next((key for key in row if key.endswith("/step")), None), None)
            for tag, value in row.items():
                run.curves[tag].append((step, value))
    return dict(runs)


def _parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _iter_wandb_records(path):
    """Read a transaction log, which has LevelDB's log format. The wandb package has no Python reader for it."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, payload = path.read_bytes(), _FILE_HEADER_SIZE, b""
    while offset + _CHUNK_HEADER.size <= len(content):
        if (remaining_size := -offset % _BLOCK_SIZE) in range(1, _CHUNK_HEADER.size):
            offset += remaining_size
            continue
        _, length, chunk_type = _CHUNK_HEADER.unpack_from(content, offset)
        offset += _CHUNK_HEADER.size + length
        payload += content[offset - length : offset]
        if chunk_type in _FINAL_CHUNK_TYPES:
            yield Record.FromString(payload)
            payload = b""


def read_tensorboard_run(directory):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.errors import OutOfRangeError
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import PyRecordReader_New
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    run, reader = TrackedRun(directory.name), PyRecordReader_New(str(directory / "curves.tfevents"))
    while True:
        try:
            reader.GetNext()
        except OutOfRangeError:
            return run
        event = Event.FromString(reader.record())
        for value in event.summary.value:
            if content := value.metadata.plugin_data.content:
                hparams = parse_session_start_info_plugin_data(content).hparams
                run.parameters = {name: getattr(item, item.WhichOneof("kind")) for name, item in hparams.items()}
            elif value.tag.startswith("final/"):
                run.final_metrics[value.tag] = value.simple_value
            else:
                run.curves[value.tag].append((event.step, value.simple_value))
