"""Parses single-label and multi-label classification rows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from clozekit.data.cells import is_missing
from clozekit.data.column_lookup import find_column, require_column
from clozekit.data.column_schemas import LABEL_NAMES, TEXT_NAMES, ColumnSchema
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.base import RecordSchema, parse_tables, parse_unlabelled_row, validate_same_text_count
from clozekit.data.parsers.class_names import UNLABELLED_ID, resolve_class_names
from clozekit.data.parsers.hard_labels import decode_hard_labels
from clozekit.data.parsers.label_cells import LabelCell, is_unlabelled_marker, parse_probability
from clozekit.data.parsers.soft_labels import SoftLabel, decode_soft_labels
from clozekit.data.rows import Row, Table
from clozekit.errors import ClozekitError
from clozekit.schemas.records import ClassProbabilities, ParsedRecords, Record

_COLUMNS = ColumnSchema(
    {"text": (TEXT_NAMES,), "label": (LABEL_NAMES, "cats accept")}, pair_mode="as_trained", allows_label_objects=True
)


def parse_class_tables(tables: Iterable[Table], selection: ColumnSelection) -> ParsedRecords:
    """Parse the labels last, because the label cells of all tables determine whether the data is multi-label."""
    if not selection.labelled:
        return parse_tables(tables, selection)
    records_by_table: list[list[Record]] = []
    label_cells: list[LabelCell] = []

    def parse_row(row: Row, columns: Mapping[str, str]) -> Record:
        (location, values), column = row, columns["label"]
        label_cells.append(LabelCell.from_value(location, repr(column), values.get(column), column in values))
        return _parse_texts(row, columns)

    names_to_save: dict[str, str] = {}
    multi_label = selection.multi_label
    for table in tables:
        if indicator_names := _get_indicator_names(table, selection):
            table_records, table_names = _parse_indicator_table(table, selection, indicator_names, label_cells)
            multi_label = multi_label is not False
        else:
            table_records, table_names = parse_tables([table], selection, parse_row)
        validate_same_text_count(table, names_to_save, table_names)
        records_by_table.append(table_records)
        names_to_save = table_names
    model_labels = selection.model_labels or ()
    labels = iter(
        decode_soft_labels(label_cells, selection.multi_label, model_labels)
        or map(SoftLabel, decode_hard_labels(label_cells, multi_label, model_labels))
    )
    records_by_table = [[_add_label(record, *next(labels)) for record in records] for records in records_by_table]
    return ParsedRecords(resolve_class_names(records_by_table, selection.model_labels), names_to_save)


def _parse_texts(row: Row, columns: Mapping[str, str]) -> Record:
    """A null text is empty, since pandas and JSON turn an empty CSV cell into one."""
    location, values = row
    null_columns = [
        columns[role] for role in columns.keys() & {"text", "text2"} if is_missing(values.get(columns[role], ""))
    ]
    return parse_unlabelled_row((location, {**values, **dict.fromkeys(null_columns, "")}), columns)


def _add_label(record: Record, classes: str | tuple[str, ...], probabilities: ClassProbabilities | None) -> Record:
    if isinstance(classes, str):
        return record._replace(label=classes, probabilities=probabilities)
    return record._replace(labels=classes, probabilities=probabilities)


def _get_indicator_names(table: Table, selection: ColumnSelection) -> list[str]:
    """Return the names in `--label a,b,c`, which selects one column of indicators or probabilities per class."""
    label_option = selection.explicit.get("label") or selection.saved.get("label", "")
    names = [name.strip() for name in label_option.split(",") if name.strip()]
    if len(names) < 2 or find_column(table, "label", label_option) is not None:
        return []
    is_used = "label" in selection.explicit or any(find_column(table, "label", name) is not None for name in names)
    return names if is_used else []


def _parse_indicator_table(
    table: Table, selection: ColumnSelection, names: list[str], label_cells: list[LabelCell]
) -> ParsedRecords:
    """Parse unlabelled records, and append a cell with the value of each class to `label_cells`."""
    indicator_columns = [require_column(table, "label", name) for name in names]
    if table.header_is_uncertain and all(parse_probability(column) is None for column in indicator_columns):
        table = replace(table, rows=table.rows[1:], header_is_uncertain=False)
    # Saved names keep their spelling, so that they match the model's classes.
    if "label" in selection.explicit and not table.header_is_uncertain:
        names = [column.strip() for column in indicator_columns]

    def parse_row(row: Row, columns: Mapping[str, str]) -> Record:
        location, values = row
        cells = {column: values.get(column) for column in indicator_columns}
        invalid_columns = [column for column, cell in cells.items() if parse_probability(cell) is None]
        if invalid_columns and not all(map(is_unlabelled_marker, cells.values())):
            raise ClozekitError(
                f"{location}: {invalid_columns[0]!r} is {str(cells[invalid_columns[0]])[:40]!r}; expected 0 or 1, or "
                "a probability."
            )
        value = UNLABELLED_ID if invalid_columns else dict(zip(names, map(cells.get, indicator_columns), strict=True))
        label_cells.append(LabelCell.from_value(location, "--label", value))
        return _parse_texts(row, columns)

    records, names_to_save = parse_tables([table], replace(selection, labelled=False), parse_row)
    return ParsedRecords(records, names_to_save | {"label": ",".join(names)})


CLASSIFICATION_SCHEMA = RecordSchema(_COLUMNS, parse_class_tables, ("classes",))
