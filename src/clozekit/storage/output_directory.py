"""The `--out` directory: a run locks it, writes to a staging directory, and then publishes the complete result."""

import errno
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from clozekit.errors import ClozekitError, build_disk_error, format_flag
from clozekit.schemas.manifest import (
    BEST_DIRECTORY,
    LINKER_DIRECTORY,
    MANIFEST_FILE,
    RESULTS_FILE,
    TRIALS_DIRECTORY,
    WORK_DIRECTORY,
    Manifest,
    read_manifest,
    validate_format_version,
)
from clozekit.schemas.option_groups import OutputOptions
from clozekit.schemas.parsing import read_settings
from clozekit.storage.atomic_write import write_atomically
from clozekit.storage.fingerprint import get_run_settings

log = logging.getLogger(__name__)

CHECKPOINTS_DIRECTORY = "checkpoints"
TRIAL_RESULT_FILE = "outcome.json"  # exists only for a finished trial
FOLDS_DIRECTORY, FOLD_PREDICTIONS_FILE = "folds", "predictions.npz"  # the file exists only for a finished fold
TENSORBOARD_DIRECTORY = "curves"  # has one TensorBoard run per trial or fold
EVENTS_FILE, TENSORBOARD_FILE = "events.jsonl", "curves.tfevents"
CURVES_FILE, CURVES_TEMPORARY_FILE = "curves.png", ".curves.part"
# These files are written directly to --out during a run.
_LOG_FILES = frozenset({EVENTS_FILE, TENSORBOARD_FILE, CURVES_FILE, CURVES_TEMPORARY_FILE})
_LOCK_FILE = "lock"
_STAGING_DIRECTORY, _SCRATCH_DIRECTORY, _REPLACED_DIRECTORY = "stage", "scratch", "replaced"  # in WORK_DIRECTORY
_RUN_FILE = "run.json"  # identifies the run that owns the scratch directory
_SCRATCH_FORMAT_VERSION = 1  # covers the entire scratch directory, including sweep trials
_GITIGNORE_PATH = RESULTS_FILE.with_name(".gitignore")
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class RunConflictError(ClozekitError):
    """`--out` contains a different run, which only `--overwrite` may replace."""


def write_manifest(manifest: Manifest, directory: Path) -> None:
    with write_atomically(directory / MANIFEST_FILE) as file:
        file.write(manifest.model_dump_json(indent=2) + "\n")


def list_checkpoints(scratch_directory: Path) -> list[Path]:
    """Return the checkpoint directories, oldest first."""
    return sorted((scratch_directory / CHECKPOINTS_DIRECTORY).glob("step-*"))


def has_training_progress(scratch_directory: Path) -> bool:
    """Return whether a run or a trial has a checkpoint, or a fold that is finished or has a checkpoint."""
    directories = [scratch_directory, *(scratch_directory / FOLDS_DIRECTORY).glob("*")]
    return any(list_checkpoints(directory) or (directory / FOLD_PREDICTIONS_FILE).exists() for directory in directories)


def sync_files(directory: Path) -> None:
    """Flush all files to disk, so that a power failure cannot truncate them after their predecessors are deleted."""
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


@contextmanager
def create_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield an empty directory, which becomes `directory` if the block succeeds."""
    temporary_directory = directory.with_suffix(".partial")
    shutil.rmtree(temporary_directory, ignore_errors=True)
    temporary_directory.mkdir(parents=True)
    yield temporary_directory
    sync_files(temporary_directory)
    temporary_directory.rename(directory)


def execute_run(
    options: OutputOptions,
    fingerprint: str,
    build: Callable[[Path, Path], Manifest],
    inputs: Iterable[Path] = (),
    resume_fingerprint: str = "",
) -> dict[str, Any]:
    """Call `build(staging_directory, scratch_directory)`, move the staged files to `--out`, and return the result.

    The previous contents of `--out` remain until the new ones are complete. The scratch directory is preserved if
    `build` is killed, or is interrupted after a checkpoint or a trial. It is reused by the next run with the same
    `resume_fingerprint`, which defaults to `fingerprint`.
    """
    output_directory = options.out
    _validate_output_directory(output_directory, inputs)
    with _open_work_directory(output_directory) as work_directory:
        if was_interrupted := _has_staged_result(work_directory):
            _publish_result(work_directory, output_directory)
        previous = read_manifest(output_directory)
        if previous and was_interrupted and previous.run == fingerprint:
            return {"out": str(output_directory), **previous.result}
        if previous and not options.overwrite:
            if previous.run != fingerprint:
                raise RunConflictError(
                    f"{output_directory} contains another run, with different data or options. Choose a new --out, "
                    "or pass --overwrite."
                )
            if all((output_directory / name).exists() for name in previous.files):
                log.info("%s already contains this run; nothing to do.", output_directory)
                return {"out": str(output_directory), **previous.result}
        with (output_directory / _GITIGNORE_PATH).open("a") as file:  # its directory contains checkpoints
            if not file.tell():  # a kill or a full disk can leave the file empty
                file.write("*\n")
        staging_directory, scratch_directory = work_directory / _STAGING_DIRECTORY, work_directory / _SCRATCH_DIRECTORY
        _prepare_scratch_directory(scratch_directory, options, resume_fingerprint or fingerprint)
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        manifest = build(staging_directory, scratch_directory)
        manifest.run, manifest.files = fingerprint, sorted(_list_names(staging_directory) - {RESULTS_FILE.name})
        sync_files(staging_directory)
        write_manifest(manifest, staging_directory)
        _publish_result(work_directory, output_directory)
    return {"out": str(output_directory), **manifest.result}


def _validate_output_directory(directory: Path, inputs: Iterable[Path]) -> None:
    managed_names = (WORK_DIRECTORY, BEST_DIRECTORY, TRIALS_DIRECTORY, LINKER_DIRECTORY)
    managed_paths = [(directory / name).resolve() for name in managed_names]
    for path in map(Path.resolve, inputs):
        if path == directory.resolve() or any(map(path.is_relative_to, managed_paths)):
            raise ClozekitError(f"--out {directory} contains an input of this run. Pass another directory.")
    if directory.exists() and not directory.is_dir():
        raise ClozekitError(f"--out {directory} is a file. Pass a new or empty directory.")
    is_managed = (directory / MANIFEST_FILE).exists() or (directory / WORK_DIRECTORY).exists()
    # Empty subdirectories are allowed, because a killed run can leave the parents of the work directory.
    if not is_managed and any(path.is_symlink() or not path.is_dir() for path in directory.rglob("*")):
        raise ClozekitError(
            f"--out {directory} contains files that clozekit did not create. Pass a new or empty directory."
        )


def _prepare_scratch_directory(directory: Path, options: OutputOptions, fingerprint: str) -> None:
    """Reuse or reset `directory`. Deleting another run's progress, possibly days of training, requires --overwrite."""
    run_path, settings = directory / _RUN_FILE, get_run_settings(options)
    previous_run = read_settings(run_path) if run_path.is_file() else {}
    validate_format_version(run_path, previous_run, _SCRATCH_FORMAT_VERSION)
    if previous_run.get("run") == fingerprint:
        return
    if _is_resumable(directory) and not options.overwrite:
        previous_settings = previous_run.get("settings", settings)
        names = sorted({*previous_settings, *settings})
        changed_flags = [format_flag(name) for name in names if previous_settings.get(name) != settings.get(name)]
        raise RunConflictError(
            f"{options.out} contains an unfinished run with different {', '.join(changed_flags) or 'data'}. "
            "Use the same data and options to resume it, choose a new --out, or pass --overwrite."
        )
    run_path.unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)
    with write_atomically(run_path) as file:
        json.dump({"format_version": _SCRATCH_FORMAT_VERSION, "run": fingerprint, "settings": settings}, file)


def _is_resumable(scratch_directory: Path) -> bool:
    directories = [scratch_directory, *(scratch_directory / TRIALS_DIRECTORY).glob("*/*")]
    return any(
        has_training_progress(directory) or (directory / TRIAL_RESULT_FILE).exists() for directory in directories
    )


@contextmanager
def _open_work_directory(output_directory: Path) -> Iterator[Path]:
    """Lock `output_directory` and yield its work directory, which is deleted on exit unless the run can resume."""
    from filelock import Timeout

    work_directory = output_directory / WORK_DIRECTORY
    created_directories = list(takewhile(lambda path: not path.exists(), [output_directory, *output_directory.parents]))
    try:
        with _acquire_lock(work_directory):
            try:
                yield work_directory
            finally:
                _clean_work_directory(work_directory, output_directory, created_directories)
    except Timeout:
        raise ClozekitError(
            f"Another clozekit command is writing to {output_directory}. Wait for it, or choose a new --out."
        ) from None
    except OSError as error:
        if error.errno in _DISK_FULL_ERRNOS:
            raise build_disk_error(output_directory, error) from error
        raise


def _acquire_lock(work_directory: Path, max_retries: int = 3) -> AbstractContextManager[object]:
    from filelock import FileLock

    try:
        work_directory.mkdir(parents=True, exist_ok=True)
        return FileLock(work_directory / _LOCK_FILE).acquire(timeout=0)
    except (FileNotFoundError, FileExistsError):  # an exiting command may delete these directories concurrently
        if not max_retries:
            raise
        return _acquire_lock(work_directory, max_retries - 1)


def _clean_work_directory(work_directory: Path, output_directory: Path, created_directories: list[Path]) -> None:
    if _has_staged_result(work_directory):
        return
    shutil.rmtree(work_directory / _STAGING_DIRECTORY, ignore_errors=True)
    if _is_resumable(work_directory / _SCRATCH_DIRECTORY):
        return
    for name in (_SCRATCH_DIRECTORY, _REPLACED_DIRECTORY):
        shutil.rmtree(work_directory / name, ignore_errors=True)
    if not (output_directory / MANIFEST_FILE).exists():
        for name in _LOG_FILES:
            (output_directory / name).unlink(missing_ok=True)
        if any(path.is_file() for path in output_directory.iterdir()):
            return  # without the work directory, `_validate_output_directory` would reject the next run
    if not (output_directory / RESULTS_FILE).exists():
        (output_directory / _GITIGNORE_PATH).unlink(missing_ok=True)
    with suppress(OSError):
        (work_directory / _LOCK_FILE).unlink()
    # Another command may start once the lock file is gone, so delete only empty directories.
    for directory in [work_directory, work_directory.parent, work_directory.parent.parent, *created_directories]:
        with suppress(OSError):
            directory.rmdir()


def _has_staged_result(work_directory: Path) -> bool:
    return (work_directory / _STAGING_DIRECTORY / MANIFEST_FILE).exists()


def _publish_result(work_directory: Path, output_directory: Path) -> None:
    """Rename the staged files into `output_directory`. If interrupted at any point, a later call can complete it."""
    staging_directory, replaced_directory = work_directory / _STAGING_DIRECTORY, work_directory / _REPLACED_DIRECTORY
    previous = read_manifest(output_directory) or read_manifest(replaced_directory)
    existing_names, staged_names = (
        _list_names(path) - {MANIFEST_FILE} for path in (output_directory, staging_directory)
    )
    stale_names = (existing_names & set(previous.files)) - {WORK_DIRECTORY.parts[0]} if previous else set()
    if conflicts := (existing_names & staged_names) - (stale_names if previous else _LOG_FILES):
        raise ClozekitError(
            f"{output_directory / min(conflicts)} was not created by clozekit, and the result has a file with the same "
            "name. Move it and rerun the command; the result is kept until then."
        )
    shutil.rmtree(work_directory / _SCRATCH_DIRECTORY, ignore_errors=True)
    if previous:
        replaced_directory.mkdir(exist_ok=True)
        stale_paths = [output_directory / name for name in (MANIFEST_FILE, str(RESULTS_FILE), *stale_names)]
        for path in filter(os.path.lexists, stale_paths):
            path.replace(replaced_directory / path.name)
        (replaced_directory / MANIFEST_FILE).unlink()
    shutil.rmtree(replaced_directory, ignore_errors=True)
    manifest = read_manifest(staging_directory)
    assert manifest
    if not previous:
        for name in _LOG_FILES.difference(manifest.files):
            (output_directory / name).unlink(missing_ok=True)
    for name in [*sorted(staged_names), MANIFEST_FILE]:
        (staging_directory / name).replace(output_directory / (RESULTS_FILE if name == RESULTS_FILE.name else name))


def _list_names(directory: Path) -> set[str]:
    return {path.name for path in directory.iterdir()}
