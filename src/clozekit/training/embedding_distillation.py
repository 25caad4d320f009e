"""Optimizes new word embeddings, so that the frozen lower layers give each the hidden state of its source tokens.

Those layers compose a word from its pieces, which a mean of the pieces' embeddings only approximates.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, chain
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from clozekit.batching.batch import Batch, HeadInput, InMemoryDataset
from clozekit.batching.samplers import split_by_capacity
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.pooling import pool_mean
from clozekit.tokens.token_mapping import SourceIds
from clozekit.tokens.tokenizer import Tokenizer

_TOKENS_PER_SEQUENCE = 12  # the context of a token is other new tokens, so no position is wasted
_STEP_COUNT = 5
_RELATIVE_LR = 0.13  # in standard deviations of the source embeddings; decays linearly
_BETA1, _BETA2, _EPSILON = 0.5, 0.99, 1e-12


class TruncatedEncoder(NamedTuple):
    """A model's lower layers, with one head that outputs the hidden states at its positions."""

    backend: TorchBackend
    tokenizer: Tokenizer

    @property
    def word_embeddings(self) -> Tensor:
        return cast(Tensor, self.backend.network.get_word_embeddings().weight)

    def build_example(self, token_ids: Sequence[int]) -> Batch:
        network, (ids, segments, _) = self.backend.network, self.tokenizer.apply_template([token_ids])
        tokens = {"ids": ids, "segments": segments}
        tokens |= {"entities": np.zeros_like(ids)} if network.config.num_entity_tags else {}
        positions = len(self.tokenizer.template.prefix_ids) + np.arange(len(token_ids))
        return Batch(tokens, np.array([len(ids)]), dict.fromkeys(network.head_configs, HeadInput(positions)))

    def compute_hidden_states(self, batch: Batch) -> Tensor:
        ((head, head_input),) = batch.head_inputs.items()
        with self.backend.device_context.autocast():
            states = self.backend.network.compute_logits(self.backend.input_builder(batch))[head]
        return states[: len(head_input.positions)].float()


def distill_embeddings(
    teacher: TruncatedEncoder, student: TruncatedEncoder, mapping: Sequence[SourceIds], seed: int
) -> Iterator[float]:
    """Update the student's embeddings of the tokens that have several source tokens. Yield the completed fraction."""
    capacity = teacher.backend.network.config.max_length - len(teacher.build_example([]))
    token_ids = [token_id for token_id, source_ids in enumerate(mapping) if 1 < len(source_ids) <= capacity]
    if not token_ids:
        return
    sequence_length = min(_TOKENS_PER_SEQUENCE, capacity // max(len(mapping[token_id]) for token_id in token_ids))
    sequences = list(batched(np.random.default_rng(seed).permutation(token_ids).tolist(), sequence_length))
    teacher_dataset = InMemoryDataset(
        [teacher.build_example([*chain.from_iterable(map(mapping.__getitem__, ids))]) for ids in sequences]
    )
    for encoder in (teacher, student):
        encoder.backend.network.eval().requires_grad_(False)
    student.word_embeddings.requires_grad_()
    learning_rate, completed_count = _RELATIVE_LR * teacher.word_embeddings.std().item(), 0
    for indices in split_by_capacity(teacher_dataset, np.arange(len(sequences)), teacher.backend.capacity):
        batch_ids = [token_id for index in indices for token_id in sequences[index]]
        source_states = teacher.compute_hidden_states(teacher_dataset.build_batch(indices))
        group_ids = np.arange(len(batch_ids)).repeat([len(mapping[token_id]) for token_id in batch_ids])
        targets = pool_mean(source_states, torch.from_numpy(group_ids).to(source_states.device), len(batch_ids))
        batch = Batch.concatenate([student.build_example(sequences[index]) for index in indices])
        _optimize_rows(student, batch, batch_ids, targets, learning_rate)
        completed_count += len(indices)
        yield completed_count / len(sequences)


def _optimize_rows(
    student: TruncatedEncoder, batch: Batch, token_ids: list[int], targets: Tensor, learning_rate: float
) -> None:
    """Run Adam on the embeddings of `token_ids`, which occur in no other batch."""
    embeddings = student.word_embeddings
    mean, square = embeddings.new_zeros(2, len(token_ids), embeddings.shape[1])
    for step in range(1, _STEP_COUNT + 1):
        loss = functional.mse_loss(student.compute_hidden_states(batch), targets) * len(token_ids)
        gradient = torch.autograd.grad(loss, embeddings)[0][token_ids]
        mean, square = mean.lerp(gradient, 1 - _BETA1), square.lerp(gradient**2, 1 - _BETA2)
        update = mean / (1 - _BETA1**step) / ((square / (1 - _BETA2**step)).sqrt() + _EPSILON)
        embeddings.data[token_ids] -= learning_rate * (1 - (step - 1) / _STEP_COUNT) * update
