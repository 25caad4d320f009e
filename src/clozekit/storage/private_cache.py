"""Stores the user's text in their cache directory, so that an output directory can be shared without it."""

import gzip
import hashlib
import logging
import zlib
from pathlib import Path

from platformdirs import user_cache_path

from clozekit.storage.atomic_write import write_atomically

log = logging.getLogger(__name__)


def get_cache_directory() -> Path:
    return user_cache_path("clozekit", appauthor=False) / "rows"


def write_private_document(document: str) -> str:
    """Store `document` under its digest, and return that key. A failure is only a warning, since this is a cache."""
    content, directory = document.encode(), get_cache_directory()
    key = hashlib.sha256(content).hexdigest()
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with write_atomically(directory / f"{key}.json.gz") as file:
            file.buffer.write(gzip.compress(content, compresslevel=3))
    except OSError as error:
        log.warning("The evaluated rows were not cached, so compare cannot quote them: %s", error)
    return key


def read_private_document(key: str) -> bytes | None:
    """Return the document, or None if it was deleted, is corrupt, or was stored by another user."""
    try:
        return gzip.decompress((get_cache_directory() / f"{key}.json.gz").read_bytes())
    except (OSError, EOFError, zlib.error):
        return None
