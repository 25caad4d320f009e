"""Resolves the task, model config and training config of a fine-tuning run, without reading weights."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clozekit.errors import ClozekitError
from clozekit.inference.linker_loading import load_linker
from clozekit.inference.loading import load_stored_linker
from clozekit.inference.model_directory import ModelDirectory
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.pipelines.classifier_head import MAX_CLASS_COUNT, FeatureCache, has_stored_head
from clozekit.pipelines.finetuning_data import EncodedData, FinetuneData, build_data_task
from clozekit.pipelines.resume_validation import CURRENT_DEFAULTS_SETTING
from clozekit.schemas.options import FinetuneOptions
from clozekit.storage.hub import get_base_model_name
from clozekit.tasks.base import EncodedRecord, Logits, Task, TrainingSet
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.text.scripts import detect_corpus_script
from clozekit.tokens.training import build_segmentation_rules
from clozekit.training.config import TrainingConfig
from clozekit.training.defaults import build_finetuning_config

log = logging.getLogger(__name__)

_MAX_EMBEDDING_MODEL_EPOCHS = 5  # with a fitted head, such a model starts near its best score


def build_training_task(options: FinetuneOptions, data: FinetuneData, base_model: ModelDirectory) -> Task:
    """Build the task with its linker, its main metric and the settings that only training uses."""
    train = data.splits["train"]
    dev = data.splits.get("dev", train)  # without a dev split, only training rows can be validation rows, out of fold
    task = build_data_task(options, data, base_model)
    task = task.prepare_training(options, train, dev).with_metric(options.metric, dev)
    if not options.entities:
        return replace(task, linker=load_stored_linker(base_model, options))
    word_rules = build_segmentation_rules(task.tokenizer.rules, detect_corpus_script([record.text for record in train]))
    return replace(task, linker=load_linker(options.entities, options.encoding, options, word_rules))


class FinetunePlan(NamedTuple):
    """The inputs of a fine-tuning run with all defaults resolved. Building it reads no weights."""

    base_model: ModelDirectory
    base_model_name: str | None  # the Hub name, if the base model has one
    data: FinetuneData
    encoded_data: EncodedData
    dataset: TrainingSet
    model_config: ModelConfig
    training_config: TrainingConfig
    fits_head: bool  # whether a classifier's head starts at a linear classifier of the frozen encoder
    uses_current_defaults: bool  # false when resuming a run that started in format 1
    # For the final run of --folds: each training row, encoded without targets, and its out-of-fold logits.
    out_of_fold_outputs: Sequence[tuple[EncodedRecord, Logits]] = ()
    feature_cache: FeatureCache | None = None  # shared by the trials of a sweep that fit the same head

    @property
    def task_settings(self) -> dict[str, Any]:
        """The resolved settings that checkpoints do not store."""
        task, layer_count = (
            self.encoded_data.task,
            self.model_config.with_pooled_head(False).build_encoder_config().num_layers,
        )
        return dict(task.spec) | {
            "stride": task.window_builder.stride,
            "metric": task.main_metric,
            "layers": layer_count,
            CURRENT_DEFAULTS_SETTING: self.uses_current_defaults,
        }

    @property
    def resolved_options(self) -> dict[str, Any]:
        """The selected columns, and the `task_settings` that are options of this task."""
        task = self.encoded_data.task
        names = {"max_length", "metric", "layers", *task.option_names}.difference(task.fitted_fields)
        if not task.spec.truncation_side:
            names.add("stride")
        return self.data.columns | {name: value for name, value in self.task_settings.items() if name in names}


def build_finetune_plan(
    options: FinetuneOptions,
    base_model: ModelDirectory,
    data: FinetuneData,
    encoded_data: EncodedData,
    uses_current_defaults: bool = True,
) -> FinetunePlan:
    task = encoded_data.task
    dataset, defaults = task.build_training_set(encoded_data.splits["train"])
    if not len(dataset):
        raise ClozekitError("No training row has a valid target. Correct the problems that the warnings report.")
    fits_head = uses_current_defaults and should_fit_head(options, base_model, task)
    model_config = _build_model_config(options, base_model, task)
    if fits_head or (base_model.config.has_pooled_head and has_stored_head(base_model.config, model_config)):
        model_config = model_config.with_pooled_head(True)
    if fits_head and base_model.is_sentence_transformer and data.splits["train"][0].is_single_text:
        defaults = defaults._replace(max_epochs=_MAX_EMBEDDING_MODEL_EPOCHS)
    token_counts = dataset.get_token_counts(np.arange(len(dataset)))
    # A model with a trained head does not underfit.
    has_new_head = task.head != EMBEDDING_HEAD and not has_stored_head(base_model.config, model_config)
    training_config = build_finetuning_config(
        options,
        model_config.build_encoder_config(),
        token_counts,
        defaults,
        adapts_to_duration=has_new_head and uses_current_defaults,
    )
    name = get_base_model_name(options.model)
    return FinetunePlan(
        base_model, name, data, encoded_data, dataset, model_config, training_config, fits_head, uses_current_defaults
    )


def should_fit_head(options: FinetuneOptions, base_model: ModelDirectory, task: Task) -> bool:
    if not task.predicts_classes or len(task.spec.labels) > MAX_CLASS_COUNT:
        return False
    return not has_stored_head(base_model.config, _build_model_config(options, base_model, task))


def _build_model_config(options: FinetuneOptions, base_model: ModelDirectory, task: Task) -> ModelConfig:
    config = (
        base_model.config.with_pooled_head(False)
        .with_num_layers(_resolve_layer_count(options, base_model, task))
        .with_head(task.head, task.spec.labels, task.problem_type)
        .with_dropout(task.defaults.dropout if options.dropout is None else options.dropout)
        .with_entity_types(task.linker.spec.types if task.linker else ())
    )
    return base_model.add_embedding_modules(config) if task.head == EMBEDDING_HEAD else config


def _resolve_layer_count(options: FinetuneOptions, base_model: ModelDirectory, task: Task) -> int:
    layer_count = base_model.config.with_pooled_head(False).build_encoder_config().num_layers
    if options.layers and options.layers > layer_count:
        raise ClozekitError(
            f"--layers {options.layers} exceeds the model's layer count, {layer_count}. Use {layer_count} or fewer."
        )
    if options.layers or not (task.defaults.drops_top_layers and base_model.is_sentence_transformer):
        return options.layers or layer_count
    kept_count = layer_count - layer_count // 6
    if kept_count < layer_count:
        log.info(
            f"The top layers of a sentence-embedding model lose token-level information, so {kept_count} of its "
            f"{layer_count} are kept. --layers {layer_count} keeps all."
        )
    return kept_count
