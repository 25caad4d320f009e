"""The input and output schemas of the tasks. They define the OpenAPI document and the columns of CSV output."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from clozekit.schemas.results import Label

Id = Annotated[StrictStr, Field(max_length=256)] | StrictInt | None
Truncated = Annotated[bool | None, Field(description="True if the input exceeds the length limit. Otherwise absent.")]


class InputSchema(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    id: Id = Field(None, description="Copied to the prediction.")


class TextInput(InputSchema):
    text: str


class PairInput(TextInput):
    text2: str


class TextOrPairInput(TextInput):
    text2: str | None = None


class WordsInput(InputSchema):
    text: str | None = None
    tokens: list[str] | None = Field(None, description="Pre-split words, with or without the text. Each gets a tag.")


class QuestionInput(InputSchema):
    question: str
    context: str


class QueryOrPassageInput(InputSchema):
    """With both, the prediction is their score. With one, it is that text's embedding."""

    query: str | None = None
    passage: str | None = None


class ChoicesInput(InputSchema):
    question: str
    choices: list[str]
    context: str | None = None


class Argument(BaseModel):
    model_config = InputSchema.model_config

    text: str | None = None
    start: int | None = None
    end: int | None = None
    type: str | None = None


class RelationInput(TextInput):
    subject: str | Argument | None = Field(None, description="Or mark it in the text, with <e1> and </e1>.")
    object: str | Argument | None = Field(None, description="Or mark it in the text, with <e2> and </e2>.")


class OutputSchema(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Attribution(OutputSchema):
    """A word and its contribution to the prediction. Offsets count code points, and `end` is exclusive."""

    start: int
    end: int
    text: str
    score: float


class ExplanationOutput(OutputSchema):
    attributions: list[Attribution] | None = Field(None, description="With explain: the words of text.")
    attributions2: list[Attribution] | None = Field(None, description="With explain: the words of text2.")


class ScoredLabel(OutputSchema):
    label: Label
    score: float


class LabelOutput(OutputSchema):
    label: Label | None = Field(description="Null if the score is below the server's --min-score.")
    score: float
    candidates: list[ScoredLabel] | None = None


class RelationOutput(LabelOutput):
    truncated: Truncated = None


class MultiLabelOutput(OutputSchema):
    labels: list[Label]
    scores: list[float]
    candidates: list[ScoredLabel] | None = None


class ScoredChoice(OutputSchema):
    label: int = Field(description="The index of the choice, from 0.")
    choice: str
    score: float


class ChoiceOutput(ScoredChoice):
    candidates: list[ScoredChoice] | None = None
    truncated: Truncated = None


class ScoreOutput(OutputSchema):
    score: float


class ScoreOrEmbeddingOutput(OutputSchema):
    score: float | None = None
    embedding: list[float] | None = None
    truncated: Truncated = None


class EmbeddingOutput(OutputSchema):
    embedding: list[float]
    embedding2: list[float] | None = None
    truncated: Truncated = None


class Entity(OutputSchema):
    """Offsets count code points, and `end` is exclusive."""

    start: int
    end: int
    label: str
    text: str
    score: float | None = None


class EntitiesOutput(OutputSchema):
    entities: list[Entity]
    tags: list[str] | None = None


class Answer(OutputSchema):
    """Offsets count code points of the context. They are null if there is no answer."""

    answer: str
    start: int | None
    end: int | None
    score: float


class AnswerOutput(Answer):
    candidates: list[Answer] | None = None
    truncated: Truncated = None


class MaskCandidate(OutputSchema):
    mask: int
    token: str
    score: float
    text: str


class MaskOutput(OutputSchema):
    candidates: list[MaskCandidate]


class MaskOrNextSentenceOutput(OutputSchema):
    candidates: list[MaskCandidate] | None = None
    is_next: bool | None = None
    score: float | None = None
