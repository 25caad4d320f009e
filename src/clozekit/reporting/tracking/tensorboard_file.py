"""Writes a TensorBoard event file. `SummaryWriter` would put the hostname in the name of this publishable file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any


def write_event_file(path: Path, parameters: Mapping[str, Any], points: Iterable[tuple[str, int, float]]) -> None:
    """Write the hyperparameters, and then the tag, step and value of each point.

    A running TensorBoard keeps the file open and reads only what is appended, so the file is rewritten in place.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = [Event(file_version="brain.Event:2"), Event(summary={"value": [_build_hparams_summary(parameters)]})]
    events += [
        Event(step=step, summary={"value": [{"tag": tag, "simple_value": value}]}) for tag, step, value in points
    ]
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())


def _build_hparams_summary(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Build the summary from its protocol buffers, since `hparams_pb` imports TensorFlow if that is installed."""
    from tensorboard.plugins.hparams import metadata
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    field_names = {bool: "bool_value", str: "string_value"}
    hparams = {name: {field_names.get(type(value), "number_value"): value} for name, value in parameters.items()}
    content = HParamsPluginData(session_start_info={"hparams": hparams}).SerializeToString(deterministic=True)
    plugin_data = {"plugin_name": metadata.PLUGIN_NAME, "content": content}
    return {
        "tag": metadata.SESSION_START_INFO_TAG,
        "metadata": {"plugin_data": plugin_data},
        "tensor": {"dtype": "DT_FLOAT"},
    }
