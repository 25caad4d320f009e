"""Resolves the training config from the user's options and the defaults for the model, task and dataset."""

from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from clozekit.arrays import IntArray
from clozekit.batching.masking import MaskingConfig
from clozekit.batching.samplers import count_steps_per_epoch
from clozekit.errors import ClozekitError
from clozekit.modeling.config import EncoderConfig
from clozekit.schemas.options import DistillOptions, FinetuneOptions, PretrainOptions
from clozekit.tasks.base import TrainingDefaults
from clozekit.training.config import TrainingConfig

_PRETRAINING_EVAL_SECONDS = 600
_CONTINUED_PRETRAINING_LR = 1e-4  # at a hidden size of 768
# After a vocabulary transfer, batches have fewer tokens, and the initial gradients would distort the encoder.
_TRANSFER_LR_FACTOR = 0.5
# The learning rate at a hidden size of 256, the warmup fraction and the decay fraction.
_PRETRAINING_SCHEDULES = {"adamw": (1.5e-3, 0.1, 0.3), "soap": (2e-3, 0.03, 0.5)}
_POST_NORM_SCHEDULE = (7e-4, 0.1, 1.0)  # post-norm models diverge at the learning rates of pre-norm models
_NEGATIVE_COUNT = 1024

_MAX_FINETUNING_LR = 1e-3
_MIN_SHORTFALL = 2  # a run is short if it has at most half of the default steps
_MAX_SHORT_RUN_LR_FACTOR = 4  # for up to 6 layers of size 384; deeper and wider models diverge sooner
_SHORT_RUN_BETA1 = 0.6  # the usual momentum lags by ten steps, which is much of a short run

_HEAD_LR_MULTIPLIER = 10.0
# Adam changes a weight by about the learning rate per step. A character head's feature weights start at zero, and
# must change by about this much in total to outweigh the prior for token boundaries, even in a short run.
_FEATURE_LR_SUM, _MAX_FEATURE_LR = 2.0, 0.03

_DISTILLATION_LR = 1.5e-3  # at a hidden size of 384, and up to 3 layers
_DISTILLATION_TOKENS, _DISTILLATION_BATCH_TOKENS, _MAX_DISTILLATION_EPOCHS = 1_350_000, 512, 6


class _HyperparameterDefaults(NamedTuple):
    epochs: int
    batch_size: int
    lr: float
    warmup: float = 0.1
    adam_epsilon: float = 1e-8
    adam_beta2: float = 0.999
    initial_batch_size: int | None = None  # if the batch size ramps up


def is_small_new_model(options: PretrainOptions, config: EncoderConfig) -> bool:
    """Return whether the tuned defaults apply. Other models use the settings of their papers."""
    return config.pre_norm and config.hidden_size <= 512 and not options.model


def build_masking_config(options: PretrainOptions, config: EncoderConfig) -> MaskingConfig:
    default_rate = 0.4 if is_small_new_model(options, config) else 0.3 if config.pre_norm else 0.15
    final_rate = options.final_mask_rate or options.mask_rate or 0.15
    return MaskingConfig(options.masking, options.mask_rate or default_rate, final_rate, options.seed)


def build_pretraining_config(
    options: PretrainOptions, config: EncoderConfig, example_count: int, max_length: int, is_transfer: bool = False
) -> TrainingConfig:
    default_batch_size = 16 if config.hidden_size <= 256 or options.model else 32 if config.hidden_size <= 512 else 128
    initial_batch_size, batch_size = None, options.batch_size or default_batch_size
    if is_small_new_model(options, config) and not options.batch_size:
        initial_batch_size, batch_size = batch_size // 2, batch_size * 2
    if example_count < (min_example_count := initial_batch_size or batch_size):
        raise ClozekitError(
            f"{options.corpus[0]} is too small for a batch: it has {example_count:,} examples of up to {max_length} "
            f"tokens, and the batch size is {min_example_count:,}. Add text, or reduce --batch-size or --max-length."
        )
    optimizer = options.optimizer or ("soap" if is_small_new_model(options, config) else "adamw")
    if optimizer == "soap" and config.uses_adapter:
        raise ClozekitError("--optimizer soap supports only the architectures that clozekit implements. Omit it.")
    base_lr, warmup, decay_fraction = _PRETRAINING_SCHEDULES[optimizer] if config.pre_norm else _POST_NORM_SCHEDULE
    lr = base_lr * min(256 / config.hidden_size, 1.5)
    if options.model:
        lr = min(_CONTINUED_PRETRAINING_LR * 768 / config.hidden_size, lr / 2)
        lr *= _TRANSFER_LR_FACTOR if is_transfer else 1
    defaults = _HyperparameterDefaults(
        1, batch_size, lr, warmup, adam_epsilon=1e-6, adam_beta2=0.98, initial_batch_size=initial_batch_size
    )
    return replace(
        _build_config(options, example_count, defaults),
        optimizer=optimizer,
        decay_share=decay_fraction,
        eval_seconds=_PRETRAINING_EVAL_SECONDS,
        negative_count=_NEGATIVE_COUNT if is_small_new_model(options, config) else None,
    )


def compute_finetuning_lr(task_defaults: TrainingDefaults, config: EncoderConfig) -> float:
    return _round_finetuning_lr(task_defaults.learning_rate * (768 / config.hidden_size) ** 1.5)


def _round_finetuning_lr(lr: float) -> float:
    return float(f"{min(lr, _MAX_FINETUNING_LR):.2g}")


def build_finetuning_config(
    options: FinetuneOptions,
    config: EncoderConfig,
    token_counts: IntArray,
    task_defaults: TrainingDefaults,
    adapts_to_duration: bool,
) -> TrainingConfig:
    """Resolve the config for a training set whose examples have `token_counts` tokens."""
    batch_size = options.batch_size or task_defaults.batch_size
    if task_defaults.tokens_per_batch and not options.batch_size:
        batch_size = min(batch_size, max(2, round(task_defaults.tokens_per_batch / token_counts.mean())))
    epoch_steps = count_steps_per_epoch(len(token_counts), batch_size)
    default_epochs = max(task_defaults.min_epochs, round(task_defaults.min_steps / epoch_steps))
    default_epochs = min(task_defaults.max_epochs, default_epochs)
    epochs = options.epochs or default_epochs
    defaults = _HyperparameterDefaults(epochs, batch_size, compute_finetuning_lr(task_defaults, config))
    training_config = _build_config(options, len(token_counts), defaults)
    steps = training_config.steps
    if steps and adapts_to_duration:
        shortfall = min(default_epochs * epoch_steps, task_defaults.min_steps) / steps
        training_config = _adapt_to_short_run(training_config, options, shortfall, config)
    # A single evaluation cannot show whether the dev metric is still improving.
    eval_fractions = (2 / 3,) if steps and steps <= epoch_steps and not options.eval_every else ()
    feature_lr = min(_FEATURE_LR_SUM / (steps or epochs * epoch_steps), _MAX_FEATURE_LR)
    feature_boost = max(_HEAD_LR_MULTIPLIER, feature_lr / training_config.lr)
    return replace(
        training_config, head_boost=_HEAD_LR_MULTIPLIER, feature_boost=feature_boost, eval_shares=eval_fractions
    )


def _adapt_to_short_run(
    config: TrainingConfig, options: FinetuneOptions, shortfall: float, encoder_config: EncoderConfig
) -> TrainingConfig:
    """Keep a run from underfitting if it has `shortfall` times fewer steps than the defaults are tuned for."""
    if shortfall < _MIN_SHORTFALL:
        return config
    max_factor = _MAX_SHORT_RUN_LR_FACTOR * min(6 / encoder_config.num_layers, 384 / encoder_config.hidden_size, 1)
    lr = options.lr or _round_finetuning_lr(config.lr * min(shortfall**0.5, max(max_factor, 1)))
    return replace(config, lr=lr, adam_beta1=_SHORT_RUN_BETA1, disables_dropout=options.dropout is None)


def build_distillation_config(
    options: DistillOptions, config: EncoderConfig, token_counts: IntArray, lr_factor: float, length_factor: int
) -> TrainingConfig:
    """Resolve the config for a transfer set whose examples have `token_counts` tokens."""
    batch_size = options.batch_size or max(4, round(_DISTILLATION_BATCH_TOKENS / token_counts.mean()))
    epochs = min(max(round(length_factor * _DISTILLATION_TOKENS / token_counts.sum()), 1), _MAX_DISTILLATION_EPOCHS)
    lr = lr_factor * _DISTILLATION_LR * min(384 / config.hidden_size, 1.5) * min(3 / config.num_layers, 1)
    defaults = _HyperparameterDefaults(epochs, batch_size, lr, warmup=0.06, adam_beta2=0.98)
    return replace(_build_config(options, len(token_counts), defaults), feature_boost=_HEAD_LR_MULTIPLIER)


def _build_config(
    options: PretrainOptions | FinetuneOptions | DistillOptions, example_count: int, defaults: _HyperparameterDefaults
) -> TrainingConfig:
    epochs, steps, batch_size = options.epochs or defaults.epochs, options.steps, defaults.batch_size
    warmup = defaults.warmup if options.warmup is None else options.warmup
    if not (steps or options.minutes or defaults.initial_batch_size):
        steps = epochs * count_steps_per_epoch(example_count, batch_size)
    warmup_steps = round(warmup if warmup >= 1 else warmup * (steps or 0))
    mean_batch_size = fmean([defaults.initial_batch_size or batch_size, batch_size])
    estimated_steps = steps or round(epochs * example_count / mean_batch_size)
    if warmup_steps > estimated_steps and not options.minutes:
        raise ClozekitError(
            f"--warmup {warmup_steps:,} is longer than the run's {estimated_steps:,} optimizer steps. Decrease it."
        )
    return TrainingConfig(
        steps=steps,
        examples=None if steps or options.minutes else epochs * example_count,
        seconds=options.minutes and 60 * options.minutes,
        batch_size=batch_size,
        first_batch_size=defaults.initial_batch_size,
        lr=options.lr or float(f"{defaults.lr:.2g}"),
        warmup_steps=warmup_steps,
        warmup_share=0.0 if steps or warmup_steps else warmup,
        weight_decay=options.weight_decay,
        adam_epsilon=options.adam_epsilon or defaults.adam_epsilon,
        adam_beta2=defaults.adam_beta2,
        clip=options.clip,
        seed=options.seed,
        eval_every=options.eval_every,
        micro_batch_size=options.micro_batch_size,
    )
