"""Renders a comparison as one self-contained HTML page without scripts."""

from collections.abc import Sequence
from typing import Any

from clozekit.evaluation.leaderboard import Leaderboard, LeaderboardRow
from clozekit.evaluation.pretraining_runs import PretrainingRun
from clozekit.evaluation.result_store import EvaluationResults
from clozekit.metrics.classification import compute_confusion_matrix
from clozekit.reporting import leaderboard_tables
from clozekit.reporting.confusion_table import build_confusion_table
from clozekit.reporting.plots import Styles, assign_styles, iter_leaderboard_plots, iter_pretraining_plots
from clozekit.text.scripts import detect_corpus_script

_EXPANDED_ERROR_COUNT, _MAX_CONFUSED_PAIRS = 8, 15
_LANGUAGE_CODES = {"Japanese": "ja", "Korean": "ko", "Chinese": "zh", "Thai": "th"}  # `lang` selects Han glyph variants


def render_html(
    leaderboards: Sequence[Leaderboard], pretraining_runs: Sequence[PretrainingRun] = (), include_examples: bool = True
) -> str:
    """Return the page. It contains text from the user's rows only if `include_examples`."""
    from jinja2 import Environment, PackageLoader

    models = [model for leaderboard in leaderboards for model in leaderboard.results.entries]
    model_names = [model.name for model in models if not model.is_baseline] + [run.name for run in pretraining_runs]
    styles = assign_styles(model_names, [model.name for model in models if model.is_baseline])
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("report.html").render(
        overview_table=leaderboard_tables.build_overview_table(leaderboards),
        sections=[_build_section(leaderboard, styles) for leaderboard in leaderboards],
        pretraining_table=leaderboard_tables.build_pretraining_table(pretraining_runs),
        pretraining_plots=list(iter_pretraining_plots(pretraining_runs, styles)),
        legend_symbols={name: style.render_html() for name, style in styles.items()},
        include_examples=include_examples,
        expanded_error_count=_EXPANDED_ERROR_COUNT,
    )


def _build_section(leaderboard: Leaderboard, styles: Styles) -> dict[str, Any]:
    script = detect_corpus_script([record.text for record in leaderboard.results.rows])
    return {
        "leaderboard": leaderboard,
        "language": _LANGUAGE_CODES.get(script or "", ""),
        "saved_models": [
            (saved, leaderboard_tables.describe_selection(leaderboard, saved)) for saved in leaderboard.saved_models
        ],
        "ranking_table": leaderboard_tables.build_ranking_table(leaderboard),
        "metrics_table": leaderboard_tables.build_metrics_table(leaderboard),
        "trials_table": leaderboard_tables.build_trials_table(leaderboard),
        "notes": leaderboard_tables.list_notes(leaderboard),
        "legend_names": [row.model.name for row in leaderboard.ranking if row.rows_per_second],
        "plots": list(iter_leaderboard_plots(leaderboard, styles)),
        "models": [_analyze_errors(leaderboard.results, row) for row in leaderboard.model_rows],
    }


def _analyze_errors(results: EvaluationResults, row: LeaderboardRow) -> dict[str, Any]:
    task, outcomes = results.get_task_and_outcomes(row.representative_run)
    label_pairs = [pair for record, outcome in outcomes for pair in task.iter_label_pairs(record, outcome)]
    matrix = compute_confusion_matrix([gold for gold, _ in label_pairs], [predicted for _, predicted in label_pairs])
    errors = () if results.is_redacted else task.describe_errors(outcomes)
    return {
        "name": row.model.name,
        "findings": row.model.findings,
        "seed": row.representative_run.seed,
        "confusion_table": build_confusion_table(matrix, _MAX_CONFUSED_PAIRS),
        "error_measure": task.error_measure,
        "errors": sorted(errors, key=lambda error: -error.severity),
    }
