"""Runs the teacher once, and stores its outputs in the scratch directory for all epochs, ranks and resumed runs."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from clozekit.batching.batch import Batch
from clozekit.inference.predictor import Backend, iter_record_logits
from clozekit.modeling.config import STATES_HEAD
from clozekit.reporting.progress import open_progress_bar
from clozekit.schemas.records import Record
from clozekit.storage.output_directory import create_directory_atomically
from clozekit.tasks.base import EncodedRecord, Logits
from clozekit.training.distributed import ProcessGroup

_MIN_CHUNK_TOKENS, _MAX_CHUNK_COUNT = 16_384, 128  # each chunk keeps a file descriptor per head open


def compute_teacher_outputs(
    backend: Backend, examples: Sequence[Batch], directory: Path, process_group: ProcessGroup
) -> list[Logits]:
    """Return each example's memory-mapped outputs. The ranks share the chunks that `directory` does not have yet."""
    chunks = {directory / str(index): chunk for index, chunk in enumerate(_split_into_chunks(examples))}
    missing_paths = process_group.run_on_main_process(lambda: [path for path in chunks if not path.is_dir()])
    if local_paths := missing_paths[process_group.shard]:
        with open_progress_bar("running the teacher", len(local_paths)) as update_progress:
            for count, path in enumerate(local_paths, 1):
                _write_chunk(backend, chunks[path], path)
                update_progress(count, f"{count / len(local_paths):4.0%}")
    process_group.wait_for_all_ranks()
    return [outputs for path, chunk in chunks.items() for outputs in _read_chunk(chunk, path)]


def _split_into_chunks(examples: Sequence[Batch]) -> Iterator[Sequence[Batch]]:
    ends = np.cumsum(list(map(len, examples)))
    chunk_count = min(-(-int(ends[-1]) // _MIN_CHUNK_TOKENS), _MAX_CHUNK_COUNT)
    bounds = ends.searchsorted(ends[-1] * np.arange(chunk_count + 1) / chunk_count, "right").tolist()
    return (examples[start:end] for start, end in pairwise(bounds) if start < end)


def _write_chunk(backend: Backend, examples: Sequence[Batch], path: Path) -> None:
    outputs = dict(iter_record_logits(backend, [EncodedRecord(Record(""), [example]) for example in examples]))
    with create_directory_atomically(path) as temporary_path:
        for head in examples[0].head_inputs:
            rows = [outputs[index][head] for index in range(len(examples))]
            with (temporary_path / f"{head}.npy").open("wb") as file:
                np.save(file, np.concatenate(rows, dtype=np.float16 if head == STATES_HEAD else np.float32))


def _read_chunk(examples: Sequence[Batch], path: Path) -> Iterator[Logits]:
    rows_by_head = {}
    for head in examples[0].head_inputs:
        rows = np.asarray(np.load(path / f"{head}.npy", mmap_mode="r"))
        offsets = accumulate((len(example.head_inputs[head].positions) for example in examples), initial=0)
        rows_by_head[head] = [rows[start:end] for start, end in pairwise(offsets)]
    return (dict(zip(rows_by_head, values, strict=True)) for values in zip(*rows_by_head.values(), strict=True))
