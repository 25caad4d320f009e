"""The PyTorch backend: runs a network on a device, from NumPy batches to NumPy logits."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import chain, islice
from typing import Self

import torch

from clozekit.arrays import FloatArray
from clozekit.batching.batch import Batch
from clozekit.batching.samplers import BatchCapacity
from clozekit.modeling.device import DeviceContext, retain_freed_memory
from clozekit.modeling.inputs import InputBuilder
from clozekit.modeling.layers import Linear
from clozekit.modeling.network import Network
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.parallel import iter_future_results

_MIN_BATCHES_PER_THREAD = 3  # with fewer, idle time during the last batch outweighs the gain from concurrency


class TorchBackend:
    def __init__(self, network: AnyNetwork, device_context: DeviceContext) -> None:
        self.network, self.device_context = network.to(device_context.device), device_context
        self.input_builder = InputBuilder.from_device_context(device_context, network.config)
        self.capacity = BatchCapacity(
            device_context.compute_max_tokens(network.config), self.input_builder.attention_type == "padded"
        )
        self._is_frozen = False

    def freeze_network(self) -> Self:
        """Make the network inference-only, casting its linear layers once instead of in every forward pass."""
        if isinstance(self.network, Network):
            self.network.encoder.simplify_mean_layer()
        for module in self.network.eval().modules():
            if isinstance(module, Linear):
                module.to(self.device_context.dtype)
        self._is_frozen = True
        return self

    def compute_logits(self, batch: Batch) -> dict[str, FloatArray]:
        with self._enter_eval_mode():
            return {
                head_name: logits.float().cpu().numpy()[: len(batch.head_inputs[head_name].positions)]
                for head_name, logits in self.network.compute_logits(self.input_builder(batch)).items()
            }

    def iter_logits(self, batches: Iterable[Batch]) -> Iterator[dict[str, FloatArray]]:
        remaining_batches, thread_count = iter(batches), torch.get_num_threads()
        first_batches = list(islice(remaining_batches, _MIN_BATCHES_PER_THREAD * thread_count))
        batches = chain(first_batches, remaining_batches)
        # The trainer retains memory itself, and a single batch would not reuse it.
        retains_memory = self._is_frozen and len(first_batches) > 1 and not self.device_context.is_gpu
        saturates_threads = thread_count > 1 and len(first_batches) == _MIN_BATCHES_PER_THREAD * thread_count
        with retain_freed_memory() if retains_memory else nullcontext():
            # A transformers model may not be thread-safe.
            if retains_memory and saturates_threads and not self.network.config.uses_adapter:
                yield from self._iter_logits_concurrently(batches, thread_count)
            else:
                yield from map(self.compute_logits, batches)

    def _iter_logits_concurrently(self, batches: Iterable[Batch], thread_count: int) -> Iterator[dict[str, FloatArray]]:
        """Run one batch per thread. With intra-op parallelism, all threads would be idle while Python code runs."""
        pool = ThreadPoolExecutor(thread_count, initializer=torch.set_num_threads, initargs=(1,))
        try:
            yield from iter_future_results(
                (pool.submit(self.compute_logits, batch) for batch in batches), 2 * thread_count
            )
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(thread_count)  # threads created later would inherit the pool's value

    def compute_losses(self, batch: Batch) -> dict[str, float]:
        with self._enter_eval_mode():
            return {head_name: loss.item() for head_name, loss in self.network(self.input_builder(batch)).items()}

    @contextmanager
    def _enter_eval_mode(self) -> Iterator[None]:
        if self.network.training:
            self.network.eval()
        with torch.no_grad(), self.device_context.autocast():
            yield
