"""Sums the gradients of a step over the ranks, during the last backward pass where possible, and otherwise after it."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from clozekit.modeling import foreach
from clozekit.training.distributed import ProcessGroup, translate_connection_errors

# With more, the exchange is a small part of a step, and a GPU's step is too long to finish after a signal.
_MAX_OVERLAPPED_MICRO_BATCHES = 8
_HAS_NEW_OPTION = "forward_sync_buffers" in signature(DistributedDataParallel).parameters  # not in torch 2.11
_BUFFER_OPTION = "forward_sync_buffers" if _HAS_NEW_OPTION else "broadcast_buffers"


class GradientExchange:
    """The first step does not overlap: it shows whether every parameter gets a gradient and a pass fits in memory."""

    def __init__(self, network: nn.Module, parameters: list[Tensor], process_group: ProcessGroup) -> None:
        self._network, self._parameters, self._process_group = network, parameters, process_group
        self._uses_all_parameters: bool | None = None
        self._wrapper: DistributedDataParallel | None = None
        self.is_in_progress = False  # true during an overlapped backward pass, which one rank cannot repeat

    def can_overlap(self, micro_batch_count: int) -> bool:
        """Return this rank's vote. A step overlaps only if all ranks can."""
        return bool(self._uses_all_parameters) and 0 < micro_batch_count <= _MAX_OVERLAPPED_MICRO_BATCHES

    @contextmanager
    def overlap_with_backward(self) -> Iterator[nn.Module]:
        """Yield the network in `DistributedDataParallel`, whose backward pass sums the accumulated gradients."""
        with translate_connection_errors(only_gloo=True):
            if self._wrapper is None:
                options: dict[str, Any] = {"init_sync": False, _BUFFER_OPTION: False, "gradient_as_bucket_view": True}
                self._wrapper = DistributedDataParallel(self._network, **options)
                self._wrapper.register_comm_hook(None, _sum_bucket)
                self._wrapper.register_forward_hook(lambda *_: setattr(self, "is_in_progress", True))
            yield self._wrapper
        self.is_in_progress = False

    def sum_after_backward(self) -> None:
        """Sum the gradients in place, with a single all-reduce."""
        if self._process_group.world_size == 1:
            return
        if self._uses_all_parameters is None:
            self._uses_all_parameters = all(parameter.grad is not None for parameter in self._parameters)
        gradients = []
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad.view(-1))
        self._process_group.all_reduce_tensor(buffer := torch.cat(gradients))
        foreach.copy_(gradients, list(buffer.split([len(gradient) for gradient in gradients])))


def _sum_bucket(_: None, bucket: GradBucket) -> Future[Tensor]:
    """The default hook averages, but the losses are already divided by the target counts of all ranks."""
    future: Future[list[Tensor]] = distributed.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda completed: completed.value()[0])
