"""Resuming after signals and checkpoint corruption, and training with several processes."""

import itertools
import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from support.parity import assert_same_weights
from support.samples import generate_classification_rows, generate_qa_rows, write_csv
from support.waiting import TIMEOUT_SECONDS, wait_until

import clozekit
from clozekit import ClozekitError
from clozekit.commands import pretrain
from clozekit.modeling.serialization.tensorflow1 import import_tensorflow
from clozekit.pipelines import finetuning
from clozekit.reporting.curves import draw_curves
from clozekit.schemas.manifest import WORK_DIRECTORY
from clozekit.storage.output_directory import list_checkpoints
from clozekit.training import loop
from clozekit.training.optimizer import Optimizer
from clozekit.training.step_executor import StepExecutor


def list_run_checkpoints(output_directory):
    return list_checkpoints(output_directory / WORK_DIRECTORY / "scratch")


def get_checkpoint_steps(output_directory):
    return [int(path.name.removeprefix("step-")) for path in list_run_checkpoints(output_directory)]


def read_weights(output_directory):
    return (output_directory / "model.safetensors").read_bytes()


def read_events(output_directory, event_type):
    lines = (output_directory / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == event_type]


@contextmanager
def hook_call(target, name, call_number, hook):
    """Call `hook` before the `call_number`-th call of the attribute `name` of `target`."""
    original, call_numbers = getattr(target, name), itertools.count(1)

    def call_original(*args, **kwargs):
        if next(call_numbers) == call_number:
            hook(*args)
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(target, name, call_original)
        yield


def run_until_sigint(function, call_number, target=Optimizer, name="step"):
    with (
        hook_call(target, name, call_number, lambda *_: signal.raise_signal(signal.SIGINT)),
        pytest.raises(KeyboardInterrupt),
    ):
        function()


@pytest.fixture
def base_options(corpus_path, tokenizer_directory):
    return {"corpus": corpus_path, "tokenizer": tokenizer_directory, "layers": 1, "width": 32, "max_length": 32}


@pytest.mark.parametrize(
    "overrides",
    [
        {"arch": "bert", "steps": 25},
        {"optimizer": "soap", "steps": 25},
        {"epochs": 2, "masking": "word", "tokenizer": None, "algorithm": "unigram"},
    ],
)
def test_resumed_pretraining_gives_identical_weights(base_options, overrides, tmp_path):
    options = base_options | overrides
    run_until_sigint(lambda: clozekit.pretrain(out=tmp_path / "resumed", **options), 11)
    assert get_checkpoint_steps(tmp_path / "resumed") == [11]
    with pytest.raises(ClozekitError, match="not finished"):
        clozekit.load(tmp_path / "resumed")
    same_tokenizer = {"tokenizer": list_run_checkpoints(tmp_path / "resumed")[0], "algorithm": None}
    expected = clozekit.pretrain(out=tmp_path / "expected", **options | same_tokenizer)
    resumed = clozekit.pretrain(out=tmp_path / "resumed", keep=1, eval_every=5, **options)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "expected")
    assert resumed["dev"] == expected["dev"]
    assert read_events(tmp_path / "resumed", "resumed") == [{"event": "resumed", "step": 11}]
    assert not (tmp_path / "resumed" / ".cache").exists()


@pytest.mark.parametrize(
    "interruption_point", [(21,), (2, finetuning, "iter_record_logits"), (3, finetuning, "iter_record_logits")]
)
def test_resumed_finetuning_restores_best_weights(interruption_point, pretrained_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("clozekit.tasks.base.Task.get_selection_key", lambda self, metrics: (-metrics["f1"], 0))
    rows = generate_qa_rows(150)
    options = {"model": pretrained_directory, "train": rows[:80], "dev": rows[80:], "steps": 30, "eval_every": 10}
    options |= {"dropout": 0.1, "lr": 2e-4, "warmup": 30}  # the selection key is negated, so early weights are selected
    expected = clozekit.finetune("qa", out=tmp_path / "expected", **options)
    assert expected["best_step"] < 30
    run_until_sigint(lambda: clozekit.finetune("qa", out=tmp_path / "resumed", **options), *interruption_point)
    assert clozekit.finetune("qa", out=tmp_path / "resumed", **options) == expected | {"out": str(tmp_path / "resumed")}
    for name in ("model.safetensors", "heads.safetensors", "clozekit.json"):
        assert (tmp_path / "resumed" / name).read_bytes() == (tmp_path / "expected" / name).read_bytes()
    assert read_events(tmp_path / "resumed", "dev") == read_events(tmp_path / "expected", "dev")


def test_resume_rejects_changed_data_or_options_and_keeps_checkpoint(base_options, tmp_path):
    options = base_options | {"out": tmp_path / "out", "steps": 20}
    run_until_sigint(lambda: clozekit.pretrain(**options), 5)
    (tmp_path / "more.txt").write_text(base_options["corpus"].read_text("utf-8") + "el pan\n", "utf-8")
    for overrides, cause in [({"lr": 0.1}, "different --lr"), ({"corpus": tmp_path / "more.txt"}, "different data")]:
        with pytest.raises(ClozekitError, match=f"unfinished run with {cause}"):
            clozekit.pretrain(**options | overrides)
    assert get_checkpoint_steps(tmp_path / "out") == [5]
    clozekit.pretrain(**options, lr=0.01, overwrite=True)
    assert not read_events(tmp_path / "out", "resumed")


@pytest.mark.parametrize("corruption", ["bit_flip", "truncated", "missing"])
def test_corrupt_checkpoint_falls_back_to_previous(corruption, base_options, tmp_path, caplog):
    options = base_options | {"steps": 20, "save_every": 3, "keep": 2}
    clozekit.pretrain(out=tmp_path / "expected", **options)
    run_until_sigint(lambda: clozekit.pretrain(out=tmp_path / "resumed", **options), 11)
    assert get_checkpoint_steps(tmp_path / "resumed") == [9, 11]
    path = list_run_checkpoints(tmp_path / "resumed")[-1] / "state.safetensors"
    content = path.read_bytes()
    path.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:] * (corruption == "bit_flip"))
    if corruption == "missing":
        path.unlink()
    clozekit.pretrain(out=tmp_path / "resumed", **options)
    assert "is corrupt. Falling back to the previous checkpoint" in caplog.text
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "expected")
    steps = [event["step"] for event in read_events(tmp_path / "resumed", "train")]
    assert steps == sorted(set(steps))


def test_non_finite_loss_keeps_last_valid_checkpoint(base_options, corpus_path, tmp_path):
    def inject_nan(optimizer, learning_rate):
        optimizer.parameters[1].data.fill_(torch.nan)

    with (
        hook_call(Optimizer, "step", 10, inject_nan),
        pytest.raises(ClozekitError, match=r"not finite.*step-000000008"),
    ):
        clozekit.pretrain(out=tmp_path / "out", steps=30, save_every=4, **base_options)
    checkpoint = list_run_checkpoints(tmp_path / "out")[-1]
    with pytest.raises(ClozekitError, match="contains an input of this run"):
        clozekit.pretrain(corpus_path, model=checkpoint, out=tmp_path / "out", overwrite=True)
    result = clozekit.pretrain(corpus_path, model=checkpoint, out=tmp_path / "continued", steps=2)
    assert result["dev"]["metrics"]["loss"] < 6


def test_timed_run_resumes_schedule_and_remaining_time(base_options, tmp_path, monkeypatch):
    def run_one_minute_step(*args):
        clock.seconds += 60
        return original_step(*args)

    clock, original_step = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds), Optimizer.step
    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(Optimizer, "step", run_one_minute_step)
    options = base_options | {"out": tmp_path, "minutes": 40, "lr": 0.01, "arch": "roberta"}
    run_until_sigint(lambda: clozekit.pretrain(**options), 25)
    assert get_checkpoint_steps(tmp_path) == [10, 20, 25]
    clock.seconds += 1e6
    assert clozekit.pretrain(**options)["steps"] == 40
    learning_rates = [event["rate"] for event in read_events(tmp_path, "train")]
    assert len(learning_rates) == 40
    assert max(learning_rates) == pytest.approx(0.01)
    assert learning_rates.index(max(learning_rates)) == 4
    assert 0 < max(learning_rates[0], learning_rates[-1]) < 0.0005


def test_interruption_after_last_step_resumes_from_final_checkpoint(
    pretrained_directory, train_csv, tmp_path, monkeypatch
):
    monkeypatch.setattr("clozekit.training.checkpoints._FINAL_CHECKPOINT_MIN_SECONDS", 0)
    options = {"model": pretrained_directory, "train": train_csv, "test_fraction": 0.2, "steps": 5, "eval_every": 5}
    clozekit.finetune("classify", out=tmp_path / "expected", **options)
    run_until_sigint(
        lambda: clozekit.finetune("classify", out=tmp_path / "resumed", **options), 2, finetuning, "iter_record_logits"
    )
    assert get_checkpoint_steps(tmp_path / "resumed") == [5]
    clozekit.finetune("classify", out=tmp_path / "resumed", **options)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "expected")


def test_resume_after_last_step_reports_plateau_flag(base_options, tmp_path, monkeypatch):
    monkeypatch.setattr("clozekit.reporting.plateau._MIN_STEPS", 2)
    run_until_sigint(lambda: clozekit.pretrain(out=tmp_path, steps=3, **base_options), 3)
    assert clozekit.pretrain(out=tmp_path, steps=3, **base_options)["flags"] == ["stuck_at_word_frequencies"]


def test_signal_discards_incomplete_step(base_options, tmp_path):
    options = base_options | {"steps": 6, "batch_size": 4, "micro_batch_size": 1}
    clozekit.pretrain(out=tmp_path / "expected", **options)
    run_until_sigint(
        lambda: clozekit.pretrain(out=tmp_path / "resumed", **options),
        3 * 4 + 2,
        StepExecutor,
        StepExecutor.accumulate_gradients.__name__,
    )
    assert get_checkpoint_steps(tmp_path / "resumed") == [3]
    assert clozekit.load(list_run_checkpoints(tmp_path / "resumed")[0]).predict("el [MASK]")["candidates"]
    clozekit.pretrain(out=tmp_path / "resumed", **options)
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "expected")


def test_interruption_commits_state_before_exporting_model(base_options, tmp_path):
    def record_steps(*_):
        committed_steps.extend(get_checkpoint_steps(tmp_path))

    committed_steps = []
    with hook_call(pretrain, "save_network", 1, record_steps):
        run_until_sigint(lambda: clozekit.pretrain(out=tmp_path, steps=6, **base_options), 2)
    assert committed_steps == [2]


def test_distributed_environment_variables_affect_only_training(
    run_cli, classifier_directory, base_options, tmp_path, monkeypatch
):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert "label" in run_cli("predict", classifier_directory, "--input", "el pan")[1]
    with pytest.raises(ClozekitError, match="unset WORLD_SIZE"):
        clozekit.pretrain(out=tmp_path, **base_options)


def test_tensorboard_and_curves_are_updated_during_training(base_options, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    import_tensorflow()  # EventAccumulator reads through TensorFlow if that is installed

    def inspect_outputs(*_):
        scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("dev/loss")
        logged_losses.extend([(scalar.step, pytest.approx(scalar.value)) for scalar in scalars])
        assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")

    logged_losses = []
    monkeypatch.setattr("clozekit.reporting.event_log._PLOT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("clozekit.reporting.event_log.draw_curves", draw_curves)  # conftest.py replaces it
    with hook_call(Optimizer, "step", 3, inspect_outputs):
        clozekit.pretrain(out=tmp_path, steps=3, eval_every=2, tensorboard=True, **base_options)
    assert logged_losses == [(2, read_events(tmp_path, "dev")[0]["loss"])]


def build_command(name, options, process_count=1):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={process_count}"]
    launcher = [*torchrun, "-m"] if process_count > 1 else []
    flags = [f"--{option.replace('_', '-')}={value}" for option, value in options.items()]
    return [sys.executable, "-m", *launcher, "clozekit", name, "--json", *flags]


def start_process(arguments):
    return subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_to_completion(arguments):
    stdout, stderr = start_process(arguments).communicate(timeout=TIMEOUT_SECONDS)
    assert stdout, stderr
    return json.loads(stdout), stderr


def signal_after_step(arguments, output_directory, step, signum):
    process = start_process(arguments)
    wait_until(lambda: max(get_checkpoint_steps(output_directory), default=0) >= step or process.poll() is not None)
    process.send_signal(signum)
    return process.communicate(timeout=TIMEOUT_SECONDS)[1], process.returncode


def test_run_resumes_after_sigkill_and_sigterm(base_options, tmp_path):
    options = base_options | {"arch": "bert", "steps": 150, "threads": torch.get_num_threads()}
    clozekit.pretrain(out=tmp_path / "expected", **options)
    output_directory = tmp_path / "resumed"
    arguments = build_command("pretrain", options | {"out": output_directory, "save_every": 1})
    assert signal_after_step(arguments, output_directory, 5, signal.SIGKILL)[1] == -signal.SIGKILL
    last_step = get_checkpoint_steps(output_directory)[-1]
    stderr, exit_code = signal_after_step(arguments, output_directory, last_step + 5, signal.SIGTERM)
    assert exit_code == -signal.SIGTERM, stderr
    assert f"saved at step {get_checkpoint_steps(output_directory)[-1]}." in stderr
    clozekit.pretrain(out=output_directory, **options)
    assert read_weights(output_directory) == read_weights(tmp_path / "expected")


REPRODUCIBLE = {"device": "cpu", "precision": "fp32", "dropout": 0, "adam_epsilon": 1e-4}


def test_resume_with_two_processes_matches_single_process(base_options, tmp_path):
    options = base_options | REPRODUCIBLE | {"arch": "bert", "steps": 120, "batch_size": 3, "dev_fraction": 0.1}
    expected = clozekit.pretrain(out=tmp_path / "single", **options)
    output_directory = tmp_path / "distributed"
    run_until_sigint(lambda: clozekit.pretrain(out=output_directory, **options), 4)
    arguments = build_command("pretrain", options | {"out": output_directory, "save_every": 2}, 2)
    stderr, _ = signal_after_step(arguments, output_directory, 10, signal.SIGTERM)
    assert stderr.count("Stopped, and saved") == 1, stderr
    result, stderr = run_to_completion(build_command("pretrain", options | {"out": output_directory}, 2))
    assert stderr.count("Pretraining bert") == stderr.count("2 processes") == 1
    assert result["dev"]["metrics"] == pytest.approx(expected["dev"]["metrics"], rel=1e-4)
    assert_same_weights(output_directory, tmp_path / "single")


@pytest.mark.slow
def test_distributed_soap_matches_single_process(base_options, tmp_path):
    options = base_options | REPRODUCIBLE | {"optimizer": "soap", "steps": 25, "batch_size": 4, "dev_fraction": 0.1}
    expected = clozekit.pretrain(out=tmp_path / "single", **options)
    result, _ = run_to_completion(build_command("pretrain", options | {"out": tmp_path / "distributed"}, 2))
    assert result["dev"]["metrics"] == pytest.approx(expected["dev"]["metrics"], rel=1e-3)


def test_distributed_finetuning_matches_single_process_and_evaluates_each_row_once(pretrained_directory, tmp_path):
    # The last batch of an epoch has one example, so the shard of rank 1 is empty.
    train, dev = (
        write_csv(tmp_path / f"{count}.csv", generate_classification_rows(count, seed=count)) for count in (21, 5)
    )
    options = REPRODUCIBLE | {"task": "classify", "model": pretrained_directory, "train": train, "dev": dev}
    options |= {"epochs": 2, "batch_size": 4}
    expected = clozekit.finetune(out=tmp_path / "single", **options)
    result, _ = run_to_completion(build_command("finetune", options | {"out": tmp_path / "distributed"}, 2))
    assert sum(class_metrics["support"] for class_metrics in result["dev"]["classes"].values()) == 5
    assert result["dev"]["metrics"] == pytest.approx(expected["dev"]["metrics"], rel=1e-4)
    assert_same_weights(tmp_path / "distributed", tmp_path / "single")
