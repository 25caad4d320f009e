"""Optimizer steps with in-batch negatives. Their memory is bounded by gradient caching (Gao et al., 2021).

The loss couples all texts of a step. It is therefore computed from the embeddings of all micro-batches and ranks, and
its gradient is then propagated through each micro-batch, whose forward pass is repeated unless its graph was retained.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clozekit.arrays import IntArray
from clozekit.batching.contrastive import ContrastiveDataset, ContrastiveStep
from clozekit.batching.samplers import split_by_capacity
from clozekit.modeling.pooling import pool_mean
from clozekit.training.loop import StepGradients, Trainer, seed_dropout
from clozekit.training.step_executor import StepExecutor

_SCALE = 20.0  # multiplies the cosines
_LOSS_BLOCK_SIZE = 1024  # queries whose logits are in memory at once
_CPU_RETAINED_BATCHES = 2  # a CPU's micro-batch size is limited by speed, not by memory


class _MicroBatch(NamedTuple):
    text_indices: IntArray
    embeddings: Tensor | None = None  # with its graph, if that is retained


class ContrastiveTrainer(Trainer):
    dataset: ContrastiveDataset
    _order: tuple[int, IntArray] | None = None  # the current epoch, and its permutation

    def _build_executor(self) -> StepExecutor:
        return StepExecutor(self.backend)

    def _sample_indices(self, consumed_count: int, batch_size: int) -> tuple[IntArray, int]:
        epoch, start = divmod(consumed_count, len(self.dataset))
        if not self._order or self._order[0] != epoch:
            self._order = epoch, self.dataset.compute_order(self.config.seed, epoch, batch_size)
        return self._order[1][start : start + batch_size], epoch

    def _accumulate_step(self, indices: IntArray, epoch: int, step: int) -> StepGradients:
        with self.signal_handler.allow_interruption():
            return self._accumulate_cached_gradients(indices, epoch, step)

    def _accumulate_cached_gradients(self, indices: IntArray, epoch: int, step: int) -> StepGradients:
        texts, network = (pairs := self.dataset.build_step(indices, epoch)).texts, self.backend.network
        size = network.head_configs[self._heads[0]].get_embedding_size(network.config)
        embeddings = torch.zeros(len(texts), size, device=self.backend.device_context.device)
        micro_batches = self._retry_with_less_memory(partial(self._embed_texts, pairs, step, embeddings), pairs)
        self.process_group.all_reduce_tensor(embeddings)
        weights = self._optimizer.loss_scale.new_full((1,), 1 / len(indices))
        loss, gradients = compute_contrastive_gradients(embeddings, pairs)
        gradients *= weights * self._optimizer.loss_scale

        def propagate_gradients() -> None:
            pending = micro_batches.copy() or list(map(_MicroBatch, self._split_texts(pairs)))
            micro_batches.clear()  # a retry must split the texts again
            while pending:
                text_indices, outputs = pending.pop()
                outputs = self._run_forward(pairs, text_indices, step) if outputs is None else outputs
                outputs.backward(gradients[torch.from_numpy(text_indices)])

        self._retry_with_less_memory(propagate_gradients, pairs)
        return StepGradients(loss[None] / self.process_group.world_size, weights, sum(map(len, texts.examples)))

    def _split_texts(self, pairs: ContrastiveStep) -> list[IntArray]:
        capacity = self.backend.capacity._replace(max_examples=self._micro_batch_size)
        return list(split_by_capacity(pairs.texts, np.arange(len(pairs.texts))[self.process_group.shard], capacity))

    def _embed_texts(self, pairs: ContrastiveStep, step: int, embeddings: Tensor) -> list[_MicroBatch]:
        """Write this rank's rows of `embeddings`. The last micro-batches retain their graphs."""
        groups, micro_batches = self._split_texts(pairs), []
        is_limited = self._micro_batch_size or self.backend.device_context.is_gpu
        for position, text_indices in enumerate(groups):
            is_retained = len(groups) - position <= (1 if is_limited else _CPU_RETAINED_BATCHES)
            with torch.set_grad_enabled(is_retained):
                outputs = self._run_forward(pairs, text_indices, step)
            embeddings[torch.from_numpy(text_indices)] = outputs.detach()
            micro_batches.append(_MicroBatch(text_indices, outputs if is_retained else None))
        return micro_batches

    def _run_forward(self, pairs: ContrastiveStep, text_indices: IntArray, step: int) -> Tensor:
        """Return each text's mean over its windows. A repeated call has the same dropout masks."""
        device_context, batch = self.backend.device_context, pairs.texts.build_batch(text_indices)
        seed_dropout(device_context.device, self.config.seed, step, int(text_indices[0]))
        with device_context.autocast():
            (rows,) = self.backend.network.compute_logits(self.backend.input_builder(batch)).values()
        window_counts = torch.tensor([len(pairs.texts.examples[index].lengths) for index in text_indices])
        owners = torch.repeat_interleave(window_counts).to(rows.device)
        return pool_mean(rows[: len(owners)].float(), owners, len(text_indices))

    def _retry_with_less_memory[Value](self, function: Callable[[], Value], pairs: ContrastiveStep) -> Value:
        while True:
            try:
                return function()
            except torch.OutOfMemoryError:
                if max(map(len, groups := self._split_texts(pairs))) == 1:
                    raise
            self._halve_capacity(max(int(pairs.texts.get_token_counts(group).sum()) for group in groups))


def compute_contrastive_gradients(embeddings: Tensor, pairs: ContrastiveStep) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy of each query's passage among all passages, and its gradient."""
    embeddings, loss = embeddings.detach().requires_grad_(), embeddings.new_zeros(())
    for start in range(0, len(pairs.queries), _LOSS_BLOCK_SIZE):
        block, vectors = slice(start, start + _LOSS_BLOCK_SIZE), functional.normalize(embeddings)
        logits = _SCALE * vectors[torch.from_numpy(pairs.queries[block])] @ vectors[: pairs.passage_count].T
        is_excluded = np.zeros(logits.shape, bool)
        for row, columns in enumerate(pairs.excluded[block]):
            is_excluded[row, columns] = True
        logits = logits.masked_fill(torch.from_numpy(is_excluded).to(logits.device), -torch.inf)
        targets = torch.from_numpy(pairs.targets[block]).to(logits.device)
        (block_loss := functional.cross_entropy(logits, targets, reduction="sum")).backward()
        loss += block_loss.detach()
    assert embeddings.grad is not None
    return loss, embeddings.grad
