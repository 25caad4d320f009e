"""The schema of an entry in the architecture registry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Module of `Network` -> the checkpoint modules whose tensors it concatenates. `{}` stands for a layer index.
ModuleNames = dict[str, tuple[str, ...]]

# Option name -> config.json key, for most architectures.
SHAPE_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
}
# Head name -> suffix of the transformers class that has that head.
CLASS_SUFFIXES = {
    "words": "ForMaskedLM",
    "classes": "ForSequenceClassification",
    "tags": "ForTokenClassification",
    "answers": "ForQuestionAnswering",
    "choices": "ForMultipleChoice",
    "embedding": "Model",
}


class ConfigKey(NamedTuple):
    """A reference to a value in config.json."""

    name: str
    fallback: str | None = None  # the key to read if the value is null
    is_size: bool = False  # the value must be a positive integer


@dataclass(frozen=True)
class Preset:
    """The config.json settings that `--arch NAME` selects."""

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    ffn_ratio: float = 4  # intermediate_size / hidden_size
    size_overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by --size


@dataclass(frozen=True, kw_only=True)
class Architecture:
    class_prefix: str  # the prefix of its transformers class names, such as "Bert"
    tensor_prefix: str  # the prefix of the encoder's tensor names in a checkpoint that has a head
    config_defaults: Mapping[str, Any]  # the values that transformers assumes for absent keys
    shape_keys: Mapping[str, str] = field(default_factory=SHAPE_KEYS.copy)
    # Fields of `EncoderConfig`, and of each head's `HeadConfig`. A value is a constant or a `ConfigKey`.
    encoder_settings: Mapping[str, Any] = field(default_factory=dict)
    head_settings: Mapping[str, Mapping[str, Any]]
    encoder_modules: ModuleNames = field(default_factory=dict)
    head_modules: dict[str, ModuleNames] = field(default_factory=dict)
    decoder_module: str = ""  # projects onto the vocabulary
    uses_rotary_positions: bool = False
    offsets_positions: bool = False  # position ids start at pad_token_id + 1
    tokenizer_algorithm: str = "wordpiece"  # the default for pretraining
    supports_tokenizer_class: bool = True  # AutoTokenizer loads the `tokenizer_class` of tokenizer_config.json
    preset: Preset | None = None

    @property
    def has_next_sentence_head(self) -> bool:
        return "next" in self.head_modules

    def get_tensor_names(self, parameter_name: str) -> tuple[str, ...]:
        """Return the checkpoint's names for a parameter of `Network`, such as `encoder.layers.3.qkv.bias`."""
        if parameter_name == "heads.words.weight":
            return (f"{self.decoder_module}.weight",)
        root, *path, suffix = parameter_name.split(".")
        if root == "heads":
            return tuple(f"{module}.{suffix}" for module in self.head_modules[path[0]][".".join(path[1:])])
        layer_indices = list(filter(str.isdecimal, path))
        modules = self.encoder_modules[".".join("{}" if name.isdecimal() else name for name in path)]
        return tuple(f"{self.tensor_prefix}{module.format(*layer_indices)}.{suffix}" for module in modules)
