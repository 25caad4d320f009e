"""Task heads, which map the encoder's hidden states to logits and losses."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from clozekit.batching.character_features import FEATURE_BUCKET_COUNT
from clozekit.modeling.config import DenseConfig, EncoderConfig, HeadConfig
from clozekit.modeling.dropout import apply_dropout
from clozekit.modeling.inputs import HeadTensors, NetworkInputs
from clozekit.modeling.layers import Linear, build_layer_norm, get_activation
from clozekit.modeling.losses import compute_loss_sum, compute_sampled_cross_entropy_sum
from clozekit.modeling.pooling import pool_embeddings, pool_mean, pool_sequence_means

_CHARACTER_HIDDEN_SIZE = 64


class Head(nn.Module):
    def __init__(self, config: HeadConfig) -> None:
        super().__init__()
        self.config = config

    @torch.no_grad()
    def initialize_weights(self, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.02, generator=generator)

    def forward(self, x: Tensor, word_embeddings: Tensor | None, head_tensors: HeadTensors) -> Tensor:
        raise NotImplementedError

    def compute_loss(self, x: Tensor, word_embeddings: Tensor | None, head_tensors: HeadTensors) -> Tensor:
        return compute_loss_sum(self.config.loss, self(x, word_embeddings, head_tensors), head_tensors)


class ProjectionHead(Head):
    negative_count: int | None = None  # if set, training estimates the softmax from about this many sampled outputs

    def __init__(self, encoder_config: EncoderConfig, config: HeadConfig) -> None:
        super().__init__(config)
        dim = encoder_config.embedding_dim if config.predicts_tokens else encoder_config.hidden_size
        if config.activation:
            self.dense = Linear(encoder_config.hidden_size, dim, config.dense_bias)
            self.norm = build_layer_norm(encoder_config, dim) if config.has_norm else nn.Identity()
        self.weight = None if config.ties_embeddings else nn.Parameter(torch.empty(config.output_size, dim))
        self.bias = nn.Parameter(torch.zeros(config.output_size)) if config.output_bias else None

    def forward(self, x: Tensor, word_embeddings: Tensor | None, head_tensors: HeadTensors) -> Tensor:
        apply_linear = functional.linear if self.config.predicts_tokens else _apply_linear_fp32
        return apply_linear(self._compute_features(x), self._get_weight(word_embeddings), self.bias)

    def compute_loss(self, x: Tensor, word_embeddings: Tensor | None, head_tensors: HeadTensors) -> Tensor:
        if not (self.training and self.negative_count and self.bias is not None):
            return super().compute_loss(x, word_embeddings, head_tensors)
        weight, targets = self._get_weight(word_embeddings), head_tensors["targets"]
        return compute_sampled_cross_entropy_sum(
            self._compute_features(x), weight, self.bias, targets, self.negative_count
        )

    def _get_weight(self, word_embeddings: Tensor | None) -> Tensor:
        weight = word_embeddings if self.weight is None else self.weight
        assert weight is not None
        return weight

    def _compute_features(self, x: Tensor) -> Tensor:
        if self.config.activation:
            intermediate = self.dense(apply_dropout(x, self.config.dense_dropout * self.training))
            x = self.norm(get_activation(self.config.activation)(intermediate).to(x.dtype))
        return apply_dropout(x, self.config.output_dropout * self.training)


class CharacterHead(Head):
    """Outputs a row per character, from its token's hidden state and hashed features of the surrounding characters."""

    def __init__(self, encoder_config: EncoderConfig, config: HeadConfig) -> None:
        super().__init__(config)
        self.dense = Linear(encoder_config.hidden_size, _CHARACTER_HIDDEN_SIZE, bias=True)
        self.features = nn.Parameter(torch.zeros(FEATURE_BUCKET_COUNT, _CHARACTER_HIDDEN_SIZE))
        self.quantized_features: nn.Module | None = None  # replaces `features` in an int8 export
        self.weight = nn.Parameter(torch.empty(config.output_size, _CHARACTER_HIDDEN_SIZE))
        self.bias = nn.Parameter(torch.zeros(config.output_size))

    @torch.no_grad()
    def initialize_weights(self, seed: int) -> None:
        """Leave `features` at zero, so that a feature absent from the training data has no effect."""
        generator = torch.Generator().manual_seed(seed)
        self.dense.weight.normal_(0, 0.02, generator=generator)
        self.weight.normal_(0, 0.1, generator=generator)

    def forward(self, x: Tensor, word_embeddings: Tensor | None, head_tensors: HeadTensors) -> Tensor:
        feature_ids, lookup = head_tensors["features"].long(), self.quantized_features
        feature_embeddings = (lookup(feature_ids) if lookup else functional.embedding(feature_ids, self.features)).sum(
            1
        )
        logits = _apply_linear_fp32(functional.gelu(self.dense(x) + feature_embeddings), self.weight, self.bias)
        return logits + head_tensors["priors"] if "priors" in head_tensors else logits


class DenseLayer(nn.Module):
    """Its parameters have the names that they have in sentence-transformers."""

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        self.config, sizes = config, (config.in_features, config.out_features)
        self.linear, self.activation = nn.Linear(*sizes, config.bias), getattr(nn, config.activation_function)()
        has_projection = config.use_residual and config.in_features != config.out_features
        self.residual = nn.Linear(*sizes, bias=False) if has_projection else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(x))
        return output + self.residual(x) if self.config.use_residual else output


class NormalizeLayer(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x)


class EmbeddingHead(Head):
    """Applies the layers that follow pooling, in fp32."""

    def __init__(self, encoder_config: EncoderConfig, config: HeadConfig) -> None:
        super().__init__(config)
        assert config.embedding
        self.embedding_config, self.hidden_size = config.embedding, encoder_config.hidden_size
        self.layers = nn.Sequential(
            *(DenseLayer(layer) if layer else NormalizeLayer() for layer in config.embedding.layers)
        )

    def forward(self, x: Tensor, word_embeddings: Tensor | None, head_tensors: HeadTensors) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            embeddings: Tensor = self.layers(x.float())
        return embeddings[:, : self.embedding_config.output_size] if self.training else embeddings


def _apply_linear_fp32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute logits at full precision. With few outputs, the additional time is negligible."""
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x.float(), weight, bias)


def build_head(encoder_config: EncoderConfig, config: HeadConfig) -> Head:
    if config.uses_character_features:
        return CharacterHead(encoder_config, config)
    return (EmbeddingHead if config.embedding else ProjectionHead)(encoder_config, config)


def gather_head_states(
    hidden_states: Tensor, inputs: NetworkInputs, heads: Mapping[str, HeadConfig]
) -> dict[str, Tensor]:
    """Select or pool the input of each of `heads` from the hidden states of all tokens."""
    sequence_indices, sequence_count = inputs.tensors["owners"], inputs.tensors["bounds"].shape[0] - 1
    head_states = {}
    for name, token_indices in inputs.split_by_head(inputs.tensors["rows"]).items():
        if name not in heads:
            continue
        if embedding_config := heads[name].embedding:
            head_states[name] = pool_embeddings(hidden_states, inputs, token_indices, embedding_config)
        elif heads[name].compares_segments:
            means = pool_mean(hidden_states, 2 * sequence_indices + inputs.tensors["halves"], 2 * sequence_count)
            means = functional.layer_norm(means, hidden_states.shape[1:])
            head_states[name] = (means[::2] * means[1::2]).index_select(0, sequence_indices[token_indices])
        elif heads[name].pooling == "mean":
            means = pool_sequence_means(hidden_states, inputs)
            head_states[name] = means.index_select(0, sequence_indices[token_indices])
        else:
            head_states[name] = hidden_states.index_select(0, token_indices)
    return head_states
