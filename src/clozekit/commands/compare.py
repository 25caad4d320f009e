"""`clozekit compare`"""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from clozekit.errors import ClozekitError
from clozekit.evaluation.leaderboard import ResultSource, SavedModel, build_leaderboards
from clozekit.evaluation.pretraining_runs import PretrainingRun
from clozekit.evaluation.result_store import EvaluationResults, read_results, shorten_paths
from clozekit.reporting.html_report import render_html
from clozekit.reporting.text_reports import CSV_SIGNATURE, MARKDOWN_SIGNATURE, render_csv, render_markdown
from clozekit.schemas.manifest import MANIFEST_FILE, read_manifest, validate_run_finished
from clozekit.schemas.options import CompareOptions
from clozekit.storage.atomic_write import write_atomically
from clozekit.storage.output_file import has_foreign_content
from clozekit.tasks.registry import build_task
from clozekit.text.file_discovery import expand_paths

log = logging.getLogger(__name__)

# By suffix: the renderer, and the prefix that identifies a file as a clozekit report.
_HTML_FORMAT = render_html, '<!doctype html><meta name="generator" content="clozekit report">'
_REPORT_FORMATS = {
    ".html": _HTML_FORMAT,
    ".htm": _HTML_FORMAT,
    ".md": (render_markdown, MARKDOWN_SIGNATURE),
    ".csv": (render_csv, CSV_SIGNATURE),
}
_DIRECTORY_HINT = "Pass the --out directories of sweep, finetune or pretrain."
_NO_HOLDOUT_HINT = (
    "It was trained with --dev-fraction 0 and without --test. Omit it, or train it again with --test or --folds."
)


def compare(options: CompareOptions) -> dict[str, Any]:
    validate_report_path(options.out)
    paths = [path for path in expand_paths(options.folders) if not _should_skip_path(path, options)]
    directories = list({path.resolve(): path for path in paths}.values())
    if not directories:
        raise ClozekitError(f"No run directory was found. {_DIRECTORY_HINT}")
    # A run's directory may be shared, so a report inside it contains neither the user's rows nor their directories.
    is_in_run_directory = any(options.out.resolve().is_relative_to(path.resolve()) for path in directories)
    sources, pretraining_runs = [], []
    for directory, name in zip(directories, shorten_paths(list(map(str, directories))), strict=True):
        validate_run_finished(directory)
        manifest = read_manifest(directory)
        if not manifest or not (manifest.kind == "sweep" or manifest.result.keys() & {"dev", "test", "folds"}):
            hint = _NO_HOLDOUT_HINT if manifest and "best_step" in manifest.result else _DIRECTORY_HINT
            raise ClozekitError(f"{directory} contains no scores. {hint}")
        if manifest.task and build_task(manifest).is_pretraining:
            pretraining_runs.append(PretrainingRun.from_directory(name, directory, manifest))
        elif manifest.kind == "sweep":
            results, displayed_path = read_results(directory), Path(name) if is_in_run_directory else directory
            saved_model = SavedModel.from_results(results, manifest.result["best_on_dev"], displayed_path)
            sources.append(ResultSource(name, name, results, saved_model))
        else:
            results = read_results(directory)
            sources.append(ResultSource(name, _format_title(results), results))
    leaderboards = build_leaderboards(sources)
    render_report, _ = _REPORT_FORMATS[options.out.suffix.lower()]
    if is_in_run_directory and render_report is render_html:
        log.warning("--out %s is in a run's directory, so it quotes no rows. Choose a path outside it.", options.out)
        render_report = partial(render_html, include_examples=False)
    report = render_report(leaderboards, pretraining_runs)
    with write_atomically(options.out) as file:
        file.write(report)
    summaries = {leaderboard.title: leaderboard.build_summary() for leaderboard in leaderboards}
    return {"out": str(options.out), "tasks": summaries}


def validate_report_path(path: Path) -> None:
    """Raise ClozekitError if `path` has no report suffix, or if it would overwrite a file that is not a report."""
    if path.suffix.lower() not in _REPORT_FORMATS or path.is_dir():
        raise ClozekitError(f"--out {path} is not a report path. Name a file that ends in .html, .md or .csv.")
    if has_foreign_content(path, _REPORT_FORMATS[path.suffix.lower()][1]):
        raise ClozekitError(f"--out {path} exists, and is not a clozekit report. Choose another name.")


def _should_skip_path(path: Path, options: CompareOptions) -> bool:
    """Return whether `path` is a file, tokenizer or corpus that a pattern such as `runs/*` matched."""
    manifest = read_manifest(path) if (path / MANIFEST_FILE).is_file() else None
    is_only_argument = options.folders == [str(path)]
    return not is_only_argument and (path.is_file() or bool(manifest and manifest.kind in ("tokenizer", "corpus")))


def _format_title(results: EvaluationResults) -> str:
    path = Path(results.rows[0].location.partition(", ")[0])
    return f"{results.spec.task} on {Path(*path.parts[-2:])}" if path.suffix else str(results.spec.task)
