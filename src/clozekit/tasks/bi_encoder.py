"""Embeddings of single texts, and similarity scores from the embeddings of a pair."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.batching.batch import Batch, HeadInput
from clozekit.data.parsers.base import RecordSchema
from clozekit.data.parsers.scores import SCORED_PAIR_SCHEMA, TEXT_SCHEMA
from clozekit.errors import ClozekitError
from clozekit.schemas import predictions as schemas
from clozekit.schemas.manifest import SimilarityFunction, TaskSpec
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Logits, Prediction, Task, TrainingDefaults
from clozekit.tasks.common.issues import TRUNCATED_TEXTS, DataIssue, find_length_issues
from clozekit.tasks.similarity import SimilarityTask

EMBEDDING_HEAD = "embedding"
_EMBEDDING_KEYS = ("embedding", "embedding2")
_MIN_EMBEDDING_COSINE = 0.99  # minimum cosine between an export's embedding and the original's
_NEGATIVE_COSINE_SLOPE = 1e-6
# As in sentence-transformers, distances are negated, so that a higher score always means more similar.
_SIMILARITY_FUNCTIONS: dict[SimilarityFunction, Callable[[FloatArray, FloatArray], Any]] = {
    "cosine": lambda first, second: compute_cosine(first, second),
    "dot": np.dot,
    "euclidean": lambda first, second: -np.linalg.norm(first - second),
    "manhattan": lambda first, second: -np.abs(first - second).sum(),
}


class SiameseTask(SimilarityTask):
    """A bi-encoder. Cosines from 0 to 1 map linearly to the score range of the training data."""

    description = "A model that embeds texts, and scores their similarity"
    pipeline_tag = "sentence-similarity"
    defaults = TrainingDefaults(learning_rate=2e-5, saves_full_length=True)
    record_schema = SCORED_PAIR_SCHEMA
    head = EMBEDDING_HEAD
    problem_type = None
    published_fields: ClassVar[Mapping[str, Any]] = {}

    @property
    def output_transform(self) -> None:
        return None

    @property
    def _scale_and_shift(self) -> tuple[float, float]:
        low, high = self.spec.score_range or (0.0, 1.0)
        return high - low, low

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        for record, segments in zip(records, self._tokenize_segments(records), strict=True):
            text_windows = list(map(self._build_text_windows, segments))
            examples = [window for windows in text_windows for window in windows]
            if with_targets:
                text_bags = [self._split_into_bags(windows) for windows in text_windows]
                examples = [
                    self._build_training_example(record, [bags[index % len(bags)] for bags in text_bags])
                    for index in range(max(map(len, text_bags)))
                ]
            longest_ids = max(segments, key=len)
            issues = find_length_issues([longest_ids], max(map(len, text_windows)))
            if self._truncates_texts and len(longest_ids) > self.window_builder.get_token_capacity():
                issues = [DataIssue(TRUNCATED_TEXTS, f"{len(longest_ids):,} tokens")]
            yield EncodedRecord(record, examples, len(text_windows[0]), issues)

    def _get_input_texts(self, record: Record) -> list[str]:
        return [self.spec.prompt + text for text in (record.text, record.text2) if text is not None]

    @property
    def _truncates_texts(self) -> bool:
        return bool(self.spec.truncation_side) and self.spec.stride is None

    @cached_property
    def _prompt_length(self) -> int:
        """The number of tokens in the prompt. A trailing space may belong to the first token of the text."""
        return len(self.tokenizer.encode_to_ids([self.spec.prompt.rstrip()])[0])

    @cached_property
    def _pooling_start(self) -> int:
        """The position of the first pooled token. As in sentence-transformers, a trailing space counts as prompt."""
        if not (self.spec.excludes_prompt and self.spec.prompt):
            return 0
        return self.window_builder.get_text_offset() + len(self.tokenizer.encode_to_ids([self.spec.prompt])[0])

    def _build_text_windows(self, ids: list[int]) -> list[Batch]:
        """Truncate one text, or split it into windows that each start with the prompt."""
        capacity = self.window_builder.get_token_capacity()
        if capacity <= self._prompt_length:
            raise ClozekitError(
                f"The prompt has {self._prompt_length} tokens, so no text fits in the maximum length of "
                f"{self.spec.max_length}. Shorten the prompt, or increase --max-length."
            )
        if self._truncates_texts:
            return [self._build_text_window(ids[-capacity:] if self.spec.truncation_side == "left" else ids[:capacity])]
        prompt_ids, text_ids = ids[: self._prompt_length], ids[self._prompt_length :]
        ranges = self.window_builder.compute_ranges(len(text_ids), capacity - len(prompt_ids))
        return [self._build_text_window(prompt_ids + text_ids[start:end]) for start, end in ranges]

    def _build_text_window(self, ids: list[int]) -> Batch:
        start = min(self._pooling_start, self.window_builder.get_text_offset() + len(ids))
        return self.window_builder.build_example([ids], {self.head: HeadInput(np.array([start]))})

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        embeddings = compute_embeddings(encoded, logits, self.spec)
        return self._decode_embeddings(embeddings) | encoded.get_truncation_flag(TRUNCATED_TEXTS)

    def _decode_embeddings(self, embeddings: list[FloatArray]) -> Prediction:
        if len(embeddings) == 1:
            return {"embedding": embeddings[0].tolist()}
        similarity = float(_SIMILARITY_FUNCTIONS[self.spec.similarity_function or "cosine"](*embeddings))
        if self.spec.score_range:
            # Negative cosines stay in the score range, and keep their order. Earlier models clip them to 0.
            slope = _NEGATIVE_COSINE_SLOPE if self.spec.similarity_function else 0
            similarity = max(similarity, slope * (1 + similarity))
        scale, shift = self._scale_and_shift
        return {"score": shift + scale * similarity}

    def compute_agreement(self, expected: Sequence[Prediction], actual: Sequence[Prediction]) -> float:
        tolerance = self._compute_score_tolerance(expected)
        return fmean(compare_embedding_outputs(*pair, tolerance) for pair in zip(expected, actual, strict=True))

    @property
    def input_record_schema(self) -> RecordSchema:
        return TEXT_SCHEMA

    def get_input_schema(self, columns: Collection[str]) -> type[schemas.InputSchema]:
        return schemas.TextOrPairInput

    @property
    def output_schema(self) -> type[schemas.OutputSchema]:
        return schemas.ScoreOrEmbeddingOutput

    @property
    def output_fields(self) -> list[str]:
        return [name for name in super().output_fields if name != "truncated" or self._truncates_texts]


class EmbeddingTask(SiameseTask):
    """Embeddings from the encoder of any model."""

    description = "A model that embeds texts"
    pipeline_tag = "feature-extraction"
    metric_names = ()
    is_explainable = False

    def _decode_embeddings(self, embeddings: list[FloatArray]) -> Prediction:
        return {key: embedding.tolist() for key, embedding in zip(_EMBEDDING_KEYS, embeddings, strict=False)}

    @property
    def output_schema(self) -> type[schemas.OutputSchema]:
        return schemas.EmbeddingOutput

    build_example_rows = Task.build_example_rows


def compute_embeddings(encoded: EncodedRecord, logits: Logits, spec: TaskSpec) -> list[FloatArray]:
    """Return the embedding of each of the record's one or two texts."""
    vectors, first_window_count = logits[EMBEDDING_HEAD], encoded.decoding_context
    text_windows = vectors[:first_window_count], vectors[first_window_count:]
    return [average_windows(rows, spec) for rows in text_windows if len(rows)]


def average_windows(vectors: FloatArray, spec: TaskSpec) -> FloatArray:
    """Return one text's embedding. As in sentence-transformers, `embedding_size` applies last."""
    mean: FloatArray = vectors.mean(axis=0)
    return (mean if spec.skips_normalization else normalize_vector(mean))[: spec.embedding_size]


def compute_cosine(first: FloatArray, second: FloatArray) -> float:
    return float(np.clip(normalize_vector(first) @ normalize_vector(second), -1, 1))


def compare_embedding_outputs(first: Prediction, second: Prediction, score_tolerance: float) -> bool:
    """Return whether two predictions have nearly the same score or embeddings."""
    if "score" in first:
        return bool(abs(first["score"] - second["score"]) <= score_tolerance)
    vector_pairs = (np.array([first[key], second[key]]) for key in _EMBEDDING_KEYS if key in first)
    return all(compute_cosine(*pair) >= _MIN_EMBEDDING_COSINE for pair in vector_pairs)


def normalize_vector(vector: FloatArray) -> FloatArray:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
