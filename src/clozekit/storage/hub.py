"""Resolution of a model name, which is a path or a Hugging Face Hub name, to a local directory."""

import posixpath
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from clozekit.errors import ClozekitError
from clozekit.schemas.manifest import (
    BEST_DIRECTORY,
    LINKER_DIRECTORY,
    read_manifest,
    validate_run_finished,
)
from clozekit.storage.model_files import (
    CONFIG_AND_TOKENIZER_PATTERNS,
    CUSTOM_DICTIONARY_DIRECTORY,
    CUSTOM_HEADS_FILE,
    DENSE_WEIGHT_PATTERNS,
    MODULE_CONFIG_PATTERNS,
    MODULES_FILE,
    PEFT_CONFIG_FILE,
    SENTENCE_TRANSFORMERS_PATTERNS,
    SETFIT_FILES,
    WEIGHTS_FILE,
    validate_model_symlinks,
)

if TYPE_CHECKING:
    from clozekit.storage.download import Snapshot

_HUB_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(?P<subdirectory>(/\w[\w.+=-]*)+)?(@(?P<revision>\S+))?", re.ASCII
)


def resolve_model_path(name: str, *, with_weights: bool = True) -> Path:
    """Return the model's local directory. A sweep resolves to its best model.

    An existing directory takes precedence over a Hub name. Only the files that clozekit reads are downloaded.
    """
    directory = Path(name).expanduser()
    if directory.is_dir():
        validate_run_finished(directory)
        model_directory = directory / BEST_DIRECTORY if _is_sweep(directory) else directory
        validate_model_symlinks(model_directory, root=directory)
        return model_directory
    match = parse_hub_name(name)

    from clozekit.storage.download import HubName, download_snapshot  # deferred: huggingface_hub is slow to import

    parsed_name = HubName(match["repo"], (match["subdirectory"] or "").strip("/"), match["revision"])
    fetch = partial(_fetch_model_files, with_weights=with_weights)
    directory = download_snapshot(parsed_name, fetch)
    if _is_sweep(directory):
        best_subdirectory = posixpath.join(parsed_name.subdirectory, BEST_DIRECTORY)
        return download_snapshot(parsed_name._replace(subdirectory=best_subdirectory), fetch)
    return directory


def parse_hub_name(name: str) -> re.Match[str]:
    """Parse a `name` that is not a local directory into the groups `repo`, `subdirectory` and `revision`."""
    path, match = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
    if path.exists():
        raise ClozekitError(f"{name} is a file. Pass the directory that contains the model or tokenizer.")
    # If the directory `runs` exists, `runs/typo` is a mistyped path and not a Hub name.
    if not match or ("/" in match["repo"] and Path(path.parts[0]).is_dir()):
        raise ClozekitError(f"{name}: no such directory. Check the path, or pass a Hub name such as org/model.")
    return match


def get_base_model_name(name: str) -> str | None:
    """Return `name` if it is a Hub name. For a local directory, return the base model in its manifest."""
    if not Path(name).expanduser().is_dir():
        return name
    manifest = read_manifest(resolve_model_path(name))
    return manifest.base_model if manifest else None


def _is_sweep(directory: Path) -> bool:
    manifest = read_manifest(directory)
    return bool(manifest and manifest.kind == "sweep")


def _fetch_model_files(snapshot: "Snapshot", with_weights: bool) -> Path:
    weight_patterns = ["model*.safetensors*", CUSTOM_HEADS_FILE, *SETFIT_FILES] if with_weights else []
    config_patterns = [*CONFIG_AND_TOKENIZER_PATTERNS, *SENTENCE_TRANSFORMERS_PATTERNS, PEFT_CONFIG_FILE]
    directory = snapshot.fetch_files([*config_patterns, *weight_patterns])
    manifest, patterns = read_manifest(directory), []
    if manifest and manifest.tokenizer and manifest.tokenizer.rules.dictionary == CUSTOM_DICTIONARY_DIRECTORY:
        patterns += [f"{CUSTOM_DICTIONARY_DIRECTORY}/*"]
    if (directory / MODULES_FILE).is_file():
        patterns += MODULE_CONFIG_PATTERNS + (DENSE_WEIGHT_PATTERNS if with_weights else [])
    if with_weights:
        if manifest and manifest.linker:
            patterns += [f"{LINKER_DIRECTORY}/*"]
        if manifest and manifest.export:
            patterns += manifest.export.onnx_files
        elif not any(directory.glob(f"{WEIGHTS_FILE}*")):
            patterns += ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
    if patterns:
        snapshot.fetch_files(patterns, recursive=True)
    return directory
