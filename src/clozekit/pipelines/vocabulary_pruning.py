"""Selects the pruned vocabulary of a task model: what a corpus needs, and what the task and the config refer to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from clozekit.arrays import FloatArray, IntArray
from clozekit.batching.pretraining_dataset import MLM_HEAD
from clozekit.data.corpus import TextCorpus
from clozekit.data.input_rows import InputRowReader
from clozekit.errors import ClozekitError
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.vocabulary import list_required_token_ids, prune_config
from clozekit.reporting.logging_config import suppress_logging
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Task
from clozekit.text.file_discovery import get_format_suffix
from clozekit.tokens.pruning import prune_tokenizer

_FALLBACK_MARKER_COUNT = 200  # without punctuation tokens, a relation's markers are among this many last ids


@dataclass(frozen=True)
class PrunedVocabulary:
    original_task: Task
    task: Task  # has the pruned tokenizer
    config: ModelConfig
    original_ids: IntArray  # by new id

    def find_retokenized_indices(self, records: Sequence[Record]) -> list[int]:
        """Return the indices of the records that the two tasks encode as different tokens."""
        pairs = zip(self.original_task.encode_records(records), self.task.encode_records(records), strict=True)
        return [
            index
            for index, (original, pruned) in enumerate(pairs)
            if not np.array_equal(_get_token_ids(original), self.original_ids[_get_token_ids(pruned)])
        ]


def select_vocabulary(
    task: Task,
    config: ModelConfig,
    texts: Iterable[str],
    built_in_records: Sequence[EncodedRecord],
    word_embeddings: FloatArray | None = None,
) -> PrunedVocabulary:
    """Prune the tokenizer and the config for `texts`. Prompts, markers and `built_in_records` keep their tokens."""
    if MLM_HEAD in task.heads:
        raise ClozekitError(
            "The vocabulary of a masked language model cannot be pruned: its head predicts over the whole vocabulary, "
            "so every probability would change. Fine-tune the model first, or pass --embed."
        )
    tokenizer, vocab_size = task.tokenizer, task.tokenizer.vocab_size
    with suppress_logging():
        encoded_records = [*built_in_records, *task.encode_records([task.probe_record])]
    prompts = [task.spec.prompt, *task.spec.prompts.values()]
    id_lists = [
        list_required_token_ids(config, vocab_size),
        *tokenizer.encode_to_ids([*prompts, *map(str.rstrip, prompts)]),
        *(_get_token_ids(encoded).tolist() for encoded in encoded_records),
        range(vocab_size)[-_FALLBACK_MARKER_COUNT:] if task.inserts_markers else (),
    ]
    required_ids = chain.from_iterable(id_lists)
    pruned_tokenizer, original_ids = prune_tokenizer(tokenizer, texts, required_ids, word_embeddings=word_embeddings)
    pruned_task = replace(task, optional_tokenizer=pruned_tokenizer)
    return PrunedVocabulary(task, pruned_task, prune_config(config, original_ids), original_ids)


def iter_corpus_texts(corpus: TextCorpus, reader: InputRowReader) -> Iterator[str]:
    """Yield every text of the files that have the model's input rows, and the passages of the other files."""
    other_paths = []
    for path in corpus.paths:
        if get_format_suffix(path) in (".txt", ".text", "") or not _has_input_rows(path, reader):
            other_paths.append(path)
            continue
        for row in chain.from_iterable(reader.iter_blocks(path)):
            if isinstance(record := row.record, ClozekitError):
                raise record
            yield from iter_record_texts(record)
    if other_paths:
        yield from (passage.text for passage in replace(corpus, paths=other_paths))


def iter_record_texts(record: Record) -> Iterator[str]:
    argument_types = (f" {span.label.replace('_', ' ').lower()}" for span in record.arguments or ())
    return chain(record.texts, argument_types)


def _has_input_rows(path: Path, reader: InputRowReader) -> bool:
    try:
        return any(isinstance(row.record, Record) for row in next(reader.iter_blocks(path), ()))
    except ClozekitError:  # the corpus reader reports the error if it cannot read the file either
        return False


def _get_token_ids(encoded: EncodedRecord) -> IntArray:
    return np.concatenate([example.tokens["ids"] for example in encoded.examples])
