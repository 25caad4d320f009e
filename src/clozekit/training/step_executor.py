"""Runs forward and backward passes, eagerly, compiled, or by replaying a CUDA graph."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice

import torch
from torch import Tensor, nn

from clozekit.batching.batch import Batch
from clozekit.batching.flat import BatchShape
from clozekit.errors import get_first_line
from clozekit.modeling import foreach
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import EncoderConfig
from clozekit.modeling.encoder import EncoderLayer
from clozekit.modeling.heads import Head
from clozekit.modeling.inputs import NetworkInputs, build_input_tensors
from clozekit.training.config import TrainingConfig

log = logging.getLogger(__name__)

_SAMPLE_STEP_COUNT = 32
# Compilation takes up to a minute. This threshold is an estimate of two minutes of training on a fast GPU.
_FLOPS_TO_COMPILE = 3e16
_SECONDS_TO_COMPILE = 300
# A pass of this size keeps a fast GPU busy for about 50 ms, so a graph saves less than an overlapped all-reduce does.
_FLOPS_TO_HIDE_LAUNCHES = 1.5e13


class CaptureError(RuntimeError):
    """A pass that runs without a CUDA graph could not be captured as one."""


class StepExecutor:
    runs_backward_hooks = True

    def __init__(self, backend: TorchBackend) -> None:
        self.backend = backend

    def accumulate_gradients(self, batch: Batch, weights: Tensor, wrapper: nn.Module | None = None) -> Tensor:
        """Accumulate the gradients of the losses, weighted by one of `weights` per head. Return the summed losses.

        `wrapper` is called instead of the network.
        """
        return self._run_forward_backward(self.backend.input_builder(batch), weights, wrapper)

    def clear_gradients(self) -> None:
        self.backend.network.zero_grad()

    def _run_forward_backward(self, inputs: NetworkInputs, weights: Tensor, wrapper: nn.Module | None = None) -> Tensor:
        with self.backend.device_context.autocast():
            losses = torch.stack(list((wrapper or self.backend.network)(inputs).values()))
        losses.backward(weights)
        return losses.detach()


class CompiledStepExecutor(StepExecutor):
    """Pads batches to a static shape, for which it compiles the layers and heads. Larger batches run uncompiled."""

    def __init__(self, backend: TorchBackend, sample: Sequence[Batch], use_compile: bool) -> None:
        super().__init__(backend)
        self._shape = compute_static_shape(sample, backend.network.config.max_length)
        self._inputs = backend.input_builder(next(filter(self._shape.can_fit, sample)), self._shape)
        self._weights = torch.zeros(len(self._shape.head_row_counts), device=backend.device_context.device)
        self._compiled_methods = _compile_methods(backend.network) if use_compile else {}
        with self._use_compiled_methods():
            self._warm_up()
        self.clear_gradients()

    def accumulate_gradients(self, batch: Batch, weights: Tensor, wrapper: nn.Module | None = None) -> Tensor:
        if not self._shape.can_fit(batch):
            return super().accumulate_gradients(batch, weights, wrapper)
        return self._run_static_shape(batch, weights, wrapper)

    def _run_static_shape(self, batch: Batch, weights: Tensor, wrapper: nn.Module | None) -> Tensor:
        with self._use_compiled_methods():
            return self._run_forward_backward(self.backend.input_builder(batch, self._shape), weights, wrapper)

    def _warm_up(self) -> None:
        self._run_forward_backward(self._inputs, self._weights)

    @contextmanager
    def _use_compiled_methods(self) -> Iterator[None]:
        with ExitStack() as stack:
            for (module, name), method in self._compiled_methods.items():
                setattr(module, name, method)
                stack.callback(delattr, module, name)
            yield


class CudaGraphStepExecutor(CompiledStepExecutor):
    """Captures the pass of the static shape as a CUDA graph, to remove Python's launch overhead."""

    runs_backward_hooks = False

    def _warm_up(self) -> None:
        # The warmup passes allocate the gradients, so that the graph accumulates into them in place.
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                for _ in range(2):
                    self._run_forward_backward(self._inputs, self._weights)
                self._capture_graph(stream)
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        self._gradients = [weight.grad for weight in self.backend.network.parameters() if weight.grad is not None]

    def _capture_graph(self, stream: torch.cuda.Stream) -> None:
        self._graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.graph(self._graph, pool, stream):
                self._losses = self._run_forward_backward(self._inputs, self._weights)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            # In torch 2.11, an invalidated capture leaves the generator and the allocator in capture mode.
            generator = torch.cuda.default_generators[stream.device_index]
            generator.graphsafe_set_state(generator.clone_state())
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(stream.device_index, pool)
            raise CaptureError(error) from error

    def _run_static_shape(self, batch: Batch, weights: Tensor, wrapper: nn.Module | None) -> Tensor:
        for name, tensor in build_input_tensors(batch, self._shape).items():
            self._inputs.tensors[name].copy_(tensor.pin_memory(), non_blocking=True)
        self._weights.copy_(weights)
        self._graph.replay()
        return self._losses.clone()

    def clear_gradients(self) -> None:
        foreach.zero_(self._gradients)


def _compile_methods(network: nn.Module) -> dict[tuple[nn.Module, str], Callable[..., Tensor]]:
    log.info("Compiling the model, which takes up to a minute.")
    torch.compiler.reset()  # earlier trials of a sweep can exhaust the limit of 8 recompilations per function
    modules = (module for module in network.modules() if isinstance(module, Head | EncoderLayer))
    keys = ((module, "compute_loss" if isinstance(module, Head) else "forward") for module in modules)
    return {key: torch.compile(getattr(*key), dynamic=False) for key in keys}


def build_step_executor(
    backend: TorchBackend, sample_steps: Iterator[list[Batch]], config: TrainingConfig, world_size: int
) -> StepExecutor:
    """Return the fastest executor that starts. `sample_steps` yields the micro-batches of the run's largest steps."""
    step_count = config.steps or (config.examples or 0) // config.batch_size
    if backend.input_builder.attention_type != "flash" or 0 < step_count < _SAMPLE_STEP_COUNT:
        return StepExecutor(backend)
    sample = list(chain.from_iterable(islice(sample_steps, _SAMPLE_STEP_COUNT)))
    if not sample:  # more ranks than examples in a batch
        return StepExecutor(backend)
    sample_flops = _estimate_flops_per_token(backend.network.config) * sum(map(len, sample))
    run_flops = sample_flops / _SAMPLE_STEP_COUNT * step_count
    use_compile = run_flops > _FLOPS_TO_COMPILE or (config.seconds or 0) > _SECONDS_TO_COMPILE
    use_graph = world_size == 1 or sample_flops / len(sample) < _FLOPS_TO_HIDE_LAUNCHES
    while use_compile or use_graph:
        try:
            return (CudaGraphStepExecutor if use_graph else CompiledStepExecutor)(backend, sample, use_compile)
        except torch.OutOfMemoryError:  # in eager mode, the trainer can retry with smaller micro-batches
            break
        except RuntimeError as error:  # the base class of CUDA errors and of compilation errors
            if use_compile and not isinstance(error, CaptureError):
                feature, use_compile = "compilation", False
            else:
                feature, use_graph = "a CUDA graph", False
            log.warning("Training continues without %s, which failed: %s", feature, get_first_line(error))
    backend.network.zero_grad()
    return StepExecutor(backend)


def _estimate_flops_per_token(config: EncoderConfig) -> int:
    layer_size = config.hidden_size * (4 * config.hidden_size + (2 + config.gated) * config.intermediate_size)
    return 6 * config.num_layers * layer_size


def compute_static_shape(sample: Sequence[Batch], max_length: int) -> BatchShape:
    """Return a shape that fits every batch of `sample`, and nearly every batch from the same distribution."""

    def round_up_max(counts: Sequence[int], multiple: int) -> int:
        return math.ceil(max(counts) / multiple) * multiple

    length = min(round_up_max([int(batch.lengths.max()) for batch in sample], 128), max_length)
    token_count = round_up_max([len(batch) for batch in sample], 64)
    sequence_counts = [len(batch.lengths) + math.ceil((token_count - len(batch)) / length) + 4 for batch in sample]
    row_counts = {
        head: round_up_max([len(batch.head_inputs[head].positions) for batch in sample], 16)
        for head in sample[0].head_inputs
    }
    return BatchShape(token_count, round_up_max(sequence_counts, 8), length, row_counts)
