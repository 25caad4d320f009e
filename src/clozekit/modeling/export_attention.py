"""Attention for ONNX graphs, in which one `Gather` both pads a tensor and transposes its heads."""

import torch
from torch import Tensor
from torch.nn import functional

_MASK_VALUE = -1e30  # finite, so that a fully masked padding row does not produce NaN


class ExportAttention:
    """With `query_indices`, only those tokens have queries. Each of them then gets its own copy of the keys."""

    def __init__(self, tensors: dict[str, Tensor], num_heads: int, query_indices: Tensor | None = None) -> None:
        cu_seqlens, sequence_indices, position_ids = (tensors[name] for name in ("bounds", "owners", "positions"))
        starts, ends, max_seqlen = cu_seqlens[:-1], cu_seqlens[1:], tensors["steps"].shape[0]
        self._key_positions, head_indices = torch.arange(max_seqlen), torch.arange(num_heads)
        self._query_positions = self._key_positions[None]
        if query_indices is not None:
            starts, ends = starts[sequence_indices[query_indices]], ends[sequence_indices[query_indices]]
            self._query_positions = position_ids[query_indices][:, None]
        token_indices = starts[:, None] + self._key_positions
        self._is_token = token_indices < ends[:, None]
        self._token_indices = token_indices.where(self._is_token, starts[:, None])
        # These index the rows of `[num_tokens * num_heads, head_dim]`, and of the attention output flattened likewise.
        self._pad_indices = self._token_indices[:, None] * num_heads + head_indices[:, None]
        unpad_indices = (sequence_indices[:, None] * num_heads + head_indices) * max_seqlen + position_ids[:, None]
        self._unpad_indices = unpad_indices if query_indices is None else None
        self._bias_cache: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window_size: int | None, dropout_p: float) -> Tensor:
        query = query[:, :, None] if self._unpad_indices is None else self._pad_heads(query)
        scores = query @ self._pad_heads(key).mT * query.shape[-1] ** -0.5
        output: Tensor = (scores + self._get_bias(window_size)).softmax(-1) @ self._pad_heads(value)
        if self._unpad_indices is None:
            return output.squeeze(2)
        return functional.embedding(self._unpad_indices, output.reshape(-1, output.shape[-1]))

    def compute_sequence_means(self, x: Tensor) -> Tensor:
        """Return the mean of each sequence's rows of `x`. ONNX Runtime's scatter-add is over ten times slower."""
        weights = self._is_token.float()[:, None]
        return (weights / weights.sum(2, keepdim=True) @ functional.embedding(self._token_indices, x)).squeeze(1)

    def _pad_heads(self, states: Tensor) -> Tensor:
        return functional.embedding(self._pad_indices, states.reshape(-1, states.shape[-1]))

    def _get_bias(self, window_size: int | None) -> Tensor:
        if window_size not in self._bias_cache:
            mask = self._is_token[:, None]
            if window_size is not None:
                mask = mask & ((self._query_positions[:, :, None] - self._key_positions).abs() <= window_size)
            self._bias_cache[window_size] = torch.where(mask, 0.0, _MASK_VALUE)[:, None]
        return self._bias_cache[window_size]
