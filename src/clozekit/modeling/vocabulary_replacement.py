"""Gives a network and its config the vocabulary of another tokenizer."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from clozekit.arrays import FloatArray
from clozekit.errors import ClozekitError
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.presets import adapt_config_to_tokenizer
from clozekit.modeling.serialization.weights import build_network
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.tokens.tokenizer import Tokenizer

# The arrays that have a row per token. A network with tied embeddings has no `OUTPUT_EMBEDDINGS`.
INPUT_EMBEDDINGS, OUTPUT_EMBEDDINGS, OUTPUT_BIAS = "input_embeddings", "output_embeddings", "output_bias"
VocabularyWeights = Mapping[str, FloatArray]

_HEAD_HIDDEN_LAYER = re.compile("dense|norm|transform", re.IGNORECASE)
_POSITION_TABLE_SUFFIXES = ("embeddings.positions.weight", "embeddings.position_embeddings.weight")


def replace_config_vocabulary(config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """Return `config` with the size and the special token ids of `tokenizer`, and the same maximum length."""
    source = config.build_encoder_config()
    role_ids = {f"{role}_token_id": tokenizer.get_special_token_id(role) for role in tokenizer.special_tokens}
    config = config.with_settings(**{key: role_ids.get(key) for key in config.settings if key.endswith("_token_id")})
    config = adapt_config_to_tokenizer(config, tokenizer, source.max_length)
    target = config.build_encoder_config()
    if target.position_offset and target.position_offset - 1 != target.pad_token_id:  # as in MPNet
        raise ClozekitError(
            f"A {config.model_type} model requires the padding token to have id {target.position_offset - 1}, and in "
            f"--tokenizer it has id {target.pad_token_id}. Set the order of the ids with `clozekit tokenizer "
            "--special-tokens`."
        )
    return config


def read_vocabulary_weights(network: AnyNetwork, config: ModelConfig) -> dict[str, FloatArray]:
    return {name: tensor.detach().numpy() for tensor, name in _find_vocabulary_parameters(network, config).items()}


def replace_network_vocabulary(source: AnyNetwork, config: ModelConfig, weights: VocabularyWeights) -> AnyNetwork:
    """Return a copy of `source` that has `weights`. `config` is the result of `replace_config_vocabulary`."""
    network = build_network(config, *source.head_configs, seed=0)
    weight_names, state = _find_vocabulary_parameters(source, config), source.state_dict(keep_vars=True)
    source_offset, offset = source.config.position_offset, network.config.position_offset
    for name, tensor in state.items():
        if tensor in weight_names:
            state[name] = torch.from_numpy(weights[weight_names[tensor]])
        elif name.endswith(_POSITION_TABLE_SUFFIXES) and offset != source_offset:
            # RoBERTa's position ids start at pad_token_id + 1. Only padding uses a lower row.
            state[name] = torch.cat([tensor.new_zeros(offset, tensor.shape[1]), tensor[source_offset:]])
    try:
        network.load_state_dict(state)
    except RuntimeError:  # another tensor's shape depends on the vocabulary
        raise _build_unsupported_error(config) from None
    return network


def _find_vocabulary_parameters(network: AnyNetwork, config: ModelConfig) -> dict[Tensor, str]:
    """Return the parameters that have a row per token, with their keys in `VocabularyWeights`."""
    sizes, embeddings = network.config, getattr(network.get_word_embeddings(), "weight", None)
    if embeddings is None or len(embeddings) != sizes.vocab_size:
        raise _build_unsupported_error(config)
    parameters, encoder_parameters = {embeddings: INPUT_EMBEDDINGS}, set(network.get_encoder().parameters())
    for name, parameter in network.named_parameters():
        if parameter in encoder_parameters or sizes.vocab_size not in parameter.shape:
            continue
        if len(parameter) == sizes.vocab_size and not _HEAD_HIDDEN_LAYER.search(name):
            parameters[parameter] = OUTPUT_EMBEDDINGS if parameter.ndim > 1 else OUTPUT_BIAS
        elif sizes.vocab_size not in (sizes.hidden_size, sizes.embedding_dim):  # MobileBERT's second output matrix
            raise _build_unsupported_error(config)
    return parameters


def _build_unsupported_error(config: ModelConfig) -> ClozekitError:
    return ClozekitError(
        f"The vocabulary of a {config.model_type} model cannot be replaced: its vocabulary weights are not plain "
        "embedding matrices and a bias. Omit --tokenizer, or choose another --model."
    )
