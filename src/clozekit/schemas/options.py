"""The options of each command. The Python API, the command line, `--config` and recipes derive from these classes."""

from pathlib import Path
from typing import Literal

from pydantic import Field, model_validator

from clozekit.errors import format_flag
from clozekit.schemas.option_groups import (
    ArchitectureOptions,
    CheckpointOptions,
    ColumnOptions,
    CorpusOptions,
    DatasetOptions,
    DecodingOptions,
    DeviceOptions,
    EntityOptions,
    GeneralOptions,
    HoldoutOptions,
    InferenceOptions,
    MetricOptions,
    ModelOptions,
    OptionGroup,
    OutputOptions,
    PreparationOptions,
    SegmentationOptions,
    ServerLimitOptions,
    SplitColumnOptions,
    ThreadOptions,
    TrainingOptions,
    VocabularyOptions,
)
from clozekit.schemas.option_types import (
    Assignments,
    Axes,
    ClassWeights,
    DataSource,
    Fraction,
    Input,
    LocalPath,
    NonEmptyString,
    Paths,
    PositiveInt,
    SequenceLength,
    TrackerNames,
    Unhashed,
)

_MULTI_LABEL_FIELD = Field(
    None, description="Predict any number of labels. By default from the problem_type in the model's config."
)


class TokenizerOptions(GeneralOptions, ThreadOptions, VocabularyOptions, OutputOptions, CorpusOptions):
    """Train a tokenizer on plain text, or compare tokenizers on it."""

    fingerprint_name = "TokenizerOptions"

    out: Unhashed[LocalPath | None] = Field(None, description="Output directory. Omit it to only compare tokenizers.")  # type: ignore[assignment]
    compare: Input[Paths | None] = Field(
        None, description="Tokenizers to evaluate on the text: directories or Hub names."
    )

    @model_validator(mode="after")
    def _validate_mode(self) -> "TokenizerOptions":
        if not (self.out or self.compare):
            raise ValueError("pass --out to train a tokenizer, or --compare to evaluate tokenizers")
        training_fields = VocabularyOptions.model_fields.keys() - SegmentationOptions.model_fields.keys()
        if not self.out and (names := self.model_fields_set & training_fields):
            raise ValueError(f"{format_flag(min(names))} configures a new tokenizer; pass --out to train one")
        return self


class PrepareOptions(
    GeneralOptions, DeviceOptions, PreparationOptions, SegmentationOptions, OutputOptions, CorpusOptions
):
    """Tokenize a corpus once, into memory-mapped arrays for pretraining."""

    fingerprint_name = "PrepareOptions"

    tokenizer: Input[NonEmptyString] = Field(description="A tokenizer's directory or Hub name.")


class PretrainOptions(
    GeneralOptions,
    DeviceOptions,
    CheckpointOptions,
    TrainingOptions,
    PreparationOptions,
    HoldoutOptions,
    ArchitectureOptions,
    VocabularyOptions,
    OutputOptions,
    CorpusOptions,
):
    """Pretrain an encoder on plain text or a prepared corpus, by masked language modeling."""

    fingerprint_name = "PretrainOptions"
    unhashed_fields = frozenset({"eval_every"})  # pretraining keeps the last weights, so evaluation has no effect

    model: Input[NonEmptyString | None] = Field(
        None, description="Continue pretraining this model: a directory or a Hub name."
    )
    tokenizer: Input[NonEmptyString | None] = Field(
        None,
        description="A tokenizer's directory or Hub name. With --model, it replaces the model's. By default one is "
        "trained.",
    )
    dev: Input[Paths | None] = Field(None, description="Held-out text. By default a seeded sample of the documents.")
    max_length: SequenceLength | None = Field(
        None, description="Sequence length in tokens. By default 128, or 512 for sizes base and large."
    )
    mask_rate: Fraction | None = Field(
        None, description="Fraction of tokens to mask. By default 0.15, or a decreasing schedule for --arch modern."
    )
    final_mask_rate: Fraction | None = Field(None, description="Fraction of tokens to mask at the end of the run.")
    next_sentence: bool | None = Field(
        None, description="Also train next sentence prediction. Enabled by default for --arch bert and for --pairs."
    )
    optimizer: Literal["adamw", "soap"] | None = Field(
        None, description="Optimizer. By default soap for a new modern model up to size small, and otherwise adamw."
    )
    line_by_line: bool = Field(False, description="Use each line as a separate sequence, instead of packing.")

    @model_validator(mode="after")
    def _validate_conflicts(self) -> "PretrainOptions":
        if self.line_by_line and (self.next_sentence or self.pairs):
            raise ValueError("--line-by-line produces single sequences; omit it to train on sentence pairs")
        conflicts = self.model_fields_set & ArchitectureOptions.model_fields.keys()
        if self.model and conflicts:
            name = format_flag(type(self).model_fields[min(conflicts)].alias or min(conflicts))
            raise ValueError(f"--model already has an architecture; omit {name}")
        return self


class FinetuneOptions(
    DeviceOptions, CheckpointOptions, TrainingOptions, EntityOptions, MetricOptions, DatasetOptions, OutputOptions
):
    """Fine-tune a pretrained model on labelled data, and save its best epoch."""

    fingerprint_name = "FinetuneOptions"

    layers: PositiveInt | None = Field(
        None,
        description="Keep only the lowest N layers. By default all, or five sixths when a sentence-embedding model is "
        "trained to tag.",
    )
    class_weights: ClassWeights = Field(
        None, description="Loss weights: balanced, for inverse class frequencies, or CLASS=WEIGHT items."
    )


class SweepOptions(FinetuneOptions):
    """Tune each model's hyperparameters on dev, evaluate them over several seeds, and save the best model."""

    fingerprint_name = "SweepOptions"

    model: Input[Paths] = Field(description="Models to compare: directories or Hub names.")  # type: ignore[assignment]
    grid: Literal["rates", "full"] | None = Field(
        None,
        description="rates: three learning rates around the default, used if there is no --vary. full: the BERT "
        "paper's 18 combinations.",
    )
    vary: Axes | None = Field(None, description="An option and its values, such as max-length=128,512. Repeatable.")
    search: Literal["grid", "halving"] | None = Field(
        None,
        description="grid finishes every trial, and halving (successive halving) stops those with low early scores. "
        "By default halving, or grid with --vary or --keep-weights.",
    )
    seeds: PositiveInt = Field(3, description="Number of seeds for each model's best hyperparameters.")
    baselines: bool = Field(
        True,
        description="Also evaluate baselines, such as the majority class, a linear model, BM25 or the untrained model.",
    )
    keep_weights: bool = Field(False, description="Save every trial's model, not only the best.")
    workers: Unhashed[PositiveInt | None] = Field(
        None, description="Number of parallel trials. By default one per GPU, or one."
    )


class DistillOptions(
    GeneralOptions,
    DeviceOptions,
    CheckpointOptions,
    TrainingOptions,
    MetricOptions,
    SplitColumnOptions,
    HoldoutOptions,
    OutputOptions,
):
    """Train a smaller and faster student that imitates a fine-tuned model."""

    fingerprint_name = "DistillOptions"

    teacher: Input[NonEmptyString] = Field(description="A model with a task head: a directory or a Hub name.")
    train: Input[DataSource] = Field(description="Labelled data for the teacher's task, usually its training data.")
    unlabeled: Input[DataSource] = Field(
        None, description="More inputs, which the teacher labels: plain text, or rows without labels."
    )
    dev: Input[DataSource] = Field(
        None, description="Validation data that the teacher was not trained on. By default 10% of --train."
    )
    test: Input[DataSource] = Field(None, description="Test data, on which the two models are compared instead of dev.")
    test_fraction: Fraction | None = DatasetOptions.model_fields["test_fraction"]  # type: ignore[assignment]
    group: str | None = DatasetOptions.model_fields["group"]  # type: ignore[assignment]
    speedup: float = Field(5, ge=1, description="The student's throughput, as a multiple of the teacher's.")
    student: Input[NonEmptyString | None] = Field(
        None, description="A pretrained model to train as the student. By default one is derived from the teacher."
    )
    dropout: float | None = Field(None, ge=0, lt=1, description="Dropout probability in training. By default 0.")
    prune_vocabulary: bool = Field(True, description="Keep only the tokens that the languages of the data need.")

    @model_validator(mode="after")
    def _validate_student_source(self) -> "DistillOptions":
        if self.student and "speedup" in self.model_fields_set:
            raise ValueError("--student already has a size, which determines its speed; omit --speedup")
        return self


class CompareOptions(OptionGroup):
    """Write one report on sweeps and single runs, with confidence intervals, plots and errors."""

    folders: Paths = Field(description="Output directories of sweep, finetune and pretrain.")
    out: Unhashed[LocalPath] = Field(Path("report.html"), description="Output file: .html, .md or .csv.")
    quiet: Unhashed[bool] = GeneralOptions.model_fields["quiet"]  # type: ignore[assignment]


class RunOptions(OptionGroup):
    """Run the steps of a TOML recipe in order, and skip those that are up to date."""

    recipe: LocalPath = Field(description="A recipe file, or the name of a built-in recipe such as bert.")
    profile: str = Field("full", description="One of the recipe's profiles, such as small.")
    set: Assignments | None = Field(None, description="Override a recipe value, such as data=path/to/data. Repeatable.")
    out: Unhashed[LocalPath | None] = Field(
        None, description="Output directory, with one subdirectory per step. By default runs/RECIPE-PROFILE."
    )
    overwrite: Unhashed[bool] = Field(False, description="Replace the steps whose options or inputs have changed.")
    dry_run: bool = Field(False, description="Only validate the recipe and list its steps.")
    report_to: Unhashed[TrackerNames] = Field(
        (), description="Experiment trackers for each training step that does not set its own. Repeatable."
    )
    quiet: Unhashed[bool] = GeneralOptions.model_fields["quiet"]  # type: ignore[assignment]


class CheckOptions(DeviceOptions, DatasetOptions):
    """Report problems in the data or the tokenizer that would reduce accuracy, without training."""

    label_errors: Unhashed[LocalPath | None] = Field(
        None, description="Write a .csv file that ranks the rows by the probability that their label is wrong."
    )


class EvaluateOptions(GeneralOptions, MetricOptions, DecodingOptions, SplitColumnOptions, InferenceOptions):
    """Evaluate a model on labelled data, or a pretrained model on plain text."""

    file: DataSource = Field(description="Labelled data for a fine-tuned model, or plain text for a pretrained model.")
    part: Literal["train", "dev", "test", "all"] | None = Field(
        None, description="The split to evaluate, in a file with several splits. By default test."
    )
    pairs: bool | None = Field(
        None, description="Each line contains two tab-separated sentences. By default as in pretraining."
    )
    multi_label: bool | None = _MULTI_LABEL_FIELD


class MineOptions(GeneralOptions, SplitColumnOptions, InferenceOptions):
    """Mine hard pairs: texts with high word overlap or similar embeddings that may differ in meaning."""

    file: DataSource = Field(description="Texts or pairs, with or without labels: a table, or a .txt file.")
    out: Unhashed[LocalPath] = Field(description="Output file: .jsonl, .json, .csv or .tsv.")
    overwrite: Unhashed[bool] = Field(False, description="Replace --out if it exists.")
    top_k: PositiveInt | None = Field(None, description="Maximum pairs per text. By default 3.")
    count: PositiveInt | None = Field(None, description="Maximum number of pairs to write, hardest first.")


class ConvertOptions(SegmentationOptions, OutputOptions):
    """Convert a TensorFlow 1 or pytorch_model.bin checkpoint to a Hugging Face model directory."""

    fingerprint_name = "ConvertOptions"

    checkpoint: Input[NonEmptyString] = Field(
        description="A directory, a Hub name, or a TensorFlow checkpoint such as dir/model.ckpt."
    )
    max_length: SequenceLength | None = Field(None, description="The sequence length that the model was trained with.")
    quiet: Unhashed[bool] = GeneralOptions.model_fields["quiet"]  # type: ignore[assignment]


class LoadTokenizerOptions(SegmentationOptions):
    """Load the tokenizer of a directory or a Hub name, for `.tokenize(text)` and `.encode(texts)`."""

    model: Input[NonEmptyString] = Field(description="A model directory, or a Hub name with an optional @revision.")


class LoadOptions(DecodingOptions, InferenceOptions):
    """Load a model from a directory or a Hub name, for `.predict(...)`."""

    top_k: PositiveInt | None = Field(
        None, description="Number of candidate classes, answers or mask tokens to return. By default 5 for a mask."
    )
    explain: bool | None = Field(
        None, description="Add attributions: each word's contribution to the predicted class or score."
    )
    embed: bool = Field(False, description="Output each text's embedding, whatever the model's task.")
    multi_label: bool | None = _MULTI_LABEL_FIELD


class PredictOptions(GeneralOptions, ColumnOptions, LoadOptions):
    """Predict on new texts, or fill in [MASK] with a pretrained model."""

    file: DataSource = Field(
        None, description="Data in any training format, or one text per line. By default standard input."
    )
    input: str | None = Field(None, description="One text, or one row as JSON, instead of FILE.")
    out: Unhashed[LocalPath | None] = Field(
        None, description="Output file: .jsonl or .csv. By default standard output."
    )
    overwrite: Unhashed[bool] = Field(False, description="Replace --out if it exists.")
    format: Literal["jsonl", "csv"] | None = Field(
        None, description="Output format. By default from the extension of --out, or jsonl."
    )
    input_format: Literal["txt", "jsonl", "csv", "tsv"] | None = Field(
        None, description="Format of standard input. By default detected from its first line."
    )
    id: str | None = Field(None, description="Column to copy to the output. By default one named like id.")

    @model_validator(mode="after")
    def _validate_input_source(self) -> "PredictOptions":
        if self.file is not None and self.input is not None:
            raise ValueError("pass either a FILE or --input TEXT")
        return self


class ExportOptions(GeneralOptions, ThreadOptions, ColumnOptions, OutputOptions, ModelOptions):
    """Export a model to ONNX for fast CPU inference without torch, and verify it against the original."""

    fingerprint_name = "ExportOptions"

    format: Literal["onnx"] = Field("onnx", description="Export format.")
    int8: bool = Field(
        False, description="Quantize the weight matrices to int8: several times as fast, and a quarter of the size."
    )
    embed: bool = LoadOptions.model_fields["embed"]  # type: ignore[assignment]
    dev: Input[DataSource] = Field(
        None, description="Rows to verify the export on: up to 1,000, or --limit. By default generated rows."
    )
    min_agreement: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Minimum fraction of unchanged predictions. By default 0.99; with --int8 or --prune-vocabulary "
        "0.95, or 0.9 for spans.",
    )
    dictionary: NonEmptyString | None = Field(
        None, description="The new path of the model's MeCab dictionary, if it has moved."
    )
    prune_vocabulary: Input[Paths | None] = Field(
        None, description="Keep only the tokens that the languages of this corpus need: text files or tables."
    )


class ServeOptions(ServerLimitOptions, LoadOptions):
    """Serve predictions over HTTP, with dynamic batching."""

    host: NonEmptyString = Field(
        "127.0.0.1", description="The address to listen on. 0.0.0.0 exposes the model to the network."
    )
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 selects a free port.")
    allow_host: tuple[str, ...] = Field((), description="Additional values of the Host header to accept.")
    quiet: Unhashed[bool] = GeneralOptions.model_fields["quiet"]  # type: ignore[assignment]
