"""Option groups that several commands share. Each option is defined once."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from clozekit.errors import format_flag
from clozekit.schemas.option_types import (
    AlgorithmName,
    ArchitectureName,
    DataSource,
    Encoding,
    Fraction,
    Input,
    LocalPath,
    MaskUnit,
    NonEmptyString,
    Paths,
    PositiveInt,
    Precision,
    SequenceLength,
    SizePreset,
    TaskName,
    TrackerName,
    TrackerNames,
    Unhashed,
)
from clozekit.schemas.tokens import SegmenterName

DEFAULT_DEV_FRACTION = 0.1  # for labelled data


class OptionGroup(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    fingerprint_name: ClassVar[str]  # hashed into the command's stored fingerprints, so it must not change
    unhashed_fields: ClassVar[frozenset[str]] = frozenset()  # inherited options that do not affect this command
    help_title: ClassVar[str]  # the `--help` section of the options that this class declares; by default "Options"


class GeneralOptions(OptionGroup):
    help_title = "General"

    encoding: Encoding = Field("utf-8", description="Text encoding of the input files.")
    limit: PositiveInt | None = Field(None, description="Maximum number of rows or documents to use.")
    seed: int = Field(0, ge=0, lt=2**32, description="Random seed.")
    quiet: Unhashed[bool] = Field(
        False, description="Show only warnings and errors: no progress, and no summary of what is written to --out."
    )


class OutputOptions(OptionGroup):
    out: Unhashed[LocalPath] = Field(description="Output directory.")
    overwrite: Unhashed[bool] = Field(False, description="Replace a different clozekit run in --out.")


class ColumnOptions(OptionGroup):
    help_title = "Columns"

    text: str | None = Field(None, description="Text column: a name, a dotted path or a 1-based index.")
    text2: str | None = Field(
        None,
        description="Column of a pair's second text: for qa the question, for retrieve the passage, and for "
        "multiple-choice the context.",
    )
    label: str | None = Field(None, description="Column of the label, score, tags or answer.")

    def get_column_names(self) -> dict[str, str]:
        return {
            role: name for role in SplitColumnOptions.model_fields if (name := getattr(self, role, None)) is not None
        }


class SplitColumnOptions(ColumnOptions):
    split: str | None = Field(
        None, description="Column that assigns each row to train, dev or test. By default a column named split."
    )


class SegmentationOptions(OptionGroup):
    help_title = "Segmentation"

    segmenter: SegmenterName | None = Field(
        None,
        description="Word segmenter that also runs at inference. By default the model's; a new tokenizer needs none.",
    )
    dictionary: NonEmptyString | None = Field(
        None,
        description="Segmenter dictionary. For mecab: unidic, ipadic, jumandic, ko-dic or a directory. For sudachi: "
        "small, core or full.",
    )
    lowercase: bool | None = Field(None, description="Lowercase the text. Accents and voicing marks are kept.")
    full_width: bool | None = Field(None, description="Convert half-width characters to full-width.")
    split_kanji: bool | None = Field(None, description="Treat each kanji as a separate word.")


class VocabularyOptions(SegmentationOptions):
    help_title = "Vocabulary"

    algorithm: AlgorithmName | None = Field(
        None,
        description="Subword algorithm. By default unigram for Japanese, Korean, Chinese and Thai; otherwise "
        "wordpiece, or byte-bpe for --arch roberta.",
    )
    vocab_size: PositiveInt | None = Field(None, description="Maximum vocabulary size. By default 32,000.")
    min_frequency: PositiveInt = Field(2, description="Minimum frequency of a pair of subwords for it to be merged.")
    special_tokens: tuple[Annotated[str, Field(pattern=r"^\S+$")], ...] = Field(
        (), description="Special tokens. They get the first ids, in this order, and are never split."
    )
    portable: bool = Field(
        False,
        description="Train for transformers' BertJapaneseTokenizer, which runs the segmenter at inference. A word with "
        "an unseen character then becomes one unknown token.",
    )


class ArchitectureOptions(OptionGroup):
    help_title = "Architecture"

    arch: ArchitectureName | None = Field(None, description="Model architecture. By default modern.")
    size: SizePreset | None = Field(
        None, description="Size preset. By default mini: 4 layers with a hidden size of 256."
    )
    layers: PositiveInt | None = Field(None, description="Number of layers.")
    width: PositiveInt | None = Field(None, description="Hidden size.")
    heads: PositiveInt | None = Field(None, description="Number of attention heads. By default --width / 64.")
    ffn: PositiveInt | None = Field(None, description="Intermediate size of the feed-forward layers.")
    config_of_model: Input[LocalPath | None] = Field(
        None, alias="model_config", description="A Hugging Face or Google config.json, instead of --arch and --size."
    )

    @model_validator(mode="after")
    def _validate_architecture_source(self) -> "ArchitectureOptions":
        if self.config_of_model and (self.arch or self.size):
            raise ValueError("--model-config sets the architecture and the size; omit --arch and --size")
        return self


class TrainingOptions(OptionGroup):
    help_title = "Training"

    lr: float | None = Field(
        None, gt=0, description="Peak learning rate. The default depends on the model and the task."
    )
    batch_size: PositiveInt | None = Field(None, description="Examples per optimizer step.")
    micro_batch_size: Unhashed[PositiveInt | None] = Field(
        None, description="Examples per forward pass. Gradients are accumulated, so the batch size is unchanged."
    )
    epochs: PositiveInt | None = Field(None, description="Number of passes over the training data.")
    steps: PositiveInt | None = Field(None, description="Number of optimizer steps, instead of --epochs.")
    minutes: float | None = Field(
        None, gt=0, description="Training time in minutes. The learning rate schedule is scaled to it."
    )
    warmup: float | None = Field(
        None,
        ge=0,
        description="Learning rate warmup: a fraction of the run, or a number of steps if 1 or more. By default 0.1, "
        "or 0.03 with soap.",
    )
    weight_decay: float = Field(0.01, ge=0, description="Weight decay, applied to weight matrices.")
    adam_epsilon: float | None = Field(
        None, gt=0, description="Adam's epsilon. By default 1e-6 for pretraining and 1e-8 for fine-tuning."
    )
    clip: float = Field(1.0, ge=0, description="Maximum gradient norm. 0 disables clipping.")
    dropout: float | None = Field(None, ge=0, lt=1, description="Dropout probability. By default the model's.")
    eval_every: PositiveInt | None = Field(
        None, description="Evaluate on dev every N optimizer steps, instead of every epoch."
    )

    @model_validator(mode="after")
    def _validate_duration(self) -> "TrainingOptions":
        flags = [format_flag(name) for name in ("epochs", "steps", "minutes") if getattr(self, name)]
        if len(flags) > 1:
            raise ValueError(f"{flags[0]} and {flags[1]} both set the training duration; pass only one")
        return self


class CheckpointOptions(OptionGroup):
    help_title = "Checkpoints and tracking"

    save_every: Unhashed[PositiveInt | None] = Field(
        None, description="Also save a checkpoint every N optimizer steps."
    )
    save_minutes: Unhashed[float] = Field(10, gt=0, description="Maximum time between checkpoints, in minutes.")
    keep: Unhashed[PositiveInt] = Field(3, description="Number of checkpoints to keep until the run finishes.")
    report_to: Unhashed[TrackerNames] = Field(
        (), description="Experiment trackers that receive the options, the curves and the final metrics. Repeatable."
    )
    tensorboard: Unhashed[bool] = Field(False, description="The same as --report-to tensorboard.")

    @property
    def tracker_names(self) -> list[TrackerName]:
        return sorted({*self.report_to, "tensorboard"} if self.tensorboard else set(self.report_to))


class EntityOptions(OptionGroup):
    help_title = "Entities"

    entities: Input[NonEmptyString | None] = Field(
        None, description="Source of entity tags to add to the input: a gazetteer file, proper-nouns, or a tag model."
    )


class PreparationOptions(EntityOptions):
    help_title = "Corpus preparation"

    masking: MaskUnit = Field("token", description="Masking unit. With entity, entities are masked before other words.")
    pairs: bool = Field(False, description="Each line contains two tab-separated sentences.")


class HoldoutOptions(OptionGroup):
    dev_fraction: Fraction | None = Field(None, description="Fraction of the data to hold out if there is no --dev.")

    @property
    def holdout_dev_fraction(self) -> float:
        """`dev_fraction`, with the default for labelled data."""
        if getattr(self, "folds", None):
            return 0
        return DEFAULT_DEV_FRACTION if self.dev_fraction is None else self.dev_fraction

    @model_validator(mode="after")
    def _validate_fractions(self) -> "HoldoutOptions":
        for split in ("dev", "test"):
            if getattr(self, split, None) is not None and getattr(self, f"{split}_fraction"):
                raise ValueError(f"--{split} and --{split}-fraction both select the {split} data; pass only one")
        if self.holdout_dev_fraction + (getattr(self, "test_fraction", None) or 0) >= 1:
            raise ValueError("--dev-fraction and --test-fraction must sum to less than 1; decrease them")
        return self


class ThreadOptions(OptionGroup):
    help_title = "Device"

    threads: Unhashed[PositiveInt | None] = Field(
        None, description="Number of CPU threads and tokenizer processes. By default one per core."
    )


class DeviceOptions(ThreadOptions):
    help_title = "Device"

    device: Unhashed[str | None] = Field(
        None, pattern=r"^(cpu|cuda(:\d+)?)$", description="cpu, cuda or cuda:N. By default a GPU if one is available."
    )
    precision: Unhashed[Precision | None] = Field(
        None, description="Floating-point precision. By default the fastest on the device."
    )


class ServerLimitOptions(OptionGroup):
    help_title = "Limits"

    max_body_bytes: PositiveInt = Field(
        1_000_000, description="Maximum request size in bytes. A larger request gets status 413."
    )
    max_text_length: PositiveInt = Field(
        20_000, description="Maximum characters per input, over all of its texts. More get status 422."
    )
    max_rows: PositiveInt = Field(256, description="Maximum inputs per request. More get status 422.")
    max_explain_rows: PositiveInt = Field(
        8, description="Maximum inputs per request with explain. More get status 422."
    )
    max_queue: PositiveInt = Field(
        1024, description="Maximum queued and running inputs. A request that exceeds it gets status 429."
    )


class CorpusOptions(OptionGroup):
    corpus: Input[Paths] = Field(description="Text files, tables with a text column, directories or glob patterns.")


class ModelOptions(OptionGroup):
    model: Input[NonEmptyString] = Field(description="A model directory, or a Hub name with an optional @revision.")
    max_length: SequenceLength | None = Field(
        None, description="Maximum sequence length in tokens. By default the model's."
    )


class PromptOptions(OptionGroup):
    prompt: str | None = Field(
        None,
        description="For similarity, embeddings and the queries of retrieve: text to prepend, such as 'query: '. By "
        "default the model's.",
    )
    prompt_name: NonEmptyString | None = Field(None, description="The name of one of the model's prompts.")

    @model_validator(mode="after")
    def _validate_single_prompt(self) -> "PromptOptions":
        if self.prompt is not None and self.prompt_name is not None:
            raise ValueError("pass either --prompt or --prompt-name")
        return self


class InferenceOptions(PromptOptions, DeviceOptions, ModelOptions):
    segmenter: SegmenterName | None = Field(None, description="Word segmenter, for a model that does not specify one.")
    dictionary: NonEmptyString | None = Field(
        None, description="The dictionary of --segmenter, or the new path of the model's dictionary."
    )


class DecodingOptions(OptionGroup):
    help_title = "Decoding"

    stride: int | None = Field(
        None,
        ge=0,
        description="Overlap between the windows of a long text, in tokens. By default 128, at most a third of "
        "--max-length. A bi-encoder truncates a long text unless this is set.",
    )
    max_answer_length: PositiveInt | None = Field(
        None, description="Maximum answer length in tokens. By default 30, or enough for 99% of the training answers."
    )
    null_threshold: float | None = Field(
        None,
        description="Predict no answer if its logit exceeds the best span's by more than this. By default fitted on "
        "dev, or 0 for a published model.",
    )
    min_score: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Minimum score of a predicted entity, by default half of the dev F1. Below it, a trained "
        "single-label classifier abstains: its label is null.",
    )
    exact_spans: bool | None = Field(
        None, description="Predict span boundaries inside tokens. Enabled by default if the model has a character head."
    )


class MetricOptions(OptionGroup):
    metric: str | None = Field(
        None,
        description="Metric that selects the best epoch. For qa, also the benchmark whose scoring rules apply: squad, "
        "mlqa-es, korquad, jsquad or klue-mrc; by default selected by language.",
    )


class DatasetOptions(
    GeneralOptions,
    PromptOptions,
    DecodingOptions,
    SegmentationOptions,
    SplitColumnOptions,
    HoldoutOptions,
    ModelOptions,
):
    task: TaskName = Field(description="The task to train for.")
    train: Input[DataSource] = Field(
        description="Labelled data: tables, CoNLL, brat, SQuAD JSON, or one directory per class."
    )
    dev: Input[DataSource] = Field(
        None, description="Validation data, which selects the best epoch. By default 10% of --train."
    )
    dev_fraction: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Fraction of --train to hold out if there is no --dev. 0 trains on all rows, and keeps the final "
        "weights.",
    )
    folds: int | None = Field(
        None,
        ge=2,
        description="Cross-validate with this many folds of --train, instead of a dev split. The saved model is "
        "trained on all rows.",
    )
    test: Input[DataSource] = Field(None, description="Test data, on which the saved model is evaluated.")
    test_fraction: Fraction | None = Field(None, description="Fraction of --train to hold out if there is no --test.")
    group: str | None = Field(None, description="Column of group ids. Rows of one group stay in the same split.")
    max_length: SequenceLength | None = Field(
        None, description="Maximum sequence length in tokens. By default enough for the data, up to the model's limit."
    )
    multi_label: bool | None = Field(
        None, description="Each row has any number of labels. By default inferred from the data."
    )
    siamese: bool = Field(
        False, description="For similarity: embed each text separately and use the cosine (a bi-encoder)."
    )
    passage_prompt: str | None = Field(
        None, description="For retrieve: text to prepend to passages, such as 'passage: '. By default the model's."
    )

    @model_validator(mode="after")
    def _validate_folds(self) -> "DatasetOptions":
        if self.folds and self.dev is not None:
            raise ValueError("--folds replaces the dev split; omit --dev, or pass its rows as --train or --test")
        if self.folds and self.dev_fraction:
            raise ValueError("--folds replaces the dev split; omit --dev-fraction")
        return self
