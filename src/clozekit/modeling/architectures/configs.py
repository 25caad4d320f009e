"""Reads, edits and writes a Hugging Face `config.json`, and derives the encoder's hyperparameters from it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from clozekit.errors import ClozekitError
from clozekit.modeling.architectures.base import CLASS_SUFFIXES, Architecture, ConfigKey
from clozekit.modeling.architectures.registry import ARCHITECTURES
from clozekit.modeling.config import ACTIVATIONS, EmbeddingConfig, EncoderConfig
from clozekit.schemas.parsing import read_settings
from clozekit.storage.model_files import is_exported, validate_no_peft_adapter

if TYPE_CHECKING:
    from clozekit.modeling.architectures.transformers_registry import AdapterSpec

# With any other value, the model is not a plain bidirectional encoder.
_REQUIRED_VALUES = {
    **dict.fromkeys(["is_decoder", "is_causal", "causal", "add_cross_attention"], False),
    "pruned_heads": {},
}
_PER_LAYER_KEYS = ("layer_types", "attention_window", "attn_layers")
_ACTIVATION_KEYS = ("hidden_act", "activation", "hidden_activation", "classifier_activation")
_HEAD_KEYS = {"id2label", "label2id", "problem_type", "sentence_transformers", "sbert_ce_default_activation_function"}
# Keys that describe the source checkpoint's files or the library that wrote them, and so are not saved.
_STALE_KEYS = {
    *("auto_map", "transformers_version", "torch_dtype", "tokenizer_class", "finetuning_task", "num_labels"),
    *("quantization_config", "transformers_weights", "configuration_files"),
}
_UNSAFE_KEY = re.compile(r"_.*|.*_implementation")  # transformers would download and run a kernel named in such a key
# transformers rejects a model_type with this prefix, instead of silently dropping the entity embeddings.
_ENTITY_PREFIX = "entity-"
_POOLED_HEAD_KEY = "mean_pooled_head"  # marks the classifier of modeling/pooled_head.py


@dataclass(frozen=True)
class ModelConfig:
    """The contents of a config.json. The same values are saved, so clozekit and transformers build the same model."""

    settings: Mapping[str, Any]
    source: str  # the path or option that error messages name
    embedding_config: EmbeddingConfig | None = None  # from the modules of sentence-transformers, and saved with them

    @classmethod
    def from_file(cls, path: Path) -> Self:
        settings = read_settings(path)
        # Google's bert_config.json has no model_type.
        settings["model_type"] = str(settings.get("model_type", "bert")).removeprefix(_ENTITY_PREFIX)
        return cls(settings, str(path))

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        if is_exported(directory):
            raise ClozekitError(f"{directory} is exported, and supports only inference. Pass the original model.")
        validate_no_peft_adapter(directory)
        for path in (directory / "config.json", directory / "bert_config.json"):
            if path.is_file():
                return cls.from_file(path)
        raise ClozekitError(
            f"{directory} is not a model: it has no config.json. Pass the --out of pretrain or finetune, "
            "a Hugging Face model directory, or a Hub name."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the settings to save."""
        settings = {
            key: value for key, value in self.settings.items() if not (key in _STALE_KEYS or _UNSAFE_KEY.fullmatch(key))
        }
        return settings | {"model_type": _ENTITY_PREFIX * bool(self.entity_types) + self.model_type, "dtype": "float32"}

    def save(self, directory: Path) -> None:
        content = json.dumps(self.to_dict(), indent=2, ensure_ascii=False)
        (directory / "config.json").write_text(content + "\n", encoding="utf-8")

    @cached_property
    def uses_adapter(self) -> bool:
        """Whether `TransformersAdapter` runs the model, because `Encoder` lacks its architecture or a setting."""
        if self.model_type not in ARCHITECTURES:
            return True
        defaults = ARCHITECTURES[self.model_type].config_defaults
        activations = [self.settings.get(key, defaults[key]) for key in _ACTIVATION_KEYS if key in defaults]
        rope_values = (self.settings.get("rope_parameters") or {}).values()
        return bool(
            any(str(activation) not in ACTIVATIONS for activation in activations)
            or any(not isinstance(rope, dict) or rope.get("rope_type", "default") != "default" for rope in rope_values)
            or self.settings.get("rope_scaling")
            or self.settings.get("use_task_id")  # ERNIE 3's task embeddings
        )

    @cached_property
    def adapter_spec(self) -> "AdapterSpec":
        # Deferred, so that `check` does not import torch for a registered architecture.
        from clozekit.modeling.architectures.transformers_registry import inspect_architecture

        settings = self.to_dict() | {"model_type": self.model_type}
        return inspect_architecture(settings, self.settings.get("auto_map"), self.source)

    @property
    def model_type(self) -> str:
        return str(self.settings["model_type"])

    @property
    def architecture(self) -> Architecture:
        return self.adapter_spec.architecture if self.uses_adapter else ARCHITECTURES[self.model_type]

    @property
    def shape_keys(self) -> Mapping[str, str]:
        return self.architecture.shape_keys

    @property
    def ties_embeddings(self) -> bool:
        """Whether the masked-LM head uses the word embeddings as its output projection."""
        return self._effective_settings.get("tie_word_embeddings") is not False

    @property
    def task_head(self) -> str | None:
        """The head name of a fine-tuned model, from the class names in `architectures`."""
        class_names = self.settings.get("architectures") or []
        head_names = ("classes", "tags", "answers", "choices")
        return next((head for head in head_names for name in class_names if CLASS_SUFFIXES[head] in name), None)

    @property
    def labels(self) -> list[str]:
        """The labels of a sequence or token classifier. Empty for any other model."""
        if self.task_head not in ("classes", "tags"):
            return []
        id2label = self.settings.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
        return [str(id2label[key]) for key in sorted(id2label, key=int)]

    @property
    def problem_type(self) -> str:
        """The loss of the sequence classification head, by its name in transformers."""
        if self.settings.get("problem_type") == "multi_label_classification":
            return "multi_label_classification"
        return "regression" if len(self.labels) == 1 else "single_label_classification"

    @property
    def entity_types(self) -> list[str]:
        return list(self.settings.get("entity_types") or ())

    def with_settings(self, **changes: Any) -> "ModelConfig":
        return replace(self, settings={**self.settings, **changes})

    def with_entity_types(self, entity_types: Sequence[str]) -> "ModelConfig":
        if entity_types and self.uses_adapter:
            raise ClozekitError(f"--entities: a {self.model_type} model takes no entity tags. Choose another model.")
        settings = {key: value for key, value in self.settings.items() if key != "entity_types"}
        return replace(self, settings=settings | ({"entity_types": list(entity_types)} if entity_types else {}))

    def with_pretraining_heads(self, next_sentence: bool) -> "ModelConfig":
        config = self.with_head("words")
        if next_sentence and self.architecture.has_next_sentence_head:
            return config.with_settings(architectures=[f"{self.architecture.class_prefix}ForPreTraining"])
        return config

    def with_dropout(self, probability: float | None) -> "ModelConfig":
        if probability is None:
            return self
        keys = [key for key in {**self.architecture.config_defaults, **self.settings} if "dropout" in key]
        keys += [key for key, value in self._effective_settings.items() if "dropout" in key and value]
        return self.with_settings(**dict.fromkeys(keys, probability))

    def with_head(self, head_name: str, labels: Sequence[str] = (), problem_type: str | None = None) -> "ModelConfig":
        settings = {key: value for key, value in self.settings.items() if key not in _HEAD_KEYS}
        settings["architectures"] = [self.architecture.class_prefix + CLASS_SUFFIXES[head_name]]
        if labels:
            settings["id2label"] = {str(index): label for index, label in enumerate(labels)}
            settings["label2id"] = {label: index for index, label in enumerate(labels)}
        if problem_type:
            settings["problem_type"] = problem_type
        config = replace(self, settings=settings)
        return config.with_identity_activation() if problem_type == "regression" else config

    @property
    def has_pooled_head(self) -> bool:
        return bool(self.settings.get(_POOLED_HEAD_KEY))

    def shares_pooled_head(self, other: "ModelConfig") -> bool:
        """Return whether both have a pooled head, above the same number of layers."""
        key = self.shape_keys["layers"]
        return self.has_pooled_head and other.has_pooled_head and self[key] == other[key]

    def with_pooled_head(self, is_pooled: bool) -> "ModelConfig":
        """Add or remove a classifier over the mean of the tokens. For most architectures, it includes one layer."""
        if is_pooled == self.has_pooled_head or self.uses_adapter:
            return self
        head_settings = self.architecture.head_settings["classes"]
        settings = {key: value for key, value in self.settings.items() if key != _POOLED_HEAD_KEY}
        if is_pooled:
            values = {"output_dropout": 0.0, "pooling": "mean", "dense_bias": True}
            settings |= {head_settings[name].name: values[name] for name in values if name in head_settings}
            settings[_POOLED_HEAD_KEY] = True
        if "pooling" not in head_settings:
            settings[self.shape_keys["layers"]] += 1 if is_pooled else -1
        return replace(self, settings=settings)

    def with_identity_activation(self) -> "ModelConfig":
        """Prevent sentence-transformers from applying its default, a sigmoid, to a single output."""
        return self.with_settings(sentence_transformers={"activation_fn": "torch.nn.modules.linear.Identity"})

    def with_score_activation(self, name: str) -> "ModelConfig":
        return self.with_settings(
            sentence_transformers={"activation_fn": f"torch.nn.modules.activation.{name.title()}"}
        )

    def with_shape(self, shape: EncoderConfig) -> "ModelConfig":
        """Return the config with the sizes of `shape`, whose layers exclude a pooling layer."""
        config = self.with_pooled_head(False).with_num_layers(shape.num_layers)
        if not self.uses_adapter:
            sizes = {"width": shape.hidden_size, "heads": shape.num_heads, "ffn": shape.intermediate_size}
            config = config.with_settings(**{self.shape_keys[option]: size for option, size in sizes.items()})
            if shape.embedding_size == self[self.shape_keys["width"]]:  # ELECTRA without a projection
                config = config.with_settings(embedding_size=shape.hidden_size)
        return config.with_pooled_head(self.has_pooled_head)

    def with_num_layers(self, num_layers: int) -> "ModelConfig":
        """Return the config of the first `num_layers` layers."""
        if num_layers == self.build_encoder_config().num_layers:
            return self
        per_layer = {
            key: value[:num_layers] for key in _PER_LAYER_KEYS if isinstance(value := self.settings.get(key), list)
        }
        return self.with_settings(**{self.shape_keys["layers"]: num_layers}, **per_layer)

    def with_max_length(self, max_length: int) -> "ModelConfig":
        return self.with_settings(max_position_embeddings=max_length + self._position_offset)

    def __getitem__(self, key: str) -> Any:
        if key not in self._effective_settings:
            raise ClozekitError(f"{self.source} has no {key!r}, which a {self.model_type} config requires. Add it.")
        value, default = self._effective_settings[key], self.architecture.config_defaults.get(key)
        if isinstance(default, float) and not (isinstance(value, int | float) and value >= 0):
            raise ClozekitError(f"{self.source}: {key!r} is {value!r}. Use a non-negative number, such as {default}.")
        return value

    def resolve_keys(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return `fields` with each `ConfigKey` replaced by its value."""

        def get_value(key: ConfigKey) -> Any:
            value = self._get_size(key.name) if key.is_size else self[key.name]
            return self[key.fallback] if value is None and key.fallback else value

        return {name: get_value(value) if isinstance(value, ConfigKey) else value for name, value in fields.items()}

    @cached_property
    def _effective_settings(self) -> dict[str, Any]:
        return {
            **self.architecture.config_defaults,
            **(self.adapter_spec.settings if self.uses_adapter else {}),
            **self.settings,
        }

    @property
    def _position_offset(self) -> int:
        if self.uses_adapter:
            return self.adapter_spec.encoder_config.position_offset
        return int(self["pad_token_id"]) + 1 if self.architecture.offsets_positions else 0

    def build_encoder_config(self) -> EncoderConfig:
        """Validate the config, and return the encoder's hyperparameters."""
        self._validate_supported_settings()
        if self.uses_adapter:
            return self.adapter_spec.encoder_config
        num_layers, hidden_size, num_heads, intermediate_size = (
            self._get_size(self.shape_keys[option]) for option in ("layers", "width", "heads", "ffn")
        )
        head_dim, remainder = divmod(hidden_size, num_heads)
        if remainder or (self.architecture.uses_rotary_positions and head_dim % 2):
            raise ClozekitError(
                f"{self.source}: a hidden size of {hidden_size} does not split into {num_heads} heads of equal, even "
                "size. Change the hidden size or the number of heads."
            )
        return EncoderConfig(
            vocab_size=self._get_size("vocab_size"),
            num_layers=num_layers,
            hidden_size=hidden_size,
            num_heads=num_heads,
            intermediate_size=intermediate_size,
            init_std=self["initializer_range"],
            pad_token_id=self["pad_token_id"],
            max_length=self._get_size("max_position_embeddings") - self._position_offset,
            position_offset=self._position_offset,
            num_entity_tags=1 + 2 * len(self.entity_types) if self.entity_types else 0,
            **self.resolve_keys(self.architecture.encoder_settings),
            **(self._build_rotary_settings(num_layers) if self.architecture.uses_rotary_positions else {}),
        )

    def _validate_supported_settings(self) -> None:
        registered = ARCHITECTURES.get(self.model_type)
        if registered and self.settings.get("auto_map"):  # the remote code would differ from the standard architecture
            raise ClozekitError(f"{self.source} requires remote code, which clozekit never runs. Choose another model.")
        for key, required_value in _REQUIRED_VALUES.items():
            if self.settings.get(key) not in (None, required_value):
                raise self._build_unsupported_error(key)
        # transformers 5 ignores BERT's relative positions. ModernBERT never reads the key, although mmBERT sets it.
        position_type = self.settings.get("position_embedding_type") or "absolute"
        requires_absolute = registered and not registered.uses_rotary_positions
        if str(position_type).startswith("relative_key") or (requires_absolute and position_type != "absolute"):
            raise self._build_unsupported_error("position_embedding_type")

    def _build_rotary_settings(self, num_layers: int) -> dict[str, Any]:
        """Return each layer's rotary base and window size. Keys of transformers 5 override those of version 4."""
        interval = self["global_attn_every_n_layers"]
        default_types = ["sliding_attention" if index % interval else "full_attention" for index in range(num_layers)]
        layer_types = self.settings.get("layer_types") or default_types
        thetas = {"full_attention": self["global_rope_theta"], "sliding_attention": self["local_rope_theta"]}
        for layer_type, rope in (self.settings.get("rope_parameters") or {}).items():
            thetas[layer_type] = rope.get("rope_theta", thetas[layer_type])
        if len(layer_types) != num_layers or not all(map(thetas.get, layer_types)):
            raise self._build_unsupported_error("layer_types")
        window_sizes = (self["local_attention"] // 2 if name == "sliding_attention" else None for name in layer_types)
        return {"rope_thetas": tuple(thetas[name] for name in layer_types), "window_sizes": tuple(window_sizes)}

    def _get_size(self, key: str) -> int:
        value = self[key]
        if not isinstance(value, int) or value < 1:
            raise ClozekitError(f"{self.source}: {key!r} is {value!r}. Use a positive integer.")
        return value

    def _build_unsupported_error(self, key: str) -> ClozekitError:
        return ClozekitError(
            f"{self.source} sets {key!r} to {self.settings.get(key)!r}, which clozekit does not implement. "
            "Choose another model or setting."
        )
