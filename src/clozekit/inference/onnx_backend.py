"""The backend of exported models, which runs their graph in ONNX Runtime."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import FloatArray
from clozekit.batching.batch import Batch
from clozekit.batching.flat import REQUIRES_EQUAL_LENGTHS, build_onnx_inputs
from clozekit.batching.pretraining_dataset import NSP_HEAD
from clozekit.batching.samplers import BatchCapacity
from clozekit.errors import ClozekitError
from clozekit.optional_imports import import_optional
from clozekit.parallel import get_cpu_count, iter_future_results

_MAX_BATCH_TOKENS = 448  # larger batches are no faster, since they exceed a core's cache
_DTYPES = {"tensor(int64)": np.int64, "tensor(int32)": np.int32, "tensor(int16)": np.int16, "tensor(float)": np.float32}


def import_onnxruntime(purpose: str, packages: str) -> Any:
    # Its telemetry stores a machine id and reports to Microsoft. The Python API would disable it only after import.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_optional("onnxruntime", purpose, packages)


class OnnxBackend:
    """Runs one batch per thread, which has 1.5 times the throughput of intra-op parallelism."""

    def __init__(self, graph_path: Path, threads: int | None) -> None:
        self._path = graph_path
        runtime = import_onnxruntime("An exported model", "onnxruntime")
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        settings.enable_mem_pattern = False  # batch shapes rarely repeat
        try:
            self._session = runtime.InferenceSession(self._path, settings, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise ClozekitError(f"{self._path} cannot be opened ({error}). Copy its directory again.") from None
        self._input_dtypes = {value.name: _DTYPES.get(value.type) for value in self._session.get_inputs()}
        self._heads = {output.name.removesuffix(".outputs") for output in self._session.get_outputs()}
        self._requires_equal_lengths = REQUIRES_EQUAL_LENGTHS in self._session.get_modelmeta().custom_metadata_map
        self.capacity = BatchCapacity(_MAX_BATCH_TOKENS, concurrency=threads or get_cpu_count())
        self._pool = ThreadPoolExecutor(self.capacity.concurrency)

    def compute_logits(self, batch: Batch) -> dict[str, FloatArray]:
        if not self._requires_equal_lengths:
            return self._run_session(batch)
        outputs = [(self._run_session(group), row_indices) for group, row_indices in batch.split_by_length()]
        logits = {}
        for head in batch.head_inputs:
            order = np.concatenate([row_indices[head] for _, row_indices in outputs]).argsort()
            logits[head] = np.concatenate([group_logits[head] for group_logits, _ in outputs])[order]
        return logits

    def _run_session(self, batch: Batch) -> dict[str, FloatArray]:
        arrays, heads = build_onnx_inputs(batch), list(batch.head_inputs)
        inputs = {}
        for name, dtype in self._input_dtypes.items():
            array = arrays[name] if name in arrays else self._build_placeholder(name, batch)
            inputs[name] = np.asarray(array, dtype)
        return dict(zip(heads, self._session.run([f"{head}.outputs" for head in heads], inputs), strict=True))

    def _build_placeholder(self, name: str, batch: Batch) -> NDArray[Any]:
        """Return zeros for an input of a head that the batch does not use."""
        head = NSP_HEAD if name == "halves" else name.partition(".")[0]
        if head in batch.head_inputs or head not in self._heads:
            raise ClozekitError(
                f"{self._path} has the input {name!r}, which this clozekit version does not supply. Upgrade "
                "clozekit, or export the model again."
            )
        shape = next(value.shape for value in self._session.get_inputs() if value.name == name)
        return np.zeros((len(batch) if name == "halves" else 1, *shape[1:]))

    def iter_logits(self, batches: Iterable[Batch]) -> Iterator[dict[str, FloatArray]]:
        remaining_batches = iter(batches)
        first_batches = list(islice(remaining_batches, 2))
        batches = chain(first_batches, remaining_batches)
        if len(first_batches) == 1 or self.capacity.concurrency == 1:  # a pool thread would only add latency
            return map(self.compute_logits, batches)
        futures = (self._pool.submit(self.compute_logits, batch) for batch in batches)
        return iter_future_results(futures, 4 * self.capacity.concurrency)

    def compute_losses(self, batch: Batch) -> dict[str, float]:
        """Return the summed cross-entropy of each head, which must be single-label."""
        losses = {}
        for head, logits in self.compute_logits(batch).items():
            maxima = logits.max(axis=1)
            shifted_logits = logits - maxima[:, None]
            sum_exp = np.exp(shifted_logits).sum(axis=1)
            log_sum_exp = maxima + np.log(sum_exp)
            losses[head] = float((log_sum_exp - logits[np.arange(len(logits)), batch.head_inputs[head].targets]).sum())
        return losses
