"""Relates label names to the numbers and Booleans that they spell, and to a model's spelling of the same label."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

from clozekit.schemas.manifest import LabelType
from clozekit.schemas.results import Label

# Each pattern matches only normalized names that survive a round trip through JSON, unlike `007` or `1.10`.
_VALUE_PATTERNS: dict[LabelType, re.Pattern[str]] = {
    "boolean": re.compile("true|false"),
    "integer": re.compile("0|-?[1-9][0-9]{0,14}"),
    "float": re.compile(r"0|-?(?=[0-9.]{1,15}$)(?:[1-9][0-9]*|(?:0|[1-9][0-9]*)\.[0-9]*[1-9])"),
}


def normalize_label_value(name: str) -> str:
    """Return the name that a number or a Boolean has in JSON, where a CSV file has `1.0` or `True`."""
    if name.lower() in ("true", "false"):
        return name.lower()
    match = re.fullmatch(r"([-−]?\d+)(?:\.0+(?:[eE]\+00)?|,0)?", name)
    return match[1].replace("−", "-") if match else name


def infer_label_type(names: Collection[str]) -> LabelType | None:
    """Return the type of value that all `names` spell, or None if they are strings."""
    return next((label_type for label_type in _VALUE_PATTERNS if _have_type(names, label_type)), None)


def convert_label_names(names: Collection[str], label_type: LabelType | None) -> list[Label]:
    """Return the value of each name. All remain strings unless all are of `label_type`."""
    if label_type is None or not _have_type(names, label_type):
        return list(names)
    return [
        json.loads(normalize_label_value(name), parse_int=float if label_type == "float" else int) for name in names
    ]


def match_label_names(names: Iterable[str], model_labels: Collection[str]) -> dict[str, str]:
    """Map each name to the equal model label, or else to the only one that spells it differently, or else to itself."""
    labels_by_key = defaultdict(list)
    for label in model_labels:
        labels_by_key[_compute_match_key(label)].append(label)
    candidates = {name: labels_by_key[_compute_match_key(name)] for name in names}
    return {name: labels[0] if len(labels) == 1 else name for name, labels in candidates.items()}


def split_label_words(name: str) -> str:
    """Return `name` with spaces between the words of `snake_case`, `kebab-case`, `camelCase` and `a/b`."""
    return " ".join(re.sub(r"[_/.:|-]|(?<=[a-z])(?=[A-Z])", " ", name).split()) or name


def _have_type(names: Iterable[str], label_type: LabelType) -> bool:
    return all(_VALUE_PATTERNS[label_type].fullmatch(normalize_label_value(name)) for name in names)


def _compute_match_key(name: str) -> str:
    """Ignore case, character width, the notation of a value, and the prefix of transformers' default label names."""
    key = re.sub(r"^(?:label_|\+)(?=\d+$)", "", normalize_label_value(unicodedata.normalize("NFKC", name).casefold()))
    return {"false": "0", "true": "1"}.get(key, key)
