"""Runs a sweep's trials in this process, or in one worker process per device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import replace
from itertools import cycle, islice
from multiprocessing import Pipe
from typing import Any

from clozekit.modeling.device import list_usable_gpus
from clozekit.parallel import call_worker_function, get_cpu_count, start_persistent_worker
from clozekit.pipelines.finetuning_data import FinetuneData
from clozekit.pipelines.sweep.trial_runner import TrialJob, TrialResult, TrialRunner, build_failed_trial
from clozekit.reporting.tracking.reporter import MessageSink
from clozekit.schemas.options import SweepOptions
from clozekit.text.file_discovery import get_source_paths

_POLL_INTERVAL_SECONDS = 0.25  # for the workers' tracking messages


def assign_worker_devices(options: SweepOptions) -> list[dict[str, object]]:
    """Return the `device` and `threads` options of each worker."""
    devices = (list_usable_gpus() if options.device in (None, "cuda") else []) or [options.device or "cpu"]
    worker_count = options.workers or len(devices)
    if worker_count == 1:
        return [{}]
    threads = max(1, (options.threads or get_cpu_count()) // worker_count)
    return [{"device": device, "threads": threads} for device in islice(cycle(devices), worker_count)]


class TrialScheduler:
    def __init__(self, options: SweepOptions, data: FinetuneData, send_message: MessageSink) -> None:
        # Workers receive the records in `data`. Their sources, such as a Dataset, may not be picklable.
        sources = {name: source for name in data.splits if (source := getattr(options, name)) is not None}
        options = options.model_copy(update={name: get_source_paths(source) for name, source in sources.items()})
        self.trial_runners = [
            TrialRunner(options, data, overrides, send_message) for overrides in assign_worker_devices(options)
        ]
        self.worker_count = len(self.trial_runners)
        self._executors: dict[int, Any] = {}
        self._send_message = send_message
        self._pipes = [Pipe(duplex=False) for _ in self.trial_runners]

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(kill_workers=True)

    def run_jobs(
        self, jobs: Iterable[TrialJob], on_progress: Callable[[float], object]
    ) -> Iterator[tuple[TrialJob, TrialResult]]:
        """Yield results as they finish. `jobs` advances only when a worker is idle, so it can use earlier results."""
        if self.worker_count == 1:
            yield from ((job, self.trial_runners[0](job, on_progress)) for job in jobs)
            return
        pending_jobs, idle_workers = iter(jobs), deque(range(self.worker_count))
        running: dict[Future[TrialResult], tuple[int, TrialJob]] = {}
        while True:
            while idle_workers and (job := next(pending_jobs, None)):
                worker = idle_workers.popleft()
                if worker not in self._executors:
                    trial_runner = replace(self.trial_runners[worker], send_message=self._pipes[worker][1].send)
                    self._executors[worker] = start_persistent_worker(trial_runner)
                running[self._executors[worker].submit(call_worker_function, job)] = worker, job
            if not running:
                return
            finished_futures = wait(running, _POLL_INTERVAL_SECONDS, FIRST_COMPLETED).done
            for reader, _ in self._pipes:
                while reader.poll():
                    self._send_message(reader.recv())
            for future in finished_futures:
                worker, job = running.pop(future)
                idle_workers.append(worker)
                try:
                    result = future.result()
                except BrokenExecutor:
                    del self._executors[worker]
                    error = MemoryError("the worker process was killed")
                    result = TrialResult(trial=build_failed_trial(error, job.seed, job.point))
                yield job, result
