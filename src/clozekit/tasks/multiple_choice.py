"""Multiple choice. Each choice is one sequence with one logit, and the scores are their softmax."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from clozekit.baselines.interface import MAJORITY_BASELINE, Baseline, BaselinePredictor
from clozekit.baselines.tfidf import fit_tfidf_cosine
from clozekit.batching.batch import Batch, HeadInput
from clozekit.data.parsers.choices import CHOICE_SCHEMA
from clozekit.errors import ClozekitError
from clozekit.schemas import predictions as schemas
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Logits, Outcomes, Prediction, RecordLogitPairs, Task, TrainingDefaults
from clozekit.tasks.common.bootstrap_scorers import BootstrapScorer, build_mean_scorer
from clozekit.tasks.common.examples import EXAMPLE_SENTENCES
from clozekit.tasks.common.issues import MAX_LENGTH_REMEDY, DataIssue, IssueKind
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.tasks.common.prediction_errors import Misprediction, describe_value_error
from clozekit.tasks.common.probabilities import MIN_PROBABILITY, Probabilities, softmax
from clozekit.tasks.sequence_base import FIRST_TOKEN

_TRUNCATED_CHOICES = IssueKind(
    "truncated_texts", "exceed the maximum length with a choice, so they are truncated", MAX_LENGTH_REMEDY, 0.1
)
_REPEATED_ANSWER = IssueKind(
    "repeated_choices",
    "have their correct choice twice, and only the labelled copy counts as correct",
    "Remove the other copy.",
    0.01,
)


class MultipleChoiceTask(Task):
    """The choices run in sorted order, so their order in a row changes neither a score nor the outcome of a tie."""

    description = "A model that answers multiple-choice questions"
    pipeline_tag = "multiple-choice"
    record_schema = CHOICE_SCHEMA
    defaults = TrainingDefaults(learning_rate=3e-5, saves_full_length=True)
    head = "choices"
    metric_names = ("accuracy",)
    splits_long_texts = False
    render_expression = "prediction.candidates.map(({ choice, score }) => showScore(choice, score))"

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        if options.stride is not None:
            raise ClozekitError("--stride is for windows, and multiple-choice truncates a long row instead. Omit it.")
        return TaskSpec(task=options.task)

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        record_pairs = [[_format_pair(record, choice) for choice in sorted(record.choices or ())] for record in records]
        texts = list(dict.fromkeys(text for pairs in record_pairs for pair in pairs for text in pair))
        ids = dict(zip(texts, self.tokenize_texts(texts), strict=True))
        capacity = self.get_max_capacity(with_targets, is_pair=True)
        for record, pairs in zip(records, record_pairs, strict=True):
            choices = record.choices or ()
            order = np.array(sorted(range(len(choices)), key=choices.__getitem__))
            segments = [_truncate_pair(record, ids[first], ids[second], capacity) for first, second in pairs]
            examples = [self.window_builder.build_example(pair, {self.head: FIRST_TOKEN}) for pair in segments]
            length = max(len(ids[first]) + len(ids[second]) for first, second in pairs)
            issues = [DataIssue(_TRUNCATED_CHOICES, f"{length:,} tokens")] * (length > capacity)
            if record.label and choices.count(answer := choices[int(record.label)]) > 1:
                issues.append(DataIssue(_REPEATED_ANSWER, repr(answer[:40])))
            if with_targets:
                examples = [self._build_training_example(examples, order == int(str(record.label)))]
            yield EncodedRecord(record, examples, order, issues)

    def _build_training_example(self, examples: Sequence[Batch], is_correct: np.ndarray) -> Batch:
        batch, targets = Batch.concatenate(examples), is_correct[:, None].astype(np.float32)
        extras: dict[str, np.ndarray] = {
            "follows": (np.arange(len(examples)) > 0).astype(np.int8),
            "weights": np.ones_like(targets),
        }
        head_input = HeadInput(batch.head_inputs[self.head].positions, targets, extras)
        return Batch(batch.tokens, batch.lengths, {self.head: head_input})

    def join_pooled_windows(self, windows: list[Batch]) -> list[Batch]:
        return [Batch.concatenate(windows)]

    def _rank_choices(self, encoded: EncodedRecord, logits: Logits) -> dict[int, float]:
        """Return the probability of each choice by its index in the row, the most probable first."""
        probabilities: Probabilities = softmax(logits[self.head][:, 0])
        ranking = np.argsort(-probabilities, kind="stable")
        return dict(zip(encoded.decoding_context[ranking].tolist(), probabilities[ranking].tolist(), strict=True))

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        choices = encoded.record.choices or ()
        candidates = [
            {"label": index, "choice": choices[index], "score": score}
            for index, score in self._rank_choices(encoded, logits).items()
        ]
        prediction = candidates[0] | ({"candidates": candidates[: self.top_k]} if self.top_k else {})
        return prediction | encoded.get_truncation_flag(_TRUNCATED_CHOICES)

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        rows = [(int(str(encoded.record.label)), self._rank_choices(encoded, logits)) for encoded, logits in outputs]
        metrics = {
            "accuracy": fmean(next(iter(ranking)) == gold for gold, ranking in rows),
            "loss": fmean(-np.log(max(ranking[gold], MIN_PROBABILITY)) for gold, ranking in rows),
        }
        return MetricReport(metrics, {})

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        return {MAJORITY_BASELINE: _fit_position_baseline, "TF-IDF cosine": _fit_cosine_baseline}

    def redact_outcome(self, record: Record, outcome: Prediction) -> Prediction:
        return {key: outcome[key] for key in ("label", "score") if key in outcome}

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        return build_mean_scorer(
            np.array([record.label == str(outcome["label"]) for record, outcome in outcomes], float)
        )

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        for record, outcome in outcomes:
            gold, predicted = ((record.choices or ())[index] for index in (int(str(record.label)), outcome["label"]))
            yield from describe_value_error(record, gold, predicted, outcome.get("score", 1.0))

    def get_input_schema(self, columns: Collection[str]) -> type[schemas.InputSchema]:
        return schemas.ChoicesInput

    @property
    def output_schema(self) -> type[schemas.OutputSchema]:
        return schemas.ChoiceOutput

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        return [
            ({"context": text} if "text2" in columns else {}) | {"question": question, "choices": entities}
            for text, *entities, question in EXAMPLE_SENTENCES
        ]

    def format_tokenizer_inputs(self, row: Mapping[str, Any]) -> list[Any]:
        pairs = [_format_pair(Record(row["question"], row.get("context")), choice) for choice in row["choices"]]
        return [list(texts) for texts in zip(*pairs, strict=True)]

    def describe_input_format(self) -> str:
        return (
            "In other libraries, each choice is a pair of texts: the question and the choice or, with a context, the "
            "context and the question, followed by a space and the choice."
        )

    @property
    def probe_record(self) -> Record:
        return Record("Who is good?", choices=("Ana", "東京 서울"))

    @property
    def selects_by_logits(self) -> bool:
        return True

    def _is_same_prediction(self, expected: Prediction, actual: Prediction) -> bool:
        return bool(expected["label"] == actual["label"])


def _format_pair(record: Record, choice: str) -> tuple[str, str]:
    """Return the two texts of a choice, as transformers' script for SWAG and JGLUE's for JCommonsenseQA build them."""
    return (record.text2, f"{record.text} {choice}") if record.text2 else (record.text, choice)


def _truncate_pair(record: Record, first: list[int], second: list[int], capacity: int) -> list[list[int]]:
    """Shorten the longer text first. A context keeps its start, and a question its end."""
    second_length = min(len(second), max(capacity - len(first), capacity // 2))
    first_length = min(len(first), capacity - second_length)
    if record.text2:
        return [first[:first_length], second[len(second) - second_length :]]
    return [first[len(first) - first_length :], second[:second_length]]


def _fit_position_baseline(train: Sequence[Record]) -> BaselinePredictor:
    """Predict the position that is correct most often, or else the last choice."""
    ((index, _),) = Counter(int(str(record.label)) for record in train).most_common(1)
    return lambda records: [{"label": min(index, len(record.choices or ()) - 1)} for record in records]


def _fit_cosine_baseline(train: Sequence[Record]) -> BaselinePredictor:
    """Predict the choice that is most similar to the question and its context."""

    def list_pairs(records: Sequence[Record]) -> list[Record]:
        return [Record(f"{row.text2 or ''} {row.text}", choice) for row in records for choice in row.choices or ()]

    compute_cosines = fit_tfidf_cosine(list_pairs(train))

    def predict_records(records: Sequence[Record]) -> list[Prediction]:
        ends = np.cumsum([len(record.choices or ()) for record in records])
        return [
            {"label": int(row.argmax())} for row in np.split(np.array(compute_cosines(list_pairs(records))), ends[:-1])
        ]

    return predict_records
