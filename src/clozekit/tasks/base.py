"""The interface between a task and the commands that train, evaluate, compare, export and serve its models."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from statistics import fmean
from typing import Any, ClassVar, NamedTuple, Self

from clozekit.arrays import Float64Array, FloatArray
from clozekit.baselines.interface import Baseline
from clozekit.batching.batch import Batch, InMemoryDataset
from clozekit.batching.contrastive import ContrastiveDataset
from clozekit.batching.windows import WindowBuilder, get_default_stride, pack_entity_tags
from clozekit.data.parsers.base import RecordSchema
from clozekit.errors import ClozekitError, format_values, suggest_name
from clozekit.linking.linker import Linker
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.options import FinetuneOptions
from clozekit.schemas.predictions import InputSchema, OutputSchema, TextInput
from clozekit.schemas.records import Record, Span
from clozekit.tasks.common.bootstrap_scorers import BootstrapScorer
from clozekit.tasks.common.examples import EXAMPLE_SENTENCES, PROBE_RECORD
from clozekit.tasks.common.issues import DataIssue, IssueKind
from clozekit.tasks.common.labels import validate_label_names
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.tasks.common.prediction_errors import Misprediction
from clozekit.tasks.common.threshold_curves import ThresholdCurve
from clozekit.tasks.label_errors.interface import AssessmentInput, LabelAssessment
from clozekit.tokens.tokenizer import Tokenizer, TokenOffsets

Prediction = dict[str, Any]
Logits = Mapping[str, FloatArray]  # by head: one row per input position, over all windows of a record
TrainingSet = InMemoryDataset | ContrastiveDataset

_CHUNK_SIZE = 2000  # records that are tokenized at once


@dataclass
class EncodedRecord:
    record: Record
    examples: list[Batch]  # one per window; with targets, windows may be concatenated or omitted
    decoding_context: Any = None  # task-specific state for decoding the logits
    issues: list[DataIssue] = field(default_factory=list)

    def get_truncation_flag(self, truncation_kind: IssueKind) -> Prediction:
        """Return the prediction's `truncated` key if the record has an issue of `truncation_kind`."""
        return {"truncated": True} if any(issue.kind is truncation_kind for issue in self.issues) else {}


RecordLogitPairs = Iterable[tuple[EncodedRecord, Logits]]  # in any order
ExplainedOutput = Callable[[EncodedRecord, Logits], float]
Outcomes = Sequence[tuple[Record, Prediction]]  # gold records with the results of `decode_outcome`


class TrainingDefaults(NamedTuple):
    learning_rate: float  # at a hidden size of 768
    min_steps: int = 250  # a few epochs of a small dataset are too few optimizer steps to train a new head
    min_epochs: int = 3
    max_epochs: int = 20
    tokens_per_batch: int | None = None  # reduces the batch size for long examples
    max_length: int | None = None
    saves_full_length: bool = False  # whether the saved `max_length` is not reduced to what the data requires
    drops_top_layers: bool = False  # whether to drop a sentence-embedding model's top layers
    batch_size: int = 16
    dropout: float | None = None  # None keeps the model's
    distillation_factor: int = 1  # multiplies the size of the transfer set and the length of a student's training


class CheckpointSignature(NamedTuple):
    """The properties from which the task of a checkpoint without a manifest is inferred."""

    head: str
    problem_type: str | None
    labels: Sequence[str]


@dataclass(frozen=True)
class Task:
    """Base class of all tasks. Instances are immutable and import no torch.

    Only encoding and decoding need a tokenizer. Everything else depends on `spec` alone.
    """

    spec: TaskSpec
    optional_tokenizer: Tokenizer | None = None
    linker: Linker | None = None
    top_k: int | None = None
    is_third_party: bool = False  # trained by another library, with the conventions of transformers
    fits_decoding: bool = False  # whether `fit_decoding` updates `fitted_fields`
    reports_coverage: bool = False  # whether --min-score was passed, even as 0
    length_limit: int | None = None  # at inference, replaces `spec.max_length` for a record that would be truncated
    # These two reproduce other runtimes, for `compute_ablation_scores`.
    truncates_texts: bool = False
    decodes_tokens: bool = False  # whether the tokens of a word are tagged separately

    description: ClassVar[str]  # for the model card
    pipeline_tag: ClassVar[str]  # the Hub's name for the task
    record_schema: ClassVar[RecordSchema]
    option_names: ClassVar[frozenset[str]] = frozenset()  # task-specific options, which other tasks reject
    inference_option_names: ClassVar[frozenset[str]] = frozenset()  # further options, which training rejects
    defaults: ClassVar[TrainingDefaults] = TrainingDefaults(learning_rate=3e-5)
    head: ClassVar[str]  # a head that transformers also has
    character_head: ClassVar[str | None] = None  # added if `spec.exact_spans`
    # What `head` predicts alone, in another runtime.
    token_spans_description: ClassVar[str] = (
        "Spans start and end at tokens, without clozekit's character head and span decoding"
    )
    problem_type: ClassVar[str | None] = None  # transformers' name for the loss
    metric_names: ClassVar[tuple[str, ...]] = ()  # valid main metrics, the default first
    extended_outcome_metrics: ClassVar[tuple[str, ...]] = ()  # main metrics for which outcomes have extra keys
    fitted_fields: ClassVar[tuple[str, ...]] = ()  # the fields of `spec` that `fit_decoding` sets
    published_fields: ClassVar[Mapping[str, Any]] = {}  # the fields of `spec` for a checkpoint without a manifest
    error_measure: ClassVar[str] = "confidence"  # the name of the quantity in `Misprediction.severity`
    min_int8_agreement: ClassVar[float] = 0.95
    reads_all_tokens: ClassVar[bool] = False  # otherwise the last layer runs only at the head's positions
    splits_long_texts: ClassVar[bool] = True  # otherwise they are truncated, as in other libraries
    ranks_rows: ClassVar[bool] = False  # whether a row's outcome depends on the other evaluated rows
    inserts_markers: ClassVar[bool] = False  # whether the input has tokens that the tokenizer does not produce
    is_pretraining: ClassVar[bool] = False  # evaluated on plain text, and never ranked
    predicts_entities: ClassVar[bool] = False
    is_multi_label: ClassVar[bool] = False
    predicts_classes: ClassVar[bool] = False  # if so, its head is fitted before training, and calibrated after it
    is_explainable: ClassVar[bool] = False
    accepts_prompt: ClassVar[bool] = False
    # A JavaScript expression that renders `row` and `prediction` with the functions of server/templates/try.html.
    render_expression: ClassVar[str]

    # Configuration

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        """Return the variant, labels and other settings that the training data implies."""
        raise NotImplementedError

    @classmethod
    def apply_variant_options(cls, spec: TaskSpec, options: DatasetOptions) -> TaskSpec:
        """Return `spec` with the variant that `options` select. A sweep can vary these options."""
        return spec

    @classmethod
    def matches_checkpoint(cls, signature: CheckpointSignature) -> bool:
        return (signature.head, signature.problem_type) == (cls.head, cls.problem_type)

    @classmethod
    def get_metric_choices(cls) -> Sequence[str]:
        return cls.metric_names

    def with_spec(self, **changes: Any) -> Self:
        return replace(self, spec=self.spec.model_copy(update=changes))

    def with_prompt(self, prompt: str) -> Self:
        return self.with_spec(prompt=prompt)

    def with_metric(self, metric: str | None, records: Sequence[Record]) -> Self:
        """Apply `--metric` for the evaluation of `records`."""
        return self.with_spec(metric=resolve_metric(metric, self.metric_names)) if metric else self

    def fit_limits(self, options: DatasetOptions, train: Sequence[Record]) -> Self:
        """Return the task with the decoding limits that the tokenized training data requires."""
        return self

    def prepare_training(self, options: FinetuneOptions, train: Sequence[Record], dev: Sequence[Record]) -> Self:
        """Return the task with the settings that only training uses."""
        return self

    def has_few_rows(self, train: Sequence[Record]) -> bool:
        """Return whether the default settings train on all of `train`, and estimate the dev scores."""
        return False

    @property
    def heads(self) -> list[str]:
        return [self.head, self.character_head] if self.character_head and self.spec.exact_spans else [self.head]

    @property
    def output_transform(self) -> tuple[float, float] | None:
        """The scale and shift to fold into the head's weights when the trained model is saved."""
        return None

    # Labels

    @staticmethod
    def get_gold_labels(record: Record) -> Iterable[str]:
        return ()

    @classmethod
    def get_target_labels(cls, record: Record) -> Iterable[str]:
        """Return the labels that `record` has a training target for. With soft labels, these exceed the gold labels."""
        return cls.get_gold_labels(record)

    @property
    def known_labels(self) -> Collection[str]:
        """The classes or entity types that the model can predict."""
        return ()

    @cached_property
    def label_ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.spec.labels)}

    def validate_gold(self, records: Sequence[Record]) -> None:
        """Raise ClozekitError if the annotations of `records` do not match the model's."""
        validate_label_names(records, self.get_gold_labels, self.known_labels)

    def assess_labels(self, data: AssessmentInput) -> list[LabelAssessment]:
        """Return each record's probability of a wrong label, from out-of-fold predictions."""
        raise ClozekitError(
            f"--label-errors supports classes, relations and entities, and this {self.spec.task} data has none of "
            "these. Omit it."
        )

    def build_class_targets(self, records: Sequence[Record]) -> tuple[Float64Array, Float64Array]:
        """Return each record's gold probabilities and loss weights, if the task `predicts_classes`."""
        raise NotImplementedError

    # Encoding and decoding

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.optional_tokenizer
        return self.optional_tokenizer

    @cached_property
    def window_builder(self) -> WindowBuilder:
        assert self.spec.max_length
        stride = get_default_stride(self.spec.max_length) if self.spec.stride is None else self.spec.stride
        return WindowBuilder(self.tokenizer, self.spec.max_length, stride, bool(self.linker), self.truncates_texts)

    def get_max_capacity(self, with_targets: bool, is_pair: bool = False) -> int:
        """Return the number of tokens, excluding special tokens, above which a record must be truncated."""
        builder = self.window_builder
        extra_length = 0 if with_targets else max((self.length_limit or 0) - builder.max_length, 0)
        return builder.get_token_capacity(is_pair) + extra_length

    def tokenize_with_offsets(self, texts: Sequence[str], tokenizer: Tokenizer | None = None) -> list[TokenOffsets]:
        """Return ids and offsets. With a linker, each id also encodes the token's entity tag."""
        tokenized_texts = (tokenizer or self.tokenizer).locate(texts)
        if not self.linker:
            return tokenized_texts
        pairs = zip(tokenized_texts, self.linker.compute_tags(texts, tokenized_texts), strict=True)
        return [tokens._replace(ids=pack_entity_tags(tokens.ids, tags)) for tokens, tags in pairs]

    def tokenize_texts(self, texts: Sequence[str], tokenizer: Tokenizer | None = None) -> list[list[int]]:
        if self.linker:
            return [tokens.ids.tolist() for tokens in self.tokenize_with_offsets(texts, tokenizer)]
        return (tokenizer or self.tokenizer).encode_to_ids(texts)

    def encode_records(self, records: Sequence[Record], with_targets: bool = False) -> list[EncodedRecord]:
        """Encode each record. Examples `with_targets` are for training, and their logits cannot be decoded."""
        chunks = batched(records, _CHUNK_SIZE)
        return [encoded for chunk in chunks for encoded in self._encode_chunk(chunk, with_targets)]

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        raise NotImplementedError

    def build_training_set(self, train: Sequence[EncodedRecord]) -> tuple[TrainingSet, TrainingDefaults]:
        """Return the dataset of the records that are encoded `with_targets`, and the defaults for it."""
        return InMemoryDataset([example for encoded in train for example in encoded.examples]), self.defaults

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        raise NotImplementedError

    def decode_outcome(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        """Return the row's stored outcome, from which `compare` recomputes the metric and describes the error."""
        return self.decode_prediction(encoded, logits)

    def decode_outcomes(self, outputs: RecordLogitPairs) -> list[Prediction]:
        """Return the outcomes of all rows that are evaluated together, in order."""
        return [self.decode_outcome(encoded, logits) for encoded, logits in outputs]

    def select_explained_output(self, encoded: EncodedRecord, logits: Logits) -> ExplainedOutput:
        """Return the function of a modified record whose changes explain this prediction, if `is_explainable`."""
        raise NotImplementedError

    def pool_windows(self, logits: Logits) -> FloatArray:
        """Return a record's one logit per class, if the task `predicts_classes`."""
        raise NotImplementedError

    def join_pooled_windows(self, windows: list[Batch]) -> list[Batch]:
        """Concatenate the windows of a record whose logits are meaningful only under one softmax."""
        return windows

    def get_entities(self, prediction: Prediction) -> list[Span]:
        """Return the entities of a prediction, if the task `predicts_entities`."""
        raise NotImplementedError

    # Evaluation

    @property
    def main_metric(self) -> str:
        return self.spec.metric if self.spec.metric in self.metric_names else self.metric_names[0]

    def fit_decoding(self, dev_outputs: RecordLogitPairs) -> Self:
        """Return the task with its `fitted_fields` fitted on the dev split. Called only if `fits_decoding`."""
        return self

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        """Score the outputs. The report's `details` include the values of `fitted_fields`."""
        raise NotImplementedError

    def compute_reference_scores(self, train: Sequence[Record], records: Sequence[Record]) -> dict[str, float]:
        """Return model-independent scores that are reported with the metrics of `records`."""
        return {}

    def get_selection_key(self, metrics: Mapping[str, float]) -> tuple[float, float]:
        """Return the key that selects the best checkpoint. The loss breaks ties, which small dev splits often have."""
        return metrics[self.main_metric], -metrics.get("loss", metrics.get("rmse", 0))

    # Comparison of stored outcomes

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        """Return the baselines to evaluate on `records`. Their names are hashed into stored sweeps."""
        return {}

    def redact_record(self, record: Record) -> Record:
        """Return only the annotations that scoring needs. The result is stored with the model, so it has no text."""
        return Record("", label=record.label, labels=record.labels, score=record.score)

    def redact_outcome(self, record: Record, outcome: Prediction) -> Prediction:
        """Return `outcome` without text, and with any score that cannot be computed from the redacted record."""
        return outcome

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        raise NotImplementedError

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        raise NotImplementedError

    def iter_label_pairs(self, record: Record, outcome: Prediction) -> Iterable[tuple[str, str]]:
        """Yield the gold and predicted labels that the record adds to a confusion matrix."""
        return ()

    def compute_threshold_curves(self, outcomes: Outcomes) -> list[ThresholdCurve]:
        return []

    # Serving and export

    @property
    def input_record_schema(self) -> RecordSchema:
        """The schema of unlabelled rows."""
        return self.record_schema

    def get_input_schema(self, columns: Collection[str]) -> type[InputSchema]:
        """Return the schema of a request row. `columns` has the column roles of the training data."""
        return TextInput

    @property
    def output_schema(self) -> type[OutputSchema]:
        raise NotImplementedError

    @property
    def output_fields(self) -> list[str]:
        """The keys of a prediction, in order."""
        return [name for name in self.output_schema.model_fields if name != "candidates" or self.top_k]

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        """Return built-in input rows, which document the model and verify and calibrate its exports."""
        return [{"text": example.text} for example in EXAMPLE_SENTENCES]

    def format_tokenizer_inputs(self, row: Mapping[str, Any]) -> list[Any]:
        """Return the one or two texts, or lists of texts, of an example row, as another library must receive them."""
        return list(row.values())

    def describe_input_format(self) -> str:
        """Return the Markdown that explains `format_tokenizer_inputs`, if it modifies the texts."""
        return ""

    @property
    def probe_record(self) -> Record:
        """A record that fits any `max_length`. Exports store its logits, so it must never change."""
        return PROBE_RECORD

    def build_tracing_batch(self) -> Batch:
        """Return a batch with inputs for every head, and no size of 0 or 1, which the ONNX tracer treats as static."""
        encoded_records = self.encode_records([self.probe_record] * 3)
        return Batch.concatenate([example for encoded in encoded_records for example in encoded.examples])

    @property
    def selects_by_logits(self) -> bool:
        """Whether a prediction is a label or an answer span, which an arbitrarily small logit error can change."""
        return bool(self.known_labels) or self.head == "answers"

    def prepare_export_records(self, records: list[Record], seed: int) -> list[Record]:
        """Convert the rows of `export --dev` to valid inputs."""
        return records

    def compute_agreement(self, expected: Sequence[Prediction], actual: Sequence[Prediction]) -> float:
        """Return the fraction of an export's predictions that match the original model's."""
        return fmean(map(self._is_same_prediction, expected, actual))

    def _is_same_prediction(self, expected: Prediction, actual: Prediction) -> bool:
        raise NotImplementedError


def resolve_metric(requested: str, choices: Sequence[str]) -> str:
    """Return the member of `choices` that `requested` spells, ignoring case and `-` versus `_`."""
    for name in choices:
        if name.replace("_", "-") == requested.lower().replace("_", "-"):
            return name
    raise ClozekitError(
        f"--metric cannot be {requested!r} here.{suggest_name(requested, choices)} Choose {format_values(choices)}."
    )
