"""Derives from transformers the description of an architecture that the padding-free encoder does not implement."""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from clozekit.errors import ClozekitError
from clozekit.modeling.architectures.base import SHAPE_KEYS, Architecture
from clozekit.modeling.architectures.registry import ARCHITECTURES, BERT
from clozekit.modeling.config import EncoderConfig
from clozekit.optional_imports import import_optional

_AUTO_MAPPINGS = {
    "words": "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "classes": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES",
    "tags": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES",
    "choices": "MODEL_FOR_MULTIPLE_CHOICE_MAPPING_NAMES",
    "answers": "MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES",
}
_DEFAULT_MAX_LENGTH = 512  # for an architecture whose relative positions set no limit
_FP32_MODEL_TYPES = {"deberta"}  # these mask with fp32's minimum, which overflows in 16 bits


@dataclass(frozen=True)
class AdapterSpec:
    architecture: Architecture
    encoder_config: EncoderConfig
    settings: dict[str, Any]  # the config, with transformers' defaults filled in
    head_classes: dict[str, str]  # transformers' class for each head that it implements
    tensor_names: frozenset[str]  # the keys of the base model's state dict
    requires_fp32: bool


@contextmanager
def use_transformers(model_type: str) -> Iterator[Any]:
    """Yield the module, with logging and progress bars disabled. Callers check the loading report themselves."""
    transformers = import_optional(
        "transformers", f"The {model_type} architecture", "transformers sentencepiece protobuf"
    )
    logging = transformers.logging
    verbosity, had_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()


def inspect_architecture(settings: Mapping[str, Any], auto_map: object, source: str) -> AdapterSpec:
    """Build the base model on the meta device. Raise an error unless transformers implements it as a text encoder."""
    model_type = settings["model_type"]
    with use_transformers(model_type) as transformers:
        if model_type not in transformers.CONFIG_MAPPING:
            remedy = "Choose another model." if auto_map else "Upgrade transformers, or choose another model."
            cause = "requires remote code, which clozekit never runs" if auto_map else "is unknown"
            raise ClozekitError(
                f"{source}: in transformers {transformers.__version__}, the model type {model_type!r} {cause}. {remedy}"
            )
        try:
            spec = _inspect_settings(transformers, json.dumps(settings))
        except Exception as error:  # config classes and constructors raise errors of any type
            raise ClozekitError(
                f"{source}: transformers cannot build this {model_type!r} model ({' '.join(str(error).split())[:300]})."
            ) from None
    if spec is None:
        raise ClozekitError(
            f"{source} describes a {model_type!r} model, which is not a bidirectional text encoder with a masked-LM or "
            "token-classification class in transformers. Choose a BERT-style model."
        )
    _validate_auto_map(auto_map or {}, spec.architecture.class_prefix, source)
    return spec


def _validate_auto_map(auto_map: object, class_prefix: str, source: str) -> None:
    """Accept an `auto_map` only if transformers includes the classes that it names, as for EuroBERT."""
    references = auto_map.values() if isinstance(auto_map, dict) else [auto_map]
    if not all(str(reference).rpartition(".")[2].lower().startswith(class_prefix.lower()) for reference in references):
        raise ClozekitError(f"{source} requires remote code, which clozekit never runs. Choose another model.")


@lru_cache(16)
def _inspect_settings(transformers: Any, settings_json: str) -> AdapterSpec | None:
    config = transformers.AutoConfig.for_model(**json.loads(settings_json))
    auto, model_type = transformers.models.auto.modeling_auto, config.model_type
    head_classes = {
        head: name for head, mapping in _AUTO_MAPPINGS.items() if (name := getattr(auto, mapping).get(model_type))
    }
    if not _is_text_encoder(config, head_classes, model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        return None
    settings = config.to_dict()
    if "vocab_size" in settings:  # a placeholder until pretraining has a tokenizer
        config.vocab_size = max(config.vocab_size, (settings.get("pad_token_id") or 0) + 1)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    if model.main_input_name != "input_ids":
        return None
    head_classes["embedding"] = type(model).__name__
    architecture = Architecture(
        class_prefix=type(model).__name__.removesuffix("Model"),
        tensor_prefix=f"{model.base_model_prefix}.",
        shape_keys={option: config.attribute_map.get(key, key) for option, key in SHAPE_KEYS.items()},
        config_defaults=BERT.config_defaults,  # BERT's settings apply to the heads that transformers lacks
        head_settings=BERT.head_settings,
        supports_tokenizer_class=ARCHITECTURES.get(model_type, BERT).supports_tokenizer_class,
    )
    tensor_names, requires_fp32 = frozenset(model.state_dict()), model_type in _FP32_MODEL_TYPES
    return AdapterSpec(architecture, _build_encoder_config(model), settings, head_classes, tensor_names, requires_fp32)


def _is_text_encoder(config: Any, head_classes: Mapping[str, str], has_causal_class: bool) -> bool:
    if config.is_encoder_decoder or config.get_text_config() is not config:
        return False
    is_bidirectional = getattr(config, "use_bidirectional_attention", False) is True
    is_bidirectional |= getattr(config, "is_causal", None) is False
    return "words" in head_classes or is_bidirectional or ("tags" in head_classes and not has_causal_class)


def _build_encoder_config(model: Any) -> EncoderConfig:
    """Return the sizes of `model`. The activation and the norm settings apply only to custom heads."""
    config = model.config
    # As in RoBERTa, position ids start at padding_idx + 1 if the position embeddings have a padding_idx.
    position_embeddings = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding_idx = getattr(position_embeddings, "padding_idx", None)
    position_offset = 0 if padding_idx is None else padding_idx + 1
    return EncoderConfig(
        vocab_size=getattr(config, "vocab_size", sys.maxunicode + 1),  # CANINE's ids are code points
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        num_heads=getattr(config, "num_attention_heads", 1),
        intermediate_size=getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        activation="gelu",
        norm_eps=1e-5,
        init_std=getattr(config, "initializer_range", 0.02),
        pad_token_id=getattr(config, "pad_token_id", None),
        max_length=getattr(config, "max_position_embeddings", _DEFAULT_MAX_LENGTH) - position_offset,
        position_offset=position_offset,
        type_vocab_size=getattr(config, "type_vocab_size", 0),
        uses_adapter=True,
        embedding_size=getattr(config, "embedding_size", None),
    )
