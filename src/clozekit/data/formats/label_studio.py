"""Label Studio's JSON export: tasks with their `data` and `annotations`."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from clozekit.data.cells import get_objects
from clozekit.data.column_schemas import normalize_column_name
from clozekit.data.columns import ColumnSelection
from clozekit.data.formats.label_studio_results import RESULT_READERS, SCORE_READER, ResultReader, Results
from clozekit.data.input_file import ReadOptions
from clozekit.data.rows import RawRow, Row, RowStream
from clozekit.data.skipped_rows import SkipReason, report_skipped_rows
from clozekit.errors import ClozekitError, format_values

log = logging.getLogger(__name__)

_ANNOTATION_KEYS = ("annotations", "completions")  # versions before 1.0 use the second
NOT_ANNOTATED = SkipReason("the task has no annotation, or only cancelled ones", "Annotate the tasks.", max_fraction=1)
_NO_CLASS = SkipReason(
    "the annotation has no selected class", "Select a class, or pass --multi-label.", max_fraction=0.5
)
_NO_MAJORITY = SkipReason(
    "the annotators disagree without a majority", "Mark one annotation as the ground truth.", max_fraction=0.5
)


def convert_tasks(stream: RowStream, options: ReadOptions) -> RowStream:
    """Return rows with the fields of `data` and the merged annotations, if `stream` has Label Studio tasks."""
    first_row, stream = stream.peek_first_row()
    selection, annotation_types = options.selection, options.schema.annotation_types
    if not _is_task(first_row) or selection.is_header(list(map(str, first_row))):
        return stream
    label_name = selection.explicit.get("label") or selection.saved.get("label", "")
    has_annotations = any(key in first_row for key in _ANNOTATION_KEYS) and not label_name.startswith("data.")
    # Prediction also needs the arguments of a relation, which only the annotations have.
    if not has_annotations or (not selection.labelled and "relations" not in annotation_types):
        rows = ((location, _get_fields(task, selection) if _is_task(task) else task) for location, task in stream.rows)
        return RowStream(stream.name, rows)
    reader = next((RESULT_READERS[name] for name in annotation_types if name in RESULT_READERS), SCORE_READER)
    return RowStream(stream.name, _iter_annotated_rows(stream, reader, selection))


def _is_task(value: Any) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("data"), Mapping)


def _get_fields(task: Mapping[str, Any], selection: ColumnSelection) -> dict[str, Any]:
    data = task["data"]
    if any(name.startswith("data.") for name in (*selection.explicit.values(), *selection.saved.values())):
        return {key: value for key, value in task.items() if key not in _ANNOTATION_KEYS}
    fields = {"id": task["id"], **data} if "id" in task else dict(data)
    text_keys = [key for key, value in data.items() if isinstance(value, str)]
    if len(text_keys) == 1 and not selection.is_header(list(map(str, text_keys))):
        fields["text"] = fields.pop(text_keys[0])
    return fields


def _iter_annotated_rows(stream: RowStream, reader: ResultReader, selection: ColumnSelection) -> Iterator[RawRow]:
    tasks = list(stream.rows)
    annotations = [_get_annotations(row) for row in tasks]
    all_results = [result for task_annotations in annotations for results in task_annotations for result in results]
    control_name = _select_control(stream.name, all_results, reader, selection)
    label_names = [name for tier in selection.schema.default_names.get("label", ("label",)) for name in tier.split()]
    column = control_name or label_names[0]

    rows: list[Row] = []
    skipped_locations = defaultdict(list)  # by reason
    for (location, task), task_annotations in zip(tasks, annotations, strict=True):
        if not task_annotations:
            skipped_locations[NOT_ANNOTATED].append(location)
            continue
        # A label that was imported with the text is superseded by the annotation.
        fields = {
            name: value
            for name, value in _get_fields(task, selection).items()
            if normalize_column_name(str(name)) not in label_names
        }
        if control_name and reader.result_types != ("relation",):
            task_annotations = [
                [result for result in results if result.get("from_name") == control_name]
                for results in task_annotations
            ]
        votes = [reader.parse_items((location, task["data"]), results) for results in task_annotations]
        if (items := reader.merge_votes(votes)) is None:
            skipped_locations[_NO_MAJORITY].append(location)
        else:
            rows += ((location, fields | cells) for cells in reader.build_cells(items, column))
    if reader.may_be_multi_label and not (selection.multi_label or any(len(row[1][column]) > 1 for row in rows)):
        if unlabelled_locations := [location for location, values in rows if not values[column]]:
            skipped_locations[_NO_CLASS] = unlabelled_locations
        rows = [(location, {**values, column: values[column][0]}) for location, values in rows if values[column]]

    for reason, locations in skipped_locations.items():
        report_skipped_rows(reason, locations, len(tasks))
    if merged_count := sum(len(task_annotations) > 1 for task_annotations in annotations):
        log.info("%s: %d tasks have several annotations, which are merged.", stream.name, merged_count)
    yield from rows


def _get_annotations(row: RawRow) -> list[Results]:
    """Return the results of each annotation that is not cancelled or, if any is the ground truth, only of those."""
    location, task = row
    if isinstance(task, ClozekitError):
        raise task
    if not _is_task(task):
        raise ClozekitError(f"{location}: a Label Studio task needs a 'data' object. Add it, or remove the task.")
    annotations = [
        annotation
        for key in _ANNOTATION_KEYS
        if task.get(key) is not None
        for annotation in get_objects(row, key)
        if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]
    ground_truths = [annotation for annotation in annotations if annotation.get("ground_truth")]
    return [get_objects((location, annotation), "result") for annotation in ground_truths or annotations]


def _select_control(source_name: str, results: Results, reader: ResultReader, selection: ColumnSelection) -> str | None:
    """Return the `from_name` of the results to read, or None to read all results of the reader's types."""
    names = Counter(str(result.get("from_name")) for result in results if reader.accepts(result))
    if results and not names:
        result_types = format_values(dict.fromkeys(str(result.get("type")) for result in results))
        raise ClozekitError(
            f"{source_name}: this task reads annotations of the types {format_values(reader.result_types)}, but the "
            f"file has {result_types}. Select another task."
        )
    name = selection.explicit.get("label") or selection.saved.get("label")
    if name in names:
        return name
    if "label" in selection.explicit or (len(names) > 1 and not reader.merges_controls):
        raise ClozekitError(
            f"{source_name}: the annotations have the names {format_values(names)}. Select one with --label, or a "
            "field of the tasks with --label data.NAME."
        )
    return None
