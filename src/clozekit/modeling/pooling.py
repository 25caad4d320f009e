"""Reduces the hidden states of each sequence in a flat batch to one vector."""

import torch
from torch import Tensor

from clozekit.modeling.config import EmbeddingConfig, PoolingMode
from clozekit.modeling.export_attention import ExportAttention
from clozekit.modeling.inputs import NetworkInputs


def pool_embeddings(
    hidden_states: Tensor, inputs: NetworkInputs, start_indices: Tensor, config: EmbeddingConfig
) -> Tensor:
    """Return a row for each of `start_indices`, the index of the first pooled token of each sequence."""
    bounds, group_ids, positions = (inputs.tensors[name] for name in ("bounds", "owners", "positions"))
    sequence_count, sequence_indices = bounds.shape[0] - 1, group_ids[start_indices]
    if config.excludes_prompt:
        # Padding rows repeat the indices of real sequences, but add position 0.
        starts = positions.new_zeros(sequence_count).scatter_add(0, sequence_indices, positions[start_indices])
        group_ids = group_ids.where(positions >= starts[group_ids], sequence_count)
    group_count = sequence_count + config.excludes_prompt  # the prompts form an additional group

    def pool_sequences(mode: PoolingMode) -> Tensor:
        match mode:
            case "cls":
                return hidden_states.index_select(0, start_indices)
            case "lasttoken":
                return hidden_states.index_select(0, bounds[sequence_indices + 1] - 1)
            case "max":
                pooled = hidden_states.new_full((group_count, hidden_states.shape[1]), -torch.inf)
                pooled = pooled.scatter_reduce(0, group_ids[:, None].expand_as(hidden_states), hidden_states, "amax")
            case "mean" if not config.excludes_prompt:
                pooled = pool_sequence_means(hidden_states, inputs)
            case "mean":
                pooled = pool_mean(hidden_states, group_ids, group_count)
            case "mean_sqrt_len_tokens":
                pooled = _sum_groups(hidden_states, group_ids, group_count)
                pooled = pooled / _count_group_rows(group_ids, group_count).sqrt()
            case "weightedmean":
                weights = (positions[:, None] + 1).float()
                pooled = _sum_groups(hidden_states * weights, group_ids, group_count)
                pooled = pooled / _sum_groups(weights, group_ids, group_count).clamp(min=1)
        return pooled.index_select(0, sequence_indices)

    return torch.cat(list(map(pool_sequences, config.pooling_modes)), 1)


def pool_sequence_means(x: Tensor, inputs: NetworkInputs) -> Tensor:
    if isinstance(inputs.attention, ExportAttention):
        return inputs.attention.compute_sequence_means(x)
    return pool_mean(x, inputs.tensors["owners"], inputs.tensors["bounds"].shape[0] - 1)


def pool_mean(x: Tensor, group_ids: Tensor, group_count: int) -> Tensor:
    return _sum_groups(x, group_ids, group_count) / _count_group_rows(group_ids, group_count)


def _count_group_rows(group_ids: Tensor, group_count: int) -> Tensor:
    """Return a column of group sizes. An empty group counts as 1, so that it can be a divisor."""
    return _sum_groups(torch.ones_like(group_ids)[:, None], group_ids, group_count).clamp(min=1)


def _sum_groups(x: Tensor, group_ids: Tensor, group_count: int) -> Tensor:
    # index_add would export as an operator that has a race condition in ONNX Runtime.
    return x.new_zeros(group_count, x.shape[1]).scatter_add(0, group_ids[:, None].expand_as(x), x)
