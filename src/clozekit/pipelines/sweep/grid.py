"""Builds the grid points of a sweep, and the fine-tuning options for each point."""

import math
from itertools import product
from typing import Any

from clozekit.errors import ClozekitError, format_flag
from clozekit.schemas.option_groups import CheckpointOptions, OutputOptions, SplitColumnOptions, TrainingOptions
from clozekit.schemas.options import FinetuneOptions, SweepOptions
from clozekit.schemas.parsing import normalize_option_name, parse_options, suggest_option_name
from clozekit.tasks.registry import validate_task_options

GridPoint = dict[str, Any]  # None selects the option's default

# Options that do not affect the encoded examples. They vary fastest, so that consecutive trials reuse the examples.
TRAINING_ONLY_OPTIONS = {*TrainingOptions.model_fields, "seed", "layers", "precision"}

_MAX_GRID_POINTS = 1000
# Values are in descending order of expected score, because halving compares a trial only with earlier trials.
_LR_FACTORS = (2, 1, 0.5)
_FULL_GRID: dict[str, list[Any]] = {"lr": [5e-5, 3e-5, 2e-5], "batch_size": [16, 32], "epochs": [4, 3, 2]}
_DURATION_OPTIONS = {"epochs", "steps", "minutes"}
_DATA_OPTIONS = {"task", "train", "dev", "test", "dev_fraction", "test_fraction", "group", "encoding", "multi_label"}
_INVALID_AXIS_REASONS = {
    **dict.fromkeys(
        [*_DATA_OPTIONS, *SplitColumnOptions.model_fields, "folds", "metric"],
        "it changes the evaluation data or metric, so its trials would not be comparable. Run one sweep per value",
    ),
    **dict.fromkeys(
        [
            *OutputOptions.model_fields,
            *CheckpointOptions.model_fields,
            "quiet",
            "device",
            "threads",
            "micro_batch_size",
        ],
        "it does not affect the trained model. Omit it",
    ),
    "model": "pass --model once for each model",
    "seed": "use --seeds, which repeats the best settings with several seeds",
}


def parse_axes(options: SweepOptions) -> dict[str, list[Any]]:
    """Validate `--vary`, and return the parsed values by option name."""
    axes: dict[str, list[Any]] = {}
    for raw_name, values in (options.vary or {}).items():
        name = normalize_option_name(raw_name.strip("- "))
        if name not in FinetuneOptions.model_fields:
            hint = suggest_option_name(name, FinetuneOptions.model_fields)
            raise ClozekitError(f"--vary {raw_name}: finetune has no such option.{hint or ' See its --help.'}")
        if name in _INVALID_AXIS_REASONS:
            raise ClozekitError(f"--vary {raw_name} cannot be an axis: {_INVALID_AXIS_REASONS[name]}.")
        if name in axes or (name in options.model_fields_set and name != "limit"):
            raise ClozekitError(f"{format_flag(name)} is both set and varied. Put all of its values in one --vary.")
        points = [{name: None if str(value).lower() == "default" else value} for value in values]
        axes[name] = list(dict.fromkeys(_parse_point(options, point)[name] for point in points))
    if (point_count := math.prod(map(len, axes.values()))) > _MAX_GRID_POINTS:
        raise ClozekitError(
            f"--vary produces {point_count:,} trials per model, and the limit is {_MAX_GRID_POINTS:,}. Remove values."
        )
    for values_by_axis in product(*axes.values()):
        _parse_point(options, dict(zip(axes, values_by_axis, strict=True)))
    return axes


def build_grid(options: SweepOptions, default_lr: float, max_values: dict[str, int]) -> list[GridPoint]:
    """Return one model's points, clamped to `max_values`. A set or varied option replaces the axis of `--grid`."""
    varied_axes = parse_axes(options)
    overridden = options.model_fields_set | varied_axes.keys()
    if overridden & _DURATION_OPTIONS:
        overridden |= _DURATION_OPTIONS
    presets = {"rates": {"lr": [default_lr * factor for factor in _LR_FACTORS]}, "full": _FULL_GRID}
    preset = presets.get(options.grid or ("" if varied_axes else "rates"), {})
    axes = varied_axes | {name: values for name, values in preset.items() if name not in overridden}
    for name in axes.keys() & max_values.keys():
        axes[name] = list(dict.fromkeys(value and min(value, max_values[name]) for value in axes[name]))
    names = sorted(axes, key=lambda name: name in TRAINING_ONLY_OPTIONS)
    clamped = {"max_length": max_values["max_length"]} if (options.max_length or 0) > max_values["max_length"] else {}
    return [clamped | dict(zip(names, values, strict=True)) for values in product(*(axes[name] for name in names))]


def build_trial_options(options: SweepOptions, point: GridPoint, **overrides: Any) -> FinetuneOptions:
    inherited = {
        name: getattr(options, name) for name in options.model_fields_set & FinetuneOptions.model_fields.keys()
    }
    trial_options = parse_options(FinetuneOptions, inherited | point | overrides)
    validate_task_options(trial_options.task, trial_options)
    return trial_options


def _parse_point(options: SweepOptions, point: GridPoint) -> GridPoint:
    try:
        trial_options = build_trial_options(options, point, model=options.model[0])
    except ClozekitError as error:
        raise ClozekitError(f"--vary: {error}") from None
    return {name: None if value is None else getattr(trial_options, name) for name, value in point.items()}
