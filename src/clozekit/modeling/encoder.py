"""The padding-free transformer encoder. The hidden states of a batch have shape `[num_tokens, hidden_size]`."""

from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from clozekit.modeling.attention import Attention
from clozekit.modeling.config import EncoderConfig
from clozekit.modeling.dropout import apply_dropout
from clozekit.modeling.inputs import NetworkInputs
from clozekit.modeling.layers import Embedding, Linear, build_layer_norm, get_activation
from clozekit.modeling.mean_layer import MeanLayer, is_mean_layer


class RotaryEmbedding(NamedTuple):
    cos: Tensor
    sin: Tensor  # the first half of the last dimension is negated


def compute_rotary_emb(position_ids: Tensor, theta: float, head_dim: int) -> RotaryEmbedding:
    inv_freq = 1.0 / theta ** (torch.arange(0, head_dim, 2, device=position_ids.device) / head_dim)
    angles = position_ids[:, None, None] * inv_freq
    return RotaryEmbedding(angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1))


def apply_rotary_emb(x: Tensor, rotary_emb: RotaryEmbedding, token_indices: Tensor | None = None) -> Tensor:
    """Rotate `x`, which has a row for each of `token_indices`, or for every token if that is None."""
    cos, sin = ((values if token_indices is None else values[token_indices]).to(x.dtype) for values in rotary_emb)
    first_half, second_half = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([second_half, first_half], -1), sin)


class Embeddings(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        dim = config.embedding_dim
        self.words = Embedding(config.vocab_size, dim, config.pad_token_id)
        self.positions = None if config.rope_thetas else Embedding(config.position_offset + config.max_length, dim)
        self.segments = Embedding(config.type_vocab_size, dim) if config.type_vocab_size else None
        self.entities = Embedding(config.num_entity_tags, dim, padding_idx=0) if config.num_entity_tags else None
        self.norm = build_layer_norm(config, dim)
        self.projection = Linear(dim, config.hidden_size, bias=True) if dim != config.hidden_size else None

    def forward(self, tensors: dict[str, Tensor]) -> Tensor:
        x = self.words(tensors["ids"])
        if self.segments is not None:
            x = x + self.segments(tensors["segments"].clamp(max=self.config.type_vocab_size - 1))
        if self.positions is not None:
            x = x + self.positions(tensors["positions"] + self.config.position_offset)
        if self.entities is not None:
            x = x + self.entities(tensors["entities"])
        x = apply_dropout(self.norm(x), self.config.embedding_dropout * self.training)
        return x if self.projection is None else self.projection(x).to(x.dtype)  # the residual stream stays in fp32


class SplitQkv(nn.ModuleList):
    """The query, key and value projections as three layers, whose outputs an ONNX graph need not copy to split."""

    def __init__(self, qkv: Linear) -> None:
        size = qkv.weight.shape[1]
        super().__init__(Linear(size, size, qkv.bias is not None) for _ in range(3))
        for index, projection in enumerate(self):
            projection.load_state_dict({name: tensor.chunk(3)[index] for name, tensor in qkv.state_dict().items()})


class EncoderLayer(nn.Module):
    def __init__(self, config: EncoderConfig, index: int) -> None:
        super().__init__()
        self.config = config
        self.window_size = config.window_sizes[index] if config.window_sizes else None
        # With pre-norm, the input of the first layer is already normalized by `Embeddings.norm`.
        self.attention_norm = nn.Identity() if config.pre_norm and index == 0 else build_layer_norm(config)
        self.qkv = Linear(config.hidden_size, 3 * config.hidden_size, config.attention_bias)
        self.attention_out = Linear(config.hidden_size, config.hidden_size, config.attention_bias)
        self.ffn_norm = build_layer_norm(config)
        self.ffn_in = Linear(config.hidden_size, config.intermediate_size * (2 if config.gated else 1), config.ffn_bias)
        self.ffn_out = Linear(config.intermediate_size, config.hidden_size, config.ffn_bias)
        self.activation = get_activation(config.activation)

    def forward(
        self,
        x: Tensor,
        rotary_emb: RotaryEmbedding | None,
        attention: Attention,
        output_indices: Tensor | None = None,
        output_attention: Attention | None = None,
    ) -> Tensor:
        """Return the hidden states of all tokens, or compute only those at `output_indices`.

        `output_attention` takes queries only at `output_indices`, which also skips the other tokens' queries.
        """
        attention_input = self.attention_norm(x) if self.config.pre_norm else x
        if output_attention is not None and output_indices is not None:
            context = self._apply_attention(attention_input, rotary_emb, output_attention, output_indices)
        else:
            context = self._apply_attention(attention_input, rotary_emb, attention)
            context = context if output_indices is None else context.index_select(0, output_indices)
        x = x if output_indices is None else x.index_select(0, output_indices)
        x = x + apply_dropout(self.attention_out(context), self.config.attention_output_dropout * self.training)
        if self.config.pre_norm:
            return x + self._apply_feed_forward(self.ffn_norm(x))
        x = self.attention_norm(x)
        return cast(Tensor, self.ffn_norm(x + self._apply_feed_forward(x)))

    def _apply_attention(
        self, x: Tensor, rotary_emb: RotaryEmbedding | None, attention: Attention, query_indices: Tensor | None = None
    ) -> Tensor:
        hidden_size, num_heads = self.config.hidden_size, self.config.num_heads
        if isinstance(projections := self.get_submodule("qkv"), SplitQkv):
            sources = x if query_indices is None else x.index_select(0, query_indices), x, x
            query, key, value = (projections[index](sources[index]).unflatten(1, (num_heads, -1)) for index in range(3))
        elif query_indices is None:
            query, key, value = self.qkv(x).unflatten(1, (3, num_heads, -1)).unbind(1)
        else:
            query = self.qkv(x.index_select(0, query_indices), slice(hidden_size)).unflatten(1, (num_heads, -1))
            key, value = self.qkv(x, slice(hidden_size, None)).unflatten(1, (2, num_heads, -1)).unbind(1)
        if rotary_emb is not None:
            query, key = apply_rotary_emb(query, rotary_emb, query_indices), apply_rotary_emb(key, rotary_emb)
        return attention(query, key, value, self.window_size, self.config.attention_dropout * self.training).flatten(1)

    def _apply_feed_forward(self, x: Tensor) -> Tensor:
        intermediate = self.ffn_in(x)
        if self.config.gated:
            intermediate, gate = intermediate.chunk(2, -1)
            intermediate = self.activation(intermediate.contiguous()) * gate
        else:
            intermediate = self.activation(intermediate)
        intermediate = apply_dropout(intermediate, self.config.activation_dropout * self.training)
        return apply_dropout(self.ffn_out(intermediate), self.config.ffn_output_dropout * self.training)


def split_qkv_projections(network: nn.Module) -> None:
    """Prepare `network` for export. This renames parameters, so it can no longer be saved as a checkpoint."""
    for layer in list(network.modules()):
        if isinstance(layer, EncoderLayer) and isinstance(layer.qkv, Linear):
            layer.set_submodule("qkv", SplitQkv(layer.qkv).train(layer.training))


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(EncoderLayer(config, index) for index in range(config.num_layers))
        self.final_norm = build_layer_norm(config) if config.pre_norm else nn.Identity()

    def simplify_mean_layer(self) -> None:
        """Replace the last layer with a `MeanLayer` if its weights compute a mean. The state dict is unchanged."""
        if is_mean_layer(self.layers[-1], self.config):
            self.layers[-1] = MeanLayer(self.layers[-1])

    def forward(self, inputs: NetworkInputs, output_indices: Tensor | None, skips_mean_layer: bool = False) -> Tensor:
        """Return the final hidden states of the tokens at `output_indices`, or of all tokens if that is None."""
        position_ids, thetas = inputs.tensors["positions"], self.config.rope_thetas
        rotary_cache = {theta: compute_rotary_emb(position_ids, theta, self.config.head_dim) for theta in set(thetas)}
        rotary_embs = [rotary_cache[thetas[index]] if thetas else None for index in range(len(self.layers))]
        hidden_states = self.embeddings(inputs.tensors)
        *lower_layers, last_layer = self.layers
        for layer, rotary_emb in zip(lower_layers, rotary_embs, strict=False):
            hidden_states = layer(hidden_states, rotary_emb, inputs.attention)
        if isinstance(last_layer, MeanLayer):
            return cast(
                Tensor, hidden_states if skips_mean_layer else last_layer(hidden_states, inputs, output_indices)
            )
        outputs = last_layer(hidden_states, rotary_embs[-1], inputs.attention, output_indices, inputs.output_attention)
        return cast(Tensor, self.final_norm(outputs))
