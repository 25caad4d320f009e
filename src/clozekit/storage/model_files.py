"""The files of a model directory that clozekit reads."""

from collections.abc import Iterable
from pathlib import Path

from clozekit.errors import ClozekitError, format_values
from clozekit.schemas.manifest import LINKER_DIRECTORY, MANIFEST_FILE, read_manifest
from clozekit.schemas.parsing import read_settings

WEIGHTS_FILE = "model.safetensors"
CUSTOM_HEADS_FILE = "heads.safetensors"  # the heads that transformers does not implement
# The files of sentence-transformers.
MODULES_FILE, POOLING_CONFIG_FILE = "modules.json", "1_Pooling/config.json"
SENTENCE_TRANSFORMERS_FILE, TRANSFORMER_MODULE_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
MODULE_CONFIG_PATTERNS = [POOLING_CONFIG_FILE, "*_Dense/config.json", "*_Normalize/config.json"]
DENSE_WEIGHT_PATTERNS = [f"*_Dense/{WEIGHTS_FILE}", "*_Dense/pytorch_model.bin"]
_TRANSFORMER_MODULE_PATTERN = "sentence_*_config.json"
SENTENCE_TRANSFORMERS_PATTERNS = [SENTENCE_TRANSFORMERS_FILE, _TRANSFORMER_MODULE_PATTERN]
# The files of unsupported components. Only their existence is checked.
PEFT_CONFIG_FILE, SETFIT_FILES = "adapter_config.json", ("config_setfit.json", "model_head.pkl")
_PEFT_FILES = (PEFT_CONFIG_FILE, "adapter_model.safetensors", "adapter_model.bin")
CUSTOM_DICTIONARY_DIRECTORY = "own-dictionary"  # a copy of a MeCab dictionary that was specified by its path
CONFIG_AND_TOKENIZER_PATTERNS = [
    MANIFEST_FILE,
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "bert_config.json",
    "subwords.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "*.model",
    "bpe.codes",
    "word_shape.json",
    "word_pronunciation.json",
    MODULES_FILE,
]
_COMMON_PATTERNS = [*CONFIG_AND_TOKENIZER_PATTERNS, f"{LINKER_DIRECTORY}/**/*", f"{CUSTOM_DICTIONARY_DIRECTORY}/*"]
_WEIGHT_FILES = (WEIGHTS_FILE, "pytorch_model.bin")  # a sharded checkpoint has NAME.index.json instead


def is_exported(directory: Path) -> bool:
    manifest = read_manifest(directory)
    return bool(manifest and manifest.export)


def list_config_and_tokenizer_files(directory: Path) -> list[Path]:
    return _glob_files(directory, CONFIG_AND_TOKENIZER_PATTERNS)


def list_sentence_transformers_files(directory: Path) -> list[Path]:
    patterns = [MODULES_FILE, *SENTENCE_TRANSFORMERS_PATTERNS, *MODULE_CONFIG_PATTERNS, *DENSE_WEIGHT_PATTERNS]
    return _glob_files(directory, patterns)


def list_dense_weight_files(directory: Path) -> list[Path]:
    return sorted(_glob_files(directory, DENSE_WEIGHT_PATTERNS))


def get_module_directory_name(index: int, class_name: str) -> str:
    """Return the `path` of an entry in modules.json. The first module is stored in the model's own directory."""
    return f"{index}_{class_name}" if index else ""


def find_transformer_module_config(directory: Path) -> Path:
    """Return the path of sentence_bert_config.json, which may not exist. Early versions name it by the architecture."""
    path = directory / TRANSFORMER_MODULE_FILE
    return path if path.is_file() else min(directory.glob(_TRANSFORMER_MODULE_PATTERN), default=path)


def list_model_files(directory: Path) -> list[Path]:
    """Return the config, tokenizer, linker and weight files, sorted. Stored fingerprints depend on this selection."""
    patterns = [*_COMMON_PATTERNS, CUSTOM_HEADS_FILE, *(f"{name}.index.json" for name in _WEIGHT_FILES)]
    export = (manifest := read_manifest(directory)) and manifest.export
    weight_paths = [directory / name for name in export.onnx_files] if export else list_weight_files(directory)
    return sorted({*weight_paths, *_glob_files(directory, patterns)})


def list_weight_files(directory: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if (directory / name).is_file():
            return [directory / name]
        if (index_path := directory / f"{name}.index.json").is_file():
            weight_map = read_settings(index_path).get("weight_map")
            if not isinstance(weight_map, dict):
                raise ClozekitError(f"{index_path} has no weight_map. Copy or download it again.")
            shard_names = sorted(set(map(str, weight_map.values())))
            existing_names = {path.name for path in directory.iterdir()}
            if missing_names := [shard_name for shard_name in shard_names if shard_name not in existing_names]:
                raise ClozekitError(
                    f"{directory}: the shard {format_values(missing_names, 3)} is missing. Copy all model files."
                )
            shard_paths = [directory / shard_name for shard_name in shard_names]
            _validate_symlinks(directory, shard_paths)
            return shard_paths
    raise ClozekitError(
        f"{directory} has no {' or '.join(_WEIGHT_FILES)}. Convert a TensorFlow checkpoint with `clozekit convert`."
    )


def validate_no_peft_adapter(directory: Path) -> None:
    if names := [name for name in _PEFT_FILES if (directory / name).is_file()]:
        raise ClozekitError(
            f"{directory} contains a PEFT adapter, such as LoRA ({format_values(names)}), which clozekit does not "
            "apply. Merge it into the base weights with peft's merge_and_unload(), and save that model to a new "
            "directory."
        )


def validate_model_symlinks(directory: Path, root: Path) -> None:
    """Raise if a model file in `directory` is a symlink to a file outside `root`."""
    patterns = [*_COMMON_PATTERNS, "*.safetensors*", "pytorch_model*", "model.onnx*", "onnx/*"]
    _validate_symlinks(root, [*_glob_files(directory, patterns), *list_sentence_transformers_files(directory)])


def _validate_symlinks(root: Path, paths: Iterable[Path]) -> None:
    """Reject symlinks in `paths` that resolve outside `root`, which could leak a private file into a saved model."""
    allowed_roots = [root.resolve()]
    for ancestor in root.resolve().parents:
        # A snapshot in the Hub cache consists of symlinks to blobs.
        if ancestor.name == "snapshots" and ancestor.parent.name.startswith("models--"):
            allowed_roots += [ancestor.parent / "blobs", ancestor.parent.parent / "blobs"]
    for path in filter(Path.is_file, paths):
        if not any(map(path.resolve().is_relative_to, allowed_roots)):
            raise ClozekitError(
                f"{path} is a symlink to {path.resolve()}, outside the model directory. If you trust that file, "
                "replace the symlink with a copy of it."
            )


def _glob_files(directory: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in directory.glob(pattern) if path.is_file()]
