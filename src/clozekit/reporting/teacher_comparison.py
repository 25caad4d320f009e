"""Presents a student beside its teacher, on the command line and in the model card."""

from clozekit.reporting.tables import ReportTable
from clozekit.schemas.results import TeacherComparison


def build_comparison_table(comparison: TeacherComparison) -> ReportTable:
    rows = [
        [name, model["score"], round(model["rows_per_second"]), f"{model['bytes'] / 1e6:,.1f}", model["layers"]]
        for name, model in {"teacher": comparison["teacher"], "student": comparison["student"]}.items()
    ]
    return ReportTable(["", f"{comparison['split']} {comparison['metric']}", "rows/s", "MB", "layers"], rows, ".4f")


def describe_comparison(comparison: TeacherComparison) -> str:
    return (
        f"On {comparison['rows']:,} rows, the student's score differs by {comparison['difference']:+.4f} (95% "
        f"confidence interval {comparison['low']:+.4f} to {comparison['high']:+.4f}).\n"
        f"It is {comparison['speedup']:.1f} times as fast in torch."
    )
