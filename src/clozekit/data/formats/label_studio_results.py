"""Converts the `result` lists of a Label Studio task's annotations to the cells of rows, by annotation type."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from statistics import fmean
from typing import Any, NamedTuple

from clozekit.data.cells import parse_label, parse_number, parse_offset
from clozekit.data.rows import Row
from clozekit.errors import ClozekitError

Results = list[Mapping[str, Any]]
Items = list[Any]  # the hashable classes, scores, regions or relations of one annotation

_DOCUMENT_TYPES = ("choices", "taxonomy", "rating", "number")


class _Region(NamedTuple):
    start: int
    end: int
    label: str | None
    text: str | None


def _get_value(result: Mapping[str, Any]) -> Mapping[str, Any]:
    return value if isinstance(value := result.get("value"), Mapping) else {}


def _has_type(result: Mapping[str, Any], result_types: tuple[str, ...]) -> bool:
    """A choice or rating with offsets is an attribute of a region, not of the text."""
    is_region_attribute = result.get("type") in _DOCUMENT_TYPES and "start" in _get_value(result)
    return result.get("type") in result_types and not is_region_attribute


def parse_names(location: str, value: Any) -> list[str]:
    """Parse one name or a list. A taxonomy's name is a path, which is joined with slashes."""
    return [
        "/".join(parse_label(location, "an annotation", name) for name in (item if isinstance(item, list) else [item]))
        for item in (value if isinstance(value, list) else [] if value is None else [value])
    ]


def _parse_classes(task: Row, results: Results) -> Items:
    values = (_get_value(result).get(result["type"]) for result in results if _has_type(result, _DOCUMENT_TYPES))
    return [name for value in values for name in parse_names(task[0], value)]


def _iter_regions(task: Row, result: Mapping[str, Any]) -> Iterator[_Region]:
    (location, data), value = task, _get_value(result)
    start, end = (parse_offset(location, value.get(key)) for key in ("start", "end"))
    text = value["text"] if isinstance(value.get("text"), str) else None
    # The editor stores a line break in a region's text as a backslash and an n.
    if text and "\\n" in text and not any(text in str(field) for field in data.values()):
        text = text.replace("\\n", "\n")
    labels: list[str | None] = [*parse_names(location, value.get("labels"))]
    yield from (_Region(start, end, label, text) for label in labels or [None])


def _parse_regions(task: Row, results: Results) -> Items:
    return [region for result in results if result.get("type") == "labels" for region in _iter_regions(task, result)]


def _parse_relations(task: Row, results: Results) -> Items:
    """Return the subject, object and label of each relation. A bidirectional relation has both orders."""
    regions = {
        str(result.get("id")): next(_iter_regions(task, result)) for result in results if result.get("type") == "labels"
    }
    relations = []
    for result in (result for result in results if result.get("type") == "relation"):
        source, target = (regions.get(str(result.get(key))) for key in ("from_id", "to_id"))
        if source is None or target is None:
            raise ClozekitError(f"{task[0]}: a relation refers to a region that does not exist. Remove the relation.")
        orders = {"left": [(target, source)], "bi": [(source, target), (target, source)]}
        labels: list[str | None] = [*parse_names(task[0], result.get("labels"))]
        for arguments in orders.get(str(result.get("direction")), [(source, target)]):
            relations += [(*arguments, label) for label in labels or [None]]
    return relations


def _select_majority(votes: list[Items]) -> Items | None:
    """Return the items of more than half of the annotations; None if an item is tied, or if none has a majority."""
    counts = Counter(item for items in votes for item in dict.fromkeys(items))
    majority = [item for item, count in counts.items() if 2 * count > len(votes)]
    is_tied = any(2 * count == len(votes) for count in counts.values())
    return None if is_tied or (not majority and all(votes)) else majority


def _select_all(votes: list[Items]) -> Items:
    return list(dict.fromkeys(item for items in votes for item in items))


def _average_scores(votes: list[Items]) -> Items | None:
    scores = [parse_number(item) for items in votes for item in items]
    numbers = [score for score in scores if score is not None]
    return [fmean(numbers)] if len(numbers) == len(scores) > 1 else _select_majority(votes)


class ResultReader(NamedTuple):
    result_types: tuple[str, ...]
    parse_items: Callable[[Row, Results], Items]  # takes the task's location and data, and one annotation's results
    merge_votes: Callable[[list[Items]], Items | None]  # returns None if the annotations conflict
    build_cells: Callable[[Items, str], list[dict[str, Any]]]  # takes the label column; returns the cells of each row
    merges_controls: bool = True  # the results of several controls, which `from_name` identifies, are combined
    may_be_multi_label: bool = False

    def accepts(self, result: Mapping[str, Any]) -> bool:
        return _has_type(result, self.result_types)


def _build_region_cells(regions: Items, column: str) -> list[dict[str, Any]]:
    return [{column: [region._asdict() for region in regions]}]


def _build_relation_cells(relations: Items, column: str) -> list[dict[str, Any]]:
    return [{"subject": head._asdict(), "object": tail._asdict(), column: label} for head, tail, label in relations]


# By annotation type. Schemas without one use `SCORE_READER`.
RESULT_READERS = {
    "classes": ResultReader(
        _DOCUMENT_TYPES,
        _parse_classes,
        _select_majority,
        lambda names, column: [{column: names}],
        merges_controls=False,
        may_be_multi_label=True,
    ),
    "tags": ResultReader(("labels",), _parse_regions, _select_majority, _build_region_cells),
    "answers": ResultReader(("labels",), _parse_regions, _select_all, _build_region_cells),
    "relations": ResultReader(("relation",), _parse_relations, _select_majority, _build_relation_cells),
}
SCORE_READER = RESULT_READERS["classes"]._replace(merge_votes=_average_scores)
