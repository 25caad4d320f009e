"""Detects defaults that changed between the start of a run and its resumption.

A fingerprint covers only explicitly passed options. A run therefore stores its resolved settings with its
checkpoints, and does not resume if they resolve differently.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clozekit.schemas.option_groups import OutputOptions
from clozekit.storage.atomic_write import write_atomically
from clozekit.storage.output_directory import TRIAL_RESULT_FILE, RunConflictError, list_checkpoints

Settings = Mapping[str, Any]  # JSON-serializable

CURRENT_DEFAULTS_SETTING = "fitted head"  # absent or false in a run that started in format 1
_SETTINGS_FILE = "resolved_settings.json"


def write_resume_settings(directory: Path, settings: Settings) -> None:
    with write_atomically(directory / _SETTINGS_FILE) as file:
        json.dump(settings, file)


def read_resume_settings(directory: Path) -> Settings:
    """Return the stored settings, which are empty if an earlier clozekit version started the run."""
    try:
        return dict(json.loads((directory / _SETTINGS_FILE).read_bytes()))
    except (FileNotFoundError, ValueError):  # a power failure can truncate the file
        return {}


def has_format_1_progress(directory: Path) -> bool:
    """Return whether the fine-tuning run or trial in `directory` started in format 1, and resumes with its defaults.

    Those are a random head, no settings for short runs, the format's task variants, and the grid search.
    """
    has_progress = list_checkpoints(directory) or (directory / TRIAL_RESULT_FILE).exists()
    return bool(has_progress) and not read_resume_settings(directory).get(CURRENT_DEFAULTS_SETTING)


def should_restart(options: OutputOptions, stored: Settings, resolved: Settings) -> bool:
    """Return whether a setting has changed, so that the caller must delete the run's progress.

    Raises an error instead unless `options.overwrite` is set. A setting that only one side has is not compared.
    """
    changes = [
        f"{name} {stored[name]} (now {value})"
        for name, value in json.loads(json.dumps(resolved)).items()
        if stored.get(name, value) != value
    ]
    if changes and not options.overwrite:
        raise RunConflictError(
            f"{options.out} contains an unfinished run that started with different defaults: {', '.join(changes)}. "
            "Resume it with the clozekit version that started it, choose a new --out, or pass --overwrite to restart."
        )
    return bool(changes)
