"""Builds a head's hyperparameters from the model's config and architecture."""

from dataclasses import replace

from clozekit.batching.spans import LAYER_BOUNDARY_HEAD, MAX_ENTITY_LAYERS
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.config import EmbeddingConfig, HeadConfig, LossName, PoolingMode

_LOSSES: dict[str, LossName] = {
    "single_label_classification": "cross_entropy",
    "multi_label_classification": "binary_cross_entropy",
    "regression": "mse",
}


def build_head_config(config: ModelConfig, head_name: str) -> HeadConfig:
    overrides = config.resolve_keys(config.architecture.head_settings.get(head_name, {}))
    if config.uses_adapter and head_name not in config.adapter_spec.head_classes:
        overrides |= {"is_custom": True, "ties_embeddings": False, "predicts_tokens": False}
    return replace(_build_default_head_config(config, head_name), **overrides)


def _build_default_head_config(config: ModelConfig, head_name: str) -> HeadConfig:
    match head_name:
        case "words":
            encoder_config = config.build_encoder_config()
            head_config = HeadConfig(encoder_config.vocab_size, encoder_config.activation, has_norm=True)
            return replace(head_config, predicts_tokens=True, ties_embeddings=config.ties_embeddings)
        case "next":
            # BERT's head needs millions of tokens to converge, so the custom head multiplies the two segment means.
            is_custom = not config.architecture.has_next_sentence_head
            return HeadConfig(2, "tanh", is_custom=is_custom, compares_segments=is_custom)
        case "classes":
            return HeadConfig(len(config.labels), loss=_LOSSES[config.problem_type])
        case "choices":
            return HeadConfig(1, loss="choice")
        case _ if head_name.startswith("tags_"):  # a further layer of nested entities
            return HeadConfig(len(config.labels), is_custom=True)
        case "tags":
            return HeadConfig(len(config.labels))
        case "answers":
            return HeadConfig(2, loss="choice")
        case "embedding":
            # Earlier versions stored the pooling mode in config.json.
            mode: PoolingMode = "cls" if config.settings.get("embedding_pooling") == "cls" else "mean"
            return HeadConfig(0, loss="cosine", embedding=config.embedding_config or EmbeddingConfig((mode,)))
        case "edges" | "layer_edges":
            output_size = 2 * (MAX_ENTITY_LAYERS if head_name == LAYER_BOUNDARY_HEAD else 1)
            return HeadConfig(output_size, loss="choice", uses_character_features=True, is_custom=True)
        case "word_starts":
            return HeadConfig(1 + len(config.labels), uses_character_features=True, is_custom=True)
    raise KeyError(head_name)
