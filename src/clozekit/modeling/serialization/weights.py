"""Builds networks, with random weights or from a checkpoint."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from clozekit.errors import ClozekitError, format_values
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.heads import build_head_config
from clozekit.modeling.attention_init import initialize_local_attention
from clozekit.modeling.heads import EmbeddingHead, Head
from clozekit.modeling.network import Network
from clozekit.modeling.pooled_head import CLASS_HEAD, build_pooled_head_parameters
from clozekit.modeling.serialization.embedding_modules import load_dense_weights
from clozekit.modeling.serialization.tensors import read_tensor_file, read_tensor_names, read_tensors
from clozekit.modeling.serialization.transformers_io import build_adapter
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.storage.model_files import CUSTOM_HEADS_FILE
from clozekit.text.label_names import match_label_names

log = logging.getLogger(__name__)

NEXT_SENTENCE_WEIGHT = "cls.seq_relationship.weight"
EMBEDDING_HEAD_PREFIX = "heads.embedding."  # these parameters are stored in the directories of the Dense modules
DECODER_WEIGHT_SUFFIXES = ("decoder.weight", "vocab_projector.weight", "generator_lm_head.weight")
_MISSING_HEAD_REMEDY = "Add one with `clozekit finetune`, or compute embeddings with --embed."
_PER_LABEL_TENSOR = re.compile(r"(word_starts|tags(_\d+)?|classes)\.(weight|bias)")  # has one row per label
# The heads of transformers' classes and of common pretraining objectives.
_STANDARD_HEAD_TENSOR = re.compile(
    r"(cls|lm_head|classifier|pre_classifier|qa_outputs|head|decoder|vocab_\w+|pooler|dense|sequence_summary)\..*"
    r"|(\w+_)?predictions\..*|(sop_classifier|generator_lm_head)\..*"
)
# Stored with an encoder but unused: poolers, ESM's contact head, constant buffers, and DeBERTa's training tensors.
_IGNORED_ENCODER_TENSOR = re.compile(
    r"\w+\.(pooler|contact_head)\..*|.*\.(position_ids|token_type_ids|inv_freq)"
    r"|deberta\.embeddings\.(position_embeddings\.weight|\w+\._weight)"
    # RoFormer's sinusoids are constant, and LUKE uses these tensors only for entity inputs.
    r"|roformer\.encoder\.embed_positions\.weight|luke\.(entity_embeddings|.*\.(w2e|e2w|e2e)_query)\..*"
)


def build_network(config: ModelConfig, *head_names: str, seed: int) -> AnyNetwork:
    head_configs = {name: build_head_config(config, name) for name in head_names}
    if config.uses_adapter:
        adapter, _, _ = build_adapter(config, head_configs, {}, seed)
        for head in get_custom_heads(adapter).values():
            cast(Head, head).initialize_weights(seed)
        return adapter
    network = Network(config.build_encoder_config(), head_configs)
    network.initialize_weights(dict(network.named_parameters()), seed)
    if network.config.rope_thetas and network.config.attention_bias:
        initialize_local_attention(network.encoder)
    return network


def load_network(
    directory: Path,
    config: ModelConfig,
    *head_names: str,
    new_head_seed: int | None = None,
    tensors: Mapping[str, Tensor] | None = None,
) -> AnyNetwork:
    """Load a checkpoint into the network that `config` describes. The first of `head_names` is the main head.

    An unexpected tensor is an error. With `new_head_seed`, missing head parameters are initialized randomly. `tensors`
    is the result of `read_tensors`, if the caller already has it.
    """
    tensors = read_tensors(directory, config) if tensors is None else tensors
    source_config, architecture, main_head = ModelConfig.from_directory(directory), config.architecture, head_names[0]
    tensors = {**tensors, **_remap_entity_embeddings(tensors, source_config, config)}
    tensors = _replace_pooled_head(tensors, source_config, config)
    head_configs = {name: build_head_config(config, name) for name in head_names}
    is_training = new_head_seed is not None
    resets_projection = is_training and main_head != "words"
    uses_stored_head = not is_training and main_head == config.task_head
    network: AnyNetwork
    if config.uses_adapter:
        network, missing_names, unused_names = build_adapter(config, head_configs, tensors, new_head_seed)
        # Ignore dropped layers, and modules of the base model that this head's class omits.
        base_names, prefix = source_config.adapter_spec.tensor_names, architecture.tensor_prefix
        unused_names = [name for name in unused_names if name.removeprefix(prefix) not in base_names]
        _validate_tensor_names(directory, config, missing_names, unused_names, uses_stored_head)
        keys = () if main_head in network.heads else network.get_output_projection(main_head)
        projection_names = {key: f"{network.output_layer_name}.{key}" for key in keys}
    else:
        network = Network(config.build_encoder_config(), head_configs)
        keys = network.get_output_projection(main_head)
        projection_names = {key: architecture.get_tensor_names(f"heads.{main_head}.{key}")[0] for key in keys}
        skipped_names = projection_names.values() if resets_projection else ()
        dropped_layers = range(network.config.num_layers, source_config.build_encoder_config().num_layers)
        selected_tensors = {
            name: tensor
            for name, tensor in tensors.items()
            if name not in skipped_names and _parse_layer_index(name) not in dropped_layers
        }
        missing_parameters = assign_tensors(network, selected_tensors, config, directory, uses_stored_head)
        network.initialize_weights(missing_parameters, new_head_seed or 0)
        missing_names = [architecture.get_tensor_names(name)[0] for name in missing_parameters]
    if resets_projection:
        source_projection = {key: tensors[name] for key, name in projection_names.items() if name in tensors}
        _transfer_projection(network, main_head, source_projection, source_config, config, new_head_seed or 0)
    elif is_training:
        next_sentence_prefixes = ("cls.seq_relationship.", f"{architecture.tensor_prefix}pooler.")
        if not all(name.startswith(next_sentence_prefixes) for name in missing_names):
            log.info("The model has no masked-LM head, so one is initialized randomly and the initial loss is high.")
    elif head_configs[main_head].is_custom:
        if main_head == "words" and not (directory / CUSTOM_HEADS_FILE).is_file():
            raise ClozekitError(f"{directory} has no head. {_MISSING_HEAD_REMEDY}")
    elif missing_names and head_configs[main_head].output_size:
        raise ClozekitError(
            f"{directory} has neither a task head nor a masked-LM head: its weights lack "
            f"{format_values(missing_names, 3, 80)}. {_MISSING_HEAD_REMEDY}"
        )
    _load_custom_heads(network, directory, source_config, config, new_head_seed)
    for head in network.heads.values():
        if isinstance(head, EmbeddingHead):
            load_dense_weights(head, directory)
    return network


def load_embedding_head(directory: Path, config: ModelConfig) -> EmbeddingHead:
    head = EmbeddingHead(config.build_encoder_config(), build_head_config(config, "embedding"))
    load_dense_weights(head, directory)
    return head


def _remap_entity_embeddings(
    tensors: Mapping[str, Tensor], source_config: ModelConfig, config: ModelConfig
) -> dict[str, Tensor]:
    """Keep the two rows of each existing entity type. Rows of new types are zero, so they initially have no effect."""
    if config.entity_types == source_config.entity_types:
        return {}
    (name,), dim = (
        config.architecture.get_tensor_names("encoder.embeddings.entities.weight"),
        config.build_encoder_config().embedding_dim,
    )
    source_types = source_config.entity_types
    source_rows = dict(zip(source_types, tensors[name][1:].split(2), strict=True)) if name in tensors else {}
    rows = [source_rows.get(entity_type, torch.zeros(2, dim)) for entity_type in config.entity_types]
    return {name: torch.cat([torch.zeros(1, dim), *rows])}


def _replace_pooled_head(
    tensors: Mapping[str, Tensor], source_config: ModelConfig, config: ModelConfig
) -> dict[str, Tensor]:
    """Add the constant tensors of a new pooled head, or remove those of one that `config` lacks."""
    get_tensor_names, tensors = config.architecture.get_tensor_names, dict(tensors)
    if source_config.has_pooled_head and not config.has_pooled_head:
        for name in ("dense.weight", "dense.bias", "norm.weight", "norm.bias"):  # other heads have the same names
            tensors.pop(get_tensor_names(f"heads.{CLASS_HEAD}.{name}")[0], None)
    elif config.has_pooled_head and not config.shares_pooled_head(source_config):
        parameters = build_pooled_head_parameters(config.build_encoder_config(), build_head_config(config, CLASS_HEAD))
        for name, tensor in parameters.items():
            names = get_tensor_names(name)
            tensors |= zip(names, tensor.chunk(len(names)), strict=True)
    return tensors


def has_next_sentence_head(directory: Path, config: ModelConfig) -> bool:
    """Check the tensor names, because published BERT models have that head whatever class their config names."""
    return config.architecture.has_next_sentence_head and NEXT_SENTENCE_WEIGHT in read_tensor_names(directory)


def _parse_layer_index(tensor_name: str) -> int | None:
    match = re.search(r"\.layers?\.(\d+)\.", tensor_name)
    return int(match[1]) if match else None


def assign_tensors(
    network: Network, tensors: Mapping[str, Tensor], config: ModelConfig, source: Path, uses_stored_head: bool = False
) -> list[str]:
    """Assign checkpoint tensors to the network's parameters. Return the names of the head parameters that have none."""
    unused_tensors, state, missing_parameters = dict(tensors), {}, []
    custom_parameters = set(get_custom_heads(network).parameters())
    for name, parameter in network.named_parameters():
        if parameter in custom_parameters or name.startswith(EMBEDDING_HEAD_PREFIX):
            continue
        tensor_names = config.architecture.get_tensor_names(name)
        if not unused_tensors.keys() >= set(tensor_names):
            missing_parameters.append(name)
            continue
        chunks = [unused_tensors.pop(tensor_name) for tensor_name in tensor_names]
        if any(chunk.shape != (len(parameter) // len(chunks), *parameter.shape[1:]) for chunk in chunks):
            raise ClozekitError(
                f"{source}: {tensor_names[0]} has the shape {list(chunks[0].shape)}, which does not match config.json. "
                "Use the config that was saved with these weights."
            )
        state[name] = (torch.cat(chunks) if len(chunks) > 1 else chunks[0]).float().contiguous()
    missing_names = [config.architecture.get_tensor_names(name)[0] for name in missing_parameters]
    _validate_tensor_names(source, config, missing_names, unused_tensors, uses_stored_head)
    word_embeddings = state["encoder.embeddings.words.weight"]
    decoder_weights = [tensor for name, tensor in unused_tensors.items() if name.endswith(DECODER_WEIGHT_SUFFIXES)]
    if "words" in network.heads and not all(torch.equal(weight.float(), word_embeddings) for weight in decoder_weights):
        raise ClozekitError(
            f"{source}: the decoder weight differs from the word embeddings. Set tie_word_embeddings to false in "
            "config.json."
        )
    network.load_state_dict(state, strict=False, assign=True)
    return missing_parameters


def _is_used_by_encoder(tensor_name: str, config: ModelConfig) -> bool:
    # ELECTRA base and large store a projection, although their embedding size equals their hidden size.
    if (
        ".embeddings_project." in tensor_name
        and config.build_encoder_config().embedding_dim == config.build_encoder_config().hidden_size
    ):
        return False
    return tensor_name.startswith(config.architecture.tensor_prefix) and not _IGNORED_ENCODER_TENSOR.fullmatch(
        tensor_name
    )


def _validate_tensor_names(
    source: Path, config: ModelConfig, missing_names: Iterable[str], unused_names: Iterable[str], uses_stored_head: bool
) -> None:
    """Reject missing or unused encoder tensors. With `uses_stored_head`, also reject tensors of a nonstandard head."""
    remedy = "Check that the weights belong to its config.json."
    if required_names := [name for name in missing_names if _is_used_by_encoder(name, config)]:
        names = format_values(required_names, 3, 80)
        raise ClozekitError(f"{source}: the weights lack {names}, or their shapes do not match. {remedy}")

    def is_unexpected(name: str) -> bool:
        if name.startswith(config.architecture.tensor_prefix):
            return _is_used_by_encoder(name, config)
        return uses_stored_head and not _STANDARD_HEAD_TENSOR.fullmatch(name)

    if unexpected_names := list(filter(is_unexpected, unused_names)):
        names = format_values(unexpected_names, 3, 80)
        raise ClozekitError(
            f"{source}: this {config.architecture.class_prefix} model has no parameter for {names}. {remedy}"
        )


@torch.no_grad()
def _transfer_projection(
    network: AnyNetwork,
    head_name: str,
    source_projection: Mapping[str, Tensor],
    source_config: ModelConfig,
    config: ModelConfig,
    seed: int,
) -> None:
    """Reinitialize the output projection, keeping the rows of the labels that the source model also has."""

    def get_output_names(model_config: ModelConfig) -> list[str]:
        return {"answers": ["start", "end"], "choices": ["score"]}.get(str(model_config.task_head), model_config.labels)

    # A regression head is saved on the scale of its training targets, so it is not transferable.
    is_transferable = source_config.task_head == head_name and network.head_configs[head_name].loss != "mse"
    source_labels = get_output_names(source_config) if is_transferable else []
    matches = match_label_names(get_output_names(config), source_labels)
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in source_projection.items():
        source_rows = dict(zip(source_labels, tensor.clone(), strict=False))
        parameter = network.get_output_projection(head_name)[key]
        parameter.normal_(0, network.config.init_std * (parameter.ndim > 1), generator=generator)
        for index, label in enumerate(get_output_names(config)):
            if matches[label] in source_rows:
                parameter[index] = source_rows[matches[label]]


def get_custom_heads(network: AnyNetwork) -> nn.ModuleDict:
    return nn.ModuleDict({name: head for name, head in network.heads.items() if network.head_configs[name].is_custom})


def _load_custom_heads(
    network: AnyNetwork, directory: Path, source_config: ModelConfig, config: ModelConfig, new_head_seed: int | None
) -> None:
    heads, path = get_custom_heads(network), directory / CUSTOM_HEADS_FILE
    if not heads:
        return
    state = read_tensor_file(path) if path.is_file() else {}
    if new_head_seed is not None:
        for head in heads.values():
            cast(Head, head).initialize_weights(new_head_seed)
        initial_state = heads.state_dict()
        matched_labels = list(map(match_label_names(config.labels, source_config.labels).get, config.labels))
        for name in filter(_PER_LABEL_TENSOR.fullmatch, state.keys() & initial_state.keys()):
            unlabelled_rows = [None] * name.startswith("word_starts.")
            source_rows = dict(zip([*unlabelled_rows, *source_config.labels], state[name], strict=False))
            initial_rows = zip([*unlabelled_rows, *matched_labels], initial_state[name], strict=True)
            state[name] = torch.stack([source_rows.get(label, row) for label, row in initial_rows])
        state = {name: state.get(name, tensor) for name, tensor in initial_state.items()}
    try:
        heads.load_state_dict({name: tensor for name, tensor in state.items() if name.partition(".")[0] in heads})
    except RuntimeError:
        raise ClozekitError(f"{path} is missing, or belongs to another model. Copy all model files.") from None
