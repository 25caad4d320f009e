"""The curves from which a user chooses a decoding threshold."""

from typing import NamedTuple

import numpy as np

from clozekit.metrics.calibration import Correctness, Scores, compute_coverage_curve

_PLOTTED_COVERAGES = np.linspace(1, 0.05, 39)


class ThresholdCurve(NamedTuple):
    title: str
    caption: str
    x_label: str
    metric: str  # on the y axis
    points: list[tuple[float, float]]
    selected_point: tuple[float, float]  # at the default threshold


def build_abstention_curves(scores: Scores, is_correct: Correctness) -> list[ThresholdCurve]:
    curve = compute_coverage_curve(scores, is_correct, _PLOTTED_COVERAGES)
    accuracy_points = [(point["coverage"], point["answered_accuracy"]) for point in curve]
    coverage_points = [(point["min_score"], point["coverage"]) for point in curve]
    return [
        ThresholdCurve(
            "Accuracy by coverage",
            "The accuracy on the rows with the highest scores, if the classifier abstains on the others.",
            "coverage",
            "answered accuracy",
            accuracy_points,
            accuracy_points[0],
        ),
        ThresholdCurve(
            "Coverage by minimum score",
            "The fraction of rows that get a label at each value of --min-score.",
            "minimum score",
            "coverage",
            coverage_points,
            coverage_points[0],
        ),
    ]
