"""Prevents a resumed sweep from mixing trials that ran under different defaults."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from clozekit.pipelines.resume_validation import (
    Settings,
    has_format_1_progress,
    read_resume_settings,
    should_restart,
    write_resume_settings,
)
from clozekit.pipelines.sweep.candidate import SweepCandidate
from clozekit.pipelines.sweep.trial_runner import TrialRunner, read_trial_result
from clozekit.schemas.options import SweepOptions
from clozekit.storage.output_directory import has_training_progress


def resolve_search(options: SweepOptions, trials_directory: Path) -> SweepOptions:
    """Return `options` with a search strategy. Trials that started in format 1 resume with the grid search."""
    has_earlier_trials = any(map(has_format_1_progress, trials_directory.glob("*/*/")))
    needs_every_trial = options.vary or options.keep_weights or has_earlier_trials
    return options.model_copy(update={"search": options.search or ("grid" if needs_every_trial else "halving")})


def pin_sweep_settings(
    options: SweepOptions, trial_runner: TrialRunner, candidates: Sequence[SweepCandidate], trials_directory: Path
) -> None:
    """Store each candidate's grid, after validating it and the existing trials against the current defaults.

    If a default has changed, raises an error or, with `options.overwrite`, deletes all trials.
    """
    if options.epochs or options.steps:
        for candidate in candidates:
            candidate.center_grid(options, trial_runner, trials_directory)

    def iter_stored_and_resolved(candidate: SweepCandidate) -> Iterator[tuple[Settings, Settings]]:
        # A repeat has the settings of a search trial, so only the search trials are compared.
        for job in candidate.iter_search_jobs(options.seed, trials_directory):
            result = read_trial_result(job)
            if result or has_training_progress(job.directory):
                yield read_resume_settings(job.directory.parent), {"grid": candidate.points}
                # A trial from an earlier clozekit version has no settings file, but its result has the main settings.
                result_settings = result.trial.used | {"grid point": result.trial.point} if result else {}
                yield read_resume_settings(job.directory) or result_settings, trial_runner.resolve_settings(job)

    if any(should_restart(options, *pair) for candidate in candidates for pair in iter_stored_and_resolved(candidate)):
        shutil.rmtree(trials_directory)
    for candidate in candidates:
        write_resume_settings(trials_directory / candidate.directory_name, {"grid": candidate.points})
