"""Per-token weights of a network, and its reduction to a subset of the vocabulary."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from clozekit.arrays import FloatArray, IntArray
from clozekit.errors import ClozekitError
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.layers import Embedding
from clozekit.modeling.transformers_adapter import AnyNetwork


def list_required_token_ids(config: ModelConfig, vocab_size: int) -> list[int]:
    """Return the ids that `config` refers to. An id that must not change is returned with all lower ids."""
    encoder_config, token_ids = config.build_encoder_config(), _get_token_id_settings(config)
    if (encoder_config.pad_token_id or 0) >= vocab_size:
        raise ClozekitError(
            f"{config.source}: pad_token_id is {encoder_config.pad_token_id}, and the tokenizer has {vocab_size:,} "
            "tokens, so the vocabulary cannot be pruned. Correct pad_token_id."
        )
    ids = [token_id for token_id in token_ids.values() if token_id < vocab_size]
    # RoBERTa's position ids start at pad_token_id + 1, and a transformers model copies these ids into its modules.
    fixed_count = max(ids, default=-1) + 1 if config.uses_adapter else encoder_config.position_offset
    return [*range(fixed_count), *ids]


def prune_config(config: ModelConfig, original_ids: IntArray) -> ModelConfig:
    """Return the config of the vocabulary `original_ids`, which must include `list_required_token_ids`."""
    new_ids = {original_id: new_id for new_id, original_id in enumerate(original_ids.tolist())}
    token_ids = {key: new_ids.get(token_id) for key, token_id in _get_token_id_settings(config).items()}
    return config.with_settings(vocab_size=len(original_ids), **token_ids)


def prune_word_embeddings(network: AnyNetwork, original_ids: IntArray, pruned_config: ModelConfig) -> None:
    """Keep only the rows `original_ids` of the word embeddings, in place. `network` must have no masked-LM head."""
    assert not any(head_config.predicts_tokens for head_config in network.head_configs.values())
    embeddings = _get_embedding_module(network)
    pad_token_id = pruned_config.build_encoder_config().pad_token_id
    embeddings.weight = nn.Parameter(embeddings.weight.detach()[torch.from_numpy(original_ids)])
    if isinstance(embeddings, nn.Embedding):
        embeddings.num_embeddings = len(original_ids)
    else:
        embeddings.padding_idx = pad_token_id
    network.config = replace(network.config, vocab_size=len(original_ids), pad_token_id=pad_token_id)


def get_word_embedding_matrix(network: AnyNetwork) -> FloatArray:
    return _get_embedding_module(network).weight.detach().float().cpu().numpy()


def compute_log_frequencies(corpus_ids: IntArray, vocab_size: int) -> FloatArray:
    """Return the logits of a unigram model with add-one smoothing."""
    counts = np.bincount(corpus_ids, minlength=vocab_size) + 1
    return np.asarray(np.log(counts / counts.mean()), np.float32)


def _get_embedding_module(network: AnyNetwork) -> Embedding | nn.Embedding:
    embeddings = network.get_word_embeddings()
    if not isinstance(embeddings, Embedding | nn.Embedding):
        raise ClozekitError(
            f"The model's vocabulary cannot be pruned: its word embeddings are a {type(embeddings).__name__}, not an "
            "embedding matrix. Use the model without pruning."
        )
    return embeddings


def _get_token_id_settings(config: ModelConfig) -> dict[str, int]:
    settings = {**config.settings, "pad_token_id": config.build_encoder_config().pad_token_id}
    return {
        key: value for key, value in settings.items() if key.endswith("_token_id") and type(value) is int and value >= 0
    }
