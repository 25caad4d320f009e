"""Validates all steps of a recipe before the first one runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from clozekit.commands import runner
from clozekit.commands.compare import validate_report_path
from clozekit.commands.runner import RECIPE_COMMANDS, Command
from clozekit.errors import ClozekitError, format_values, suggest_name
from clozekit.inference.linker_loading import is_gazetteer, is_proper_nouns
from clozekit.pipelines.sweep.grid import parse_axes
from clozekit.schemas.options import RunOptions
from clozekit.schemas.parsing import parse_options
from clozekit.schemas.recipes import RecipeStep, read_recipe, substitute_variables
from clozekit.storage.hub import parse_hub_name
from clozekit.tasks.base import resolve_metric
from clozekit.tasks.registry import get_metric_choices, validate_task_options
from clozekit.text.file_discovery import expand_paths, get_source_paths

_FILE_SUFFIXES: dict[str | None, str] = {"table": ".jsonl", "report": ".html"}  # other outputs are directories
# The output kinds that each input option accepts.
_INPUT_KINDS = {
    **dict.fromkeys(["train", "dev", "test", "unlabeled", "file"], ("table",)),
    **dict.fromkeys(["tokenizer", "compare"], ("tokenizer", "corpus", "model")),
    **dict.fromkeys(["model", "teacher", "student", "entities", "folders", "checkpoint"], ("model",)),
    **{"corpus": ("corpus",), "config_of_model": ()},
}
_HUB_OPTIONS = {"model", "teacher", "student", "tokenizer", "compare", "entities", "checkpoint"}


class PlannedStep(NamedTuple):
    name: str
    command: Command[Any]
    settings: dict[str, Any]
    inputs: list[str]
    hub_names: list[str]  # the inputs that are neither local nor the output of an earlier step

    @property
    def writes_directory(self) -> bool:
        return "out" in self.settings and self.command.output_kind not in (None, *_FILE_SUFFIXES)


def plan_steps(options: RunOptions, output_directory: Path) -> list[PlannedStep]:
    recipe = read_recipe(options)
    variables, steps, producers = dict(recipe.variables), [], dict[Path, PlannedStep]()
    for recipe_step in recipe.steps:
        with prefix_step_errors(options, recipe_step.name):
            step = _plan_step(recipe_step, variables, producers, output_directory)
        steps.append(step)
        if "out" in step.settings:
            variables[step.name] = Path(step.settings["out"])
            producers[variables[step.name]] = step
    return steps


@contextmanager
def prefix_step_errors(options: RunOptions, step_name: str) -> Iterator[None]:
    try:
        yield
    except ClozekitError as error:
        raise ClozekitError(f"{options.recipe}, step {step_name}: {error}") from None


def _plan_step(
    step: RecipeStep, variables: Mapping[str, Any], producers: Mapping[Path, PlannedStep], output_directory: Path
) -> PlannedStep:
    """`producers` has the earlier steps by output path."""
    if not (command := RECIPE_COMMANDS.get(step.command_name)):
        hint = suggest_name(step.command_name, RECIPE_COMMANDS) or f" Choose {format_values(RECIPE_COMMANDS)}."
        raise ClozekitError(f"`verb` cannot be {step.command_name!r}.{hint}")
    settings = substitute_variables(step.settings, variables)
    if command.output_kind and not (command is runner.tokenizer and "compare" in settings):
        settings.setdefault("out", str(output_directory / (step.name + _FILE_SUFFIXES.get(command.output_kind, ""))))
    if command is runner.compare:
        training_commands = (runner.pretrain, runner.finetune, runner.sweep, runner.distill)
        run_directories = [str(path) for path, producer in producers.items() if producer.command in training_commands]
        settings.setdefault("folders", run_directories or None)
    options: Any = parse_options(command.options_type, settings)
    if "out" in settings and options.out in producers:
        raise ClozekitError(f"step {producers[options.out].name!r} also writes {options.out}. Set a different `out`.")
    if command is runner.compare:
        validate_report_path(options.out)
    if hasattr(options, "task"):
        validate_task_options(options.task, options)
        if metric := getattr(options, "metric", None):
            resolve_metric(metric, get_metric_choices(options.task))
    inputs, hub_names = list(_iter_inputs(options, command)), []
    for option, name in inputs:
        producer = next((producer for path, producer in producers.items() if Path(name).is_relative_to(path)), None)
        if not producer:
            if _is_hub_input(option, name):
                hub_names.append(name)
        elif Path(name) in producers and producer.command.output_kind not in _INPUT_KINDS[option]:
            raise ClozekitError(
                f"option {option!r} references step {producer.name!r}, which outputs a {producer.command.output_kind}; "
                f"expected a {' or a '.join(_INPUT_KINDS[option]) or 'file'}."
            )
    return PlannedStep(step.name, command, settings, [name for _, name in inputs], hub_names)


def _iter_inputs(options: Any, command: Command[Any]) -> Iterator[tuple[str, str]]:
    """Yield each input path or Hub name, with its option."""
    values = {option: getattr(options, option, None) for option in _INPUT_KINDS}
    if command is runner.sweep:
        values["entities"] = parse_axes(options).get("entities", options.entities)
    for option, value in values.items():
        names = list(filter(None, value)) if isinstance(value, list) else value or []
        yield from ((option, os.fspath(name)) for name in get_source_paths(names))


def _is_hub_input(option: str, name: str) -> bool:
    """Return whether `name` is a well-formed Hub name. Raise ClozekitError if it is a path that does not exist."""
    path = Path(name).expanduser()
    if option == "entities" and is_proper_nouns(name):
        return False
    if option not in _HUB_OPTIONS or (option == "entities" and is_gazetteer(name)):
        list(expand_paths([name]))
        return False
    is_local = path.is_dir() or (option == "checkpoint" and any(path.parent.glob(f"{path.name}*")))
    return not is_local and bool(parse_hub_name(name))
