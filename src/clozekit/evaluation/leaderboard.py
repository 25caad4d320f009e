"""Groups the runs that were evaluated on the same rows, and ranks their models."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clozekit.evaluation.fold_statistics import compute_fold_interval, compute_fold_scores, correct_for_overlap
from clozekit.evaluation.result_store import OUT_OF_FOLD_SPLIT, EvaluatedRun, EvaluationResults, ModelResult
from clozekit.metrics.bootstrap import ScoreEstimate, ScoreGap, compute_score_gaps, iter_resample_counts
from clozekit.schemas.manifest import BEST_DIRECTORY
from clozekit.storage.fingerprint import compute_digest
from clozekit.tasks.registry import build_task

_CORRELATION_METRICS = ("pearson", "spearman", "matthews")  # their minimum is -1 instead of 0
_FLAG_DESCRIPTIONS = {
    "one_answer": "predicted the same value for every dev row, and are included in the mean",
    "still_climbing": "were still improving at the end of training",
    "estimate": "held out no rows, and have the scores of their linear head before fine-tuning",
}


class SavedModel(NamedTuple):
    """The model that a sweep selected and saved."""

    name: str
    seed: int
    directory: Path

    @classmethod
    def from_results(cls, results: EvaluationResults, name: str, sweep_directory: Path) -> "SavedModel":
        model = next(model for model in results.entries if model.name == name)
        trials = (trial for trial in model.best_point_trials if trial.status == "done")
        return cls(name, max(trials, key=lambda trial: trial.value).seed, sweep_directory / BEST_DIRECTORY)


class ResultSource(NamedTuple):
    """The results in one output directory."""

    directory_name: str
    title: str
    results: EvaluationResults
    saved_model: SavedModel | None = None


class LeaderboardRow(NamedTuple):
    model: ModelResult
    scores: list[float]  # one per seed; for out-of-fold outcomes, each is a mean over the folds
    mean: float
    low: float  # bounds of the 95% confidence interval
    high: float
    gap: ScoreGap
    saved_seed: int | None  # None unless a sweep saved this model

    @property
    def representative_run(self) -> EvaluatedRun:
        """The run that a sweep saved, or else the run with the median score."""
        median_run = self.model.runs[int(np.argsort(self.scores, kind="stable")[len(self.scores) // 2])]
        return next((run for run in self.model.runs if run.seed == self.saved_seed), median_run)

    @property
    def rows_per_second(self) -> float | None:
        return max((run.rows_per_second or 0 for run in self.model.runs), default=0) or None

    @property
    def notes(self) -> list[str]:
        runs, trials = self.model.runs, self.model.search_trials
        seed_count = max(len(self.model.best_point_trials), len(runs))
        run_counts = {text: sum(flag in run.flags for run in runs) for flag, text in _FLAG_DESCRIPTIONS.items()}
        run_counts["failed, and are excluded from the mean"] = seed_count - len(runs)
        notes = [f"{count} of {seed_count} runs {text}" for text, count in run_counts.items() if count]
        if failure_count := sum(trial.status == "failed" for trial in trials):
            notes.append(f"{failure_count} of {len(trials)} trials failed")
        return notes


@dataclass
class Leaderboard:
    title: str
    results: EvaluationResults
    saved_models: list[SavedModel] = field(default_factory=list)  # one per sweep

    @property
    def failed_models(self) -> list[ModelResult]:
        return [model for model in self.results.entries if not model.runs]

    @cached_property
    def ranking(self) -> list[LeaderboardRow]:
        """A row for each model and baseline that has a score, by descending mean."""
        results, row_count = self.results, len(self.results.rows)
        models = [model for model in results.entries if model.runs]
        scorers_by_model = [
            [task.build_bootstrap_scorer(outcomes) for task, outcomes in map(results.get_task_and_outcomes, model.runs)]
            for model in models
        ]

        def compute_scores(resample_counts: Any) -> list[Any]:
            """Return an array of shape (seeds, resamples) for each model."""
            return [np.array([scorer(resample_counts) for scorer in scorers]) for scorers in scorers_by_model]

        resampled_chunks = list(map(compute_scores, iter_resample_counts([record.group for record in results.rows])))
        fold_scores = [  # by model, then by seed
            [
                compute_fold_scores(scorer, run.fold_indices, row_count)
                for scorer, run in zip(scorers, model.runs, strict=True)
            ]
            for model, scorers in zip(models, scorers_by_model, strict=True)
        ]
        seed_scores = [np.array(list(map(np.mean, model_scores))) for model_scores in fold_scores]
        estimates = [
            ScoreEstimate.from_resamples(scores, np.concatenate(chunks, axis=1), index)
            for index, (scores, *chunks) in enumerate(zip(seed_scores, *resampled_chunks, strict=True))
        ]
        min_score = -1.0 if results.metric in _CORRELATION_METRICS else 0.0
        fold_counts = [len(model_scores[0]) for model_scores in fold_scores]
        score_gaps = compute_score_gaps(list(map(correct_for_overlap, estimates, fold_counts)), row_count)
        saved_seeds = {saved.name: saved.seed for saved in self.saved_models}
        rows = [
            LeaderboardRow(
                model,
                scores.tolist(),
                estimate.mean,
                *compute_fold_interval(estimate, run_fold_scores, row_count, min_score),
                gap,
                saved_seeds.get(model.name),
            )
            for model, scores, run_fold_scores, estimate, gap in zip(
                models, seed_scores, fold_scores, estimates, score_gaps, strict=True
            )
        ]
        return sorted(rows, key=lambda row: -row.mean)

    @property
    def model_rows(self) -> list[LeaderboardRow]:
        """The ranking without the baselines."""
        return [row for row in self.ranking if not row.model.is_baseline]

    @property
    def verdict(self) -> str:
        best_row, *other_rows = self.ranking
        best_name, tied_names = best_row.model.name, [row.model.name for row in other_rows if row.gap.is_tie]
        if not other_rows:
            return f"{best_name} is the only model with a score on these rows."
        if not tied_names:
            return f"{best_name} is the best: every other model is clearly worse."
        names = f"{', '.join(tied_names[:-1])} and {tied_names[-1]}" if tied_names[1:] else tied_names[0]
        suffix = " The other models are clearly worse." if len(tied_names) < len(other_rows) else ""
        return (
            f"{best_name} has the highest score, but {names} may be as good: with {len(self.results.rows):,} rows "
            f"and these seeds, the difference could be due to chance.{suffix}"
        )

    @property
    def score_description(self) -> str:
        results = self.results
        rules = f" by the {results.spec.answer_rules} rules" if results.spec.answer_rules else ""
        description = f"{results.metric}{rules} on {len(results.rows):,} {results.split} rows."
        if results.split == OUT_OF_FOLD_SPLIT:
            is_tuned = any(len(model.search_trials) > 1 for model in results.entries)
            caveat = " These folds also selected the settings, so the scores are optimistic." if is_tuned else ""
            has_folds = any(run.fold_indices for model in results.entries for run in model.runs)
            return f"{description} Each is a mean over the folds.{caveat}" if has_folds else description
        caveat = " There is no test set: these rows also selected the settings and epoch, so the scores are optimistic."
        return description + caveat if results.split == "dev" else description

    def build_summary(self) -> dict[str, Any]:
        """Return the keys of `schemas.results.Leaderboard`."""
        models = {
            row.model.name: {
                "mean": row.mean,
                "low": row.low,
                "high": row.high,
                "scores": row.scores,
                "tied_with_best": row.gap.is_tie,
                "settings": row.model.winner.settings if row.model.winner else {},
                "notes": row.notes,
            }
            for row in self.ranking
        }
        return {
            "metric": self.results.metric,
            "split": self.results.split,
            "rows": len(self.results.rows),
            "basis": self.score_description,
            "verdict": self.verdict,
            "models": models,
            "failed": {model.name: model.trials[0].error for model in self.failed_models},
        }


def build_leaderboards(sources: Iterable[ResultSource]) -> list[Leaderboard]:
    """Return a leaderboard for each set of evaluated rows. Its first source determines its title and metric."""
    leaderboards: dict[str, Leaderboard] = {}
    for directory_name, title, results, saved_model in sources:
        spec = results.spec
        # Only runs that used an extended metric have stored the outcome keys that it needs.
        extended_metric = results.metric in build_task(spec).extended_outcome_metrics and (results.metric, spec.labels)
        key = compute_digest(spec.task, spec.answer_rules, results.split, extended_metric, results.rows_digest)
        if key not in leaderboards:
            title = _deduplicate_name(
                title, directory_name, [leaderboard.title for leaderboard in leaderboards.values()]
            )
            leaderboards[key] = Leaderboard(title, results.model_copy(update={"entries": []}))
        if (merged_results := leaderboards[key].results).is_redacted:
            merged_results.rows, merged_results.cache_key = results.rows, results.cache_key
        for model in results.entries:
            merged_name = _merge_model(merged_results.entries, model, directory_name)
            if saved_model and saved_model.name == model.name:
                leaderboards[key].saved_models.append(saved_model._replace(name=merged_name))
    return list(leaderboards.values())


def _merge_model(models: list[ModelResult], new_model: ModelResult, directory_name: str) -> str:
    """Add `new_model` to `models`, and return its name there.

    Runs that differ only in their seed are merged, and a copy of an existing run is skipped.
    """
    for model in (model for model in models if model.setup == new_model.setup):
        has_same_outcomes = [run.outcomes for run in model.runs] == [run.outcomes for run in new_model.runs]
        if has_same_outcomes and model.trials == new_model.trials:
            return model.name
        if model.runs and {run.seed for run in new_model.runs}.isdisjoint(run.seed for run in model.runs):
            model.runs, model.trials = model.runs + new_model.runs, model.trials + new_model.trials
            return model.name
    name = _deduplicate_name(new_model.name, directory_name, [model.name for model in models])
    models.append(new_model.model_copy(update={"name": name}))
    return name


def _deduplicate_name(name: str, suffix: str, existing_names: Collection[str]) -> str:
    while name in existing_names:
        name = f"{name} ({suffix})"
    return name
