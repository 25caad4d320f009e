"""The record types, which represent the examples of every task."""

from typing import NamedTuple

ClassProbabilities = tuple[tuple[str, float], ...]


class Span(NamedTuple):
    """A range of character offsets in the unmodified text of a record. `end` is exclusive."""

    start: int
    end: int
    label: str = ""


class Record(NamedTuple):
    """One example. A field is None if the task does not use it or the row does not provide it."""

    text: str  # for question answering, the context
    text2: str | None = None
    label: str | None = None  # a class or a relation
    group: str | None = None  # the records of a group are assigned to the same split
    location: str = "the input"  # the source and line, for messages
    split: str | None = None  # train, dev or test, if the source contains several splits
    labels: tuple[str, ...] | None = None  # for multi-label classification; may be empty
    score: float | None = None
    entities: tuple[Span, ...] | None = None  # sorted by offset
    words: tuple[Span, ...] | None = None  # the source's word segmentation; labelled for word tagging
    arguments: tuple[Span, Span] | None = None  # subject and object, labelled with their entity types
    question: str | None = None
    answers: tuple[str, ...] | None = None  # empty for an unanswerable question
    answer_spans: tuple[Span, ...] = ()  # one per answer that was located in the context
    answer_was_moved: bool = False  # the first answer span does not start at the annotated offset
    probabilities: ClassProbabilities | None = None  # soft labels; `label` or `labels` has the most probable classes
    marker_spans: tuple[Span, ...] = ()  # in an unlabelled row, the input offsets of markers that `text` omits
    choices: tuple[str, ...] | None = None  # `label` is then an index into them
    negatives: tuple[str, ...] = ()  # passages that are not relevant to `question`
    distractors: tuple[str, ...] = ()  # this record's share of the other passages that an evaluation ranks

    @property
    def texts(self) -> list[str]:
        """The non-empty texts that a model is trained on."""
        return list(filter(None, (self.text, self.text2, self.question, *(self.choices or ()), *self.negatives)))

    @property
    def is_search_pair(self) -> bool:
        """Whether `question` is a query, and `score` the relevance of the passage in `text`."""
        return self.question is not None and self.score is not None

    @property
    def is_single_text(self) -> bool:
        return self.text2 is None and self.question is None and self.arguments is None and self.choices is None

    @property
    def inputs(self) -> tuple[object, ...]:
        """The fields that the model receives."""
        return self.text.strip(), (self.text2 or "").strip(), self.question, self.arguments, *sorted(self.choices or ())


class ParsedRecords(NamedTuple):
    rows: list[Record]
    columns: dict[str, str]  # by role, the column names to save with a model
