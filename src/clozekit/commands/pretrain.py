"""`clozekit pretrain`"""

import logging
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from clozekit.batching.corpus_subset import CorpusSubset
from clozekit.batching.pretraining_dataset import MLM_HEAD, NSP_HEAD, PretrainingDataset, build_sequence_plan
from clozekit.inference.language_model_metrics import LanguageModelEvaluator
from clozekit.inference.model_directory import ModelDirectory, open_model_directory, save_model_tokenizer
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.presets import adapt_config_to_tokenizer, build_model_config
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.network import Network
from clozekit.modeling.serialization.saving import save_network
from clozekit.modeling.serialization.weights import build_network, load_network
from clozekit.modeling.vocabulary_replacement import replace_config_vocabulary
from clozekit.pipelines.pretraining_data import PretrainingData
from clozekit.pipelines.training_run import (
    TrainingContext,
    TrainingJob,
    execute_distributed_run,
    run_training_with_progress,
)
from clozekit.pipelines.vocabulary_transfer import TransferSummary, VocabularyTransfer
from clozekit.reporting.model_card import write_model_card
from clozekit.reporting.plateau import PlateauDetector
from clozekit.schemas.events import EventHandler
from clozekit.schemas.manifest import Manifest, TaskSpec
from clozekit.schemas.options import PretrainOptions
from clozekit.storage.fingerprint import compute_file_digests, compute_fingerprint
from clozekit.storage.hub import get_base_model_name, resolve_model_path
from clozekit.storage.model_files import list_weight_files
from clozekit.storage.output_directory import write_manifest
from clozekit.tasks.registry import PRETRAINING_TASK
from clozekit.training.config import TrainingConfig
from clozekit.training.defaults import build_masking_config, build_pretraining_config, is_small_new_model
from clozekit.training.distributed import ProcessGroup
from clozekit.training.stored_settings import restore_masking

log = logging.getLogger(__name__)

_UNIGRAM_SAMPLE_SIZE = 500_000  # tokens from which the plateau detector estimates the unigram entropy
_COOCCURRENCE_SAMPLE_SIZE = 4_000_000
_SAMPLED_TOKENS_PER_TRAINED_TOKEN = 16  # keeps the initialization of a run of a few steps short
_TRANSFER_MAX_LENGTH = 128  # gives four times the optimizer steps of 512, and new embeddings need no long context


def pretrain(options: PretrainOptions, on_event: EventHandler | None = None) -> dict[str, Any]:
    base_model = None
    if options.model:
        overrides = None if options.tokenizer else options  # segmentation options apply to the run's tokenizer
        base_model = open_model_directory(resolve_model_path(options.model), options.max_length, overrides)
    data = PretrainingData(options, base_model)
    config = base_model.config.with_pooled_head(False) if base_model else build_model_config(options)
    config = config.with_dropout(options.dropout).with_entity_types(data.linker.spec.types if data.linker else ())
    weight_digests = base_model and compute_file_digests(list_weight_files(base_model.path))
    contents = [*data.compute_digests(), config.settings, weight_digests]
    if base_model and data.new_tokenizer:
        replace_config_vocabulary(config, data.new_tokenizer)  # validates the two before the corpus is tokenized
        contents.append(base_model.tokenizer.digest)
    fingerprint = compute_fingerprint(options, *contents)
    inputs = [data.source.path, *(Path(name).expanduser() for name in (options.tokenizer, options.entities) if name)]
    inputs += [base_model.path] if base_model else []
    train_model = partial(_train_model, options, data, config, base_model)
    return execute_distributed_run(options, fingerprint, train_model, inputs, on_event)


def _resolve_next_sentence(
    options: PretrainOptions, data: PretrainingData, config: ModelConfig, base_model: ModelDirectory | None
) -> bool:
    if options.next_sentence is not None:
        return options.next_sentence
    model_default = (
        base_model.get_task_spec().next_sentence if base_model else config.architecture.has_next_sentence_head
    )
    return (model_default or data.source.has_pairs) and not (options.line_by_line or config.uses_adapter)


def _get_default_max_length(
    options: PretrainOptions, data: PretrainingData, config: ModelConfig, base_model: ModelDirectory | None
) -> int:
    if base_model and data.new_tokenizer:
        return min(_TRANSFER_MAX_LENGTH, base_model.length_limit)
    if base_model or options.config_of_model:
        return min(
            512,
            base_model.length_limit
            if base_model
            else config.with_settings(vocab_size=1).build_encoder_config().max_length,
        )
    return 512 if options.size in ("base", "large") else 128


def _initialize_from_corpus(
    network: Network, train: CorpusSubset, config: TrainingConfig, max_length: int, process_group: ProcessGroup
) -> None:
    # Deferred, because importing scikit-learn takes a second.
    from clozekit.modeling.cooccurrence import add_corpus_weights, compute_corpus_weights

    run_tokens = config.steps * config.batch_size * max_length if config.steps else _COOCCURRENCE_SAMPLE_SIZE
    sample_size = min(_SAMPLED_TOKENS_PER_TRAINED_TOKEN * run_tokens, _COOCCURRENCE_SAMPLE_SIZE)
    weights = process_group.run_on_main_process(
        lambda: compute_corpus_weights(train.sample_token_ids(sample_size), network.config, config.seed)
    )
    add_corpus_weights(network, MLM_HEAD, weights)


def _train_model(
    options: PretrainOptions,
    data: PretrainingData,
    config: ModelConfig,
    base_model: ModelDirectory | None,
    context: TrainingContext,
) -> Manifest:
    process_group, has_entities = context.process_group, bool(data.linker)
    next_sentence = _resolve_next_sentence(options, data, config, base_model)
    tokenizer, train, dev, next_sentence, split_settings = data.load_splits(context, config, next_sentence)
    max_length = options.max_length or _get_default_max_length(options, data, config, base_model)
    source_config = config = (
        config if base_model else adapt_config_to_tokenizer(config, tokenizer, max_length)
    ).with_pretraining_heads(next_sentence)
    if data.new_tokenizer:
        config = replace_config_vocabulary(source_config, tokenizer)
    spec = TaskSpec(
        task=PRETRAINING_TASK,
        max_length=max_length,
        next_sentence=next_sentence,
        sequences="sentence-pairs" if next_sentence else "lines" if options.line_by_line else "packed",
        holds_pairs=data.source.has_pairs,
    )
    token_counts = {"training_tokens": train.token_count, "held_out_tokens": dev.token_count}
    context.pin_settings(spec.model_dump(include=spec.model_fields_set) | token_counts | dict(split_settings))

    heads, encoder_config = [MLM_HEAD, NSP_HEAD] if next_sentence else [MLM_HEAD], config.build_encoder_config()
    masking = process_group.run_on_main_process(
        lambda: restore_masking(build_masking_config(options, encoder_config), context.scratch_directory)
    )
    sequence_plan = build_sequence_plan(train, spec.sequences, tokenizer, max_length, options.seed)
    dataset = PretrainingDataset(sequence_plan, tokenizer, masking, heads, has_entities)
    training_config = build_pretraining_config(
        options, encoder_config, len(dataset), max_length, bool(data.new_tokenizer)
    )
    training_config = context.restore_config(training_config)
    evaluator = LanguageModelEvaluator(dev, spec, tokenizer, has_entities)
    transfer_summary: TransferSummary = {}
    if base_model and data.new_tokenizer:
        transfer = VocabularyTransfer(base_model, source_config, tokenizer, data.source, train, context)
        network, transfer_summary = transfer.load_network(heads)
    elif base_model:
        network = load_network(base_model.path, config, *heads, new_head_seed=options.seed)
    else:
        network = build_network(config, *heads, seed=options.seed)
        if is_small_new_model(options, encoder_config):
            assert isinstance(network, Network)
            _initialize_from_corpus(network, train, training_config, max_length, process_group)
            if not context.device_context.is_gpu:
                network.set_negative_count(MLM_HEAD, training_config.negative_count)
    backend = TorchBackend(network, context.device_context)
    log.info(
        f"Pretraining {config.model_type} {encoder_config.num_layers} x {encoder_config.hidden_size}, "
        f"vocabulary {tokenizer.vocab_size:,}, on {context}.\n"
        f"{train.token_count:,} tokens, and {dev.token_count:,} held out; length {max_length}; {training_config}."
    )

    def evaluate_dev() -> tuple[dict[str, float], dict[str, Any]]:
        totals_by_rank = process_group.all_gather(evaluator.compute_loss_totals(backend, process_group.shard))
        return evaluator.compute_metrics(np.sum(totals_by_rank, axis=0)), {}

    def save_model(directory: Path) -> Manifest:
        save_network(network, config, directory)
        length_limit = base_model.length_limit if base_model else max_length
        return Manifest(
            kind="model",
            **spec.model_dump(),
            length_limit=length_limit,
            tokenizer=save_model_tokenizer(tokenizer, config, length_limit, directory),
            linker=data.linker and data.linker.save(directory),
            settings=asdict(training_config) | {"masking": asdict(masking)},
        )

    def export_model(directory: Path) -> None:
        write_manifest(save_model(directory), directory)

    plateau_detector = PlateauDetector(train.sample_token_ids(_UNIGRAM_SAMPLE_SIZE))
    resolved_options = spec.model_dump(include={"max_length", "next_sentence"}) | {
        "vocab_size": tokenizer.vocab_size,
        "layers": encoder_config.num_layers,
        "width": encoder_config.hidden_size,
        "heads": encoder_config.num_heads,
        "ffn": encoder_config.intermediate_size,
        "mask_rate": masking.first_rate,
        "final_mask_rate": masking.last_rate,
    }
    job = TrainingJob(backend, dataset, training_config, evaluate_dev, resolved_options, export_model=export_model)
    final_evaluation = run_training_with_progress(context, job, plateau_detector)[-1]
    if not process_group.is_main_process:
        return Manifest(kind="model")
    manifest = save_model(context.staging_directory)
    manifest.result = {
        "steps": final_evaluation.step,
        **transfer_summary,
        "dev": {"rows": len(dev), "metrics": final_evaluation.metrics},
        "flags": ["stuck_at_word_frequencies"] * plateau_detector.has_plateaued,
    }
    manifest.base_model, manifest.data = options.model and get_base_model_name(options.model), token_counts
    write_model_card(manifest, tokenizer, context.staging_directory)
    return manifest
