"""One base model in a sweep: its grid, its trial results and its best run."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean

from clozekit.errors import ClozekitError
from clozekit.evaluation.result_store import ModelResult, Trial, shorten_paths
from clozekit.inference.inference_spec import outputs_embeddings
from clozekit.inference.model_directory import get_length_limit
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.pipelines.finetuning_data import FinetuneData
from clozekit.pipelines.sweep.grid import GridPoint, build_grid, parse_axes
from clozekit.pipelines.sweep.trial_runner import TrialJob, TrialResult, TrialRunner, build_failed_trial
from clozekit.reporting.path_redaction import redact_paths
from clozekit.schemas.manifest import read_manifest
from clozekit.schemas.options import SweepOptions
from clozekit.storage.fingerprint import compute_digest, compute_file_digests
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.model_files import list_dense_weight_files, list_model_files
from clozekit.tasks.registry import build_task
from clozekit.training.defaults import compute_finetuning_lr

log = logging.getLogger(__name__)

FinishedJob = tuple[TrialJob, TrialResult]

_PATH_AXES = ("dictionary", "entities")


@dataclass
class SweepCandidate:
    name: str  # without the user's directories
    model: str  # as passed to --model
    path: Path | None = None
    file_digests: list[str] = field(default_factory=list)
    points: list[GridPoint] = field(default_factory=list)
    max_values: dict[str, int] = field(default_factory=dict)  # by option
    first_point: GridPoint | None = None  # that of `finetune`; halving never stops the first trial
    load_failure: Trial | None = None
    finished_jobs: list[FinishedJob] = field(default_factory=list)  # sorted by directory, which is the grid order

    @classmethod
    def from_model(cls, model: str, name: str, options: SweepOptions, data: FinetuneData) -> "SweepCandidate":
        try:
            path = resolve_model_path(model)
            config, dense_paths = ModelConfig.from_directory(path), list_dense_weight_files(path)
            uses_dense_modules = outputs_embeddings(data.spec)
            file_digests = compute_file_digests(list_model_files(path) + (dense_paths if uses_dense_modules else []))
            default_lr = compute_finetuning_lr(build_task(data.spec).defaults, config.build_encoder_config())
            length_limit = get_length_limit(read_manifest(path), config)
        except ClozekitError as error:
            return cls(name, model, load_failure=build_failed_trial(error, options.seed, {}))
        if any((length or 0) > length_limit for length in parse_axes(options).get("max_length", [options.max_length])):
            log.info(f"{name} accepts at most {length_limit:,} tokens, so --max-length is clamped to that value.")
        max_values = {"max_length": length_limit, "limit": len(data.splits["train"])}
        candidate = cls(name, model, path, file_digests, max_values=max_values)
        candidate._set_grid(options, default_lr)
        return candidate

    def _set_grid(self, options: SweepOptions, default_lr: float) -> None:
        self.points = build_grid(options, default_lr, self.max_values)
        default_points = (point for point in self.points if point.get("lr") == default_lr)
        self.first_point = None if options.vary or options.grid == "full" else next(default_points, None)

    def center_grid(self, options: SweepOptions, trial_runner: TrialRunner, trials_directory: Path) -> None:
        """Rebuild the grid around the default learning rate of a trial, which is higher in a short run."""
        job = next(self.iter_search_jobs(options.seed, trials_directory))
        with suppress(Exception):  # this model's trials report it, and the other models continue
            settings = trial_runner.resolve_settings(job._replace(point=job.point | {"lr": None}))
            self._set_grid(options, settings["lr"])

    @cached_property
    def directory_name(self) -> str:
        return compute_digest(self.name, self.file_digests)[:12]

    def iter_search_jobs(self, seed: int, trials_directory: Path) -> Iterator[TrialJob]:
        for index, point in sorted(enumerate(self.points, 1), key=lambda item: item[1] != self.first_point):
            directory = trials_directory / self.directory_name / f"{index:05}"
            yield TrialJob(self.model, point, seed, directory, self._search_trials)

    def iter_repeat_jobs(self, seeds: range, trials_directory: Path) -> Iterator[TrialJob]:
        if not (best_trial := self.best_trial):
            return
        # The directory name identifies the point, because retrying a failed trial on resume can change the best trial.
        suffix = compute_digest(best_trial.point)[:6]
        for index, seed in enumerate(seeds, len(self.points) + 1):
            directory = trials_directory / self.directory_name / f"{index:05}-{suffix}"
            best_value = max(result.trial.value for _, result in self._best_point_jobs)
            yield TrialJob(
                self.model, best_trial.point, seed, directory, is_repeat=True, min_objective_to_save=best_value
            )

    def add_result(self, job: TrialJob, result: TrialResult) -> None:
        self.finished_jobs.append((job, result))
        self.finished_jobs.sort(key=lambda finished: finished[0].directory)

    @property
    def _search_trials(self) -> tuple[Trial, ...]:
        return tuple(result.trial for job, result in self.finished_jobs if not job.is_repeat)

    @property
    def best_trial(self) -> Trial | None:
        """The completed search trial with the highest objective. Ties resolve to the first in grid order."""
        completed = (trial for trial in self._search_trials if trial.status == "done")
        return max(completed, key=lambda trial: trial.value, default=None)

    @property
    def _best_point_jobs(self) -> list[FinishedJob]:
        """The best trial and its completed repeats."""
        best_trial = self.best_trial
        return [
            (job, result)
            for job, result in self.finished_jobs
            if result.run and (result.trial is best_trial or job.is_repeat)
        ]

    @property
    def mean_dev_objective(self) -> float:
        return fmean(result.trial.value for _, result in self._best_point_jobs)

    @property
    def best_job(self) -> TrialJob | None:
        """The job with the highest objective among all seeds of the best point."""
        return max(self._best_point_jobs, key=lambda finished: finished[1].trial.value, default=(None,))[0]

    def delete_unused_models(self) -> None:
        best_job = self.best_job
        for job, _ in self.finished_jobs:
            if job is not best_job:
                shutil.rmtree(job.model_directory, ignore_errors=True)

    def build_model_result(self, setup_fingerprint: str) -> ModelResult:
        best_trial, best_results = self.best_trial, [result for _, result in self._best_point_jobs]
        trials = [self.load_failure] if self.load_failure else [result.trial for _, result in self.finished_jobs]
        return ModelResult(
            name=self.name,
            setup=compute_digest(setup_fingerprint, self.file_digests or self.name),
            winner=best_trial and self._redact_trial(best_trial),
            trials=list(map(self._redact_trial, trials)),
            runs=[result.run for result in best_results if result.run],
            findings=list(best_results[0].findings) if best_results else [],
        )

    def format_trial_name(self, job: TrialJob) -> str:
        """Return the name of the trial's directory in the output of `--keep-weights`."""
        point = self._redact_point(job.point)
        settings = [f"{name}={'default' if value is None else value}" for name, value in point.items()]
        name = re.sub(r"[^\w.=+-]+", "-", "_".join([self.name, *settings, f"seed={job.seed}"]))
        return f"{name[:70]}_{compute_digest(job.directory.parts[-2:])[:6]}"

    @cached_property
    def _short_paths(self) -> dict[str, str]:
        paths = sorted({point[axis] for point in self.points for axis in _PATH_AXES if point.get(axis)})
        return dict(zip(paths, shorten_paths(paths), strict=True))

    def _redact_point(self, point: GridPoint) -> GridPoint:
        """Remove the user's directories, since the report, the manifest and the trial names may be shared."""
        return point | {axis: self._short_paths[point[axis]] for axis in _PATH_AXES if point.get(axis)}

    def _redact_trial(self, trial: Trial) -> Trial:
        error = redact_paths(trial.error, self._short_paths | {str(self.path or self.model): self.name})
        return trial.model_copy(update={"error": error, "point": self._redact_point(trial.point)})
