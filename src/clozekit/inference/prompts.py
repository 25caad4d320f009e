"""Selects the prompt that is prepended to a model's input."""

from clozekit.errors import ClozekitError, format_values, suggest_name
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import PromptOptions
from clozekit.tasks.registry import build_task


def apply_prompt_options(spec: TaskSpec, options: PromptOptions) -> TaskSpec:
    """Return `spec` with the prompt that `options` select, if any."""
    if options.prompt is None and options.prompt_name is None:
        return spec
    if not (task := build_task(spec)).accepts_prompt:
        raise ClozekitError(f"A prompt is for similarity, retrieve and --embed, and the task is {spec.task}. Omit it.")
    prompt = _get_named_prompt(spec.prompts, options.prompt_name) if options.prompt_name else options.prompt
    return task.with_prompt(prompt or "").spec


def _get_named_prompt(prompts: dict[str, str], name: str) -> str:
    if not prompts:
        raise ClozekitError("The model stores no named prompts. Pass the prompt's text, as in --prompt 'query: '.")
    if name not in prompts:
        raise ClozekitError(
            f"The model has no prompt named {name!r}.{suggest_name(name, prompts)} Choose {format_values(prompts)}, "
            "or pass the prompt's text with --prompt."
        )
    return prompts[name]
