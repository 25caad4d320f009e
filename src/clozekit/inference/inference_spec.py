"""Builds the `TaskSpec` with which a model predicts, from every file in its directory that affects the output."""

from typing import Any

from clozekit.errors import ClozekitError
from clozekit.inference.model_directory import ModelDirectory
from clozekit.schemas.manifest import TaskSpec
from clozekit.storage.model_files import SETFIT_FILES
from clozekit.tasks.base import CheckpointSignature
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tasks.registry import EMBEDDING_TASK, apply_multi_label, build_task, infer_checkpoint_spec

_EMBEDDING_FIELDS = {
    *("max_length", "truncation_side", "prompt", "prompts", "excludes_prompt"),
    *("similarity_function", "skips_normalization", "embedding_size"),
}


def build_inference_spec(directory: ModelDirectory, embed: bool) -> TaskSpec:
    """Return the spec of the model's task or, with `embed`, of its encoder's embeddings."""
    if embed:
        bi_encoder_spec = find_bi_encoder_spec(directory)
        return convert_to_embedding_spec(bi_encoder_spec or TaskSpec(max_length=directory.length_limit))
    validate_no_setfit_head(directory)
    if directory.manifest.task:
        return directory.get_task_spec()
    # The config.json of a bi-encoder may still name the head of the model that it was initialized from.
    return find_bi_encoder_spec(directory) or _build_published_spec(directory)


def find_bi_encoder_spec(directory: ModelDirectory) -> TaskSpec | None:
    """Return the model's spec if it is a bi-encoder."""
    if directory.manifest.task:
        spec = directory.get_task_spec()
        return spec if outputs_embeddings(spec) else None
    library_config = directory.sentence_transformers_config
    if not (embedding_config := library_config.modules.embedding_config):
        return None
    changes = _get_input_fields(directory) | {
        "excludes_prompt": embedding_config.excludes_prompt,
        "similarity_function": library_config.similarity_function,
        "embedding_size": library_config.embedding_size,
    }
    # A model that an earlier version converted keeps its windows and its unit-length embeddings.
    if directory.manifest.truncation_side or not directory.manifest.tokenizer:
        changes["truncation_side"] = library_config.truncation_side
        changes["skips_normalization"] = not library_config.modules.ends_with_normalize
    spec = infer_checkpoint_spec(CheckpointSignature(EMBEDDING_HEAD, None, []), directory.length_limit)
    return spec.model_copy(update=changes)


def inherit_embedding_settings(spec: TaskSpec, base_model: ModelDirectory) -> TaskSpec:
    """Return `spec` for training a bi-encoder. It has the base model's settings, but is trained for the cosine."""
    base_spec = enable_truncation(find_bi_encoder_spec(base_model) or TaskSpec(), base_model.length_limit)
    changes = {"similarity_function": "cosine", "skips_normalization": False}
    return spec.model_copy(update=base_spec.model_dump(include=_EMBEDDING_FIELDS) | changes)


def enable_truncation(spec: TaskSpec, length_limit: int) -> TaskSpec:
    """Return a spec that truncates as sentence-transformers does. One that used windows gets the encoder's limit."""
    if spec.truncation_side:
        return spec
    return spec.model_copy(update={"truncation_side": "right", "max_length": length_limit})


def outputs_embeddings(spec: TaskSpec) -> bool:
    return build_task(spec).head == EMBEDDING_HEAD


def convert_to_embedding_spec(bi_encoder_spec: TaskSpec) -> TaskSpec:
    return TaskSpec(task=EMBEDDING_TASK, **bi_encoder_spec.model_dump(include=_EMBEDDING_FIELDS))


def validate_no_setfit_head(directory: ModelDirectory) -> None:
    if names := [name for name in SETFIT_FILES if (directory.path / name).is_file()]:
        raise ClozekitError(
            f"{directory.path} is a SetFit model (it has {names[0]}). Its classification head is unsupported, because "
            "it is a pickle. Train a new head with `clozekit finetune classify`, or compute embeddings with --embed."
        )


def _build_published_spec(directory: ModelDirectory) -> TaskSpec:
    spec, activation = directory.get_task_spec(), directory.sentence_transformers_config.activation
    if directory.config.task_head != "classes":
        return spec
    if len(spec.labels) == 1:
        spec = spec.model_copy(update={"score_activation": activation})
    elif activation == "sigmoid":
        spec = apply_multi_label(spec, True)
    return spec.model_copy(update=_get_input_fields(directory))


def _get_input_fields(directory: ModelDirectory) -> dict[str, Any]:
    library_config = directory.sentence_transformers_config
    return {
        "max_length": min(directory.length_limit, library_config.max_length or directory.length_limit),
        "prompt": library_config.default_prompt,
        "prompts": library_config.prompts,
    }
