"""The table of commands behind the Python API, the command line and recipes.

A command validates its options before it imports its module, so that `--help` and option errors are fast.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import Parameter
from typing import TYPE_CHECKING, Any, Literal

from clozekit.errors import ClozekitError, format_flag
from clozekit.parallel import is_non_main_process
from clozekit.reporting.logging_config import configure_logging
from clozekit.reporting.tracking.requirements import validate_trackers
from clozekit.schemas import options, results
from clozekit.schemas.option_groups import OptionGroup, TrainingOptions
from clozekit.schemas.parsing import get_public_fields, parse_options

if TYPE_CHECKING:
    from clozekit.commands.load import Model
    from clozekit.tokens.tokenizer import Tokenizer

OutputKind = Literal["tokenizer", "corpus", "model", "table", "report"]

_TRAINING_PACKAGES = ("torch", "safetensors", "matplotlib", "optuna", "scipy", "sklearn")  # not in a serving install


class Command[Result]:
    """A callable that takes each option as a keyword argument, and `config` for a file of options.

    `output_kind` is the type of its `out`, against which a recipe validates the inputs of later steps.
    """

    def __init__(
        self, name: str, options_type: type[OptionGroup], *positional_names: str, output_kind: OutputKind | None = None
    ) -> None:
        self.name, self.options_type, self.description = name, options_type, options_type.__doc__
        self.positional_names, self.output_kind = positional_names, output_kind
        COMMANDS[name] = self

    @property
    def emits_events(self) -> bool:
        """Whether the command trains models, and therefore accepts `on_event` in Python."""
        return "report_to" in self.options_type.model_fields

    @property
    def signature(self) -> inspect.Signature:
        keyword_names = [name for name in get_public_fields(self.options_type) if name not in self.positional_names]
        keyword_names += ["config", "on_event"] if self.emits_events else ["config"]
        return inspect.Signature(
            [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in self.positional_names]
            + [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in keyword_names]
        )

    @property
    def is_silent(self) -> bool:
        """Whether this process is a distributed training worker other than rank 0."""
        return issubclass(self.options_type, TrainingOptions) and is_non_main_process()

    def __call__(self, *arguments: Any, **keywords: Any) -> Result:
        positional_values = self.signature.bind_partial(*arguments).arguments
        if repeated := positional_values.keys() & keywords.keys():
            raise ClozekitError(f"{repeated.pop()!r} is passed both by position and by name. Pass it once.")
        values, loaded_models = positional_values | keywords, []
        # A loaded model is detected by attribute, since importing its class would slow down `--help`.
        if self in (evaluate, predict) and hasattr(values.get("model"), "task"):
            loaded_models.append(values["model"])
            values["model"] = values["model"].name
        on_event = values.pop("on_event", None) if self.emits_events else None
        if not (on_event is None or callable(on_event)):
            raise ClozekitError(f"on_event cannot be {on_event!r}. Pass a function that takes one event.")
        parsed_options = parse_options(self.options_type, values)
        validate_trackers(getattr(parsed_options, "tracker_names", ()))
        load_only_names = options.LoadOptions.model_fields.keys() - {"model", "top_k", "explain"}
        fixed_names = parsed_options.model_fields_set & load_only_names
        if loaded_models and fixed_names:
            raise ClozekitError(f"{min(fixed_names)!r} is fixed once a model is loaded. Pass it to clozekit.load.")
        with (
            configure_logging(quiet=getattr(parsed_options, "quiet", False), silent=self.is_silent),
            _translate_errors(self.options_type),
        ):
            module = importlib.import_module(f"{__package__}.{self.name}")
            extra_arguments = [on_event] if on_event is not None else loaded_models
            result: Result = getattr(module, self.name)(parsed_options, *extra_arguments)
        return result


@contextmanager
def _translate_errors(options_type: type[OptionGroup]) -> Iterator[None]:
    """Convert errors of the environment to ClozekitError."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _TRAINING_PACKAGES:
            raise
        raise ClozekitError(
            f"This command requires {error.name}, which a serving install omits. Pass an exported model to predict, "
            "evaluate or serve; or install clozekit with its dependencies."
        ) from None
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # compared by name, so that torch is not imported
            raise
        flags = [format_flag(name) for name in ("micro_batch_size", "max_length") if name in options_type.model_fields]
        remedy = f"Decrease {' or '.join(flags)}" if flags else "Pass --device cpu"
        raise ClozekitError(f"The GPU ran out of memory. {remedy}, or choose a smaller model.") from error
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        prefix = f"{error.filename}: " if error.filename else ""
        raise ClozekitError(f"{prefix}{error.strerror}. Check the path, permissions and disk.") from error


def translate_argument_errors[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Pass an unknown or repeated argument on to the command, which raises ClozekitError and suggests a name."""
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            command: Command[Result] = COMMANDS[function.__name__]
            return command(*arguments, **keywords)
        return function(*arguments, **keywords)

    return wrapper


COMMANDS: dict[str, Command[Any]] = {}  # in the order of `--help`

tokenizer = Command[results.TokenizerResult]("tokenizer", options.TokenizerOptions, "corpus", output_kind="tokenizer")
prepare = Command[results.PrepareResult]("prepare", options.PrepareOptions, "corpus", output_kind="corpus")
pretrain = Command[results.PretrainResult]("pretrain", options.PretrainOptions, "corpus", output_kind="model")
check = Command[results.CheckResult]("check", options.CheckOptions, "task")
finetune = Command[results.FinetuneResult]("finetune", options.FinetuneOptions, "task", output_kind="model")
evaluate = Command[results.SplitResult]("evaluate", options.EvaluateOptions, "model", "file")
predict = Command[list[results.Prediction] | results.PredictResult]("predict", options.PredictOptions, "model", "file")
sweep = Command[results.SweepResult]("sweep", options.SweepOptions, "task", output_kind="model")
compare = Command[results.CompareResult]("compare", options.CompareOptions, "folders", output_kind="report")
distill = Command[results.DistillResult]("distill", options.DistillOptions, "teacher", output_kind="model")
run = Command[results.RunResult]("run", options.RunOptions, "recipe")
export = Command[results.ExportResult]("export", options.ExportOptions, "model", output_kind="model")
serve = Command[None]("serve", options.ServeOptions, "model")
mine = Command[results.MineResult]("mine", options.MineOptions, "file", output_kind="table")
convert = Command[results.ConvertResult]("convert", options.ConvertOptions, "checkpoint", output_kind="model")
load: "Command[Model]" = Command["Model"]("load", options.LoadOptions, "model")
load_tokenizer: "Command[Tokenizer]" = Command["Tokenizer"]("load_tokenizer", options.LoadTokenizerOptions, "model")

CLI_COMMANDS = {name: command for name, command in COMMANDS.items() if command not in (load, load_tokenizer)}
RECIPE_COMMANDS = {name: command for name, command in CLI_COMMANDS.items() if command not in (run, serve)}
