"""Dense retrieval: a bi-encoder that is trained with in-batch negatives to rank passages for a query."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain, islice
from typing import Any, NamedTuple, Self

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.baselines.bm25 import iter_bm25_scores
from clozekit.baselines.interface import Baseline
from clozekit.batching.batch import Batch
from clozekit.batching.contrastive import ContrastiveDataset, TrainingPair
from clozekit.data.parsers.base import RecordSchema
from clozekit.data.parsers.passages import PASSAGE_INPUT_SCHEMA, PASSAGE_SCHEMA
from clozekit.errors import ClozekitError
from clozekit.metrics.retrieval import RETRIEVAL_METRICS, compute_query_metrics, rank_relevant_passages
from clozekit.schemas import predictions as schemas
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Logits, Outcomes, Prediction, RecordLogitPairs, Task, TrainingDefaults
from clozekit.tasks.bi_encoder import (
    EMBEDDING_HEAD,
    EmbeddingTask,
    average_windows,
    compare_embedding_outputs,
    compute_cosine,
    normalize_vector,
)
from clozekit.tasks.common.bootstrap_scorers import BootstrapScorer
from clozekit.tasks.common.examples import EXAMPLE_SENTENCES
from clozekit.tasks.common.issues import TRUNCATED_TEXTS
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.tasks.common.prediction_errors import Fragment, Misprediction, build_excerpt

QUERY, PASSAGE = "query", "document"  # the names of the two prompts in sentence-transformers
_PASSAGE_PROMPT_NAMES = (PASSAGE, "passage", "corpus")
_MIN_DEFAULT_LENGTH = 384  # the limit of a model for sentences, such as 128, would cut off many answers
_PASSAGES_PER_STEP, _MIN_BATCH_SIZE = 16, 32
_NEIGHBOR_COUNT, _MINING_SHARD_SIZE = 12, 20_000  # mining is quadratic in the shard size
_SCORE_BLOCK_SIZE = 2**23  # scores that are in memory at once
_SCORE_TOLERANCE = 0.05


class _Text(NamedTuple):
    role: str
    text: str


class RetrievalTask(Task):
    """The examples of a record are the windows of each of its texts. Records share the examples of equal texts."""

    description = "A model that embeds queries and passages for search"
    pipeline_tag = "sentence-similarity"
    record_schema = PASSAGE_SCHEMA
    option_names = frozenset({"passage_prompt"})
    # Without dropout, an update does not depend on the micro-batches.
    defaults = TrainingDefaults(learning_rate=3e-5, min_steps=100, min_epochs=2, saves_full_length=True, dropout=0.0)
    head = EMBEDDING_HEAD
    metric_names = RETRIEVAL_METRICS
    accepts_prompt = True
    ranks_rows = True
    error_measure = "rank"
    render_expression = (
        "[prediction.embedding ? showNote(`An embedding with ${prediction.embedding.length} dimensions`)"
        ' : showScore("cosine similarity", prediction.score)]'
    )

    @classmethod
    def infer_spec(cls, options: DatasetOptions, train_records: Sequence[Record]) -> TaskSpec:
        if len({text for record in train_records for text in (record.text, *record.negatives)}) < 2:
            raise ClozekitError(
                f"{train_records[0].location} and every other training row have the same passage, so there are no "
                "negatives. Add rows with other passages, or select the passage column with --text2."
            )
        return TaskSpec(task=options.task)

    def fit_limits(self, options: DatasetOptions, train: Sequence[Record]) -> Self:
        """Extend a short length limit, and store the two prompts under the names that sentence-transformers uses."""
        max_length = max(self.spec.max_length or 0, min(_MIN_DEFAULT_LENGTH, self.length_limit or 0))
        prompts, default = self.spec.prompts, self.spec.prompt
        is_selected = options.prompt is not None or options.prompt_name
        passage_prompts = [*filter(None, map(prompts.get, _PASSAGE_PROMPT_NAMES)), "" if is_selected else default]
        resolved = {
            QUERY: prompts.get(QUERY) or default,
            PASSAGE: passage_prompts[0] if options.passage_prompt is None else options.passage_prompt,
        }
        return self.with_spec(
            max_length=options.max_length or max_length, prompt="", prompts=resolved if any(resolved.values()) else {}
        )

    def with_prompt(self, prompt: str) -> Self:
        """A selected prompt is that of the queries, and makes a plain text a query."""
        return self.with_spec(prompt=prompt, prompts=self.spec.prompts | {QUERY: prompt})

    def _get_prompt(self, role: str) -> str:
        return self.spec.prompts.get(role, "")

    # Encoding

    def encode_records(self, records: Sequence[Record], with_targets: bool = False) -> list[EncodedRecord]:
        record_texts = [self._list_texts(record, with_targets) for record in records]
        encodings: dict[_Text, EncodedRecord] = {}
        for role in (QUERY, PASSAGE):
            texts = [text for text in dict.fromkeys(chain.from_iterable(record_texts)) if text.role == role]
            spec = self.spec.model_copy(update={"prompt": self._get_prompt(role)})
            encoder = EmbeddingTask(spec, self.tokenizer, self.linker, truncates_texts=self.truncates_texts)
            encodings.update(zip(texts, encoder.encode_records([Record(text) for _, text in texts]), strict=True))
        return [
            EncodedRecord(
                record,
                [example for text in texts for example in encodings[text].examples],
                {text: len(encodings[text].examples) for text in texts},
                [issue for text in texts[:2] for issue in encodings[text].issues],
            )
            for record, texts in zip(records, record_texts, strict=True)
        ]

    def _list_texts(self, record: Record, with_targets: bool) -> list[_Text]:
        """Return the record's distinct texts. Those of a pair are first."""
        if not (record.question or record.text):
            raise ClozekitError(
                f"{record.location}: the row has neither a query nor a passage. Add one, or remove the row."
            )
        if record.question is None and self.spec.prompt:
            return [_Text(QUERY, record.text)]
        if record.question is None and self._get_prompt(QUERY) != self._get_prompt(PASSAGE):
            raise ClozekitError(
                f"{record.location}: this model has different prompts for queries and passages, and the text could be "
                'either. Write {"query": ...} or {"passage": ...}, or select the column with --text or --text2.'
            )
        passages = filter(None, (record.text, *record.negatives, *(() if with_targets else record.distractors)))
        queries = [_Text(QUERY, record.question)] if record.question else []
        return list(dict.fromkeys([*queries, *(_Text(PASSAGE, passage) for passage in passages)]))

    def build_training_set(self, train: Sequence[EncodedRecord]) -> tuple[ContrastiveDataset, TrainingDefaults]:
        texts: list[Batch] = []
        indices_by_tokens: dict[bytes, int] = {}  # texts that differ only after the length limit are duplicates too
        pairs, records_by_passage = [], dict[int, Record]()
        for encoded in train:
            windows, indices = iter(encoded.examples), []
            for count in encoded.decoding_context.values():
                text = Batch.concatenate(list(islice(windows, count))) if count > 1 else next(windows)
                indices.append(indices_by_tokens.setdefault(np.asarray(text.tokens["ids"]).tobytes(), len(texts)))
                texts += [text] * (indices[-1] == len(texts))
            pairs.append(TrainingPair(indices[0], indices[1], indices[2:]))
            records_by_passage.setdefault(indices[1], encoded.record)
        dataset = ContrastiveDataset(texts, pairs, dict(_mine_neighbors(records_by_passage)))
        batch_size = max(_MIN_BATCH_SIZE, round(_PASSAGES_PER_STEP * dataset.pairs_per_passage))
        return dataset, self.defaults._replace(batch_size=batch_size)

    # Decoding and evaluation

    def _iter_embeddings(self, encoded: EncodedRecord, logits: Logits) -> Iterator[tuple[_Text, FloatArray]]:
        start = 0
        for text, window_count in encoded.decoding_context.items():
            yield text, average_windows(logits[self.head][start : start + window_count], self.spec)
            start += window_count

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        first, *others = (embedding for _, embedding in self._iter_embeddings(encoded, logits))
        prediction: Prediction = (
            {"score": compute_cosine(first, others[0])} if others else {"embedding": first.tolist()}
        )
        return prediction | encoded.get_truncation_flag(TRUNCATED_TEXTS)

    def decode_outcomes(self, outputs: RecordLogitPairs) -> list[Prediction]:
        records, embeddings = [], dict[_Text, FloatArray]()
        for encoded, logits in outputs:
            records.append(encoded.record)
            embeddings.update(self._iter_embeddings(encoded, logits))
        queries, passages = _list_queries_and_passages(records)

        def stack_embeddings(role: str, texts: Iterable[str]) -> FloatArray:
            return np.array([normalize_vector(embeddings.pop(_Text(role, text))) for text in texts])

        matrix = stack_embeddings(PASSAGE, passages)
        blocks = batched(queries, max(1, _SCORE_BLOCK_SIZE // len(passages)))
        return _score_rankings(
            records, chain.from_iterable(stack_embeddings(QUERY, block) @ matrix.T for block in blocks)
        )

    def compute_metrics(self, outputs: RecordLogitPairs) -> MetricReport:
        outcomes = self.decode_outcomes(outputs)
        weights = [outcome["weight"] for outcome in outcomes]
        metrics = {
            name: float(np.average([outcome[name] for outcome in outcomes], weights=weights))
            for name in self.metric_names
        }
        return MetricReport(metrics, {})

    def build_baselines(self, records: Sequence[Record]) -> dict[str, Baseline]:
        return {
            "BM25": lambda train: (
                lambda rows: _score_rankings(rows, iter_bm25_scores(*_list_queries_and_passages(rows)))
            )
        }

    def build_bootstrap_scorer(self, outcomes: Outcomes) -> BootstrapScorer:
        weights, values = np.array([(outcome["weight"], outcome[self.main_metric]) for _, outcome in outcomes]).T
        return lambda counts: counts @ (weights * values) / (counts @ weights)

    def describe_errors(self, outcomes: Outcomes) -> Iterable[Misprediction]:
        for record, outcome in outcomes:
            if outcome["mrr"] < 1:
                lines = [("query", build_excerpt(str(record.question))), ("passage", build_excerpt(record.text))]
                yield Misprediction(
                    outcome["rank"], record.location, [*lines, ("rank", [Fragment(f"{outcome['rank']:,}")])]
                )

    # Serving and export

    @property
    def input_record_schema(self) -> RecordSchema:
        return PASSAGE_INPUT_SCHEMA

    def get_input_schema(self, columns: Collection[str]) -> type[schemas.InputSchema]:
        return schemas.QueryOrPassageInput

    @property
    def output_schema(self) -> type[schemas.OutputSchema]:
        return schemas.ScoreOrEmbeddingOutput

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        return [{"query": example.question, "passage": example.text} for example in EXAMPLE_SENTENCES]

    def describe_input_format(self) -> str:
        if not self.spec.prompts:
            return ""
        prompts = [
            json.dumps(self._get_prompt(role), ensure_ascii=False).replace("`", "\\u0060") for role in (QUERY, PASSAGE)
        ]
        return "Outside sentence-transformers, prepend `{}` to a query, and `{}` to a passage.".format(*prompts)

    def prepare_export_records(self, records: list[Record], seed: int) -> list[Record]:
        return [record._replace(negatives=(), distractors=()) for record in records]

    def _is_same_prediction(self, expected: Prediction, actual: Prediction) -> bool:
        return compare_embedding_outputs(expected, actual, _SCORE_TOLERANCE)


def _list_queries_and_passages(records: Sequence[Record]) -> tuple[list[str], list[str]]:
    passages = (text for record in records for text in (record.text, *record.negatives, *record.distractors))
    return list(dict.fromkeys(str(record.question) for record in records)), list(dict.fromkeys(passages))


def _score_rankings(records: Sequence[Record], query_scores: Iterable[FloatArray]) -> list[Prediction]:
    """Return each row's rank, its query's metrics, and a weight with which every query counts once.

    `query_scores` has the order of `_list_queries_and_passages` in both dimensions.
    """
    queries, passages = _list_queries_and_passages(records)
    passage_indices = {passage: index for index, passage in enumerate(passages)}
    rows_by_query, outcomes = defaultdict(list), {}
    for row, record in enumerate(records):
        rows_by_query[record.question].append((row, passage_indices[record.text], record.score or 1))
    for query, scores in zip(queries, query_scores, strict=True):
        rows = rows_by_query[query]
        gains = {passage: gain for _, passage, gain in rows}
        ranks = rank_relevant_passages(scores, gains)
        metrics = compute_query_metrics({ranks[passage]: gains[passage] for passage in gains})
        outcomes.update({row: {"rank": ranks[passage], "weight": 1 / len(rows), **metrics} for row, passage, _ in rows})
    return [outcomes[row] for row in range(len(records))]


def _mine_neighbors(records_by_passage: Mapping[int, Record]) -> Iterator[tuple[int, list[int]]]:
    """Yield each passage with the others that BM25 ranks highest for its query."""
    for shard in batched(records_by_passage, _MINING_SHARD_SIZE):
        records, count = [records_by_passage[index] for index in shard], min(_NEIGHBOR_COUNT, len(shard) - 1)
        rankings = iter_bm25_scores((str(record.question) for record in records), [record.text for record in records])
        for position, scores in enumerate(rankings):
            scores[position] = 0
            top = np.argpartition(-scores, count)[:count]
            yield shard[position], [shard[other] for other in top[np.argsort(-scores[top])] if scores[other] > 0]
