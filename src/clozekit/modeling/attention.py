"""The attention interface and its two GPU implementations. `grouped_attention.py` has the CPU implementation.

Queries, keys, values and outputs have shape `[num_tokens, num_heads, head_dim]`. Attention never crosses sequences.
"""

import logging
from dataclasses import dataclass
from functools import cache
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from clozekit.errors import get_first_line

log = logging.getLogger(__name__)


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window_size: int | None, dropout_p: float) -> Tensor:
        """Attend to `window_size` tokens on each side of a query, or to its entire sequence if that is None."""


@dataclass(frozen=True)
class FlashAttention:
    """The variable-length flash attention kernel, for fp16 and bf16 on Ampere and newer GPUs."""

    cu_seqlens: Tensor  # cumulative sequence lengths, starting at 0
    max_seqlen: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window_size: int | None, dropout_p: float) -> Tensor:
        arguments = query, key, value, self.cu_seqlens, self.cu_seqlens, self.max_seqlen, self.max_seqlen
        if not dropout_p:
            from torch.nn.attention.varlen import varlen_attn  # deferred, because it imports the compiler

            window_size = -1 if window_size is None else window_size
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the same kernel as with dropout, not cuDNN's
                return cast(Tensor, varlen_attn(*arguments, window_size=(window_size, window_size)))
        # varlen_attn wraps this operator, but does not expose dropout_p.
        outputs: tuple[Tensor, ...] = torch.ops.aten._flash_attention_forward(
            *arguments,
            dropout_p=dropout_p,
            is_causal=False,
            return_debug_mask=False,
            window_size_left=window_size,
            window_size_right=window_size,
        )
        return outputs[0]


@cache
def probe_flash_attention(device: torch.device, dtype: torch.dtype, head_dim: int, window_size: int | None) -> bool:
    """Return whether the kernel's forward and backward passes run, with and without dropout. Warn if they do not."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            attention = FlashAttention(torch.tensor([0, 3, 8], dtype=torch.int32, device=device), 5)
            states = torch.ones(8, 1, head_dim, dtype=dtype, device=device, requires_grad=True)
            for dropout_p in (0.0, 0.1):
                torch.autograd.grad(attention(states, states, states, window_size, dropout_p).sum(), states)[0].cpu()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ImportError, AttributeError, TypeError) as error:  # the last three if torch's API changes
        log.warning("Continuing without variable-length attention, which failed: %s", get_first_line(error))
        return False
    return True


class PaddedAttention:
    """Masked attention over padded sequences, in standard operators: for fp32 and pre-Ampere GPUs."""

    def __init__(self, cu_seqlens: Tensor, max_seqlen: int, sequence_indices: Tensor, position_ids: Tensor) -> None:
        self._positions = torch.arange(max_seqlen, device=cu_seqlens.device)
        token_indices = cu_seqlens[:-1, None] + self._positions
        self._is_token = token_indices < cu_seqlens[1:, None]
        self._pad_indices = token_indices * self._is_token
        self._unpad_indices = sequence_indices * max_seqlen + position_ids
        self._bias_cache: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, window_size: int | None, dropout_p: float) -> Tensor:
        if window_size not in self._bias_cache:
            mask = self._is_token[:, None, None, :]
            if window_size is not None:
                is_in_window = (self._positions[:, None] - self._positions).abs() <= window_size
                # Padding queries ignore the window, because a fully masked row would produce NaN.
                mask = mask & (is_in_window | ~self._is_token[:, None, :, None])
            self._bias_cache[window_size] = query.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
        query, key, value = (states[self._pad_indices].transpose(1, 2) for states in (query, key, value))
        output = functional.scaled_dot_product_attention(query, key, value, self._bias_cache[window_size], dropout_p)
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self._unpad_indices)
