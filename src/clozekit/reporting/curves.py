"""Extracts the training curves of an event log, and draws them as a PNG image."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

LogEntries = Iterable[Mapping[str, Any]]  # the parsed lines of events.jsonl

_UNPLOTTED_KEYS = {"event", "step", "epoch", "perplexity"}
_MAX_PLOTTED_METRICS = 4


def extract_values(entry: Mapping[str, Any]) -> dict[str, float]:
    """Return the quantities of one log entry, by the tag that they have in a tracker."""
    if entry["event"] != "train":
        return {f"dev/{name}": value for name, value in entry.items() if name not in _UNPLOTTED_KEYS}
    losses = {f"train/{head} loss": loss for head, loss in entry["losses"].items()}
    return losses | {"train/learning_rate": entry["rate"], "train/tokens_per_second": entry["tokens_per_second"]}


def extract_series(entries: LogEntries) -> defaultdict[str, list[tuple[int, float]]]:
    """Return the steps and values of each logged quantity, by its tag."""
    series = defaultdict(list)
    for entry in entries:
        for tag, value in extract_values(entry).items():
            series[tag].append((entry["step"], value))
    return series


def draw_curves(entries: LogEntries, path: Path) -> None:
    from matplotlib.figure import Figure

    series = extract_series(entries)
    panels = {"loss": [tag for tag in series if tag.endswith("loss")]}
    if metric_tags := [tag for tag in series if tag.startswith("dev/") and not tag.endswith("loss")]:
        panels["dev metrics"] = metric_tags[:_MAX_PLOTTED_METRICS]
    panels["learning rate"] = ["train/learning_rate"]
    figure = Figure(figsize=(4.6 * len(panels), 3.6))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.14, top=0.9, wspace=0.25)
    for axes, (title, tags) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for tag in tags:
            style = "o-" if tag.startswith("dev/") else "-"
            axes.plot(*zip(*series[tag], strict=True), style, label=tag.replace("/", " "), markersize=4, linewidth=1)
        axes.set(title=title, xlabel="optimizer step")
        axes.grid(alpha=0.3)
        if title != "learning rate":
            axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, format="png", dpi=100)
