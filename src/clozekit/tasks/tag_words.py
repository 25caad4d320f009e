"""One tag per word, such as its part of speech.

A token's target is the tag of the word in which it starts. The character head predicts where words start in raw text,
and tags those that start inside a token, as many Japanese words do.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from clozekit.arrays import IntArray
from clozekit.baselines.interface import MAJORITY_BASELINE, Baseline, BaselinePredictor
from clozekit.baselines.word_windows import WORD_WINDOW_BASELINE, fit_word_window_svm
from clozekit.batching.batch import IGNORE_INDEX, HeadInput
from clozekit.batching.character_features import SPACE
from clozekit.batching.spans import SpanAlignment
from clozekit.batching.windows import IndexRange
from clozekit.metrics.classification import compute_classification_metrics
from clozekit.metrics.entities import compute_entity_metrics, count_entity_matches
from clozekit.metrics.label_counts import LabelCounts
from clozekit.schemas.records import Record, Span
from clozekit.tasks.base import EncodedRecord, Logits, Outcomes, Prediction, RecordLogitPairs
from clozekit.tasks.common.bootstrap_scorers import COUNT_METRICS, BootstrapScorer, build_count_scorer
from clozekit.tasks.common.issues import UNREACHABLE_SPANS, DataIssue
from clozekit.tasks.common.labels import count_labels
from clozekit.tasks.common.metric_reports import MetricReport, build_label_report
from clozekit.tasks.common.prediction_errors import Misprediction, describe_span_error
from clozekit.tasks.tagging_base import TokenTaggingTask, get_word_tags, serialize_span
from clozekit.tokens.tokenizer import TokenOffsets

WORD_START_HEAD = "word_starts"  # the character head. Class 0 means that no word starts, and class i + 1 is tag i


class WordTaggingTask(TokenTaggingTask):
    description = "A model that tags every word"
    character_head = WORD_START_HEAD
    metric_names = ("accuracy", "macro_f1", "raw_text_f1")
    extended_outcome_metrics = ("raw_text_f1",)
    error_measure = "error rate"
    get_gold_labels = staticmethod(get_word_tags)

    @property
    def known_labels(self) -> Collection[str]:
        return self.label_ids

    def _encode_record(self, record: Record, tokens: TokenOffsets, with_targets: bool) -> EncodedRecord:
        alignment, words = SpanAlignment(record.text, tokens, merge_words=True), record.words or ()
        token_targets, character_targets = self._build_targets(alignment, words) if with_targets else (None, None)

        def build_start_input(tagged_range: IndexRange, window: IndexRange, text_offset: int) -> HeadInput:
            characters = alignment.get_token_characters(tagged_range)
            targets = None if character_targets is None else character_targets[characters]
            return alignment.build_character_input(characters, window, text_offset)._replace(targets=targets)

        encoded = self._encode_windows(
            record, alignment, None if token_targets is None else [token_targets], build_start_input
        )
        if not self.spec.exact_spans:
            token_starts = set(tokens.starts.tolist())
            encoded.issues += [
                DataIssue(UNREACHABLE_SPANS, f"{alignment.format_span(word)} starts inside a token")
                for word in words
                if word.label and word.start not in token_starts
            ]
        return encoded

    def _build_targets(self, alignment: SpanAlignment, words: Sequence[Span]) -> tuple[IntArray, IntArray]:
        """Return the targets of the tokens and of the characters."""
        if not words:
            return np.full(len(alignment.tokens.ids), IGNORE_INDEX), np.full(len(alignment.text), IGNORE_INDEX)
        starts, ends = np.array([word[:2] for word in words]).T
        tags = np.array([self.label_ids[word.label] for word in words])
        character_targets = np.zeros(len(alignment.text), np.int64)
        character_targets[starts] = tags + 1
        return tags[ends[:-1].searchsorted(alignment.tokens.starts, "right")], character_targets

    def _decode_tags(self, alignment: SpanAlignment, logits: Logits, word_starts: IntArray) -> list[str]:
        tags, starts_token = np.zeros(len(word_starts), np.int64), np.zeros(len(word_starts), bool)
        if len(alignment.tokens.ids):
            token_indices = alignment.token_indices[word_starts]
            tags = logits[self.head][token_indices].argmax(axis=1)
            starts_token = alignment.tokens.starts[token_indices] == word_starts
        if WORD_START_HEAD in logits:
            tags = np.where(starts_token, tags, logits[WORD_START_HEAD][word_starts, 1:].argmax(axis=1))
        return [self.spec.labels[tag] for tag in tags.tolist()]

    def _segment_and_tag(self, encoded: EncodedRecord, logits: Logits) -> list[Span]:
        """Predict the words of the raw text, and their tags."""
        alignment: SpanAlignment = encoded.decoding_context
        is_visible = alignment.character_classes != SPACE
        is_start = np.zeros(len(is_visible), bool)
        if (start_logits := logits.get(WORD_START_HEAD)) is not None:
            logit_margins = start_logits[:, 1:] - start_logits[:, :1]
            clipped_margins = np.minimum(logit_margins, 1)
            start_odds = np.exp(clipped_margins).sum(axis=1)
            is_start[:-1] = start_odds > 1
        else:
            is_start[alignment.starts] = True
        is_start = is_visible & (is_start | ~np.roll(is_visible, 1))
        starts, boundaries = is_start.nonzero()[0], (is_start | ~is_visible).nonzero()[0]
        ends = boundaries[boundaries.searchsorted(starts, "right")]
        return list(map(Span, starts.tolist(), ends.tolist(), self._decode_tags(alignment, logits, starts)))

    def _tag_input_words(self, encoded: EncodedRecord, logits: Logits) -> list[str]:
        word_starts = np.array([word.start for word in encoded.record.words or ()], np.int64)
        return self._decode_tags(encoded.decoding_context, logits, word_starts)

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        text, words = encoded.record.text, encoded.record.words
        if words is None:
            return {"entities": [serialize_span(word, text) for word in self._segment_and_tag(encoded, logits)]}
        tags = self._tag_input_words(encoded, logits)
        entities = [serialize_span(word._replace(label=tag), text) for word, tag in zip(words, tags, strict=True)]
        return {"entities": entities, "tags": tags}

    def decode_outcome(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        segmentation = {"found": self._segment_and_tag(encoded, logits)} if self.main_metric == "raw_text_f1" else {}
        return {"tags": self._tag_input_words(encoded, logits)} | segmentation

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        gold_words, predicted, predicted_words = [], [], []
        for encoded, logits in outputs:  # streamed, since there is one logit per character and tag
            gold_words.append(encoded.record.words or ())
            predicted += self._tag_input_words(encoded, logits)
            predicted_words.append(self._segment_and_tag(encoded, logits))
        gold = [word.label for words in gold_words for word in words]
        scores = compute_classification_metrics(gold, predicted) | {
            "raw_text_f1": compute_entity_metrics(gold_words, predicted_words)["f1"]
        }
        return build_label_report({name: scores[name] for name in self.metric_names}, gold, predicted)

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        if self.main_metric == "raw_text_f1":  # both baselines need the gold segmentation
            return {}
        return {MAJORITY_BASELINE: self._fit_majority_baseline, WORD_WINDOW_BASELINE: self._fit_svm_baseline}

    def _fit_majority_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        ((tag, _),) = count_labels(train, get_word_tags).most_common(1)
        return lambda records: [{"tags": [tag] * len(record.words or ())} for record in records]

    def _fit_svm_baseline(self, train: Sequence[Record]) -> BaselinePredictor:
        targets = [self.label_ids[word.label] for record in train for word in record.words or ()]
        compute_margins, labels = fit_word_window_svm(train, targets, len(self.label_ids)), self.spec.labels
        return lambda records: [
            {"tags": [labels[index] for index in margins.argmax(axis=1)]} for margins in compute_margins(records)
        ]

    def redact_record(self, record: Record) -> Record:
        return Record("", words=record.words)

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        def count_matches(record: Record, outcome: Prediction) -> LabelCounts:
            if self.main_metric == "raw_text_f1":
                return count_entity_matches([record.words or ()], [list(map(tuple, outcome["found"]))])
            return LabelCounts.from_labels([word.label for word in record.words or ()], outcome["tags"])

        return build_count_scorer([count_matches(*pair) for pair in outcomes], COUNT_METRICS[self.main_metric])

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        for record, outcome in outcomes:
            pairs = zip(record.words or (), outcome["tags"], strict=True)
            errors = {word: word._replace(label=tag) for word, tag in pairs if word.label != tag}
            error_rate = len(errors) / (len(outcome["tags"]) or 1)
            yield from describe_span_error(record, errors, dict.fromkeys(errors.values(), error_rate))

    def iter_label_pairs(self, record: Record, outcome: Prediction) -> Iterable[tuple[str, str]]:
        return zip((word.label for word in record.words or ()), outcome["tags"], strict=True)
