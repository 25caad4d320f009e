"""Assigns a table's columns to roles, such as `text`, `text2` and `label`."""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from clozekit.data.cells import SPLIT_ALIASES, parse_number
from clozekit.data.column_lookup import (
    CONTENT_ROLES,
    SPLITTING_ROLES,
    build_column_error,
    find_column_by_name,
    find_default_pair,
    get_language_code,
    get_unique_column,
    has_values,
    require_column,
)
from clozekit.data.column_schemas import TEXT_NAMES, ColumnSchema, normalize_column_name
from clozekit.data.rows import Row, Table
from clozekit.errors import ClozekitError, format_flag

log = logging.getLogger(__name__)

_SINGLE_TEXT_COLUMNS = ColumnSchema({"text": (TEXT_NAMES,)})
_SPLIT_NAMES = ("split", "splits", "splitname", "datasplit", "datasetsplit")
_AMBIGUOUS_SPLIT_NAMES = ("partition", "subset", "set", "fold", "part", "dataset")  # used only if all values are splits


def build_positional_names(column_count: int) -> list[str]:
    """Return the names under which columns without a header are saved. They only match a table of the same width."""
    return [f"column {index + 1} of {column_count}" for index in range(column_count)]


class ColumnBinding(NamedTuple):
    rows: list[Row]  # without the header
    columns: dict[str, str]  # keys of the rows, by role
    names_to_save: dict[str, str]  # by role


@dataclass(frozen=True)
class ColumnSelection:
    """The requested column names by role: `text`, `text2`, `label`, `group` and `split`."""

    explicit: Mapping[str, str] = field(default_factory=dict)  # from the options; these columns must exist
    saved: Mapping[str, str] = field(default_factory=dict)  # saved in training; used if they exist
    labelled: bool = True
    multi_label: bool | None = None  # None infers it from the data
    model_labels: Collection[str] | None = None  # set if the rows are read to evaluate a model, not to train one
    schema: ColumnSchema = _SINGLE_TEXT_COLUMNS  # set by `with_schema`

    def with_schema(self, schema: ColumnSchema) -> "ColumnSelection":
        explicit = {role: name for role, name in self.explicit.items() if self.labelled or role != "label"}
        return replace(self, explicit=explicit, schema=schema)

    @property
    def needs_only_text(self) -> bool:
        """Whether rows without column names and labels are sufficient."""
        return (not self.labelled or "label" in self.schema.optional_roles) and not self.explicit

    def is_header(self, cells: list[str]) -> bool:
        """Return whether any cell is a default, explicit or saved column name."""
        requested_names = {
            normalize_column_name(name)
            for value in [*self.explicit.values(), *self.saved.values()]
            for name in (value, *value.split(","))
            if not name.strip().isdecimal()
        }
        names = {normalize_column_name(cell) for cell in cells}
        names |= {normalize_column_name(cell)[:-2] for cell in cells if "_" in cell and get_language_code(cell)}
        return any(name in self.schema.header_names or name in requested_names for name in names if name)

    def validate_no_columns(self, source_name: object, *roles: str) -> None:
        """Raise if any of `roles`, for which the format of `source_name` has no column, is selected explicitly."""
        for role in roles:
            if role in self.explicit:
                raise ClozekitError(f"{source_name}: this format has no column for {format_flag(role)}. Omit it.")

    def bind_columns(self, table: Table) -> ColumnBinding:
        columns = self._resolve_columns(table)
        may_have_header = table.header_is_uncertain and not table.is_continuation
        skips_first_row = may_have_header and self._is_first_row_header(table, columns)
        names = {role: columns[role].strip() for role in (*CONTENT_ROLES, "split") if role in columns}
        if table.header_is_uncertain and not skips_first_row:
            positional_names = build_positional_names(len(table.columns))
            names = {role: positional_names[table.columns.index(columns[role])] for role in names}
        if self.labelled and "split" not in columns and (split_column := _find_split_column(table, columns)):
            log.info("%s: the column %r assigns each row to train, dev or test.", table.name, split_column)
            columns["split"] = split_column
        return ColumnBinding(table.rows[skips_first_row:], columns, names)

    def _resolve_columns(self, table: Table) -> dict[str, str]:
        """Return the column of each role. Explicit names have priority over saved names, and those over defaults."""
        schema = self.schema
        allows_pair, was_pair = schema.pair_mode != "never", "text2" in self.saved
        requires_pair = schema.pair_mode == "required" or (schema.pair_mode == "preferred" and was_pair)
        seeks_pair = requires_pair or (schema.pair_mode == "preferred" and not self.saved)
        if schema.allows_objects:
            table = replace(table, columns=table.columns + table.object_columns)
        elif schema.allows_label_objects and self.labelled:
            table = replace(table, columns=table.columns + self._find_label_objects(table))
        roles = {*schema.default_names, *SPLITTING_ROLES, *(["text2"] if allows_pair else [])}
        for role in self.explicit.keys() - roles:
            raise build_column_error(table, f"this task does not use {format_flag(role)}. Omit it")
        if not self.labelled:
            roles.discard("label")
        columns = {role: require_column(table, role, name) for role, name in self.explicit.items() if role in roles}
        # --text without --text2 selects one text of a pair, unless the model requires both.
        if allows_pair and "text" in columns and not (seeks_pair or (schema.pair_mode == "as_trained" and was_pair)):
            roles.remove("text2")

        for role, column in self._find_saved_columns(table).items():
            is_needed = role in roles and (self.labelled or role in CONTENT_ROLES)
            if is_needed and column is not None and column not in columns.values():
                columns.setdefault(role, column)

        lacks_text2 = allows_pair and "text2" in roles and "text2" not in columns
        if lacks_text2 and ("text" not in columns or seeks_pair or was_pair):
            columns = find_default_pair(table, columns.get("text")) | columns
        if requires_pair and "text2" not in columns:
            raise build_column_error(
                table,
                "this task requires a pair of texts. Select their columns with --text and --text2, or write each row "
                'as {"text": ..., "text2": ...}',
            )
        for role in schema.default_names:
            is_needed = role in roles and role not in columns
            if is_needed and (column := self._find_default_column(table, role, columns)) is not None:
                columns[role] = column
        self._validate_columns(table, columns)
        if seeks_pair and "text2" not in columns and "text" not in self.explicit:
            _validate_single_text(table, columns)
        return columns

    def _find_label_objects(self, table: Table) -> list[str]:
        """Return the object columns that may be the label."""
        requested_name = self.explicit.get("label") or self.saved.get("label", "")
        default_names = set(" ".join(self.schema.default_names["label"]).split())
        names = {normalize_column_name(requested_name)}
        if default_names.isdisjoint(map(normalize_column_name, table.columns)):
            names |= default_names
        return [column for column in table.object_columns if normalize_column_name(column) in names]

    def _find_saved_columns(self, table: Table) -> dict[str, str | None]:
        positional_names = build_positional_names(len(table.columns)) if table.header_is_uncertain else []
        columns_by_position = dict(zip(positional_names, table.columns, strict=False))
        columns = {
            role: columns_by_position[name] if name in columns_by_position else find_column_by_name(table, role, name)
            for role, name in self.saved.items()
        }
        # A partial match of a saved pair, such as (title, text), must not override the default pair (text, text2).
        is_partial_pair = "text2" in columns and None in (columns.get("text"), columns["text2"])
        if is_partial_pair and {"text", "text2"} <= set(table.columns):
            columns["text"] = columns["text2"] = None
        return columns

    def _find_default_column(self, table: Table, role: str, assigned: Mapping[str, str]) -> str | None:
        unassigned = [column for column in table.columns if column not in assigned.values()]
        tiers = [tier.split() for tier in self.schema.default_names[role]]
        matches = [[column for column in unassigned if normalize_column_name(column) in tier] for tier in tiers]
        if role == "label" and (language_code := get_language_code(assigned["text"])):
            words_by_column = {
                column: set(re.split(r"[\s_-]", column.lower()))
                for column in unassigned
                if get_language_code(column) == language_code and has_values(table, column)
            }
            matches += [[column for column, words in words_by_column.items() if words & set(tier)] for tier in tiers]
        candidates = next(filter(None, matches), [])
        is_optional = role in self.schema.optional_roles
        if role == "label" and is_optional and len(candidates) > 1:
            log.warning("%s: any of %s could be the label, so none is read without --label.", table.name, candidates)
            return None
        if not candidates and not is_optional:
            cause = f"no column has a default name for the {tiers[0][0]}"
            raise build_column_error(table, f"{cause}. Pass its name or number with {format_flag(role)}")
        return get_unique_column(table, role, candidates)

    def _validate_columns(self, table: Table, columns: Mapping[str, str]) -> None:
        is_pair = "text2" in columns
        if self.schema.pair_mode in ("as_trained", "preferred") and self.saved and is_pair != ("text2" in self.saved):
            raise build_column_error(
                table,
                "the model expects one text, but these rows are pairs. Select one with --text, without --text2"
                if is_pair
                else "the model expects pairs of texts. Select the second text with --text2",
            )
        content_columns = [columns[role] for role in CONTENT_ROLES if role in columns]
        if len(set(content_columns)) < len(content_columns):
            raise build_column_error(
                table, "a column is selected twice among --text, --text2 and --label. Use distinct columns"
            )

    def _is_first_row_header(self, table: Table, columns: Mapping[str, str]) -> bool:
        """Treat a first row without recognized names as the header if its label is unlike those of all other rows."""
        location = table.rows[0][0]
        if "label" not in columns or self.schema.label_type == "spans":
            log.warning("%s has no recognized column name, so it is read as data, not as the header.", location)
            return False
        first_label, *other_labels = (values.get(columns["label"], "").strip() for _, values in table.rows)
        if self.schema.label_type == "score" and other_labels and parse_number(other_labels[0]) is not None:
            is_header = bool(first_label) and parse_number(first_label) is None
        else:
            distinct_labels, first_classes = set(other_labels), _extract_class_names(first_label)
            other_classes = {name for label in distinct_labels for name in _extract_class_names(label)}
            has_repeats = len(distinct_labels) < len(other_labels)
            is_header = has_repeats and bool(first_classes) and other_classes.isdisjoint(first_classes)
        if is_header:
            log.warning("%s is read as the header, because no other row has a label like %r.", location, first_label)
        return is_header


def _validate_single_text(table: Table, columns: Mapping[str, str]) -> None:
    """Raise if an unused column has distinct texts, since it may be the second text of a pair."""
    for column in (column for column in table.columns if column not in columns.values()):
        cells = [values.get(column) for _, values in table.rows]
        texts = {cell for cell in cells if isinstance(cell, str) and 2 * sum(map(str.isalpha, cell)) > len(cell)}
        if 2 * len(texts) > len(cells):
            raise build_column_error(
                table,
                f"the column {column!r} may be the second text of a pair. Select it with --text2, or pass --text to "
                "score a single text",
            )


def _find_split_column(table: Table, assigned: Mapping[str, str]) -> str | None:
    """Return the column that has a default name for the split, and names of splits as values."""
    candidates = []
    for column in () if table.header_is_uncertain else table.columns:
        name = normalize_column_name(column).rpartition(".")[2]
        if name not in _SPLIT_NAMES + _AMBIGUOUS_SPLIT_NAMES or column in assigned.values():
            continue
        are_splits = [str(values.get(column)).strip().lower() in SPLIT_ALIASES for _, values in table.rows]
        if all(are_splits) or (name in _SPLIT_NAMES and any(are_splits)):
            candidates.append(column)
        elif name in _SPLIT_NAMES:
            log.warning("%s: the column %r is not used, because no value is train, dev or test.", table.name, column)
    return get_unique_column(table, "split", candidates)


def _extract_class_names(label: str) -> list[str]:
    return [name.strip() for name in re.split(r"""[|;,\[\]'"]""", label) if name.strip()]
