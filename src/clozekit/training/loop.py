"""The task-independent training loop. It takes a dataset and an evaluation function, and yields events."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from clozekit.arrays import IntArray
from clozekit.batching.batch import Batch, Dataset
from clozekit.batching.samplers import sample_batch_indices, split_by_capacity
from clozekit.errors import ClozekitError
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.device import retain_freed_memory
from clozekit.modeling.serialization.migrations import migrate_training_state
from clozekit.schemas.events import EvaluationEvent, ProgressEvent, ResumeEvent, TrainingEvent
from clozekit.training.checkpoints import CheckpointManager, TrainingState, read_training_state
from clozekit.training.config import TrainingConfig, TrainingPosition
from clozekit.training.distributed import ProcessGroup
from clozekit.training.gradient_exchange import GradientExchange
from clozekit.training.optimizer import Optimizer
from clozekit.training.signals import DeferredSignalHandler
from clozekit.training.step_executor import StepExecutor, build_step_executor

log = logging.getLogger(__name__)

Metrics = dict[str, float]
EvaluationFunction = Callable[[], tuple[Metrics, dict[str, Any]]]  # returns metrics and JSON-serializable details
SelectionKey = Callable[[Metrics], tuple[float, ...]]

_REPORT_INTERVAL_SECONDS = 0.25  # only a progress report synchronizes with the device


class DivergenceError(ClozekitError):
    """A non-finite loss or gradient. The caller adds the state of the run and the remedy to the message."""


class StepGradients(NamedTuple):
    """Describes the gradients that one rank has accumulated for an optimizer step."""

    loss_sums: Tensor  # by head, for this rank
    weights: Tensor  # by head, the reciprocal of its target count on all ranks
    token_count: int  # on all ranks
    is_summed: bool = False  # whether the backward pass has summed the gradients over the ranks


@dataclass
class Trainer:
    """Trains the backend's network in place. With `selection_key`, it ends with the weights that maximize that key."""

    backend: TorchBackend
    dataset: Dataset
    config: TrainingConfig
    evaluate_model: EvaluationFunction
    selection_key: SelectionKey | None = None
    process_group: ProcessGroup = field(default_factory=ProcessGroup)
    checkpoint_manager: CheckpointManager | None = None
    signal_handler: DeferredSignalHandler = field(default_factory=DeferredSignalHandler)

    def __post_init__(self) -> None:
        self._optimizer = Optimizer(
            self.backend.network.train(), self.config, self.backend.device_context, self.process_group
        )
        self._exchange = GradientExchange(self.backend.network, self._optimizer.parameters, self.process_group)
        self._heads = list(self.dataset.build_batch(np.zeros(1, np.int64)).head_inputs)
        self._position = TrainingPosition()
        self._evaluations: list[EvaluationEvent] = []
        self._best_weights: list[Tensor] = []
        self._micro_batch_size = self.config.micro_batch_size
        self._is_evaluation_pending = False
        self._last_evaluation_seconds = 0.0

    @property
    def _progress(self) -> float:
        return self.config.get_progress(self._position)

    def __iter__(self) -> Iterator[TrainingEvent]:
        if self.checkpoint_manager and (
            directory := self.process_group.run_on_main_process(self.checkpoint_manager.find_latest_checkpoint)
        ):
            self._restore_state(read_training_state(directory))
            yield ResumeEvent(self._position.step, list(self._evaluations))
        with nullcontext() if self.backend.device_context.is_gpu else retain_freed_memory():
            yield from self._run_steps()
        for parameter, best_weight in zip(self._optimizer.parameters, self._best_weights, strict=False):
            parameter.data.copy_(best_weight)
        self.backend.network.zero_grad()
        self.backend.network.eval()

    def _run_steps(self) -> Iterator[TrainingEvent]:
        config = self.config
        self._executor = self._build_executor()
        self.process_group.all_gather(None)  # barrier, so that compilation does not count toward a timed run's warmup
        start_time, last_save_seconds = time.monotonic() - self._position.seconds, self._position.seconds
        meter = _ProgressMeter(
            self._heads, self._position, allow_skipped=self.backend.device_context.precision == "fp16"
        )
        while True:
            if self._is_evaluation_pending:
                evaluation_start = time.monotonic()
                yield self._run_evaluation()
                meter.excluded_seconds += time.monotonic() - evaluation_start
            if self._progress >= 1:
                return
            previous = self._position
            step, learning_rate = previous.step + 1, config.get_learning_rate(previous)
            batch_size = config.get_batch_size(previous)
            indices, epoch = self._sample_indices(previous.example_count, batch_size)
            meter.add_step(*self._run_step(indices, epoch, step, learning_rate))

            # All ranks use the clock of rank 0, and stop when any rank receives a signal.
            seconds = (time.monotonic() - start_time) * self.process_group.is_main_process
            seconds, should_stop = self.process_group.all_reduce_sum([seconds, self.signal_handler.received_signal])
            current = TrainingPosition(step, previous.example_count + len(indices), seconds)
            is_epoch_end = current.example_count % len(self.dataset) == 0
            should_evaluate = config.is_evaluation_due(
                previous, current, is_epoch_end, seconds - self._last_evaluation_seconds
            )
            self._position, self._is_evaluation_pending = current, should_evaluate
            is_last_step, manager = self._progress >= 1, self.checkpoint_manager
            should_save = should_stop or (manager and manager.is_due(step, seconds - last_save_seconds, is_last_step))
            if should_evaluate or should_save or meter.is_due(current):
                yield meter.flush_event(current, learning_rate, self._progress)
            if should_save:
                self._save_checkpoint(is_stopping=bool(should_stop))
                last_save_seconds = seconds
            if should_stop:
                raise KeyboardInterrupt

    def _build_executor(self) -> StepExecutor:
        return build_step_executor(self.backend, self._iter_sample_steps(), self.config, self.process_group.world_size)

    def _sample_indices(self, consumed_count: int, batch_size: int) -> tuple[IntArray, int]:
        return sample_batch_indices(len(self.dataset), consumed_count, batch_size, self.config.seed)

    def _build_micro_batches(self, indices: IntArray, epoch: int, progress: float) -> list[Batch]:
        capacity = self.backend.capacity._replace(max_examples=self._micro_batch_size)
        return [
            self.dataset.build_batch(group, epoch, progress)
            for group in split_by_capacity(self.dataset, indices, capacity)
        ]

    def _iter_sample_steps(self) -> Iterator[list[Batch]]:
        """Yield the micro-batches of successive steps at the maximum batch size."""
        config, example_count = self.config, 0
        while True:
            indices, epoch = self._sample_indices(example_count, config.batch_size)
            progress = config.get_progress(TrainingPosition(example_count=example_count))
            yield self._build_micro_batches(indices[self.process_group.shard], epoch, progress)
            example_count += len(indices)

    def _run_step(self, indices: IntArray, epoch: int, step: int, learning_rate: float) -> tuple[Tensor, Tensor, int]:
        """Run an optimizer step. Return each head's mean loss, 1 if the step was skipped, and the token count."""
        with self._save_on_interruption():
            loss_sums, weights, token_count, is_summed = self._accumulate_step(indices, epoch, step)
            # If a rank has exited, gloo raises an error here. NCCL would block in the all-reduce of the gradients.
            self.process_group.all_reduce_sum([0])
        if not is_summed:
            self._exchange.sum_after_backward()
        self.process_group.all_reduce_tensor(loss_sums)
        is_skipped = self._optimizer.step(learning_rate)
        self._executor.clear_gradients()
        return loss_sums * weights, is_skipped, token_count

    def _accumulate_step(self, indices: IntArray, epoch: int, step: int) -> StepGradients:
        """Divide by the target counts of the global batch, so that micro-batches and ranks do not change the result."""
        indices = indices[self.process_group.shard]
        batches = self._build_micro_batches(indices, epoch, self._progress)
        local_counts = [sum(batch.head_inputs[head].target_count for batch in batches) for head in self._heads]
        can_overlap = self._executor.runs_backward_hooks and self._exchange.can_overlap(len(batches))
        *target_counts, token_count, votes = self.process_group.all_reduce_sum(
            [*local_counts, sum(map(len, batches)), can_overlap]
        )
        overlaps = votes == self.process_group.world_size
        weights = torch.stack([self._optimizer.loss_scale.new_full((), 1 / max(count, 1)) for count in target_counts])
        # If a rank left an overlapped step, NCCL would block the others before they save.
        must_finish = overlaps and self.backend.device_context.is_gpu
        with nullcontext() if must_finish else self.signal_handler.allow_interruption():
            while (loss_sums := self._compute_gradients(batches, weights, step, overlaps, len(indices))) is None:
                self._halve_capacity(max(map(len, batches)))
                batches = self._build_micro_batches(indices, epoch, self._progress)
        return StepGradients(loss_sums, weights, int(token_count), overlaps)

    def _compute_gradients(
        self, batches: list[Batch], weights: Tensor, step: int, overlaps: bool, example_count: int
    ) -> Tensor | None:
        """Return each head's summed loss, or None when out of memory. Returning frees the failed pass's tensors."""
        seed_dropout(self.backend.device_context.device, self.config.seed, step, self.process_group.rank)
        scaled_weights, loss_sums = weights * self._optimizer.loss_scale, torch.zeros_like(weights)
        try:
            for batch in batches:
                is_overlapped = overlaps and batch is batches[-1]
                with self._exchange.overlap_with_backward() if is_overlapped else nullcontext() as wrapper:
                    loss_sums += self._executor.accumulate_gradients(batch, scaled_weights, wrapper)
        except torch.OutOfMemoryError:
            if len(batches) == example_count or self._exchange.is_in_progress:
                raise
            return None
        return loss_sums

    def _halve_capacity(self, failed_token_count: int) -> None:
        """Use smaller micro-batches for the remaining steps, and discard any CUDA graph to free its memory pool."""
        max_tokens = min(self.backend.capacity.max_tokens, failed_token_count) // 2
        self.backend.capacity = self.backend.capacity._replace(max_tokens=max_tokens)
        self._executor, self._micro_batch_size = StepExecutor(self.backend), None
        self._executor.clear_gradients()
        log.info(f"Out of memory. Each step now runs in micro-batches of up to {max_tokens:,} tokens.")

    def _run_evaluation(self) -> EvaluationEvent:
        with self._save_on_interruption(), self.signal_handler.allow_interruption():
            metrics, details = self.evaluate_model()
        self.backend.network.train()
        is_best = is_last = self._progress >= 1
        if key := self.selection_key:
            is_best = all(key(metrics) >= key(event.metrics) for event in self._evaluations if event.is_best)
        if is_best:
            self._best_weights.clear()
            self._best_weights += [] if is_last else [weight.detach().clone() for weight in self._optimizer.parameters]
        epoch = self._position.example_count / len(self.dataset)
        self._evaluations.append(EvaluationEvent(self._position.step, epoch, metrics, details, is_best, self._progress))
        self._is_evaluation_pending, self._last_evaluation_seconds = False, self._position.seconds
        return self._evaluations[-1]

    @contextmanager
    def _save_on_interruption(self) -> Iterator[None]:
        """Wrap work that changes no weights. A signal aborts it, because torchrun sends SIGKILL after 30 s."""
        try:
            yield
        except (KeyboardInterrupt, ClozekitError):
            # With several ranks, another rank may have received the signal.
            if self.signal_handler.received_signal or self.process_group.world_size > 1:
                self._save_checkpoint(is_stopping=True)
            raise

    def _save_checkpoint(self, is_stopping: bool) -> None:
        if not (self.checkpoint_manager and self.process_group.is_main_process):
            return
        metadata = {
            "at": self._position,
            "scored": self._evaluations,
            "owes_score": self._is_evaluation_pending,
            "recipe": asdict(self.config),
        }
        best_weights = zip(self._optimizer.parameter_names, self._best_weights, strict=False)
        tensors = self._optimizer.get_state() | {f"best.{name}": weight for name, weight in best_weights}
        self.checkpoint_manager.save_state(self._position.step, TrainingState(metadata, tensors), is_stopping)
        self.backend.network.train()
        if is_stopping:
            log.warning(f"Stopped, and saved at step {self._position.step:,}. Run the same command to resume.")

    @torch.no_grad()
    def _restore_state(self, state: TrainingState) -> None:
        metadata, tensors = state.metadata, migrate_training_state(state.tensors, self.backend.network)
        self._position, self._is_evaluation_pending = TrainingPosition(*metadata["at"]), metadata["owes_score"]
        self._evaluations = [EvaluationEvent(*fields) for fields in metadata["scored"]]
        self._last_evaluation_seconds = self._position.seconds
        for name, tensor in self._optimizer.get_state().items():
            tensor.copy_(tensors.get(name, tensor) if name == "loss_scale" else tensors[name])
        keys = (f"best.{name}" for name in self._optimizer.parameter_names)
        self._best_weights = [
            tensors[key].to(self.backend.device_context.device, copy=True) for key in keys if key in tensors
        ]


def seed_dropout(device: torch.device, *seeds: int) -> None:
    generator = torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[torch.accelerator.current_device_index()]
    generator.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))


class _ProgressMeter:
    """Collects losses on the device, and copies them to the host only for a progress event."""

    def __init__(self, heads: list[str], position: TrainingPosition, allow_skipped: bool) -> None:
        self._heads, self._allow_skipped = heads, allow_skipped
        self._reset_counters(position)

    def _reset_counters(self, position: TrainingPosition) -> None:
        self._values: list[Tensor] = []
        self._token_count, self.excluded_seconds, self._start_seconds = 0, 0.0, position.seconds

    def add_step(self, losses: Tensor, is_skipped: Tensor, token_count: int) -> None:
        self._values += [losses, is_skipped[None]]
        self._token_count += token_count

    def is_due(self, position: TrainingPosition) -> bool:
        return position.seconds - self._start_seconds > _REPORT_INTERVAL_SECONDS

    def flush_event(self, position: TrainingPosition, learning_rate: float, progress: float) -> ProgressEvent:
        *mean_losses, skipped_fraction = torch.cat(self._values).view(-1, len(self._heads) + 1).mean(0).tolist()
        if not math.isfinite(sum(mean_losses)) or (skipped_fraction and not self._allow_skipped):
            raise DivergenceError(
                f"Training diverged by step {position.step:,}: the loss or its gradient is not finite."
            )
        seconds = max(position.seconds - self._start_seconds - self.excluded_seconds, 1e-6)
        step_count, losses = len(self._values) // 2, dict(zip(self._heads, mean_losses, strict=True))
        event = ProgressEvent(
            position.step, step_count, losses, self._token_count, seconds, learning_rate, min(progress, 1)
        )
        self._reset_counters(position)
        return event
