"""Collective operations among the processes that torchrun started. With a single process they are no-ops."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed.rendezvous import rendezvous

from clozekit.errors import ClozekitError, get_first_line
from clozekit.modeling.device import DeviceContext
from clozekit.parallel import get_world_size
from clozekit.training.network_interface import select_gloo_interface

_PREPARATION_TIMEOUT = timedelta(days=7)  # the other ranks wait while rank 0 prepares a corpus
_TIMEOUT = timedelta(hours=1)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    world_size: int = 1
    _long_timeout_group: Any = None  # all ranks, with `_PREPARATION_TIMEOUT`

    @classmethod
    def from_environment(cls, device_context: DeviceContext) -> "ProcessGroup":
        if get_world_size() == 1:
            return cls()
        if not distributed.is_initialized():
            # Counters and timestamps use gloo, so that reducing them does not synchronize with a GPU.
            try:
                store, rank, size = next(rendezvous("env://", timeout=_TIMEOUT))
                select_gloo_interface(store, rank, size)
                backend = "cpu:gloo,cuda:nccl" if device_context.is_gpu else "gloo"
                distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
            except (ValueError, RuntimeError, OSError) as error:
                raise ClozekitError(
                    f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the process group cannot be initialized ({error}). "
                    "Start the command with torchrun, or unset WORLD_SIZE."
                ) from None
            atexit.register(distributed.destroy_process_group)
        long_timeout_group = distributed.new_group(backend="gloo", timeout=_PREPARATION_TIMEOUT)
        return cls(distributed.get_rank(), distributed.get_world_size(), long_timeout_group)

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def shard(self) -> slice:
        """This rank's slice of any sequence. Shards are disjoint, so one may be empty."""
        return slice(self.rank, None, self.world_size)

    def all_gather[Value](self, value: Value) -> list[Value]:
        values = [value] * self.world_size
        if self.world_size > 1:
            with translate_connection_errors():
                distributed.all_gather_object(values, value)
        return values

    def wait_for_all_ranks(self) -> None:
        if self.world_size > 1:
            with translate_connection_errors():
                distributed.barrier(self._long_timeout_group)

    def broadcast_object(self, value: Any) -> Any:
        """Return the `value` of rank 0."""
        values = [value]
        if self.world_size > 1:
            with translate_connection_errors():
                distributed.broadcast_object_list(values, group=self._long_timeout_group, src=0)
        return values[0]

    def run_on_main_process[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0, and return its result on every rank."""
        result: Value = self.broadcast_object(function() if self.is_main_process else None)
        return result

    def all_reduce_sum(self, values: Sequence[float]) -> list[float]:
        if self.world_size == 1:
            return list(values)
        self.all_reduce_tensor(tensor := torch.tensor(values, dtype=torch.float64))
        return tensor.tolist()

    def broadcast_tensor(self, tensor: Tensor) -> None:
        if self.world_size > 1:
            with translate_connection_errors():
                distributed.broadcast(tensor, 0)

    def all_reduce_tensor(self, tensor: Tensor) -> None:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size > 1:
            with translate_connection_errors():
                distributed.all_reduce(tensor)


@contextmanager
def translate_connection_errors(only_gloo: bool = False) -> Iterator[None]:
    """`only_gloo` is for code that computes too, and so can raise a RuntimeError of its own."""
    try:
        yield
    except RuntimeError as error:  # gloo's exception for a closed connection
        cause = get_first_line(error)
        if only_gloo and "gloo" not in cause:
            raise
        raise ClozekitError(
            f"Another process of this run exited or is unreachable ({cause}). Run the same command to resume."
        ) from None
