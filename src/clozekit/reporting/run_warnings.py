"""Logs warnings about a dataset's findings and a fine-tuning run's result."""

import logging
from collections.abc import Iterable, Sequence

from clozekit.schemas.events import EvaluationEvent
from clozekit.tasks.common.issues import EXCEEDS_MAX_LENGTH, TRUNCATED_TEXTS
from clozekit.tasks.diagnostics import Finding, format_finding

log = logging.getLogger(__name__)

_MIN_FINAL_IMPROVEMENT = 0.01


def log_findings(findings: Iterable[Finding], prefix: str = "") -> None:
    """Log each serious finding as a warning, and a minor one about long texts as information."""
    for finding in findings:
        if finding["serious"]:
            log.warning("%s%s", prefix, format_finding(finding))
        elif finding["kind"] in (EXCEEDS_MAX_LENGTH.name, TRUNCATED_TEXTS.name):
            log.info("%s%s.", prefix, finding["message"])


def flag_constant_folds(constant_predictions: Sequence[str | None]) -> list[str]:
    """Take each fold's constant prediction, or None. Return the flags of the run, and log a warning for each."""
    if not (count := sum(prediction is not None for prediction in constant_predictions)):
        return []
    log.warning(
        f"In {count} of {len(constant_predictions)} folds, the model predicts one class or answer for every held-out "
        "row. Increase --epochs or, if the loss did not improve, decrease the learning rate (--lr)."
    )
    return ["one_answer"]


def flag_training_issues(
    evaluations: Sequence[EvaluationEvent], metric: str, constant_prediction: str | None
) -> list[str]:
    """Return the flags of a run that collapsed or had not converged, and log a warning for each."""
    flags = []
    if constant_prediction is not None:
        flags.append("one_answer")
        log.warning(
            "The model predicts one class or answer (%s) for every dev row, so training has failed. Increase "
            "--epochs or, if the loss did not improve, decrease the learning rate (--lr).",
            constant_prediction,
        )
    # Consecutive evaluations may be only a few steps apart, so the last is compared with the first 90% of the run.
    earlier_scores = [event.metrics[metric] for event in evaluations if event.step <= 0.9 * evaluations[-1].step]
    if earlier_scores and (final := evaluations[-1].metrics[metric]) - max(earlier_scores) > _MIN_FINAL_IMPROVEMENT:
        flags.append("still_climbing")
        log.warning(
            f"The dev {metric} was still improving at the end of training, from {max(earlier_scores):.3f} to "
            f"{final:.3f}. Increasing --epochs will probably improve it."
        )
    return flags
