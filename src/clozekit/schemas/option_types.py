"""The value types of options, with their conversions and their role in a fingerprint."""

import io
import os
import re
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

AlgorithmName = Literal["wordpiece", "bpe", "byte-bpe", "unigram", "char", "word"]
ArchitectureName = Literal["modern", "roberta", "bert"]
SizePreset = Literal["tiny", "mini", "small", "base", "large"]
Precision = Literal["fp32", "bf16", "fp16"]
MaskUnit = Literal["token", "word", "entity"]
TrackerName = Literal["tensorboard", "mlflow", "wandb"]
TaskName = NewType("TaskName", str)  # the task registry has the choices


def _convert_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _convert_paths(value: object) -> object:
    return [_convert_path(item) for item in value] if isinstance(value, list | tuple) else [_convert_path(value)]


def _validate_not_empty(value: object) -> object:
    if value == "":
        raise ValueError("the path is empty")
    return value


def _validate_encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ValueError("use a text encoding such as utf-8, cp932, cp949, cp1252 or utf-16") from None
    return name


def _parse_class_weights(value: object) -> object:
    """Normalize a bool, string, list or dict to `balanced` or to `CLASS=WEIGHT` items."""
    if isinstance(value, dict):
        return [f"{label}={weight}" for label, weight in value.items()]
    if isinstance(value, bool):
        return ["balanced"] if value else None
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    return [part.strip() for item in items for part in re.findall(r"([^=]*=[^,]*|.+),?", str(item))] or ["balanced"]


def _split_names(value: object) -> object:
    """Convert a name, or names separated by commas, to a list."""
    items = value if isinstance(value, list | tuple) else [value]
    return [name.strip() for item in items for name in str(item).split(",")]


def _parse_assignments(value: object) -> object:
    """Convert the command line's `NAME=VALUE` items to a dict."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    assignments = [str(item).partition("=") for item in items]
    if not all(name.strip() and sign for name, sign, _ in assignments):
        raise ValueError("write NAME=VALUE")
    if len({name.strip() for name, _, _ in assignments}) < len(assignments):
        raise ValueError("a name is repeated")
    return {name.strip(): text.strip() for name, _, text in assignments}


def _parse_axes(value: object) -> object:
    def split_values(values: object) -> list[object]:
        if isinstance(values, str):
            return [part.strip() for part in values.split(",")]
        return list(map(_convert_path, values)) if isinstance(values, list | tuple) else [values]

    axes = _parse_assignments(value)
    return {name: split_values(values) for name, values in axes.items()} if isinstance(axes, dict) else axes


class FingerprintRole(Enum):
    """How an option enters its run's fingerprint. An option without a role is hashed by its name and value."""

    INPUT = auto()  # the command hashes the contents that it names
    UNHASHED = auto()  # it does not change the result


_Value = TypeVar("_Value")  # pydantic does not read the metadata of a `type` alias
Input = Annotated[_Value, FingerprintRole.INPUT]
Unhashed = Annotated[_Value, FingerprintRole.UNHASHED]
NonEmptyString = Annotated[str, BeforeValidator(_convert_path), Field(min_length=1)]
Encoding = Annotated[str, AfterValidator(_validate_encoding)]
Paths = Annotated[list[str], BeforeValidator(_convert_paths), Field(min_length=1)]
LocalPath = Annotated[Path, BeforeValidator(_validate_not_empty), AfterValidator(Path.expanduser)]
PositiveInt = Annotated[int, Field(ge=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
SequenceLength = Annotated[int, Field(ge=8)]
ClassWeights = Annotated[tuple[str, ...] | None, BeforeValidator(_parse_class_weights)]
TrackerNames = Annotated[tuple[TrackerName, ...], BeforeValidator(_split_names)]
Assignments = Annotated[dict[str, Any], BeforeValidator(_parse_assignments)]
Axes = Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_parse_axes)]
DataSource = Any  # paths, a list of dicts, a DataFrame or a datasets.Dataset
