"""`clozekit.load`"""

from typing import Any

from clozekit.commands import runner
from clozekit.inference.loading import load_model
from clozekit.inference.model import LoadedModel
from clozekit.schemas.options import LoadOptions
from clozekit.schemas.results import SplitResult


class Model(LoadedModel):
    """A trained or exported model of any task."""

    def evaluate(self, file: Any, **evaluate_options: Any) -> SplitResult:
        """Evaluate on labelled data, like `clozekit.evaluate(model, file, ...)`, without loading the model again."""
        return runner.evaluate(self, file, **evaluate_options)


def load(options: LoadOptions) -> Model:
    return Model(**vars(load_model(options, options.top_k, options.embed).with_explain(options.explain)))
