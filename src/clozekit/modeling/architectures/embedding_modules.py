"""Reads the modules that follow the encoder in a sentence-transformers model directory."""

import json
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt

from clozekit.errors import ClozekitError, format_values
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.config import DenseActivation, DenseConfig, EmbeddingConfig, PoolingMode
from clozekit.schemas.parsing import parse_library_settings, read_settings
from clozekit.storage.model_files import MODULES_FILE, get_module_directory_name

# The boolean keys that precede `pooling_mode`, in the order in which their outputs are concatenated.
POOLING_FLAGS: dict[PoolingMode, str] = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_LIBRARY_PREFIX = re.compile(r"^(sentence_transformers|models)\.(\w+\.)*")
_TORCH_PREFIX = re.compile(r"^torch\.nn\.(\w+\.)*")


class ModuleList(NamedTuple):
    embedding_config: EmbeddingConfig | None = None  # None if there is no Pooling module
    ends_with_normalize: bool = False  # that module is not in `embedding_config`, because it applies after windowing


class _PoolingSettings(BaseModel):
    model_config = ConfigDict(defer_build=True)

    pooling_mode: tuple[PoolingMode, ...]
    include_prompt: bool = True


class _LayerSettings(BaseModel):
    """The config of a Normalize module, and the base of a Dense module's."""

    model_config = ConfigDict(defer_build=True)

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _DenseSettings(_LayerSettings):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: DenseActivation
    use_residual: bool = False


def read_module_list(directory: Path, config: ModelConfig) -> ModuleList:
    """Read modules.json, if it exists, and each module's config. Raise ClozekitError for an unsupported module."""
    names = _read_module_names(directory, config)
    if "Pooling" not in names:
        return ModuleList()
    paths = [directory / get_module_directory_name(index, name) / "config.json" for index, name in enumerate(names)]
    pooling, layers = _read_pooling_settings(paths[1]), list[DenseConfig | None]()
    size = len(pooling.pooling_mode) * config.build_encoder_config().hidden_size
    for name, path in zip(names[2:], paths[2:], strict=True):
        layers.append(dense := _read_layer_config(name, path, size))
        size = dense.out_features if dense else size
    if ends_with_normalize := names[-1] == "Normalize":
        layers.pop()
    embedding_config = EmbeddingConfig(pooling.pooling_mode, not pooling.include_prompt, tuple(layers))
    return ModuleList(embedding_config, ends_with_normalize)


def _read_module_names(directory: Path, config: ModelConfig) -> list[str]:
    path = directory / MODULES_FILE
    if not path.is_file():
        return []
    try:
        modules = json.loads(path.read_bytes())
        names = [_LIBRARY_PREFIX.sub("", module["type"]) for module in modules]  # a custom class keeps its package
    except (ValueError, KeyError, TypeError):
        raise ClozekitError(f"{path} is corrupt. Copy or download it again.") from None
    is_cross_encoder = names == ["Transformer"] and config.task_head
    is_bi_encoder = names[:2] == ["Transformer", "Pooling"] and set(names[2:]) <= {"Dense", "Normalize"}
    if names and not (is_cross_encoder or is_bi_encoder):
        raise ClozekitError(
            f"{path} lists the modules {format_values(names, max_length=80)}, and clozekit runs only Transformer and "
            "Pooling, followed by any Dense and Normalize modules. Choose another model, or fine-tune this encoder "
            "with a new head."
        )
    for index, (name, module) in enumerate(zip(names, modules, strict=True)):
        expected_path = get_module_directory_name(index, name)
        if name != "Normalize" and module.get("path", expected_path) != expected_path:
            raise ClozekitError(
                f"{path}: the path of the {name} module is {module['path']!r}, and clozekit reads only "
                f"{expected_path!r}. Load and save the model with a current sentence-transformers."
            )
    return names


def _read_module_settings(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise ClozekitError(f"{path} is missing, but {MODULES_FILE} lists that module. Copy all model files.")
    return read_settings(path)


def _read_pooling_settings(path: Path) -> _PoolingSettings:
    settings = _read_module_settings(path)
    modes = settings.get("pooling_mode") or [mode for mode, key in POOLING_FLAGS.items() if settings.get(key)] or "mean"
    settings["pooling_mode"] = modes if isinstance(modes, list) else [modes]
    return parse_library_settings(_PoolingSettings, settings, path)


def _read_layer_config(name: str, path: Path, input_size: int) -> DenseConfig | None:
    """Return None for a Normalize module, whose config is optional."""
    if name == "Normalize":
        parse_library_settings(_LayerSettings, read_settings(path) if path.is_file() else {}, path)
        return None
    settings = _read_module_settings(path)
    settings["activation_function"] = _TORCH_PREFIX.sub("", str(settings.get("activation_function", "Tanh")))
    dense = parse_library_settings(_DenseSettings, settings, path)
    if dense.in_features != input_size:
        raise ClozekitError(
            f"{path}: in_features is {dense.in_features}, but the preceding module outputs {input_size} dimensions. "
            "Copy all model files again."
        )
    return DenseConfig(**dense.model_dump(exclude=set(_LayerSettings.model_fields)))
