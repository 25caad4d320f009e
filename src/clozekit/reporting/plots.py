"""Draws a report's plots as SVG. Labels stay text elements, so that the browser selects a font for every script."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from clozekit.evaluation.leaderboard import Leaderboard
from clozekit.evaluation.pretraining_runs import PretrainingRun
from clozekit.evaluation.result_store import ModelResult
from clozekit.reporting.curves import extract_series
from clozekit.reporting.trial_progress import format_setting_value
from clozekit.tasks.common.threshold_curves import ThresholdCurve

_MODEL_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]
_MODEL_COLORS += ["#56b4e9", "#6a3d9a", "#8c564b", "#99991e", "#222222"]
_BASELINE_COLORS = ["#777777"]
_MARKER_SYMBOLS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "*": "★", "p": "⬟"}
_RC_PARAMS: dict[Any, Any] = {
    **{"svg.fonttype": "none", "svg.hashsalt": "clozekit", "text.parse_math": False, "text.usetex": False},
    **{"font.size": 11.5, "axes.spines.top": False, "axes.spines.right": False, "lines.markersize": 5},
}
_OPTION_LABELS = {"lr": "learning rate", "max_length": "maximum length"}  # plotted even if no sweep varied them
_MAX_TICKS, _MAX_LOG_TICKS, _MAX_TICK_LENGTH = 5, 3, 14
_MIN_Y_RANGE = 0.06  # so that noise does not look like a trend


class Style(NamedTuple):
    color: str
    marker: str

    def render_html(self) -> str:
        return f'<span class="symbol" style="color: {self.color}">{_MARKER_SYMBOLS[self.marker]}</span>'


class Plot(NamedTuple):
    title: str
    caption: str
    svg: str


Styles = Mapping[str, Style]  # by model name. The legend is part of the page, so plots contain no model names


def assign_styles(model_names: Sequence[str], baseline_names: Sequence[str]) -> Styles:
    markers = list(_MARKER_SYMBOLS)
    return {
        name: Style(colors[index % len(colors)], markers[index % len(markers)])
        for names, colors in ((baseline_names, _BASELINE_COLORS), (model_names, _MODEL_COLORS))
        for index, name in enumerate(dict.fromkeys(names))
    }


def iter_leaderboard_plots(leaderboard: Leaderboard, styles: Styles) -> Iterator[Plot]:
    results, models = leaderboard.results, [row.model for row in leaderboard.model_rows]
    validated_models = [model for model in models if model.winner and model.winner.dev]
    points = [trial.point for model in models for trial in model.search_trials]
    varied = [name for point in points for name in point if any(other.get(name) != point[name] for other in points)]
    for option in dict.fromkeys([*_OPTION_LABELS, *varied] if validated_models else []):
        yield _plot_option(validated_models, option, results.metric, styles)
    if any(row.rows_per_second for row in leaderboard.ranking):
        yield _plot_throughput(leaderboard, styles)
    if any(model.winner and model.winner.curve for model in models):
        yield _plot_learning_curves(models, results.metric, styles)
    curves_by_title: dict[str, dict[str, ThresholdCurve]] = defaultdict(dict)
    for row in leaderboard.model_rows:
        task, outcomes = results.get_task_and_outcomes(row.representative_run)
        for curve in task.compute_threshold_curves(outcomes):
            curves_by_title[curve.title][row.model.name] = curve
    for curves in curves_by_title.values():
        yield _plot_thresholds(curves, results.split, styles)


def iter_pretraining_plots(runs: Sequence[PretrainingRun], styles: Styles) -> Iterator[Plot]:
    series_by_run = {run.name: extract_series(run.events) for run in runs}

    def draw_losses(train_key: str, dev_key: str, axes: Any) -> None:
        for name, series in series_by_run.items():
            if series[train_key]:
                _draw_line(axes, series[train_key], styles[name], marker="", linewidth=0.9, alpha=0.7)
            if series[dev_key]:
                _draw_line(axes, series[dev_key], styles[name], linestyle="")

    for title, train_key, dev_key in [
        ("Masked-word loss", "train/words loss", "dev/loss"),
        ("Next-sentence loss", "train/next loss", "dev/nsp_loss"),
    ]:
        if any(series[train_key] for series in series_by_run.values()):
            svg = _render_svg(partial(draw_losses, train_key, dev_key), "optimizer step", "loss")
            yield Plot(title, "Lines show the training loss, and markers the dev loss.", svg)


def _plot_option(models: Sequence[ModelResult], option: str, metric: str, styles: Styles) -> Plot:
    """Plot each model's best dev score for each value of `option`."""
    varied_models = [
        model
        for model in models
        if len({format_setting_value(trial.point.get(option)) for trial in model.search_trials}) > 1
    ]
    best_scores: dict[str, dict[Any, float]] = defaultdict(dict)  # by model name, then by the option's value
    for model in varied_models or models:
        for trial in filter(lambda trial: trial.status == "done", model.search_trials):
            value, scores = trial.settings.get(option), best_scores[model.name]
            key = value if type(value) in (int, float) else format_setting_value(value)
            scores[key] = max(trial.dev[metric], scores.get(key, -math.inf))
    values = list(dict.fromkeys(value for scores in best_scores.values() for value in scores))
    is_numeric = not any(isinstance(value, str) for value in values)
    positions = {value: value if is_numeric else index for index, value in enumerate(values)}

    def draw_scores(axes: Any) -> None:
        if is_numeric and min(values) > 0:
            axes.set_xscale("log")
            axes.minorticks_off()
        for name, scores in best_scores.items():
            _draw_line(axes, sorted((positions[value], score) for value, score in scores.items()), styles[name])
        ticks = sorted(values)[:: math.ceil(len(values) / _MAX_TICKS)] if is_numeric else values
        axes.set_xticks([positions[value] for value in ticks], list(map(_format_tick, ticks)))
        axes.margins(x=0.12)

    flag_name = option.replace("_", "-")
    x_label, caption = _OPTION_LABELS.get(option, flag_name), "The best completed trial at each value."
    if not varied_models:
        caption = f"Each model was trained with one value. Use --vary {flag_name}=A,B to try more."
    return Plot(f"Score by {x_label}", caption, _render_svg(draw_scores, x_label, f"dev {metric}"))


def _format_tick(value: object) -> str:
    label = format_setting_value(value)
    return label if len(label) <= _MAX_TICK_LENGTH else "…" + label[1 - _MAX_TICK_LENGTH :]


def _plot_throughput(leaderboard: Leaderboard, styles: Styles) -> Plot:
    timed_rows = [(row, row.rows_per_second) for row in leaderboard.ranking if row.rows_per_second]
    throughputs = [throughput for _, throughput in timed_rows]

    def draw_intervals(axes: Any) -> None:
        axes.set_xscale("log")
        for row, throughput in timed_rows:
            y_errors = [[row.mean - row.low], [row.high - row.mean]]
            axes.errorbar(throughput, row.mean, y_errors, capsize=3, **styles[row.model.name]._asdict())
        x_min, x_max = min(throughputs) / 2, max(throughputs) * 2
        axes.set_xlim(x_min, x_max)
        ticks = _compute_log_ticks(x_min, x_max)
        axes.set_xticks(ticks, [f"{tick:,.10g}" for tick in ticks])
        axes.minorticks_off()

    caption = "With 95% confidence intervals. Throughput was measured on the machine that trained each model."
    y_label = f"{leaderboard.results.split} {leaderboard.results.metric}"
    return Plot("Score by throughput", caption, _render_svg(draw_intervals, "predicted rows per second", y_label))


def _compute_log_ticks(low: float, high: float) -> list[float]:
    """Return round values in [`low`, `high`]. In a narrow range, matplotlib's locator returns too many to label."""
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [tick for exponent in exponents for digit in (1, 2, 5) if low <= (tick := digit * 10.0**exponent) <= high]
    return ticks[:: math.ceil(len(ticks) / _MAX_LOG_TICKS)]


def _plot_learning_curves(models: Sequence[ModelResult], metric: str, styles: Styles) -> Plot:
    def draw_curves(axes: Any) -> None:
        for model in models:
            for trial in filter(lambda trial: trial.curve, model.best_point_trials):
                points = [(epoch, metrics[metric]) for epoch, metrics in trial.curve]
                _draw_line(axes, points, styles[model.name], alpha=1 if trial.seed == model.runs[0].seed else 0.35)

    caption = "With the selected settings. Lighter lines are additional seeds."
    return Plot("Learning curves", caption, _render_svg(draw_curves, "epoch", f"dev {metric}"))


def _plot_thresholds(curves: Mapping[str, ThresholdCurve], split: str, styles: Styles) -> Plot:
    def draw_curves(axes: Any) -> None:
        for name, curve in curves.items():
            _draw_line(axes, curve.points, styles[name], marker="")
            _draw_line(axes, [curve.selected_point], styles[name])

    first_curve = next(iter(curves.values()))
    svg = _render_svg(draw_curves, first_curve.x_label, f"{split} {first_curve.metric}")
    return Plot(first_curve.title, first_curve.caption, svg)


def _draw_line(axes: Any, points: Sequence[tuple[Any, float]], style: Style, **overrides: Any) -> None:
    axes.plot(*zip(*points, strict=True), **style._asdict() | {"linewidth": 1.3} | overrides)


def _render_svg(draw_axes: Callable[[Any], object], x_label: str, y_label: str) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    buffer = io.StringIO()
    with rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(4.4, 3.1))
        figure.subplots_adjust(left=0.19, right=0.95, bottom=0.17, top=0.96)
        axes = figure.subplots()
        axes.locator_params(nbins=_MAX_TICKS)
        draw_axes(axes)
        axes.set(xlabel=x_label, ylabel=y_label)
        y_min, y_max = axes.get_ylim()
        padding = max(_MIN_Y_RANGE - (y_max - y_min), 0) / 2
        axes.set_ylim(y_min - padding, y_max + padding)
        axes.grid(alpha=0.25)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
