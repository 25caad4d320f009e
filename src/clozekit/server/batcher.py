"""Dynamic batching: requests that arrive while the model is busy are predicted together in the next batch."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from clozekit.tasks.base import Prediction

_MAX_BATCH_CHARACTERS = 20_000  # limits the latency that a batch adds to a short request


class RequestOptions(NamedTuple):
    top_k: int | None = None
    prompt: str | None = None
    prompt_name: str | None = None
    explain: bool | None = None


# Returns a prediction or {"error": ...} for each row.
PredictFunction = Callable[[Sequence[Any], RequestOptions], list[Prediction]]


class QueueFullError(Exception):
    pass


class _Request(NamedTuple):
    rows: Sequence[Any]
    character_count: int
    options: RequestOptions
    future: "asyncio.Future[list[Prediction]]"


class Batcher:
    """There is no batching timeout: an idle server starts a request immediately."""

    def __init__(self, predict_rows: PredictFunction, max_queue_rows: int, on_batch: Callable[[int], object]) -> None:
        self._predict_rows, self._max_queue_rows, self._on_batch = predict_rows, max_queue_rows, on_batch
        self._queue: deque[_Request] = deque()
        self._executor = ThreadPoolExecutor(1)  # tokenizers and segmenters are not thread-safe
        self._worker: asyncio.Task[None] | None = None
        self.pending_row_count = 0  # queued or running

    async def submit_rows(self, rows: Sequence[Any], character_count: int, options: RequestOptions) -> list[Prediction]:
        if self.pending_row_count + len(rows) > self._max_queue_rows:
            raise QueueFullError
        self.pending_row_count += len(rows)
        request = _Request(rows, character_count, options, asyncio.get_running_loop().create_future())
        self._queue.append(request)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        return await request.future

    async def _process_queue(self) -> None:
        while self._queue:
            batch, character_count = [], 0
            while self._queue and character_count < _MAX_BATCH_CHARACTERS:
                batch.append(self._queue.popleft())
                # An explanation runs the model many times, so it fills the batch whatever its length.
                character_count += _MAX_BATCH_CHARACTERS if batch[-1].options.explain else batch[-1].character_count
            results = await asyncio.get_running_loop().run_in_executor(self._executor, self._predict_batch, batch)
            row_count = sum(len(request.rows) for request in batch)
            self.pending_row_count -= row_count
            self._on_batch(row_count)
            for request, result in zip(batch, results, strict=True):
                if request.future.cancelled():
                    continue
                if isinstance(result, Exception):
                    request.future.set_exception(result)
                else:
                    request.future.set_result(result)

    def _predict_batch(self, batch: list[_Request]) -> list[list[Prediction] | Exception]:
        try:
            rows_by_options: dict[RequestOptions, list[Any]] = defaultdict(list)
            for request in batch:
                rows_by_options[request.options] += request.rows
            results = {options: iter(self._predict_rows(rows, options)) for options, rows in rows_by_options.items()}
            return [[next(results[request.options]) for _ in request.rows] for request in batch]
        except Exception as error:  # retry each request separately, so that only the one that raises fails
            if len(batch) == 1:
                return [error]
            return [result for request in batch for result in self._predict_batch([request])]
