"""`clozekit run`: runs the steps of a recipe that are not up to date."""

import json
import logging
from pathlib import Path
from typing import Any

from clozekit.commands import runner
from clozekit.commands.recipe_plan import PlannedStep, plan_steps, prefix_step_errors
from clozekit.errors import ClozekitError
from clozekit.reporting.tracking.requirements import validate_trackers
from clozekit.schemas.events import EventHandler
from clozekit.schemas.manifest import MANIFEST_FILE, validate_format_version
from clozekit.schemas.options import RunOptions
from clozekit.schemas.parsing import parse_options, read_settings
from clozekit.schemas.recipes import resolve_recipe_path
from clozekit.storage.atomic_write import write_atomically
from clozekit.storage.fingerprint import compute_digest, compute_file_digests
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.output_directory import RunConflictError
from clozekit.text.file_discovery import expand_paths

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_CACHE_DIRECTORY = ".steps"  # the results of steps that write no manifest


def run(options: RunOptions, on_event: EventHandler | None = None) -> dict[str, Any]:
    output_directory = options.out or Path("runs", f"{options.recipe.stem}-{options.profile}")
    steps = [_add_tracking(step, options, on_event) for step in plan_steps(options, output_directory)]
    if options.dry_run:
        command_names = {f"step {step.name}": step.command.name for step in steps}
        return {"recipe": str(resolve_recipe_path(options.recipe)), "out": str(output_directory), **command_names}
    for step in steps:
        if step.command is not runner.sweep:  # a sweep continues without a model that fails to load
            with prefix_step_errors(options, step.name):
                for name in step.hub_names:
                    resolve_model_path(name, with_weights=False)
    results = {}
    for index, step in enumerate(steps, 1):
        log.info("\n[%d/%d] %s: %s", index, len(steps), step.name, step.command.name)
        with prefix_step_errors(options, step.name):
            results[step.name] = _run_step(step, options, output_directory)
    return {"out": str(output_directory), "steps": results}


def _add_tracking(step: PlannedStep, options: RunOptions, on_event: EventHandler | None) -> PlannedStep:
    """Pass the recipe's `report_to` and `on_event` to a step that trains, and validate its trackers."""
    if not step.command.emits_events:
        return step
    step_options: Any = parse_options(step.command.options_type, step.settings)
    settings = step.settings | (
        {} if "report_to" in step_options.model_fields_set else {"report_to": options.report_to}
    )
    validate_trackers([*step_options.tracker_names, *options.report_to])
    if on_event is not None:
        settings["on_event"] = lambda event: on_event(event | {"recipe_step": step.name})
    return step._replace(settings=settings)


def _run_step(step: PlannedStep, options: RunOptions, output_directory: Path) -> Any:
    settings: dict[str, Any] = ({"quiet": True} if options.quiet else {}) | step.settings
    if step.command is runner.compare:
        return step.command(**settings)
    if step.writes_directory:
        try:
            return step.command(**settings)
        except RunConflictError:
            if not options.overwrite:
                raise
            return step.command(**settings | {"overwrite": True})
    cache_path = output_directory / _CACHE_DIRECTORY / f"{step.name}.json"
    key = compute_digest(step.command.name, repr(step.settings), list(map(_compute_input_digests, step.inputs)))
    # A power failure can leave the file empty.
    cached = read_settings(cache_path) if cache_path.is_file() and cache_path.stat().st_size else {}
    validate_format_version(cache_path, cached, FORMAT_VERSION)
    if cached.get("key") == key and Path(settings.get("out", cache_path)).exists():
        log.info("This step is up to date; nothing to do.")
        return cached["result"]
    result = step.command(**settings | ({"overwrite": True} if options.overwrite and "out" in settings else {}))
    with write_atomically(cache_path) as file:
        json.dump({"format_version": FORMAT_VERSION, "key": key, "result": result}, file, ensure_ascii=False)
    return result


def _compute_input_digests(name: str) -> list[str]:
    if (manifest_path := Path(name).expanduser() / MANIFEST_FILE).is_file():
        return compute_file_digests([manifest_path])
    try:
        paths = list(expand_paths([name]))
    except ClozekitError:  # a Hub name
        return [name]
    return compute_file_digests(file for path in paths for file in sorted([path, *path.rglob("*")]) if file.is_file())
