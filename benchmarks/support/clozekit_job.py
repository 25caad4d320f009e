"""Runs one training job through clozekit's command line. The last line of output has the measurements as JSON."""

import json
import math
import sys
from pathlib import Path

from benchmarks.support.processes import format_flags
from benchmarks.support.step_timer import StepTimer
from clozekit.cli.app import main
from clozekit.commands import pretrain
from clozekit.training import defaults, step_executor
from clozekit.training.optimizer import Optimizer


def install_timer(device):
    timer, original_step = StepTimer(device), Optimizer.step

    def run_timed_step(*args, **kwargs):
        result = original_step(*args, **kwargs)
        timer.record_step()
        return result

    Optimizer.step = run_timed_step
    return timer


def run_job(job):
    timer = install_timer(job["device"])
    # Read the constants first: after a rename, the assignments below would silently have no effect.
    assert defaults._HEAD_LR_MULTIPLIER
    assert defaults._MIN_SHORTFALL
    assert defaults._NEGATIVE_COUNT
    assert pretrain._initialize_from_corpus
    assert step_executor._FLOPS_TO_COMPILE
    defaults._HEAD_LR_MULTIPLIER = 1  # one learning rate for all parameters, as in the reference
    defaults._MIN_SHORTFALL = math.inf  # dropout and Adam's momentum as in the reference
    defaults._NEGATIVE_COUNT = None  # the full softmax and random embeddings, as in the reference
    pretrain._initialize_from_corpus = lambda *_: None
    if job.pop("compile", False):
        step_executor._FLOPS_TO_COMPILE = 0  # compile, as a long run would
        step_executor.log.warning = lambda text, *values: sys.exit(text % values)  # a fallback would mislabel the row
    if "task" in job:
        command = ["finetune"]
        job["eval_every"] = 10**9  # evaluate only after the last step, as the reference does
    else:
        command = ["pretrain", "--optimizer=adamw", "--no-next-sentence"]
    if job.get("task") == "tag":  # keep all layers, as the reference does
        job["layers"] = json.loads(Path(job["model"], "config.json").read_bytes())["num_hidden_layers"]
    try:
        main([*command, "--json", "--quiet", *format_flags(job)])
    except SystemExit as system_exit:
        if system_exit.code:
            raise
    print(json.dumps(timer.compute_measurements()))


if __name__ == "__main__":
    run_job(json.loads(sys.argv[1]))
