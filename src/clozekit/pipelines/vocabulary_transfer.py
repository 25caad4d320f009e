"""Initializes the network of `pretrain --model --tokenizer`: the model's encoder, with weights for a new vocabulary."""

import json
import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from clozekit.arrays import FloatArray, IntArray
from clozekit.batching.corpus_subset import CorpusSubset
from clozekit.batching.masking import MaskingConfig
from clozekit.batching.pretraining_dataset import MLM_HEAD, PretrainingDataset, build_sequence_plan
from clozekit.errors import ClozekitError
from clozekit.inference.model_directory import ModelDirectory
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import EmbeddingConfig
from clozekit.modeling.device import retain_freed_memory
from clozekit.modeling.serialization.weights import load_network
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.modeling.vocabulary import compute_log_frequencies, get_word_embedding_matrix
from clozekit.modeling.vocabulary_replacement import (
    INPUT_EMBEDDINGS,
    OUTPUT_BIAS,
    VocabularyWeights,
    read_vocabulary_weights,
    replace_config_vocabulary,
    replace_network_vocabulary,
)
from clozekit.pipelines.corpus_source import CorpusSource
from clozekit.pipelines.training_run import TrainingContext
from clozekit.reporting.progress import open_progress_bar
from clozekit.storage.output_directory import create_directory_atomically
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tokens.token_mapping import SourceIds, map_tokens
from clozekit.tokens.tokenizer import Tokenizer
from clozekit.training.embedding_distillation import TruncatedEncoder, distill_embeddings

log = logging.getLogger(__name__)

TransferSummary = dict[str, float]  # keys of `PretrainResult`

_CACHE_DIRECTORY, _WEIGHTS_FILE, _SUMMARY_FILE = "vocabulary", "weights.safetensors", "summary.json"
_SAMPLE_CHARACTER_COUNT = 1_000_000  # for aligning the two tokenizers
_SAMPLE_TOKEN_COUNT = 3_000_000  # for token frequencies and co-occurrence
_DISTILLED_LAYER_FRACTION = 1 / 3
_BIAS_EXAMPLE_COUNT, _BIAS_MAX_LENGTH = 32, 64


@dataclass(frozen=True)
class VocabularyTransfer:
    base_model: ModelDirectory
    source_config: ModelConfig  # the run's config, with the vocabulary of `base_model`
    tokenizer: Tokenizer
    corpus_source: CorpusSource
    train: CorpusSubset
    context: TrainingContext

    def load_network(self, heads: Sequence[str]) -> tuple[AnyNetwork, TransferSummary]:
        """Compute the weights once, on the main process. Other ranks and a resumed run read them from a file."""
        context, directory = self.context, self.context.scratch_directory / _CACHE_DIRECTORY
        source = load_network(self.base_model.path, self.source_config, *heads, new_head_seed=context.options.seed)
        context.process_group.run_on_main_process(lambda: _ensure_cached(directory, lambda: self._initialize(source)))
        network = replace_network_vocabulary(source, self._config, load_file(directory / _WEIGHTS_FILE))
        return network, json.loads((directory / _SUMMARY_FILE).read_bytes())

    @property
    def _config(self) -> ModelConfig:
        return replace_config_vocabulary(self.source_config, self.tokenizer)

    def _initialize(self, source: AnyNetwork) -> tuple[VocabularyWeights, TransferSummary]:
        source_weights = read_vocabulary_weights(source, self.source_config)
        texts = self.corpus_source.sample_texts(
            self.train, self.tokenizer, _SAMPLE_CHARACTER_COUNT, self.context.options.seed
        )
        mapping = map_tokens(self.base_model.tokenizer, self.tokenizer, texts)
        summary = self._summarize_mapping(mapping, texts)
        corpus_ids = self.train.sample_token_ids(_SAMPLE_TOKEN_COUNT)
        with nullcontext() if self.context.device_context.is_gpu else retain_freed_memory():
            weights = self._compute_embeddings(source_weights, mapping, corpus_ids)
            if OUTPUT_BIAS in source_weights:
                weights[OUTPUT_BIAS] = self._compute_output_bias(source, weights, corpus_ids)
        return weights, summary

    def _summarize_mapping(self, mapping: Sequence[SourceIds], texts: list[str]) -> TransferSummary:
        copied_count = sum(len(source_ids) == 1 for source_ids in mapping)
        source_count, count = (
            max(len(tokenizer.encode_flat(texts).ids), 1) for tokenizer in (self.base_model.tokenizer, self.tokenizer)
        )
        log.info(
            f"Replacing the vocabulary of {self.base_model.tokenizer.vocab_size:,} tokens: {copied_count:,} are "
            f"copied, and {len(mapping) - copied_count:,} initialized. A sampled text has {count / len(texts):,.1f} "
            f"tokens instead of {source_count / len(texts):,.1f} ({count / source_count - 1:+.1%})."
        )
        return {
            "copied_tokens": copied_count,
            "initialized_tokens": len(mapping) - copied_count,
            "token_count_ratio": count / source_count,
        }

    def _compute_embeddings(
        self, source_weights: VocabularyWeights, mapping: Sequence[SourceIds], corpus_ids: IntArray
    ) -> dict[str, FloatArray]:
        # Deferred, because importing scikit-learn takes a second.
        from clozekit.modeling.embedding_interpolation import compute_interpolation_weights, interpolate_rows

        interpolation = compute_interpolation_weights(mapping, len(source_weights[INPUT_EMBEDDINGS]), corpus_ids)
        weights = {
            name: interpolate_rows(interpolation, array) for name, array in source_weights.items() if array.ndim > 1
        }
        config = replace(_truncate_layers(self.source_config), embedding_config=EmbeddingConfig(("cls",)))
        teacher = load_network(self.base_model.path, config, EMBEDDING_HEAD)
        student = replace_network_vocabulary(teacher, replace_config_vocabulary(config, self.tokenizer), weights)
        encoders = (
            TruncatedEncoder(TorchBackend(teacher, self.context.device_context), self.base_model.tokenizer),
            TruncatedEncoder(TorchBackend(student, self.context.device_context), self.tokenizer),
        )
        with open_progress_bar("initializing embeddings", 1) as update_progress:
            for fraction in distill_embeddings(*encoders, mapping, self.context.options.seed):
                update_progress(fraction, f"{fraction:4.0%}")
        return weights | {INPUT_EMBEDDINGS: get_word_embedding_matrix(student)}

    def _compute_output_bias(self, source: AnyNetwork, weights: VocabularyWeights, corpus_ids: IntArray) -> FloatArray:
        """Return the bias with which each token's mean logit at masked positions is its log frequency."""
        tokenizer, config = self.tokenizer, source.config
        zero_bias = np.zeros(tokenizer.vocab_size, np.float32)
        network = replace_network_vocabulary(source, self._config, {**weights, OUTPUT_BIAS: zero_bias})
        plan = build_sequence_plan(self.train, "packed", tokenizer, min(_BIAS_MAX_LENGTH, config.max_length))
        dataset = PretrainingDataset(plan, tokenizer, MaskingConfig(), [MLM_HEAD], bool(config.num_entity_tags))
        indices = np.linspace(0, len(dataset) - 1, _BIAS_EXAMPLE_COUNT).astype(np.int64)
        backend = TorchBackend(network, self.context.device_context)
        logits = backend.compute_logits(dataset.build_batch(indices))[MLM_HEAD]
        return np.asarray(compute_log_frequencies(corpus_ids, tokenizer.vocab_size) - logits.mean(0), np.float32)


def _truncate_layers(config: ModelConfig) -> ModelConfig:
    layer_count = max(1, round(config.build_encoder_config().num_layers * _DISTILLED_LAYER_FRACTION))
    truncated_config = config.with_num_layers(layer_count)
    try:
        truncated_config.build_encoder_config()
    except ClozekitError:  # Funnel's layer count cannot be set
        return config
    return truncated_config


def _ensure_cached(directory: Path, compute: Callable[[], tuple[VocabularyWeights, TransferSummary]]) -> None:
    if directory.is_dir():
        return
    weights, summary = compute()
    with create_directory_atomically(directory) as temporary_directory:
        (temporary_directory / _WEIGHTS_FILE).write_bytes(save(dict(weights)))
        (temporary_directory / _SUMMARY_FILE).write_text(json.dumps(summary), "utf-8")
