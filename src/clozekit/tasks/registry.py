"""Maps task names to their classes. Task modules are imported on first use, so that `--help` starts quickly."""

from collections.abc import Collection, Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any

from clozekit.errors import ClozekitError, format_flag, format_values, suggest_name
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DecodingOptions, OptionGroup

if TYPE_CHECKING:
    from clozekit.tasks.base import CheckpointSignature, Task
    from clozekit.tokens.tokenizer import Tokenizer

# By task name and variant, which manifests store. A checkpoint without a manifest gets the first task that matches.
FINETUNING_TASKS: dict[tuple[str, str | None], str] = {
    ("classify", None): "classify.ClassificationTask",
    ("classify", "multi-label"): "multi_label.MultiLabelTask",
    ("similarity", None): "similarity.SimilarityTask",
    ("similarity", "siamese"): "bi_encoder.SiameseTask",
    ("similarity", "single-text"): "similarity.TextScoringTask",
    ("tag", None): "tag.EntityTaggingTask",
    ("tag", "nested"): "tag_nested.NestedEntityTask",
    ("tag", "words"): "tag_words.WordTaggingTask",
    ("relation", None): "relation.RelationTask",
    ("qa", None): "qa.QuestionAnsweringTask",
    ("multiple-choice", None): "multiple_choice.MultipleChoiceTask",
    ("retrieve", None): "retrieve.RetrievalTask",
}
PRETRAINING_TASK, EMBEDDING_TASK = "fill-mask", "embed"
_TASKS = FINETUNING_TASKS | {
    (PRETRAINING_TASK, None): "fill_mask.FillMaskTask",
    (EMBEDDING_TASK, None): "bi_encoder.EmbeddingTask",
}
TASK_NAMES = tuple(dict.fromkeys(name for name, _ in FINETUNING_TASKS))


def get_task_type(name: str | None, variant: str | None = None) -> "type[Task]":
    if name is None or (name, variant) not in _TASKS:
        raise ClozekitError(f"This clozekit version does not support the model's task, {name!r}. Upgrade clozekit.")
    module_name, class_name = _TASKS[name, variant].split(".")
    task_type: type[Task] = getattr(import_module(f"{__package__}.{module_name}"), class_name)
    return task_type


def build_task(spec: TaskSpec, tokenizer: "Tokenizer | None" = None, **fields: Any) -> "Task":
    """Build the task that `spec` names. `fields` are further fields of `Task`."""
    return get_task_type(spec.task, spec.variant)(spec, tokenizer, **fields)


def infer_checkpoint_spec(signature: "CheckpointSignature", length_limit: int) -> TaskSpec:
    """Return the spec of a checkpoint that has no manifest."""
    name, variant = next(key for key in _TASKS if get_task_type(*key).matches_checkpoint(signature))
    task_type = get_task_type(name, variant)
    max_length = min(length_limit, task_type.defaults.max_length or length_limit)
    spec = TaskSpec(task=name, variant=variant, labels=list(signature.labels), max_length=max_length)
    return spec.model_copy(update=task_type.published_fields)


def apply_multi_label(spec: TaskSpec, is_multi_label: bool) -> TaskSpec:
    """Return `spec` with the variant of its task that decodes any number of labels, or exactly one."""
    if "multi_label" not in get_task_type(spec.task, spec.variant).option_names:
        raise ClozekitError(f"--multi-label is for a text classifier, and the task is {spec.task}. Omit it.")
    keys = (key for key in _TASKS if key[0] == spec.task and get_task_type(*key).is_multi_label == is_multi_label)
    return spec.model_copy(update={"variant": next(keys)[1]})


def restore_format_1_variant(spec: TaskSpec) -> TaskSpec:
    """Return `spec` with the variant that a run of format 1 has for the same data, so that its checkpoints resume."""
    return spec.model_copy(update={"variant": None}) if spec.variant == "nested" else spec


def get_metric_choices(name: str) -> list[str]:
    """Return the values of `--metric` that any variant of the task accepts."""
    return list(dict.fromkeys(metric for variant in _iter_variants(name) for metric in variant.get_metric_choices()))


def validate_task_options(name: str, options: OptionGroup) -> None:
    """Raise ClozekitError if `name` is not a fine-tuning task, or if `options` sets an option of another task."""
    if name not in TASK_NAMES:
        raise ClozekitError(
            f"--task cannot be {name!r}.{suggest_name(name, TASK_NAMES)} Choose {format_values(TASK_NAMES)}."
        )
    for option in sorted(get_task_type(name).inference_option_names):
        if dict(options).get(option) is not None:
            raise ClozekitError(
                f"{format_flag(option)} is for a trained {name} model. Pass it to evaluate, predict or serve instead."
            )
    _validate_option_names(name, options)


def apply_decoding_options(spec: TaskSpec, options: DecodingOptions) -> TaskSpec:
    """Return `spec` with the decoding options that the user set."""
    task_type = get_task_type(spec.task, spec.variant)
    if task_type.is_multi_label and options.min_score is not None:
        raise ClozekitError(
            "--min-score is for a single-label classifier, and this one is multi-label. Omit it, and filter the "
            "candidates of --top-k by their score."
        )
    _validate_option_names(str(spec.task), options, task_type.inference_option_names)
    if options.exact_spans and not spec.exact_spans:
        raise ClozekitError("--exact-spans requires a character head, which this model lacks. Fine-tune it to add one.")
    return spec.model_copy(update=options.model_dump(include=set(DecodingOptions.model_fields), exclude_none=True))


def _validate_option_names(name: str, options: OptionGroup, accepted_names: Collection[str] = ()) -> None:
    for option, value in options:
        if value is None or value is False or option in accepted_names:
            continue
        accepting_tasks = [task for task in TASK_NAMES if _accepts_option(get_task_type(task), option)]
        if accepting_tasks and name not in accepting_tasks:
            raise ClozekitError(
                f"{format_flag(option)} is for {' and '.join(accepting_tasks)}, and the task is {name}. Omit it."
            )


def _accepts_option(task_type: "type[Task]", option: str) -> bool:
    return option in task_type.option_names | task_type.inference_option_names


def _iter_variants(name: str) -> "Iterator[type[Task]]":
    return (get_task_type(*key) for key in _TASKS if key[0] == name)
