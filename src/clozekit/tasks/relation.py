"""Classification of the relation between a subject and an object in a text.

The input is `@ * type * subject @ ... # ^ type ^ object #`. The markers are existing tokens, so the vocabulary does not
grow.
"""

import logging
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import batched, chain, pairwise
from typing import Any

import numpy as np

from clozekit.arrays import FloatArray, IntArray
from clozekit.batching.windows import pack_entity_tags
from clozekit.data.parsers.relations import RELATION_SCHEMA
from clozekit.metrics.label_counts import LabelCounts
from clozekit.metrics.relations import (
    compute_macro_auprc,
    compute_relation_macro_f1,
    compute_relation_metrics,
    count_relation_matches,
    find_negative_label,
    is_directed,
)
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.predictions import InputSchema, OutputSchema, RelationInput, RelationOutput
from clozekit.schemas.records import Record
from clozekit.schemas.results import Label
from clozekit.tasks.base import EncodedRecord, Logits, Outcomes, Prediction, TrainingDefaults
from clozekit.tasks.classify import ClassificationTask
from clozekit.tasks.common.bootstrap_scorers import BootstrapScorer, build_count_scorer, build_index_scorer
from clozekit.tasks.common.examples import EXAMPLE_SENTENCES
from clozekit.tasks.common.issues import MAX_LENGTH_REMEDY, DataIssue, IssueKind
from clozekit.tasks.common.probabilities import Probabilities, softmax
from clozekit.tasks.label_errors.classes import embed_relations
from clozekit.tasks.label_errors.interface import SpanEmbedder

log = logging.getLogger(__name__)

_MARKER_CANDIDATES = "@*#^$%&+=~|<>[]{}/\\_;:!?※〇◆★＠＊＃＾"  # stored models depend on this order
_TYPE_DROPOUT_PERIOD = 10  # one training row in 10 omits its types, so that the model also handles untyped arguments
_MARKER, _ARGUMENT, _TYPE, _BETWEEN, _OUTSIDE = range(5)  # token priorities for truncation, the highest first
_TRUNCATED_CONTEXT = IssueKind(
    "cut_context",
    "exceed the maximum length, so they are truncated to the arguments and the text nearest to them",
    MAX_LENGTH_REMEDY,
)


@dataclass(frozen=True)
class RelationTask(ClassificationTask):
    logged_warnings: set[str] = field(default_factory=set)

    description = "A model that classifies the relation between two arguments"
    record_schema = RELATION_SCHEMA
    option_names = frozenset({"class_weights"})
    defaults = TrainingDefaults(learning_rate=4e-5, min_steps=1000)
    metric_names = ("f1", "macro_f1", "accuracy", "auprc")
    extended_outcome_metrics = ("auprc",)
    inserts_markers = True
    splits_long_texts = False

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        spec = super().infer_spec(options, train_records)
        return spec.model_copy(update={"reads_types": any(map(_has_argument_types, train_records))})

    @property
    def main_metric(self) -> str:
        return self.spec.metric or ("macro_f1" if is_directed(self.spec.labels) else "f1")

    @cached_property
    def _marker_ids(self) -> list[int]:
        """The markers of the subject, its type, the object and its type. Rare tokens replace missing punctuation."""
        tokenizer = self.tokenizer
        preferred_ids = [ids[-1] for ids in tokenizer.encode_to_ids([f" {mark}" for mark in _MARKER_CANDIDATES]) if ids]
        fallback_ids = range(tokenizer.vocab_size - 1, max(tokenizer.vocab_size - 200, -1), -1)
        excluded_ids = {tokenizer.unknown_id, *tokenizer.special_token_ids}
        candidate_ids = dict.fromkeys(chain(preferred_ids, fallback_ids))
        return [token_id for token_id in candidate_ids if token_id not in excluded_ids][:4]

    def encode_records(self, records: Sequence[Record], with_targets: bool = False) -> list[EncodedRecord]:
        untyped = [record for record in records if not _has_argument_types(record)]
        if untyped and self.spec.reads_types and not with_targets and "untyped" not in self.logged_warnings:
            self.logged_warnings.add("untyped")
            log.warning(
                f"{untyped[0].location}: the arguments have no types ({len(untyped):,} of {len(records):,} rows), and "
                'the model was trained with types. It is more accurate with {"text": ..., "type": ...} arguments.'
            )
        return super().encode_records(records, with_targets)

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        ids = iter(self._tokenize_fragments(records))
        for record in records:
            type_ids, fragment_ids = [next(ids), next(ids)], [next(ids) for _ in range(5)]
            drops_types = with_targets and zlib.crc32(record.text.encode()) % _TYPE_DROPOUT_PERIOD == 0
            if drops_types or not self.spec.reads_types:
                type_ids = [[], []]
            marked_ids, priorities = self._insert_markers(record, type_ids, fragment_ids)
            kept_indices = _select_tokens(priorities, self.get_max_capacity(with_targets))
            is_truncated = len(kept_indices) < len(marked_ids)
            issues = [DataIssue(_TRUNCATED_CONTEXT, f"{len(marked_ids):,} tokens")] if is_truncated else []
            windows = [self._build_window([marked_ids[kept_indices]])]
            examples = self._build_training_examples(record, windows) if with_targets else windows
            yield EncodedRecord(record, examples, issues=issues)

    def _tokenize_fragments(self, records: Sequence[Record]) -> list[list[int]]:
        """Tokenize each record's `_split_fragments`. A linker runs on the full text, since it needs the context."""
        if not self.linker:
            return self.tokenize_texts([text for record in records for text in _split_fragments(record)])
        ids = []
        for record, entities in zip(
            records, self.linker.find_entities([record.text for record in records]), strict=True
        ):
            fragments = _split_fragments(record)
            tokenized_fragments = self.tokenizer.locate(fragments)
            ids += [tokens.ids.tolist() for tokens in tokenized_fragments[:2]]
            starts = [0, *(offset for offset, _, _ in _get_boundaries(record))]
            for start, text, tokens in zip(starts, fragments[2:], tokenized_fragments[2:], strict=True):
                shift = record.text.index(text.strip(), start) - text.startswith(" ")
                shifted_tokens = tokens._replace(starts=tokens.starts + shift, ends=tokens.ends + shift)
                ids.append(
                    pack_entity_tags(tokens.ids, self.linker.convert_spans_to_tags(entities, shifted_tokens)).tolist()
                )
        return ids

    def _insert_markers(
        self, record: Record, type_ids: list[list[int]], fragment_ids: list[list[int]]
    ) -> tuple[IntArray, IntArray]:
        """Return the ids with markers, and each token's truncation priority."""
        groups, depth = [(fragment_ids[0], _OUTSIDE)], 0
        for (_, is_start, role), fragment in zip(_get_boundaries(record), fragment_ids[1:], strict=True):
            argument_marker, type_marker = self._marker_ids[2 * role : 2 * role + 2]
            groups.append(([argument_marker], _MARKER))
            if is_start and type_ids[role]:
                groups.append(([type_marker, *type_ids[role], type_marker], _TYPE))
            depth += 1 if is_start else -1
            groups.append((fragment, _ARGUMENT if depth else _OUTSIDE if fragment is fragment_ids[-1] else _BETWEEN))
        ids = np.array([token_id for group, _ in groups for token_id in group])
        return ids, np.repeat([priority for _, priority in groups], [len(group) for group, _ in groups])

    def _decode_logits(self, encoded: EncodedRecord, logits: Logits, labels: Sequence[Label]) -> Prediction:
        return super()._decode_logits(encoded, logits, labels) | encoded.get_truncation_flag(_TRUNCATED_CONTEXT)

    def decode_outcome(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        probabilities = self._compute_probabilities(logits)
        return super().decode_outcome(encoded, logits) | self._serialize_probabilities(probabilities)

    def _serialize_probabilities(self, probabilities: Probabilities) -> Prediction:
        return {"chances": probabilities.tolist()} if self.main_metric == "auprc" else {}

    def _score_labels(self, gold: list[str], predicted: list[str], probabilities: Probabilities) -> dict[str, float]:
        return compute_relation_metrics(gold, predicted, probabilities, self.spec.labels)

    def compute_reference_scores(self, train: Sequence[Record], records: Sequence[Record]) -> dict[str, float]:
        return {}

    def _embed_records(self, records: Sequence[Record], embed_spans: SpanEmbedder) -> FloatArray:
        return embed_relations(records, embed_spans)

    def _get_baseline_texts(self, record: Record) -> list[str]:
        assert record.arguments
        (first, second), text = sorted(record.arguments), record.text
        order = "<" if first == record.arguments[0] else ">"
        arguments = [f"{span.label}{order}{text[span.start : span.end]}" for span in record.arguments]
        return [text, text[first.end : second.start], *arguments]

    def _decode_margins(self, margins: np.ndarray) -> Prediction:
        return super()._decode_margins(margins) | self._serialize_probabilities(softmax(margins))

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        labels, gold = self.spec.labels, [str(record.label) for record, _ in outcomes]
        if self.main_metric == "accuracy":
            return super().build_bootstrap_scorer(outcomes)
        if self.main_metric == "auprc":
            gold_array, probabilities = np.array(gold), np.array([outcome["chances"] for _, outcome in outcomes])
            return build_index_scorer(
                lambda rows: compute_macro_auprc(gold_array[rows].tolist(), probabilities[rows], labels)
            )
        negative = find_negative_label(labels) or find_negative_label([*labels, *gold])
        counts = [
            count_relation_matches([str(record.label)], [outcome["label"]], negative) for record, outcome in outcomes
        ]
        macro_f1 = partial(compute_relation_macro_f1, has_directions=is_directed([*labels, *gold]))
        return build_count_scorer(counts, macro_f1 if self.main_metric == "macro_f1" else LabelCounts.compute_micro_f1)

    def get_input_schema(self, columns: Collection[str]) -> type[InputSchema]:
        return RelationInput

    @property
    def output_schema(self) -> type[OutputSchema]:
        return RelationOutput

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        return [{"text": text, "subject": first, "object": second} for text, first, second, _ in EXAMPLE_SENTENCES]

    @property
    def _markers(self) -> list[str]:
        return [self.tokenizer.decode_token(token_id).strip() for token_id in self._marker_ids]

    def format_tokenizer_inputs(self, row: Mapping[str, Any]) -> list[str]:
        text = row["text"]
        for argument, marker in zip((row["subject"], row["object"]), self._markers[::2], strict=True):
            text = text.replace(argument, f" {marker} {argument} {marker}")
        return [text.replace("  ", " ")]

    def describe_input_format(self) -> str:
        templates = [
            f"{marker} {f'{type_marker} type {type_marker} ' * self.spec.reads_types}{role} {marker}"
            for role, (marker, type_marker) in zip(("subject", "object"), batched(self._markers, 2), strict=True)
        ]
        return (
            f"In another runtime, write the arguments as `{templates[0]}` and `{templates[1]}`, each after a space."
            + " A type is in lower case, with spaces for underscores." * self.spec.reads_types
        )


def _has_argument_types(record: Record) -> bool:
    return any(span.label for span in record.arguments or ())


def _get_boundaries(record: Record) -> list[tuple[int, bool, int]]:
    """Return `(offset, is_start, role)` for both arguments, ordered so that the markers of nested arguments nest."""
    assert record.arguments
    boundaries = []
    for role, (start, end, _) in enumerate(record.arguments):
        boundaries += [(start, True, -end, role, role), (end, False, -start, -role, role)]
    return [(offset, is_start, role) for offset, is_start, _, _, role in sorted(boundaries)]


def _split_fragments(record: Record) -> list[str]:
    """Return the two types and the five text fragments around the markers. Text after a marker gets a leading space."""
    assert record.arguments
    offsets = [0, *(offset for offset, _, _ in _get_boundaries(record)), len(record.text)]
    first, *others = (record.text[start:end].strip() for start, end in pairwise(offsets))
    types = [span.label.replace("_", " ").lower() for span in record.arguments]
    return [*(text and f" {text}" for text in types), first, *(text and f" {text}" for text in others)]


def _select_tokens(priorities: IntArray, capacity: int) -> IntArray:
    """Return the indices of up to `capacity` tokens, selected by priority and then by distance from a marker."""
    indices = np.arange(len(priorities))
    if len(priorities) <= capacity:
        return indices
    distances = np.abs(indices[:, None] - indices[priorities == _MARKER]).min(axis=1)
    return np.sort(np.lexsort((distances, priorities))[:capacity])
