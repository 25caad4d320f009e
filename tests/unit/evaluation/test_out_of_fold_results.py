import numpy as np
import pytest

from clozekit.evaluation.fold_store import FoldPredictions, read_fold_predictions, write_fold_predictions
from clozekit.evaluation.leaderboard import Leaderboard
from clozekit.evaluation.result_store import OUT_OF_FOLD_SPLIT, EvaluatedRun, EvaluationResults, ModelResult
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.records import Record
from clozekit.storage.output_directory import FOLD_PREDICTIONS_FILE


def rank_outcomes(is_correct, fold_indices):
    outcomes = [{"label": "a" if value else "b"} for value in is_correct]
    entries = [ModelResult(name="model", setup="", runs=[EvaluatedRun(outcomes=outcomes, fold_indices=fold_indices)])]
    spec, rows = TaskSpec(task="classify", labels=["a", "b"]), [Record("", label="a")] * len(outcomes)
    return Leaderboard("", EvaluationResults(spec=spec, split=OUT_OF_FOLD_SPLIT, rows=rows, entries=entries)).ranking[0]


def test_interval_includes_the_overlap_of_folds_and_the_variance_between_them():
    is_correct = np.arange(400) < 200
    holdout, stable, unstable = (
        rank_outcomes(is_correct, list(indices)) for indices in ([], np.arange(400) % 5, np.arange(400) // 80)
    )
    assert holdout.mean == stable.mean == unstable.mean == 0.5
    assert stable.high - stable.low == pytest.approx(1.5 * (holdout.high - holdout.low))
    assert unstable.high - unstable.low > 0.9


def test_interval_of_a_perfect_score_is_widened_too():
    row = rank_outcomes([True] * 100, list(np.arange(100) % 5))
    assert (row.low, row.high) == pytest.approx((1 - 1.5 * 3 / 100, 1))


def test_score_is_the_mean_over_folds_of_different_sizes():
    assert rank_outcomes([True, False, False, False], [0, 1, 1, 1]).mean == 0.5


def test_stored_predictions_round_trip_unless_truncated(tmp_path):
    logits = [
        {"tags": np.full((count, 3), count, np.float32), "characters": np.ones((count, 2))} for count in (2, 0, 5)
    ]
    assert read_fold_predictions(tmp_path) is None
    write_fold_predictions(FoldPredictions(logits, 1.5, {"lr": 0.1}), tmp_path)
    np.testing.assert_equal(tuple(read_fold_predictions(tmp_path)), (logits, 1.5, {"lr": 0.1}))
    content = (tmp_path / FOLD_PREDICTIONS_FILE).read_bytes()
    for size in (0, 3, len(content) // 2, len(content) - 1):
        (tmp_path / FOLD_PREDICTIONS_FILE).write_bytes(content[:size])
        assert read_fold_predictions(tmp_path) is None
