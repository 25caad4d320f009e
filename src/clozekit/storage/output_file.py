"""Validation of the output path of the commands that write a single file."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from clozekit.errors import ClozekitError
from clozekit.text.file_discovery import expand_paths


def validate_output_file(
    output_path: Path, overwrite: bool, suffixes: Sequence[str], input_patterns: Iterable[str], flag: str = "--out"
) -> None:
    """Raise if `output_path` cannot or must not be written, so that the command fails before it does any work."""
    if output_path.is_dir() or output_path.suffix.lower() not in suffixes:
        suffix_list = " or ".join(filter(None, [", ".join(suffixes[:-1]), suffixes[-1]]))
        raise ClozekitError(f"{flag} {output_path} is not a table file. Pass a file that ends in {suffix_list}.")
    if output_path.exists():
        validate_output_is_not_input(output_path, expand_paths(input_patterns), flag)
        if not overwrite:
            raise ClozekitError(f"{flag} {output_path} exists. Choose another file, or pass --overwrite.")
    ancestor = next(parent for parent in output_path.absolute().parents if parent.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise ClozekitError(
            f"{flag} {output_path} cannot be written: {ancestor} is not a writable directory. Pass another path."
        )


def validate_output_is_not_input(output_path: Path, inputs: Iterable[Path | int], flag: str = "--out") -> None:
    """Raise if `output_path` has the same inode as an input file, a file descriptor or a file in an input directory."""
    for source in inputs:
        files = filter(Path.is_file, source.rglob("*")) if isinstance(source, Path) and source.is_dir() else [source]
        if any(os.path.samestat(output_path.stat(), os.stat(file)) for file in files):  # noqa: PTH116
            raise ClozekitError(f"{flag} {output_path} is also an input of this run. Pass another file.")


def has_foreign_content(path: Path, signature: str) -> bool:
    """Return whether `path` is a non-empty file that does not start with `signature`."""
    if not (path.exists() and path.stat().st_size):
        return False
    prefix = signature.encode()
    with path.open("rb") as file:
        return file.read(len(prefix)) != prefix
