"""Reads the config, tokenizer and manifest of a model directory, and validates that they are consistent."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from clozekit.batching.pretraining_dataset import MLM_HEAD
from clozekit.errors import ClozekitError
from clozekit.inference.sentence_transformers_config import (
    SentenceTransformersConfig,
    read_sentence_transformers_config,
)
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.schemas.manifest import Manifest, TaskSpec, read_manifest
from clozekit.schemas.option_groups import SegmentationOptions
from clozekit.schemas.tokens import TokenizerSpec
from clozekit.storage.model_files import MODULES_FILE
from clozekit.tasks.base import CheckpointSignature
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tasks.registry import infer_checkpoint_spec
from clozekit.tokens.serialization import load_tokenizer, save_tokenizer
from clozekit.tokens.tokenizer import Tokenizer

_MAX_PADDING_ROWS = 1024  # embedding matrices often have more rows than tokens: mDeBERTa-v3's has 898 more


@dataclass(frozen=True)
class ModelDirectory:
    path: Path
    config: ModelConfig
    tokenizer: Tokenizer
    manifest: Manifest  # empty for a model from another library
    length_limit: int  # the pretraining length, or `--max-length` if that is larger

    @property
    def is_sentence_transformer(self) -> bool:
        return (self.path / MODULES_FILE).is_file() and not self.config.task_head

    @cached_property
    def sentence_transformers_config(self) -> SentenceTransformersConfig:
        """Read on first use, so that a new head can be trained on the encoder of an unsupported model."""
        return read_sentence_transformers_config(self.path, self.config)

    def add_embedding_modules(self, config: ModelConfig) -> ModelConfig:
        """Return `config` with this model's Pooling, Dense and Normalize modules, if it has any."""
        library_config = self.sentence_transformers_config
        if not (modules := library_config.modules.embedding_config):
            return config
        return replace(config, embedding_config=replace(modules, output_size=library_config.embedding_size))

    def get_task_spec(self) -> TaskSpec:
        """Return the spec in the manifest or, for a model from another library, the one that its config implies."""
        if self.manifest.task:
            return TaskSpec.model_validate(self.manifest.model_dump())
        config, problem_type = self.config, None
        head = config.task_head or (EMBEDDING_HEAD if self.is_sentence_transformer else MLM_HEAD)
        if head == "classes":
            problem_type = config.problem_type
            if len(config.labels) > 1 and config.settings.get("problem_type") == "regression":
                raise ClozekitError(f"{self.path} outputs several scores per text. Use a model that outputs one.")
        spec = infer_checkpoint_spec(CheckpointSignature(head, problem_type, config.labels), self.length_limit)
        if head == MLM_HEAD:
            from clozekit.modeling.serialization.weights import has_next_sentence_head  # `check` must not import torch

            spec.next_sentence = has_next_sentence_head(self.path, config)
        return spec


def open_model_directory(
    path: Path,
    max_length: int | None = None,
    overrides: SegmentationOptions | None = None,
    moved_dictionary: str | None = None,
) -> ModelDirectory:
    config = ModelConfig.from_directory(path)
    encoder_config = config.build_encoder_config()
    tokenizer = load_tokenizer(path, overrides, moved_dictionary)
    manifest = read_manifest(path) or Manifest(kind="model")
    if not 0 <= encoder_config.vocab_size - tokenizer.vocab_size <= _MAX_PADDING_ROWS:
        raise ClozekitError(
            f"{path}: the tokenizer has {tokenizer.vocab_size:,} tokens, and the model {encoder_config.vocab_size:,}. "
            "Use the tokenizer that the model was trained with."
        )
    if max_length and max_length > encoder_config.max_length:
        raise ClozekitError(
            f"--max-length {max_length} is too long for {path}. Use {encoder_config.max_length:,} or less."
        )
    return ModelDirectory(path, config, tokenizer, manifest, max(get_length_limit(manifest, config), max_length or 0))


def get_length_limit(manifest: Manifest | None, config: ModelConfig) -> int:
    return (manifest and (manifest.length_limit or manifest.max_length)) or config.build_encoder_config().max_length


def save_model_tokenizer(
    tokenizer: Tokenizer, config: ModelConfig, max_length: int, directory: Path, *, is_bi_encoder: bool = False
) -> TokenizerSpec:
    segment_count = config.build_encoder_config().type_vocab_size
    return save_tokenizer(
        tokenizer,
        directory,
        max_length=max_length,
        supports_tokenizer_class=config.architecture.supports_tokenizer_class,
        type_vocab_size=segment_count,
        # As in clozekit, where only fill-mask input has a special token.
        splits_special_tokens=is_bi_encoder or bool(config.task_head),
    )
