"""Describes the columns of a record type by role, with their default names in normalized form."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

TEXT_NAMES = (
    "text sentence document content review body comment utterance tweet message texto 文 本文 テキスト 문장 텍스트 본문"
)
LABEL_NAMES = (
    "label labels goldlabel category class target intent sentiment etiqueta categoría clase ラベル カテゴリ 라벨 레이블"
)
TEXT_PAIR_NAMES = [
    ("text", "text2"),
    ("text", "textpair"),
    ("text1", "text2"),
    ("texta", "textb"),
    ("sentence1", "sentence2"),
    ("sentencea", "sentenceb"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
]


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


@dataclass(frozen=True)
class ColumnSchema:
    # By role, tiers of space-separated names. The first tier that matches a column is used.
    default_names: Mapping[str, tuple[str, ...]]
    optional_roles: tuple[str, ...] = ()
    # Whether `text` and `text2` are a pair. "preferred" is "as_trained", but also completes a pair from --text alone.
    pair_mode: Literal["never", "as_trained", "preferred", "required", "optional"] = "never"
    label_type: Literal["class", "score", "spans"] = "class"
    allows_objects: bool = False  # a role may select a column of nested objects
    allows_label_objects: bool = False  # only the label may, and by default only if no other column has a label's name

    @cached_property
    def header_names(self) -> set[str]:
        """The names that identify a row as the header."""
        names = {name for tiers in self.default_names.values() for tier in tiers for name in tier.split()}
        return names if self.pair_mode == "never" else names.union(*TEXT_PAIR_NAMES)
