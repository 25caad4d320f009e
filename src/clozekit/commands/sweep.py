"""`clozekit sweep`"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from clozekit.errors import ClozekitError, translate_write_errors
from clozekit.evaluation.leaderboard import Leaderboard, SavedModel
from clozekit.evaluation.result_store import EvaluationResults, shorten_paths, write_results
from clozekit.inference.linker_loading import compute_linker_digest
from clozekit.modeling.device import DeviceContext
from clozekit.parallel import get_world_size
from clozekit.pipelines.cross_validation import copy_fold_curves
from clozekit.pipelines.finetuning_data import FinetuneData, read_finetune_data
from clozekit.pipelines.sweep.baselines import evaluate_baselines, evaluate_linear_probe, evaluate_untrained_model
from clozekit.pipelines.sweep.candidate import SweepCandidate
from clozekit.pipelines.sweep.grid import build_trial_options, parse_axes
from clozekit.pipelines.sweep.resuming import pin_sweep_settings, resolve_search
from clozekit.pipelines.sweep.scheduler import TrialScheduler
from clozekit.pipelines.sweep.trial_runner import TrialJob, TrialResult, read_trial_result
from clozekit.reporting.html_report import render_html
from clozekit.reporting.run_warnings import log_findings
from clozekit.reporting.tracking.dispatcher import open_dispatcher
from clozekit.reporting.tracking.reporter import RunReporter
from clozekit.reporting.trial_progress import open_trial_progress
from clozekit.schemas.events import EventHandler
from clozekit.schemas.manifest import BEST_DIRECTORY, MANIFEST_FILE, REPORT_FILE, TRIALS_DIRECTORY, Manifest
from clozekit.schemas.options import SweepOptions
from clozekit.storage.fingerprint import compute_fingerprint
from clozekit.storage.output_directory import TENSORBOARD_DIRECTORY, TENSORBOARD_FILE, execute_run
from clozekit.tasks.diagnostics import Finding
from clozekit.tasks.registry import build_task, validate_task_options

log = logging.getLogger(__name__)


def sweep(options: SweepOptions, on_event: EventHandler | None = None) -> dict[str, Any]:
    if get_world_size() > 1:
        raise ClozekitError("sweep starts its own worker process for each GPU. Run it without torchrun.")
    validate_task_options(options.task, options)
    axes, device_context = parse_axes(options), DeviceContext.from_options(options)
    data = read_finetune_data(build_trial_options(options, {}, model=options.model[0]))
    if not ("dev" in data.splits or data.folds):
        raise ClozekitError(
            "sweep selects hyperparameters on dev rows, and --dev-fraction 0 leaves none. Pass --folds or --dev, "
            "or omit it."
        )
    metric = options.metric or ("macro_f1" if options.class_weights or "class_weights" in axes else None)
    data = data._replace(
        spec=build_task(data.spec).with_metric(metric, data.splits.get("dev", data.splits["train"])).spec
    )
    linker_names = filter(None, axes.get("entities", [options.entities]))
    linker_digests = [compute_linker_digest(name, options.encoding) for name in linker_names]
    models = list(dict.fromkeys(options.model))
    candidates = [
        SweepCandidate.from_model(model, name, options, data)
        for model, name in zip(models, shorten_paths(models), strict=True)
    ]
    for candidate in candidates:
        if candidate.load_failure and len(candidates) > 1:
            log.warning("Skipping %s: %s", candidate.name, candidate.load_failure.error)
    # This fingerprint excludes the models, so a sweep can resume with models added or repaired.
    setup_fingerprint = compute_fingerprint(options, data.serialize_splits(), linker_digests)

    def run_sweep(staging_directory: Path, scratch_directory: Path) -> Manifest:
        reporter = RunReporter(send_message, options, options.out.resolve().name, is_parent=True)
        reporter.start_run(scratch_directory, can_resume=True, settings={})
        if valid_candidates := [candidate for candidate in candidates if candidate.points]:
            trials_directory = scratch_directory / TRIALS_DIRECTORY
            search_options = resolve_search(options, trials_directory)
            with closing(TrialScheduler(search_options, data, send_message)) as scheduler:
                pin_sweep_settings(options, scheduler.trial_runners[0], valid_candidates, trials_directory)
                _run_trials(options, data, valid_candidates, trials_directory, device_context, scheduler)
        manifest = _write_output(options, data, candidates, setup_fingerprint, staging_directory)
        summary = manifest.result
        scores = {f"{name}/{summary['metric']}": model["mean"] for name, model in summary["models"].items()}
        reporter.finish_run({summary["split"]: scores}, staging_directory)
        return manifest

    model_digests = [(candidate.name, candidate.file_digests) for candidate in candidates]
    fingerprint = compute_fingerprint(options, setup_fingerprint, model_digests)
    inputs = [candidate.path for candidate in candidates if candidate.path]
    try:
        with open_dispatcher(options, options.out, on_event) as send_message:
            result = execute_run(options, fingerprint, run_sweep, inputs, setup_fingerprint)
    except KeyboardInterrupt:
        finished_count = sum(len(candidate.finished_jobs) for candidate in candidates)
        log.warning(f"Stopped. Finished trials: {finished_count:,}. Run the same command to resume.")
        raise
    return result | {"best": str(options.out / BEST_DIRECTORY), "report": str(options.out / REPORT_FILE)}


def _run_trials(
    options: SweepOptions,
    data: FinetuneData,
    candidates: list[SweepCandidate],
    trials_directory: Path,
    device_context: DeviceContext,
    scheduler: TrialScheduler,
) -> None:
    repeat_seeds = range(options.seed + 1, options.seed + options.seeds)
    candidates_by_model = {candidate.model: candidate for candidate in candidates}
    trial_count = sum(len(candidate.points) + len(repeat_seeds) for candidate in candidates)
    reported_findings: list[Finding] = []

    def record_result(job: TrialJob, result: TrialResult, is_new: bool) -> None:
        candidate = candidates_by_model[job.model]
        candidate.add_result(job, result)
        new_findings = [finding for finding in result.findings if finding not in reported_findings]
        log_findings(new_findings, f"{candidate.name}: ")
        reported_findings.extend(new_findings)
        progress.log_trial(candidate.name, result.trial, job.is_repeat, is_new)
        if is_new and not options.keep_weights:
            candidate.delete_unused_models()

    def skip_finished_jobs(jobs: Iterator[TrialJob]) -> Iterator[TrialJob]:
        for job in jobs:
            if result := read_trial_result(job):
                record_result(job, result, is_new=False)
            else:
                yield job._replace(name=candidates_by_model[job.model].format_trial_name(job))

    with open_trial_progress(trial_count) as progress:
        row_summary = ", ".join(f"{len(records):,} {name}" for name, records in data.splits.items())
        fold_summary = f"; {len(data.folds)} folds per trial" if data.folds else ""
        worker_summary = f"{scheduler.worker_count} workers, each on {device_context.device.type}"
        log.info(
            f"Sweeping on {worker_summary if scheduler.worker_count > 1 else device_context}; {row_summary} rows"
            f"{fold_summary}. Trials: {trial_count:,}, including repeats with other seeds."
        )
        search_jobs = (
            job for candidate in candidates for job in candidate.iter_search_jobs(options.seed, trials_directory)
        )
        repeat_jobs = (
            job for candidate in candidates for job in candidate.iter_repeat_jobs(repeat_seeds, trials_directory)
        )
        for jobs in (search_jobs, repeat_jobs):
            for job, result in scheduler.run_jobs(skip_finished_jobs(jobs), progress.update_running_trial):
                record_result(job, result, is_new=True)


def _write_output(
    options: SweepOptions,
    data: FinetuneData,
    candidates: list[SweepCandidate],
    setup_fingerprint: str,
    staging_directory: Path,
) -> Manifest:
    model_results = [candidate.build_model_result(setup_fingerprint) for candidate in candidates]
    jobs = [(candidate, job) for candidate in candidates for job, _ in candidate.finished_jobs]
    if not any(result.runs for result in model_results):
        # Delete the failed trials, so that a run with other options does not require --overwrite.
        for _, job in jobs:
            shutil.rmtree(job.directory, ignore_errors=True)
        causes = "".join(f"\n  {result.name}: {result.trials[0].error}" for result in model_results)
        raise ClozekitError(f"No model could be trained.{causes}")
    split = data.reported_split
    assert split
    trained_candidates = [candidate for candidate in candidates if candidate.best_job]
    if options.baselines:
        model_results += evaluate_baselines(data)
        for evaluate_model in (evaluate_linear_probe, evaluate_untrained_model):
            model_results += filter(None, (evaluate_model(options, data, model) for model in trained_candidates))
    results = EvaluationResults(spec=data.spec, split=split, rows=data.reported_rows, entries=model_results)
    write_results(results, staging_directory)
    best_candidate = max(trained_candidates, key=lambda candidate: candidate.mean_dev_objective)
    title = options.out.resolve().name
    leaderboard = Leaderboard(title, results, [SavedModel.from_results(results, best_candidate.name, Path(title))])
    report = render_html([leaderboard], include_examples=False)
    (staging_directory / REPORT_FILE).write_text(report, encoding="utf-8", errors="backslashreplace")

    assert best_candidate.best_job
    # Models are copied, not moved: if the sweep is interrupted before it is published, the resumed run needs them.
    with translate_write_errors(options.out):
        shutil.copytree(best_candidate.best_job.model_directory, staging_directory / BEST_DIRECTORY)
        for candidate, job in jobs:
            if options.keep_weights and (job.model_directory / MANIFEST_FILE).is_file():
                destination = staging_directory / TRIALS_DIRECTORY / candidate.format_trial_name(job)
                shutil.copytree(job.model_directory, destination)
            if (event_file := job.directory / TENSORBOARD_FILE).is_file():
                destination = staging_directory / TENSORBOARD_DIRECTORY / candidate.format_trial_name(job)
                destination.mkdir(parents=True)
                shutil.copy(event_file, destination)
                copy_fold_curves(job.directory, destination)
    summary = {"trials": len(jobs), "best_on_dev": best_candidate.name, **leaderboard.build_summary()}
    return Manifest(kind="sweep", result=summary)
