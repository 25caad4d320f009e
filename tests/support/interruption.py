"""Interrupts a training run as Ctrl-C does."""

import signal
from itertools import count

import pytest

from clozekit.training.optimizer import Optimizer


def interrupt_at_step(step, run):
    original_step, step_counter = Optimizer.step, count(1)

    def step_with_signal(*arguments):
        if next(step_counter) == step:
            signal.raise_signal(signal.SIGINT)
        return original_step(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Optimizer, "step", step_with_signal)
        with pytest.raises(KeyboardInterrupt):
            run()
