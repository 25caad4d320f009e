"""The base class of tasks that tag tokens. Each token is tagged once, in the window where it has most context."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from clozekit.arrays import IntArray
from clozekit.batching.batch import HeadInput
from clozekit.batching.spans import SpanAlignment
from clozekit.batching.windows import IndexRange, compute_max_context_ranges
from clozekit.data.parsers.tagged_text import TAGGED_TEXT_SCHEMA
from clozekit.errors import ClozekitError
from clozekit.schemas.predictions import EntitiesOutput, InputSchema, OutputSchema, WordsInput
from clozekit.schemas.records import Record, Span
from clozekit.tasks.base import EncodedRecord, Prediction, Task, TrainingDefaults
from clozekit.tasks.common.issues import find_length_issues
from clozekit.tokens.tokenizer import TokenOffsets

# Takes the tokens that a window tags, all of its tokens, and the position of its first text token in the example.
CharacterInputBuilder = Callable[[IndexRange, IndexRange, int], HeadInput]


class TokenTaggingTask(Task):
    pipeline_tag = "token-classification"
    record_schema = TAGGED_TEXT_SCHEMA
    option_names = frozenset({"min_score", "exact_spans"})
    # Every token is a target, so a few long documents give as much signal as many sentences.
    defaults = TrainingDefaults(
        learning_rate=6e-5, min_steps=2400, tokens_per_batch=1000, drops_top_layers=True, distillation_factor=2
    )
    head = "tags"
    reads_all_tokens = True
    render_expression = "[highlightSpans(row.text, prediction.entities), showSpanScores(prediction.entities)]"

    @property
    def tag_heads(self) -> list[str]:
        """The heads that each predict one tag per token."""
        return [self.head]

    def validate_gold(self, records: Sequence[Record]) -> None:
        if has_word_tags(records) == self.predicts_entities:
            annotations = {True: "entities", False: "a tag for every word"}
            raise ClozekitError(
                f"{records[0].location}: this data has {annotations[not self.predicts_entities]}, and the model "
                f"predicts {annotations[self.predicts_entities]}. Select another column with --label, or other data."
            )
        super().validate_gold(records)

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        tokenized_texts = self.tokenize_with_offsets([record.text for record in records])
        max_token_count = self.window_builder.get_token_capacity() if self.truncates_texts else None
        for record, tokens in zip(records, tokenized_texts, strict=True):
            kept_tokens = TokenOffsets(*(values[:max_token_count] for values in tokens))
            yield self._encode_record(record, kept_tokens, with_targets)

    def _encode_record(self, record: Record, tokens: TokenOffsets, with_targets: bool) -> EncodedRecord:
        raise NotImplementedError

    def _encode_windows(
        self,
        record: Record,
        alignment: SpanAlignment,
        targets: Sequence[IntArray] | None,
        build_character_input: CharacterInputBuilder,
    ) -> EncodedRecord:
        """`targets` has a tag per token for each of `tag_heads`."""
        ids, text_offset, examples = alignment.tokens.ids, self.window_builder.get_text_offset(), []
        windows = self.window_builder.compute_ranges(len(ids), self.window_builder.get_token_capacity())
        for window, (start, end) in zip(windows, compute_max_context_ranges(windows), strict=True):
            positions = np.arange(start, end) + (text_offset - window[0])
            head_inputs = {
                head: HeadInput(positions, None if targets is None else targets[index][start:end])
                for index, head in enumerate(self.tag_heads)
            }
            if self.character_head and self.spec.exact_spans:
                head_inputs[self.character_head] = build_character_input((start, end), window, text_offset)
            examples.append(self.window_builder.build_example([ids[slice(*window)]], head_inputs))
        issues = find_length_issues([ids], len(windows))
        return EncodedRecord(record, examples, alignment if targets is None else None, issues)

    def get_entities(self, prediction: Prediction) -> list[Span]:
        return [Span(entity["start"], entity["end"], entity["label"]) for entity in prediction["entities"]]

    def get_input_schema(self, columns: Collection[str]) -> type[InputSchema]:
        return WordsInput

    @property
    def output_schema(self) -> type[OutputSchema]:
        return EntitiesOutput

    def compute_agreement(self, expected: Sequence[Prediction], actual: Sequence[Prediction]) -> float:
        """Return the F1 between the two sets of spans."""
        expected_spans, actual_spans = (
            {(index, span) for index, prediction in enumerate(predictions) for span in self.get_entities(prediction)}
            for predictions in (expected, actual)
        )
        span_count = len(expected_spans) + len(actual_spans)
        return 2 * len(expected_spans & actual_spans) / span_count if span_count else 1.0


def get_word_tags(record: Record) -> list[str]:
    return [word.label for word in record.words or () if word.label]


def has_word_tags(records: Sequence[Record]) -> bool:
    return any(map(get_word_tags, records))


def serialize_span(span: Span, text: str) -> Prediction:
    return span._asdict() | {"text": text[span.start : span.end]}
