"""Builds the tables and notes that the HTML and Markdown reports share."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from clozekit.evaluation.leaderboard import Leaderboard, LeaderboardRow, SavedModel
from clozekit.evaluation.pretraining_runs import PretrainingRun
from clozekit.evaluation.result_store import ModelResult, Trial
from clozekit.metrics.bootstrap import ScoreGap
from clozekit.reporting.tables import Cell, ReportTable, build_nested_table
from clozekit.reporting.trial_progress import format_settings

_MISSING = "–"


def build_overview_table(leaderboards: Sequence[Leaderboard]) -> ReportTable:
    """Return a row for each model, the baselines last, and a column for each leaderboard."""
    header: list[object] = ["Model"]
    columns, models = [], []
    for leaderboard in leaderboards:
        header.append(Cell(leaderboard.title, f"{leaderboard.results.split} {leaderboard.results.metric}"))
        scores = {row.model.name: _build_score_cell(row) for row in leaderboard.ranking}
        columns.append(scores | {model.name: Cell("failed") for model in leaderboard.failed_models})
        models += [row.model for row in leaderboard.ranking] + leaderboard.failed_models
    names = dict.fromkeys(model.name for model in sorted(models, key=lambda model: model.is_baseline))
    return ReportTable(header, [[name, *(column.get(name, _MISSING) for column in columns)] for name in names])


def build_ranking_table(leaderboard: Leaderboard) -> ReportTable:
    def build_row(row: LeaderboardRow) -> list[object]:
        return [
            Cell(row.model.name, "" if row.saved_seed is None else "saved"),
            _build_score_cell(row),
            "highest score" if row is leaderboard.ranking[0] else _build_gap_cell(row.gap),
            " ".join(f"{score:.3f}" for score in row.scores) if row.model.winner else "",
            round(row.rows_per_second) if row.rows_per_second else "",
            format_best_settings(row.model),
        ]

    mean = Cell("Mean", "95% confidence interval")
    header = ["Model", mean, "Versus the best", "Score per seed", "Rows per second", "Settings"]
    return ReportTable(header, list(map(build_row, leaderboard.ranking)))


def build_metrics_table(leaderboard: Leaderboard) -> ReportTable:
    """Return the mean of each metric over each model's seeds."""
    means = {}
    for row in leaderboard.model_rows:
        values = defaultdict(list)
        for run in row.model.runs:
            for metric, value in run.metrics.items():
                values[metric].append(value)
        means[row.model.name] = {metric: fmean(values[metric]) for metric in values}
    return build_nested_table(means, "Model", _MISSING)


def build_trials_table(leaderboard: Leaderboard) -> ReportTable:
    metric, statuses = leaderboard.results.metric, {"done": "", "stopped": "stopped early", "failed": "failed: "}

    def build_row(model: ModelResult, trial: Trial) -> list[object]:
        score = Cell(trial.dev[metric], is_bold=trial == model.winner) if trial.dev else ""
        status = statuses[trial.status] + trial.error
        return [model.name, format_settings(trial.settings), str(trial.seed), score, status]

    rows = [build_row(model, trial) for model in leaderboard.results.entries for trial in model.trials]
    return ReportTable(["Model", "Settings", "Seed", f"dev {metric}", "Status"], rows)


def build_pretraining_table(runs: Sequence[PretrainingRun]) -> ReportTable:
    return build_nested_table({run.name: run.statistics for run in runs}, "Run", _MISSING, ",.3f")


def list_notes(leaderboard: Leaderboard) -> list[str]:
    failures = [f"{model.name} failed: {model.trials[0].error}" for model in leaderboard.failed_models]
    return failures + [f"{row.model.name}: {note}." for row in leaderboard.ranking for note in row.notes]


def describe_selection(leaderboard: Leaderboard, saved_model: SavedModel) -> str:
    """Return why a sweep saved `saved_model`, and why it is not the first row of the ranking if it is not."""
    reason = f"It has the best mean dev score of the sweep's trained models; seed {saved_model.seed} was its best run."
    first_model = leaderboard.ranking[0].model
    if first_model.name == saved_model.name:
        return reason
    if first_model.is_baseline:
        return f"{reason} {first_model.name} ranks first, but a baseline is never saved."
    if leaderboard.results.split != "test":
        return reason
    return f"{reason} {first_model.name} ranks first on the test rows, which are not used to select a model."


def format_best_settings(model: ModelResult) -> str:
    return format_settings(model.winner.settings) if model.winner else "baseline"


def _build_gap_cell(gap: ScoreGap) -> Cell:
    if not gap.is_tie:
        return Cell("clearly worse", f"{gap.difference:.3f} lower")
    if not gap.difference:
        return Cell("the same score")
    return Cell("may be as good", f"{gap.difference:.3f} lower; up to {gap.margin:.3f} could be chance")


def _build_score_cell(row: LeaderboardRow) -> Cell:
    return Cell(row.mean, f"{row.low:.3f} to {row.high:.3f}{' ⚠' if row.notes else ''}", is_bold=row.gap.is_tie)
