"""Reads the settings that sentence-transformers stores with a bi-encoder or a cross-encoder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from clozekit.errors import ClozekitError, format_values
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.embedding_modules import ModuleList, read_module_list
from clozekit.schemas.manifest import ScoreActivation, SimilarityFunction, TruncationSide
from clozekit.schemas.parsing import parse_library_settings, read_settings
from clozekit.storage.model_files import MODULES_FILE, SENTENCE_TRANSFORMERS_FILE, find_transformer_module_config
from clozekit.tokens.transformers_classes import TOKENIZER_CONFIG_FILE

_ACTIVATIONS: dict[str, ScoreActivation | None] = {"Identity": None, "Sigmoid": "sigmoid", "Tanh": "tanh"}
# The keys of sentence_bert_config.json that hold arguments for transformers, by their old and new names.
_TOKENIZER_ARGUMENT_KEYS = ("tokenizer_args", "processor_kwargs")
_ARGUMENT_KEYS = (*_TOKENIZER_ARGUMENT_KEYS, "model_args", "model_kwargs", "config_args", "config_kwargs")
_ACCEPTED_ARGUMENTS = {
    *("model_max_length", "truncation_side"),
    *("trust_remote_code", "attn_implementation", "torch_dtype", "dtype"),
}
_UNSUPPORTED_KEYS = (
    "processing_kwargs",
    "tokenizer_name_or_path",
    "query_length",
    "document_length",
    "query_expansion",
)
_TEXT_OUTPUTS = [{"method": "forward", "method_output_name": name} for name in ("last_hidden_state", "logits")]


class _ModelSettings(BaseModel):
    """The keys of config_sentence_transformers.json that affect the output."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["dot_product", SimilarityFunction] | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


class _TransformerSettings(BaseModel):
    """The length limit in sentence_bert_config.json."""

    model_config = ConfigDict(defer_build=True)

    max_seq_length: int | None = Field(None, gt=2)  # leaves a position for text beside the special tokens


@dataclass(frozen=True)
class SentenceTransformersConfig:
    """The validated settings. A directory without the files of sentence-transformers has the defaults."""

    modules: ModuleList
    max_length: int | None
    truncation_side: TruncationSide
    prompts: dict[str, str]
    default_prompt: str
    similarity_function: SimilarityFunction | None  # None means cosine similarity
    embedding_size: int | None
    activation: ScoreActivation | None  # applied to a cross-encoder's logits


def read_sentence_transformers_config(directory: Path, config: ModelConfig) -> SentenceTransformersConfig:
    """Raise ClozekitError for a module or setting that clozekit does not implement."""
    modules, path = read_module_list(directory, config), directory / SENTENCE_TRANSFORMERS_FILE
    settings = parse_library_settings(_ModelSettings, _read_optional_settings(path), path)
    if settings.model_type == "CrossEncoder" and modules.embedding_config:
        raise ClozekitError(
            f"{directory} is a CrossEncoder with a Pooling module, and clozekit runs only those with transformers' "
            "sequence classification head. Choose another model, or fine-tune this encoder with a new head."
        )
    has_module_list, activation_name = (directory / MODULES_FILE).is_file(), _find_activation_name(settings, config)
    tokenizer_settings = _read_tokenizer_settings(directory)
    length = tokenizer_settings.get("model_max_length") if has_module_list or activation_name else None
    prompts = {name: prompt or "" for name, prompt in (settings.prompts or {}).items()}
    activation = None
    if config.task_head == "classes" and not modules.embedding_config:
        is_saved_by_library = has_module_list or "sentence_transformers" in config.settings
        default_name = "torch.nn.Sigmoid" if is_saved_by_library and len(config.labels) == 1 else "torch.nn.Identity"
        activation = _parse_activation(activation_name or default_name, len(config.labels), directory)
    function_name = "dot" if settings.similarity_fn_name == "dot_product" else settings.similarity_fn_name
    return SentenceTransformersConfig(
        modules=modules,
        max_length=length if isinstance(length, int) and length > 0 else None,
        truncation_side="left" if tokenizer_settings.get("truncation_side") == "left" else "right",
        prompts=prompts,
        default_prompt=_get_default_prompt(prompts, settings.default_prompt_name, path),
        similarity_function=None if function_name == "cosine" else function_name,
        embedding_size=settings.truncate_dim,
        activation=activation,
    )


def _read_tokenizer_settings(directory: Path) -> dict[str, Any]:
    """Return tokenizer_config.json with the overrides of the Transformer module."""
    path = find_transformer_module_config(directory)
    module_settings = _read_optional_settings(path)
    settings = _read_optional_settings(directory / TOKENIZER_CONFIG_FILE)
    _validate_transformer_arguments(module_settings, path)
    if max_length := parse_library_settings(_TransformerSettings, module_settings, path).max_seq_length:
        settings["model_max_length"] = max_length
    for key in _TOKENIZER_ARGUMENT_KEYS:
        if isinstance(arguments := module_settings.get(key), dict):
            settings |= arguments
    return settings


def _validate_transformer_arguments(settings: dict[str, Any], path: Path) -> None:
    """Raise ClozekitError if the Transformer module overrides the model's config, tokenizer or output."""
    names = [key for key in _UNSUPPORTED_KEYS if settings.get(key)]
    if settings.get("transformer_task") not in (None, "feature-extraction", "sequence-classification"):
        names.append("transformer_task")
    modalities = settings.get("modality_config")
    if isinstance(modalities, dict) and modalities.get("text") not in _TEXT_OUTPUTS:
        names.append("modality_config")
    for key in _ARGUMENT_KEYS:
        if isinstance(arguments := settings.get(key), dict):
            names += [f"{key}.{name}" for name in arguments if name not in _ACCEPTED_ARGUMENTS]
    if names:
        raise ClozekitError(
            f"{path} sets {format_values(names)} to a value that clozekit does not implement. Choose another model."
        )


def _get_default_prompt(prompts: dict[str, str], name: str | None, path: Path) -> str:
    prompts = {"query": "", "document": ""} | prompts  # sentence-transformers always defines these two
    if name is not None and name not in prompts:
        raise ClozekitError(
            f"{path}: default_prompt_name is {name!r}, which is not a key of prompts. Use one of "
            f"{format_values(prompts)}, or null."
        )
    return "" if name is None else prompts[name]


def _find_activation_name(settings: _ModelSettings, config: ModelConfig) -> str | None:
    """Return `activation_fn` from the locations that successive versions use, the latest first."""
    section = config.settings.get("sentence_transformers")
    name = (
        settings.activation_fn
        or (isinstance(section, dict) and section.get("activation_fn"))
        or config.settings.get("sbert_ce_default_activation_function")
    )
    return str(name) if name else None


def _parse_activation(qualified_name: str, output_count: int, directory: Path) -> ScoreActivation | None:
    class_name = qualified_name.rpartition(".")[2]
    supported_names = ["Identity", "Sigmoid", "Softmax" if output_count > 1 else "Tanh"]
    if not (qualified_name.startswith("torch.") and class_name in supported_names):
        raise ClozekitError(
            f"{directory} sets activation_fn to {qualified_name!r}, which clozekit does not implement. Use one of "
            f"{format_values(supported_names)} from torch.nn, or choose another model."
        )
    return _ACTIVATIONS.get(class_name)


def _read_optional_settings(path: Path) -> dict[str, Any]:
    return read_settings(path) if path.is_file() else {}
