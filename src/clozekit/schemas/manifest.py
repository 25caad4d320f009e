"""The manifest, `clozekit.json`. It is written last, so its presence means that its directory is complete."""

from operator import not_
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from clozekit.errors import ClozekitError
from clozekit.schemas.parsing import read_settings
from clozekit.schemas.tokens import LinkerSpec, TokenizerSpec

MANIFEST_FILE = "clozekit.json"
FORMAT_VERSION = 1
LINKER_DIRECTORY, MODEL_CARD_FILE = "linker", "README.md"
# The two graphs of an export, and their weights. Optimum and transformers.js download only a weights file of this name.
STANDARD_GRAPH_FILE, ONNX_WEIGHTS_FILE = "onnx/model.onnx", "onnx/model.onnx_data"
UNPADDED_GRAPH_FILE = "onnx/unpadded.pb"  # other libraries would treat any *.onnx file as a candidate to load
LEGACY_ONNX_FILES = ("model.onnx", "model.onnx.data")
# `hf upload` skips .cache/huggingface, so these files are not uploaded with a model.
WORK_DIRECTORY = Path(".cache/huggingface/clozekit")
RESULTS_FILE = WORK_DIRECTORY.with_name("clozekit-results.json.gz")  # gold labels and predictions, without text
BEST_DIRECTORY, TRIALS_DIRECTORY, REPORT_FILE = "best", "trials", "report.html"  # in a sweep's --out

SequenceLayout = Literal["packed", "lines", "sentence-pairs"]
SimilarityFunction = Literal["cosine", "dot", "euclidean", "manhattan"]
TruncationSide = Literal["left", "right"]
LabelType = Literal["integer", "float", "boolean"]
ScoreActivation = Literal["sigmoid", "tanh"]


class TaskSpec(BaseModel):
    """The settings that a task needs, in addition to the tokenizer, to encode inputs and decode logits."""

    model_config = ConfigDict(defer_build=True)

    task: str | None = None
    variant: str | None = None
    labels: list[str] = []
    max_length: int | None = None
    stride: int | None = None
    exact_spans: bool = False  # whether a character head predicts span boundaries
    score_range: tuple[float, float] | None = None  # the minimum and maximum score in the training data
    reads_types: bool = False  # whether the input includes the types of a relation's arguments
    min_score: float = 0.0  # below this score, an entity is dropped and a classifier abstains
    max_answer_length: int = 30
    null_threshold: float | None = None  # None means that every question is answered
    answer_rules: str | None = None  # the benchmark whose answer normalization applies
    metric: str | None = None  # selects the best epoch
    next_sentence: bool = False  # whether the model has a next-sentence head
    sequences: SequenceLayout = "packed"  # used in pretraining, and therefore in evaluation
    holds_pairs: bool = False  # whether each corpus line is a sentence pair
    label_type: LabelType | None = Field(None, exclude_if=not_)  # the type of predicted classes; None means strings
    entity_layer_count: int = Field(0, exclude_if=not_)  # for nested entities, the number of tag sequences
    # The settings of sentence-transformers. They are stored only if set, so that earlier versions load other models.
    prompt: str = Field("", exclude_if=not_)  # prepended to each text of a bi-encoder, and otherwise to the first
    prompts: dict[str, str] = Field({}, exclude_if=not_)  # by name
    excludes_prompt: bool = Field(False, exclude_if=not_)  # whether pooling starts after the prompt
    truncation_side: TruncationSide | None = Field(None, exclude_if=not_)  # None, or a `stride`, selects windows
    similarity_function: SimilarityFunction | None = Field(None, exclude_if=not_)  # None means cosine similarity
    skips_normalization: bool = Field(False, exclude_if=not_)  # whether embeddings keep their norm
    embedding_size: int | None = Field(None, exclude_if=not_)  # the number of leading dimensions to keep
    score_activation: ScoreActivation | None = Field(None, exclude_if=not_)  # applied to a cross-encoder's logit
    uses_max_window: bool = Field(False, exclude_if=not_)  # whether a score is the windows' maximum, not their mean


class ExportSpec(BaseModel):
    model_config = ConfigDict(defer_build=True, extra="forbid")

    int8: bool
    is_published: bool  # whether another library trained the original model
    probe: list[float]  # the logits of the task's probe record
    check: dict[str, Any] = {}
    has_standard_graph: bool = Field(False, exclude_if=not_)

    @property
    def onnx_files(self) -> tuple[str, str]:
        """The paths of the graph that clozekit runs and of its weights, relative to the export's directory."""
        return (UNPADDED_GRAPH_FILE, ONNX_WEIGHTS_FILE) if self.has_standard_graph else LEGACY_ONNX_FILES


class Manifest(TaskSpec):
    model_config = ConfigDict(extra="forbid")  # ignoring a key would replace its setting with a default

    format_version: int = FORMAT_VERSION
    kind: Literal["tokenizer", "corpus", "model", "sweep"]
    length_limit: int | None = None  # the encoder's maximum length, which may exceed `max_length`
    columns: dict[str, str] = {}
    tokenizer: TokenizerSpec | None = None
    linker: LinkerSpec | None = None
    export: ExportSpec | None = None
    # Whether the model was distilled from one that another library trained, and is therefore decoded like that one.
    has_published_teacher: bool = Field(False, exclude_if=not_)
    base_model: str | None = None  # the Hub name of the initial checkpoint
    data: dict[str, int] = {}  # the size of each split
    lacks_words: bool = False  # whether a corpus was prepared without word boundaries
    settings: dict[str, Any] = {}
    result: dict[str, Any] = {}
    run: str = ""
    files: list[str] = []


def validate_format_version(path: Path, stored: dict[str, Any], max_version: int) -> None:
    """Call this before any other validation of `stored`, since a newer format may differ in any way."""
    if (version := stored.get("format_version", 0)) not in range(max_version + 1):
        raise ClozekitError(
            f"{path} is from a newer clozekit: its format is {version}, and the maximum supported format is "
            f"{max_version}. Upgrade clozekit."
        )


def read_manifest(directory: Path) -> Manifest | None:
    """Return the manifest, or None if no clozekit run has finished in `directory`."""
    path = directory / MANIFEST_FILE
    if not path.is_file():
        return None
    stored = read_settings(path)
    validate_format_version(path, stored, FORMAT_VERSION)
    try:
        return Manifest.model_validate(stored)
    except ValidationError as error:
        detail = error.errors()[0]
        if detail["type"] == "extra_forbidden":
            raise ClozekitError(
                f"{path} has the key {'.'.join(map(str, detail['loc']))!r}, which this version does not support. "
                "Upgrade clozekit, or remove the key if you added it."
            ) from None
        raise ClozekitError(f"{path} is invalid at {detail['loc'][0]!r}: {detail['msg']}. Restore it.") from None


def validate_run_finished(directory: Path) -> None:
    if (directory / WORK_DIRECTORY).is_dir() and not (directory / MANIFEST_FILE).is_file():
        raise ClozekitError(f"{directory} contains a run that has not finished. Wait for it, or run its command again.")
