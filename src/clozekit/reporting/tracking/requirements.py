"""Checks that the trackers are installed, without importing them."""

from collections.abc import Iterable
from importlib.util import find_spec

from clozekit.errors import ClozekitError

_PACKAGE_NAMES = {"mlflow": "mlflow-skinny"}


def validate_trackers(names: Iterable[str]) -> None:
    for name in names:
        if not ((spec := find_spec(name)) and spec.origin):  # a data directory named wandb has a spec without an origin
            raise ClozekitError(
                f"--report-to {name} requires a missing package. Run: pip install {_PACKAGE_NAMES.get(name, name)}"
            )
