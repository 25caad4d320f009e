"""Validates arguments and a `--config` file against an options class."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from clozekit.errors import ClozekitError, format_flag, suggest_name

MAX_NESTING_DEPTH = 100
MAX_SETTINGS_BYTES = 500_000_000  # a stored gazetteer is read this way too
# tomllib's time and memory grow with the square of a key's parts.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING_DEPTH}}}""")
_JSON_STRING_OR_SCALARS = re.compile(r'"(?:[^"\\]++|\\.?)*+"?|[^][{}"]++')

# Mutually exclusive options: an argument for one overrides the config's value for the other.
_EXCLUSIVE_OPTIONS = [
    ("epochs", "steps"),
    ("epochs", "minutes"),
    ("steps", "minutes"),
    ("file", "input"),
    ("dev", "dev_fraction"),
    ("dev", "folds"),
    ("dev_fraction", "folds"),
    ("test", "test_fraction"),
    ("model_config", "arch"),
    ("model_config", "size"),
]


def get_public_fields(options_type: type[BaseModel]) -> dict[str, FieldInfo]:
    return {field.alias or name: field for name, field in options_type.model_fields.items()}


def exceeds_max_depth(value: Any) -> bool:
    """Return whether lists and dicts nest deeper than MAX_NESTING_DEPTH, below which recursion is safe."""
    level = [value]
    for _ in range(MAX_NESTING_DEPTH):
        children = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        if not (level := [item for items in children for item in items if isinstance(item, dict | list)]):
            return False
    return True


def exceeds_depth_before_error(error: json.JSONDecodeError) -> bool:
    """Return whether the text nests deeper than MAX_NESTING_DEPTH before its syntax error.

    The depth at which the parser raises RecursionError instead depends on the Python version and the stack size.
    """
    brackets = _JSON_STRING_OR_SCALARS.sub("", error.doc[: error.pos])
    return any(depth > MAX_NESTING_DEPTH for depth in accumulate(1 if bracket in "[{" else -1 for bracket in brackets))


def read_settings(path: Path) -> dict[str, Any]:
    """Read a JSON or TOML file that contains one object."""
    text, depth_error = "", ClozekitError(f"{path} nests over {MAX_NESTING_DEPTH} levels deep. Check the path.")
    try:
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise ClozekitError(f"{path} has over {MAX_SETTINGS_BYTES:,} bytes. Check the path.")
        text = path.read_text(encoding="utf-8-sig")
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        if not is_json and _DEEP_KEY.search(text):
            raise depth_error
        settings = json.loads(text) if is_json else tomllib.loads(text)
    except OSError as error:
        raise ClozekitError(f"{path}: {error.strerror}. Check the path.") from None
    except RecursionError:
        raise depth_error from None
    except ValueError as error:
        if isinstance(error, json.JSONDecodeError) and exceeds_depth_before_error(error):
            raise depth_error from None
        raise ClozekitError(
            f"{path} cannot be read: {error}. It must be UTF-8 JSON or TOML.{_suggest_syntax_fix(text, error)}"
        ) from None
    if exceeds_max_depth(settings):
        raise depth_error
    if not isinstance(settings, dict):
        raise ClozekitError(f"{path} contains no settings. Write them as one object of names and values.")
    return settings


def _suggest_syntax_fix(text: str, error: ValueError) -> str:
    """Return a hint about a backslash, typographic quote or non-ASCII space in the line that `error` names."""
    line_number = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(line_number[1]) - 1 if line_number else -1]
    if "\\" in line:
        return " Write a path with / and not with \\."
    invalid_character = re.search("[\xa0\u3000\u200b“”‘’]", line)
    return (
        f" That line contains {invalid_character[0]!r}: use plain spaces and straight quotes."
        if invalid_character
        else ""
    )


def parse_options[Options: BaseModel](options_type: type[Options], arguments: Mapping[str, Any]) -> Options:
    """Validate `arguments`, which override the file that their `config` names. A value of None is omitted."""
    values = {name: value for name, value in arguments.items() if value is not None}
    config = values.pop("config", None)
    _validate_option_names(options_type, values, "Unknown option")
    config_values = _read_config(options_type, Path(config).expanduser()) if config else {}
    try:
        return options_type.model_validate(merge_options(config_values, values))
    except ValidationError as error:
        sources = {name: f" in {config}" for name in config_values if name not in values}
        raise ClozekitError(
            " ".join(_format_validation_error(options_type, detail, sources) for detail in error.errors())
        ) from None


def normalize_option_name(name: str) -> str:
    return name.lower().replace("-", "_")


def suggest_option_name(name: str, valid_names: Iterable[str]) -> str:
    return suggest_name("lr" if name == "learning_rate" else name, valid_names)


def merge_options(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    overridden = {other for pair in _EXCLUSIVE_OPTIONS for name, other in (pair, pair[::-1]) if name in overrides}
    return {name: value for name, value in base.items() if name not in overridden} | dict(overrides)


def _read_config(options_type: type[BaseModel], path: Path) -> dict[str, Any]:
    config_values: dict[str, Any] = {}
    for key, value in read_settings(path).items():
        if (name := normalize_option_name(key)) in config_values:
            raise ClozekitError(f"{path} sets {format_flag(name)} twice, in two spellings. Keep one.")
        if value is not None:
            config_values[name] = value
    _validate_option_names(options_type, config_values, f"{path}: unknown key")
    return config_values


def _validate_option_names(options_type: type[BaseModel], values: Mapping[str, Any], prefix: str) -> None:
    valid_names = get_public_fields(options_type)
    for name in values:
        if name not in valid_names:
            hint = suggest_option_name(name, valid_names) or " See --help for the options."
            raise ClozekitError(f"{prefix} {name!r}.{hint}")


def _format_validation_error(
    options_type: type[BaseModel], detail: Mapping[str, Any], sources: Mapping[str, str]
) -> str:
    cause = detail["msg"].removeprefix("Value error, ")
    if not detail["loc"]:
        return f"{cause[0].upper()}{cause[1:]}."
    name = detail["loc"][0]
    if detail["type"] == "missing":
        return f"{format_flag(name)} is missing: {get_public_fields(options_type)[name].description}"
    return f"{format_flag(name)}{sources.get(name, '')} cannot be {detail['input']!r}: {cause[0].lower()}{cause[1:]}."


def parse_library_settings[Settings: BaseModel](
    settings_type: type[Settings], settings: dict[str, Any], path: Path
) -> Settings:
    """Validate the `settings` that another library wrote to `path`."""
    try:
        return settings_type.model_validate(settings)
    except ValidationError as error:
        detail = error.errors()[0]
        if detail["type"] == "missing":
            raise ClozekitError(f"{path} has no {detail['loc'][0]}. Copy or download it again.") from None
        raise ClozekitError(
            f"{path}: {detail['loc'][0]} is {detail['input']!r}, which clozekit does not support. {detail['msg']}."
        ) from None
