"""Attributes a prediction to the words of its input, by deleting words and measuring the change in the output.

It needs only forward passes, so it works with every backend.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from clozekit.errors import ClozekitError
from clozekit.inference.predictor import Backend, iter_record_logits, try_encode_records
from clozekit.schemas.records import Record, Span
from clozekit.tasks.base import EncodedRecord, ExplainedOutput, Prediction, Task
from clozekit.text.word_spans import UNSPACED_CHARACTER, find_words, join_words

ATTRIBUTION_KEYS = ("attributions", "attributions2")  # for `text` and `text2`
_TOKEN_BUDGET = 20_000  # per record, over all of its copies with deleted words
_PASSAGE_BYTES = 600  # of UTF-8, so that a passage has a similar number of tokens in each script
_PART_COUNT = 16  # the number of parts that a group is split into, if the budget does not allow one per word
_MAX_CHARACTERS_PER_TOKEN = 10  # so that the budget also limits text that is tokenized and then dropped


class _Word(NamedTuple):
    text_index: int  # 1 for the second text of a pair
    span: Span


class _Passage(NamedTuple):
    """The words that the model receives together, and its output for them."""

    words: list[_Word]
    output: float
    token_count: int


class _Group(NamedTuple):
    """Words that are deleted from a passage together, and the resulting decrease in its output."""

    passage: _Passage
    words: list[_Word]
    effect: float


def explain_records(backend: Backend, task: Task, records: Sequence[Record]) -> Iterator[Prediction | ClozekitError]:
    """Yield each record's prediction with its attributions, or the error with which the task rejected it."""
    for encoded in try_encode_records(task, records):
        try:
            yield _explain_record(backend, task, encoded) if isinstance(encoded, EncodedRecord) else encoded
        except ClozekitError as error:
            yield error


def _explain_record(backend: Backend, task: Task, encoded: EncodedRecord) -> Prediction:
    ((_, logits),) = iter_record_logits(backend, [encoded])
    explainer = _Explainer(backend, task, encoded.record, task.select_explained_output(encoded, logits))
    return task.decode_prediction(encoded, logits) | explainer.compute_attributions()


class _Explainer:
    def __init__(self, backend: Backend, task: Task, record: Record, compute_output: ExplainedOutput) -> None:
        self._backend, self._task, self._record, self._compute_output = backend, task, record, compute_output
        self._texts = [text for text in (record.text, record.text2) if text is not None]
        self._boundaries = sorted({offset for span in record.arguments or () for offset in (span.start, span.end)})

    def compute_attributions(self) -> Prediction:
        words_by_text = [self._find_words(text_index) for text_index in range(len(self._texts))]
        scores = defaultdict(list)  # a word of a pair may be in several passages
        for group in self._compute_groups(words_by_text):
            for word in group.words:
                scores[word].append(group.effect / len(group.words))
        return {
            key: [self._format_attribution(word, sum(scores[word]) / len(scores[word])) for word in words]
            for key, words in zip(ATTRIBUTION_KEYS, words_by_text, strict=False)
        }

    def _find_words(self, text_index: int) -> list[_Word]:
        text = self._texts[text_index]
        token_starts = self._task.tokenizer.locate([text])[0].starts.tolist() if UNSPACED_CHARACTER.search(text) else []
        return [_Word(text_index, span) for span in find_words(text, token_starts, self._boundaries)]

    def _format_attribution(self, word: _Word, score: float) -> Prediction:
        start, end, _ = word.span
        input_start = start
        for marker in self._record.marker_spans:
            input_start += marker.end - marker.start if marker.start <= input_start else 0
        text = self._texts[word.text_index][start:end]
        return {"start": input_start, "end": input_start + len(text), "text": text, "score": score}

    def _compute_groups(self, words_by_text: list[list[_Word]]) -> list[_Group]:
        """Return groups that cover each passage: single words, or as small as the budget allows."""
        *passages, empty_passage = self._evaluate_passages([*self._split_passages(words_by_text), []])
        groups = [_Group(passage, passage.words, passage.output - empty_passage.output) for passage in passages]
        if sum(len(passage.words) * passage.token_count for passage in passages) <= _TOKEN_BUDGET:
            return self._split_groups(groups, max(len(passage.words) for passage in passages), _TOKEN_BUDGET)
        for _ in range(2):
            groups = self._split_groups(groups, _PART_COUNT, _TOKEN_BUDGET // 2)
        return groups

    def _split_passages(self, words_by_text: list[list[_Word]]) -> list[list[_Word]]:
        """Split long texts into passages of similar size. The passages of a pair have words of both texts."""
        if self._record.arguments:  # the task truncates the text around the arguments
            return words_by_text
        chunks_by_text = list(map(_split_by_bytes, self._texts, words_by_text))
        count = max(map(len, chunks_by_text))
        return [
            [word for chunks in chunks_by_text for word in chunks[index * len(chunks) // count]]
            for index in range(count)
        ]

    def _split_groups(self, groups: list[_Group], max_part_count: int, token_budget: int) -> list[_Group]:
        """Replace the groups with the largest absolute effects by their parts, within `token_budget`."""
        unchanged_groups, parts = [], []
        for group in sorted(groups, key=lambda group: -abs(group.effect)):
            part_count = min(len(group.words), max_part_count, token_budget // group.passage.token_count)
            if part_count < 2:
                unchanged_groups.append(group)
                continue
            token_budget -= part_count * group.passage.token_count
            bounds = [len(group.words) * index // part_count for index in range(part_count + 1)]
            parts += [(group.passage, group.words[start:end]) for start, end in pairwise(bounds)]
        remainders = self._evaluate_passages([sorted({*passage.words} - {*words}) for passage, words in parts])
        return unchanged_groups + [
            _Group(passage, words, passage.output - remainder.output)
            for (passage, words), remainder in zip(parts, remainders, strict=True)
        ]

    def _evaluate_passages(self, word_lists: list[list[_Word]]) -> list[_Passage]:
        encoded_records = self._task.encode_records(list(map(self._build_record, word_lists)))
        logits_by_index = dict(iter_record_logits(self._backend, encoded_records))
        return [
            _Passage(words, self._compute_output(encoded, logits_by_index[index]), _count_tokens(encoded))
            for index, (words, encoded) in enumerate(zip(word_lists, encoded_records, strict=True))
        ]

    def _build_record(self, words: list[_Word]) -> Record:
        """Return the record with only `words`."""
        if self._record.arguments:
            return self._build_relation_record([word.span for word in words], self._record.arguments)
        texts = [
            join_words(text, [word.span for word in words if word.text_index == text_index])
            for text_index, text in enumerate(self._texts)
        ]
        return self._record._replace(text=texts[0], text2=texts[1] if texts[1:] else None)

    def _build_relation_record(self, spans: list[Span], arguments: tuple[Span, Span]) -> Record:
        """Each fragment between argument boundaries ends with a space, so that no argument becomes empty."""
        text, bounds = self._record.text, sorted({0, *self._boundaries, len(self._record.text)})
        fragments = [
            join_words(text, [span for span in spans if start <= span.start < end]) + " "
            for start, end in pairwise(bounds)
        ]
        offsets = dict(zip(bounds, accumulate(map(len, fragments), initial=0), strict=True))
        first, second = (Span(offsets[start], offsets[end], label) for start, end, label in arguments)
        return self._record._replace(text="".join(fragments), arguments=(first, second))


def _split_by_bytes(text: str, words: list[_Word]) -> list[list[_Word]]:
    """Split `words` into at least one chunk. The chunks have similar sizes, of about `_PASSAGE_BYTES` at most."""
    ends = [0, *(word.span.end for word in words)]
    byte_offsets = list(accumulate((len(text[start:end].encode()) for start, end in pairwise(ends)), initial=0))
    chunk_count, chunks = -(-byte_offsets[-1] // _PASSAGE_BYTES), defaultdict(list)
    for word, byte_end in zip(words, byte_offsets[1:], strict=True):
        chunks[(byte_end - 1) * chunk_count // byte_offsets[-1]].append(word)
    return list(chunks.values()) or [[]]


def _count_tokens(encoded: EncodedRecord) -> int:
    character_count = len(encoded.record.text) + len(encoded.record.text2 or "")
    token_count = sum(int(example.lengths.sum()) for example in encoded.examples)
    return max(token_count, character_count // _MAX_CHARACTERS_PER_TOKEN, 1)
