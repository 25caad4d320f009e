"""Hyperparameters of a training run, and its learning rate, batch size and evaluation schedules."""

from dataclasses import dataclass
from typing import NamedTuple

_WARMUP_START_FACTOR = 0.01  # fraction of the peak learning rate


class TrainingPosition(NamedTuple):
    """Completed optimizer steps, consumed examples and elapsed seconds. Checkpoints store the fields in this order."""

    step: int = 0
    example_count: int = 0
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """Manifests and checkpoints store the field names."""

    # Exactly one of these three sets the length of the run.
    steps: int | None = None
    examples: int | None = None
    seconds: float | None = None

    batch_size: int
    first_batch_size: int | None = None  # increases linearly to `batch_size` over the run
    lr: float
    warmup_steps: int = 0
    warmup_share: float = 0.0  # warmup as a fraction of the run, if the number of steps is unknown in advance
    decay_share: float = 1.0  # final fraction of the steps after warmup in which the learning rate decays
    optimizer: str = "adamw"
    weight_decay: float
    adam_epsilon: float
    adam_beta1: float = 0.9
    adam_beta2: float
    clip: float  # maximum gradient norm
    seed: int
    head_boost: float = 1.0  # learning rate multiplier of the output layers
    feature_boost: float = 1.0  # learning rate multiplier of a character head's feature table
    disables_dropout: bool = False  # only in training; the saved model keeps its probabilities
    negative_count: int | None = None  # sampled tokens of the masked-LM softmax on a CPU; None uses all tokens
    eval_every: int | None = None
    eval_seconds: float | None = None  # maximum time between evaluations
    eval_shares: tuple[float, ...] = ()  # additional evaluation points, as fractions of the run
    micro_batch_size: int | None = None

    def __str__(self) -> str:
        duration = f"{self.seconds / 60:g} minutes" if self.seconds else f"{self.examples or 0:,} examples"
        duration = f"{self.steps:,} steps" if self.steps else duration
        batch_size = f"{self.first_batch_size} to {self.batch_size}" if self.first_batch_size else self.batch_size
        return f"{duration}, batch size {batch_size}, learning rate {self.lr:g}"

    def get_progress(self, position: TrainingPosition) -> float:
        """Return the completed fraction of the run."""
        totals = (self.steps, self.examples, self.seconds)
        return next(completed / total for completed, total in zip(position, totals, strict=True) if total)

    def get_batch_size(self, position: TrainingPosition) -> int:
        initial_size = self.first_batch_size or self.batch_size
        return round(initial_size + (self.batch_size - initial_size) * self.get_progress(position))

    def get_learning_rate(self, position: TrainingPosition) -> float:
        """Return the next step's learning rate, which is never 0: linear warmup, optional plateau, linear decay."""
        progress = self.get_progress(position)
        warmup_fraction = self.warmup_steps / self.steps if self.steps else self.warmup_share
        if self.warmup_steps:
            warmup_factor = (position.step + 1) / self.warmup_steps
        else:
            warmup_factor = progress / warmup_fraction + _WARMUP_START_FACTOR if warmup_fraction else 1
        decay_factor = (1 - progress) / ((1 - warmup_fraction) * self.decay_share) if warmup_fraction < 1 else 1
        return self.lr * min(warmup_factor, 1, decay_factor)

    def is_evaluation_due(
        self, previous: TrainingPosition, current: TrainingPosition, is_epoch_end: bool, seconds_since_evaluation: float
    ) -> bool:
        progress = self.get_progress(current)
        if progress >= 1 or any(self.get_progress(previous) < fraction <= progress for fraction in self.eval_shares):
            return True
        if self.eval_every:
            return current.step % self.eval_every == 0
        return is_epoch_end or (self.eval_seconds is not None and seconds_since_evaluation >= self.eval_seconds)
