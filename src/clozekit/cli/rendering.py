"""Prints a command's result to standard output."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from clozekit.reporting.confusion_table import build_confusion_table
from clozekit.reporting.predictions import format_json_line
from clozekit.reporting.tables import ReportTable, build_nested_table
from clozekit.reporting.teacher_comparison import build_comparison_table, describe_comparison

_Result = Mapping[str, Any]

_MAX_CLASSES, _MAX_CONFUSED_PAIRS = 100, 10
_MAX_HEADER_LENGTH = 70  # characters of metric names that fit on one line
_FLOAT_FORMAT = ".4f"


def print_result(result: _Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result, ensure_ascii=False))
    elif isinstance(result.get("steps"), Mapping):
        _print_recipe_steps(result["steps"])
    else:
        is_comparison = "verdict" in result or "tasks" in result
        blocks = _iter_comparison_blocks(result) if is_comparison else _iter_result_blocks(result)
        print("\n\n".join(filter(None, blocks)))


def _print_recipe_steps(steps: _Result) -> None:
    """Print the last step's result, and that of each step without an output directory to store it in."""
    for name, result in steps.items():
        if isinstance(result, list):
            print(f"[{name}]", *map(format_json_line, result), "", sep="\n")
        elif "out" not in result or name == list(steps)[-1]:
            print(f"[{name}]")
            print_result(result, as_json=False)
            print()


def _iter_result_blocks(result: _Result) -> Iterator[str]:
    """Yield the scalar fields, the last split's per-class scores, then the metrics of each split or tokenizer."""
    fields: dict[str, Any] = {"": result} if "metrics" in result else dict(result)
    tokenizers, findings, flags = fields.pop("tokenizers", {}), fields.pop("findings", None), fields.pop("flags", [])
    if folds := fields.pop("folds", None):
        flags = flags + folds["flags"]
    comparison = fields.pop("comparison", None)
    fields.pop("ablations", None)  # explained in the model card
    split_names = [name for name, value in fields.items() if isinstance(value, Mapping) and "metrics" in value]
    splits = {name + " (estimate)" * ("is_estimate" in fields[name]): fields.pop(name) for name in split_names}
    last_name, last_split = list(splits.items())[-1] if splits else ("", {})
    fields |= {f"cleaned: {name}": count for name, count in fields.pop("cleaned", {}).items()}
    fields |= {name: last_split[name] for name in ("metric", "null_threshold", "min_score") if name in last_split}
    fields |= {"flags": ", ".join(flags).replace("_", " ")} if flags else {}
    yield _render_fields(fields)
    yield _render_class_scores(last_split.get("classes", {}), last_name)
    yield build_confusion_table(last_split.get("confusion", {}), _MAX_CONFUSED_PAIRS).render_text()
    if "metrics" in result:
        yield _render_coverage_curve(result.get("coverage_curve", []))
    yield _render_split_metrics(splits)
    yield _render_fold_scores(folds) if folds else ""
    if comparison:
        yield from (build_comparison_table(comparison).render_text(), describe_comparison(comparison))
    yield _build_numeric_table(tokenizers).render_text()
    samples = [[name, "|".join(statistics["sample"])] for name, statistics in tokenizers.items()]
    yield ReportTable([], samples, label_column_count=2).render_text()
    if findings is not None and not splits:
        yield _render_findings(findings)


def _iter_comparison_blocks(result: _Result) -> Iterator[str]:
    """Yield the leaderboards of a sweep or a comparison, then its output paths."""
    for title, leaderboard in result.get("tasks", {"": result}).items():
        models = leaderboard["models"]
        header = [title, f"{leaderboard['split']} {leaderboard['metric']}", "95% confidence interval", ""]
        rows = [
            [name, model["mean"], f"{model['low']:.3f} to {model['high']:.3f}", "*" if model["tied_with_best"] else ""]
            for name, model in models.items()
        ]
        yield ReportTable(header, rows, _FLOAT_FORMAT).render_text()
        notes = [f"{name}: {note}." for name, model in models.items() for note in model["notes"]]
        notes += [f"{name} failed: {error}" for name, error in leaderboard["failed"].items()]
        yield "\n".join([f"Scores are {leaderboard['basis']}", f"* {leaderboard['verdict']}", *notes])
    yield _render_fields(
        {key: result[key] for key in ("out", "trials", "best_on_dev", "best", "report") if key in result}
    )


def _render_fields(fields: _Result) -> str:
    rows = [[name.replace("_", " "), value] for name, value in fields.items()]
    return ReportTable([], rows, _FLOAT_FORMAT, label_column_count=2).render_text()


def _render_class_scores(classes: Mapping[str, _Result], split: str) -> str:
    frequent_labels = set(sorted(classes, key=lambda label: -classes[label]["support"])[:_MAX_CLASSES])
    table = _build_numeric_table({label: classes[label] for label in classes if label in frequent_labels}, split)
    omitted_count = len(classes) - len(frequent_labels)
    suffix = f"\n... and {omitted_count:,} less frequent classes; see --json" if omitted_count else ""
    return table.render_text() + suffix


def _render_coverage_curve(points: list[_Result]) -> str:
    rows = [[point["min_score"], point["coverage"], point["answered_accuracy"]] for point in points]
    return ReportTable(["--min-score", "coverage", "answered accuracy"], rows, _FLOAT_FORMAT).render_text()


def _render_split_metrics(splits: Mapping[str, _Result]) -> str:
    """Return a row for each split, or a column if the metric names do not fit on one line."""
    metrics = {name: {"rows": split["rows"], **split["metrics"]} for name, split in splits.items()}
    for name, split in splits.items():
        if "majority_accuracy" in split:
            metrics[name]["majority_accuracy"] = split["majority_accuracy"]
    table = _build_numeric_table(metrics)
    return (table if len("".join(map(str, table.header))) < _MAX_HEADER_LENGTH else table.transpose()).render_text()


def _render_fold_scores(folds: _Result) -> str:
    return _render_fields(
        {
            f"{folds['metric']} by fold": " ".join(format(score, _FLOAT_FORMAT) for score in folds["scores"]),
            "mean": folds["mean"],
            "95% confidence interval": f"{folds['low']:.3f} to {folds['high']:.3f}",
        }
    )


def _render_findings(findings: list[_Result]) -> str:
    from clozekit.tasks.diagnostics import format_finding  # imports numpy, which `--help` must not load

    blocks = [f"{'serious' if finding['serious'] else 'minor'}: {format_finding(finding)}" for finding in findings]
    return "\n\n".join(blocks) or "No issues were found."


def _build_numeric_table(rows: Mapping[str, _Result], row_header: str = "") -> ReportTable:
    numeric_rows = {
        label: {name: value for name, value in row.items() if isinstance(value, int | float)}
        for label, row in rows.items()
    }
    return build_nested_table(numeric_rows, row_header, float_format=_FLOAT_FORMAT)
