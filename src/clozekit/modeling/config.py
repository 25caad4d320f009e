"""Architecture-independent hyperparameters of the encoder and its heads."""

from dataclasses import dataclass
from typing import Literal

STATES_HEAD = "states"  # in distillation, outputs each token's last hidden state before any pooling

LossName = Literal["cross_entropy", "binary_cross_entropy", "mse", "cosine", "choice"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# Classes in torch.nn that have no parameters.
DenseActivation = Literal[
    "Identity", "Tanh", "Sigmoid", "ReLU", "ReLU6", "LeakyReLU", "GELU", "SiLU", "Mish", "ELU", "SELU", "Softplus"
]
# Activation name in config.json -> function name in torch.nn.functional, and its keyword arguments.
ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    **{name: (name, {}) for name in ("gelu", "relu", "silu", "tanh")},
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), ("gelu", {"approximate": "tanh"})),
    "swish": ("silu", {}),
}


@dataclass(frozen=True)
class EncoderConfig:
    vocab_size: int
    num_layers: int
    hidden_size: int
    num_heads: int
    intermediate_size: int
    activation: str
    norm_eps: float
    init_std: float
    pad_token_id: int | None
    max_length: int
    position_offset: int = 0  # position id of the first token; pad_token_id + 1 in RoBERTa
    type_vocab_size: int = 0
    num_entity_tags: int = 0
    embedding_size: int | None = None  # can be smaller than hidden_size in ELECTRA
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    attention_output_dropout: float = 0.0
    activation_dropout: float = 0.0
    ffn_output_dropout: float = 0.0
    pre_norm: bool = False
    gated: bool = False  # whether the feed-forward block is a gated linear unit
    attention_bias: bool = True
    ffn_bias: bool = True
    norm_bias: bool = True
    rope_thetas: tuple[float, ...] = ()  # per layer; empty for learned position embeddings
    window_sizes: tuple[int | None, ...] = ()  # per layer: tokens attended to on each side, or None for all
    uses_adapter: bool = False  # whether the model runs in `TransformersAdapter`, on padded batches

    @property
    def embedding_dim(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


@dataclass(frozen=True)
class DenseConfig:
    """The config of a Dense module of sentence-transformers."""

    in_features: int
    out_features: int
    bias: bool
    activation_function: DenseActivation
    use_residual: bool


@dataclass(frozen=True)
class EmbeddingConfig:
    """The modules that compute a text's embedding from its hidden states."""

    pooling_modes: tuple[PoolingMode, ...] = ("mean",)  # their outputs are concatenated
    excludes_prompt: bool = False  # whether the tokens before the head's position are omitted from pooling
    layers: tuple[DenseConfig | None, ...] = ()  # None normalizes to unit length
    output_size: int | None = None  # the number of leading dimensions that are output in training


@dataclass(frozen=True)
class HeadConfig:
    """A head applies dropout, a dense layer, an activation, a layer norm, dropout and an output projection."""

    output_size: int  # 0 for an embedding head, which has no output projection
    activation: str | None = None  # None omits the dense layer
    loss: LossName = "cross_entropy"
    has_norm: bool = False
    dense_bias: bool = True
    output_bias: bool = True
    dense_dropout: float = 0.0  # before the dense layer
    output_dropout: float = 0.0  # before the output projection
    predicts_tokens: bool = False  # the outputs are logits over the vocabulary
    ties_embeddings: bool = False  # the output projection is the word embedding matrix
    pooling: str = "cls"  # "mean" replaces a token's hidden state with the mean over its sequence
    compares_segments: bool = False  # the input is the product of the mean hidden states of a pair's two texts
    uses_character_features: bool = False  # selects `CharacterHead`
    is_custom: bool = False  # transformers does not implement the head, so it is stored in a separate file
    embedding: EmbeddingConfig | None = None  # selects `EmbeddingHead`

    def get_embedding_size(self, encoder_config: EncoderConfig) -> int:
        """Return the number of dimensions that an embedding head outputs in training."""
        assert self.embedding
        dense_sizes = [layer.out_features for layer in self.embedding.layers if layer]
        pooled_size = encoder_config.hidden_size * len(self.embedding.pooling_modes)
        return self.embedding.output_size or [pooled_size, *dense_sizes][-1]

    @property
    def pools_tokens(self) -> bool:
        """Whether the head needs other hidden states than those at its positions."""
        if self.embedding:
            return self.embedding.pooling_modes != ("cls",)
        return self.pooling == "mean" or self.compares_segments
