"""`--report-to` and `on_event`, with MLflow's SQLite store and wandb's offline mode."""

import io
import json
import os
import pickle
import random
import shutil
import signal
import sys
from contextlib import ExitStack
from functools import partial

import pytest
from support.samples import generate_classification_rows
from support.trackers import configure_trackers, read_mlflow_runs, read_tensorboard_run, read_wandb_runs
from support.waiting import TIMEOUT_SECONDS

import clozekit
from clozekit import ClozekitError
from clozekit.reporting.curves import extract_series
from clozekit.reporting.tracking import dispatcher
from clozekit.reporting.tracking.worker import TRACKER_TYPES, TrackerWorker

TRACKERS = ["mlflow", "tensorboard", "wandb"]
ROWS = {"train": generate_classification_rows(32), "dev": generate_classification_rows(9, seed=1)}


class InProcessTracker:
    """Replaces a tracker's subprocess, so that MLflow and wandb are imported only once."""

    def __init__(self, name, output_directory):
        create_tracker = partial(TRACKER_TYPES[name], TRACKER_TYPES[name].build_config(dict(os.environ)))
        self._worker, self._content = TrackerWorker(create_tracker, 0, sys.stderr), b""

    def send_message(self, message):
        self._content += pickle.dumps(message)

    def wait_for_exit(self):
        self._worker.process_messages(io.BytesIO(self._content))

    def terminate_process(self):
        if mlflow := sys.modules.get("mlflow"):
            while run := mlflow.active_run():
                mlflow.end_run(mlflow.get_run(run.info.run_id).info.status)


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("trackers")


@pytest.fixture(autouse=True)
def isolate_trackers(monkeypatch, store_directory, tmp_path):
    configure_trackers(monkeypatch, store_directory)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setattr(dispatcher, "_STALL_TIMEOUT_SECONDS", TIMEOUT_SECONDS)
    monkeypatch.setattr("clozekit.reporting.plots._render_svg", lambda *_: "")
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()
    shutil.rmtree(store_directory / "wandb", ignore_errors=True)


@pytest.fixture
def in_process_trackers(monkeypatch):
    monkeypatch.setattr(dispatcher, "_TrackerProcess", InProcessTracker)


@pytest.fixture
def read_runs(store_directory, tmp_path):
    """Return a function that reads the runs of MLflow and those of wandb."""
    return lambda: (read_mlflow_runs(store_directory, tmp_path.name), read_wandb_runs(store_directory))


@pytest.fixture
def finetune(pretrained_directory):
    return partial(clozekit.finetune, "classify", model=pretrained_directory, steps=4, eval_every=2, **ROWS)


def read_entries(directory):
    return list(map(json.loads, (directory / "events.jsonl").read_text().splitlines()))


def assert_curves_match_log(run, directory, prefix=""):
    expected = extract_series(read_entries(directory))
    assert len(expected) >= 4
    for tag, points in expected.items():
        assert run.curves[prefix + tag] == [(step, pytest.approx(value)) for step, value in points]


def test_trackers_receive_options_curves_and_final_metrics(finetune, read_runs, in_process_trackers, tmp_path):
    test_rows, output_directory = generate_classification_rows(9, seed=2), tmp_path / "topics"
    result = finetune(out=output_directory, test=test_rows, batch_size=8, report_to=TRACKERS)
    (mlflow_run,), (wandb_run,) = (runs.values() for runs in read_runs())
    assert mlflow_run.status == wandb_run.status == "finished"
    expected_metrics = {
        f"final/{split}/{name}": value for split in ("dev", "test") for name, value in result[split]["metrics"].items()
    }
    default_lr = json.loads((output_directory / "clozekit.json").read_bytes())["settings"]["lr"]
    for run in (mlflow_run, wandb_run, read_tensorboard_run(output_directory)):
        assert run.name == "topics"
        assert_curves_match_log(run, output_directory)
        assert run.final_metrics == pytest.approx(expected_metrics)
        assert (float(run.parameters["batch_size"]), float(run.parameters["lr"])) == (8, default_lr)
        assert [run.parameters[name] for name in ("task", "metric", "label")] == ["classify", "accuracy", "label"]
        assert [float(run.parameters[name]) for name in ("max_length", "stride", "layers")] == [48, 16, 2]
        assert run.parameters.keys() >= {"device", "precision"}
        assert not run.parameters.keys() & {"train", "dev", "test", "labels", "max_answer_length"}
        assert str(tmp_path.parent) not in str(run.parameters)


@pytest.mark.parametrize("is_first_attempt_reported", [True, False])
def test_resumed_run_has_each_point_once(
    corpus_path, tokenizer_directory, read_runs, in_process_trackers, tmp_path, is_first_attempt_reported
):
    def stop_after_checkpoint(event):
        if (event["event"], event["step"]) == ("dev", 5):
            raise KeyboardInterrupt

    options = {"tokenizer": tokenizer_directory, "layers": 1, "width": 32, "max_length": 32, "out": tmp_path}
    pretrain = partial(clozekit.pretrain, corpus_path, steps=7, eval_every=1, save_every=3, **options)
    with pytest.raises(KeyboardInterrupt):
        pretrain(report_to=TRACKERS if is_first_attempt_reported else None, on_event=stop_after_checkpoint)
    if is_first_attempt_reported:
        assert [run.status for runs in read_runs() for run in runs.values()] == ["killed", "killed"]
    events = []
    pretrain(report_to=TRACKERS, on_event=events.append)
    assert events == read_entries(tmp_path)[-len(events) :]
    assert events[0] == {"event": "resumed", "step": 3}
    (mlflow_run,), (wandb_run,) = (runs.values() for runs in read_runs())
    assert mlflow_run.status == wandb_run.status == "finished"
    expected, vocab_size = extract_series(read_entries(tmp_path)), clozekit.load_tokenizer(tmp_path).vocab_size
    for run in (mlflow_run, wandb_run, read_tensorboard_run(tmp_path)):
        assert [float(run.parameters[name]) for name in ("vocab_size", "final_mask_rate")] == [vocab_size, 0.15]
        for tag in ("train/words loss", "dev/loss"):
            assert run.curves[tag] == [(step, pytest.approx(value)) for step, value in expected[tag]]
            assert len(run.curves[tag]) == 7


def test_sweep_groups_one_run_per_trial(pretrained_directory, read_runs, in_process_trackers, tmp_path):
    output_directory, options = tmp_path / "search", {"steps": 3, "seeds": 1, "baselines": False, "report_to": TRACKERS}
    result = clozekit.sweep(
        "classify", model=pretrained_directory, out=output_directory, vary={"lr": [1e-3, 1e30]}, **options, **ROWS
    )
    ((model_name, scores),) = result["models"].items()
    mlflow_runs, wandb_runs = read_runs()
    for runs in (mlflow_runs, wandb_runs):
        (parent_id,) = (run_id for run_id, run in runs.items() if run.name == "search")
        parent = runs.pop(parent_id)
        assert parent.final_metrics == {f"final/dev/{model_name}/{result['metric']}": scores["mean"]}
        assert {run.group for run in runs.values()} == {parent.group or parent_id}
        trials = {float(run.parameters["lr"]): run for run in runs.values()}
        assert {lr: run.status for lr, run in trials.items()} == {1e-3: "finished", 1e30: "failed"}
        for run in (trials[1e-3], read_tensorboard_run(output_directory / "curves" / trials[1e-3].name)):
            assert_curves_match_log(run, output_directory / "best")
            assert run.final_metrics[f"final/dev/{result['metric']}"] == pytest.approx(scores["mean"])


def test_active_runs_receive_the_values_and_stay_open(finetune, read_runs, store_directory, tmp_path, monkeypatch):
    import mlflow
    import wandb

    with mlflow.start_run(), wandb.init() as wandb_run:
        mlflow.log_param("seed", "the user's value")
        for name in ("first", "second"):
            finetune(out=tmp_path / name, seed=len(name), report_to=["mlflow", "wandb"])
        assert mlflow.get_run(mlflow.active_run().info.run_id).info.status == "RUNNING"
        wandb_run.summary["final/own"] = 1
    runs = [run for runs in read_runs() for run in runs.values()]
    assert [str(run.parameters["second/seed"]) for run in runs] == ["6", "6"]
    assert runs[1].final_metrics["final/own"] == 1
    for run in runs:
        assert_curves_match_log(run, tmp_path / "first")
        assert_curves_match_log(run, tmp_path / "second", prefix="second/")
        assert "final/dev/accuracy" in run.final_metrics


BROKEN_MLFLOW = {
    "no response within 0.2 seconds": "import threading; threading.Event().wait()",
    "OSError: refused": "import random; random.seed(1); print('noise'); raise OSError('refused')",
    "exited with status 3": "import os; os._exit(3)",
}


@pytest.mark.parametrize("cause", [*BROKEN_MLFLOW, "API key"])
def test_broken_tracker_changes_nothing(cause, finetune, tmp_path, monkeypatch, capfd, caplog):
    if cause in BROKEN_MLFLOW:
        (tmp_path / "mlflow.py").write_text(BROKEN_MLFLOW[cause])
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(dispatcher, "_STALL_TIMEOUT_SECONDS", 0.2 if "response" in cause else TIMEOUT_SECONDS)
    else:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")

    def run_and_observe(name, **options):
        caplog.clear()
        result = finetune(out=tmp_path / name, quiet=True, **options) | {"out": ""}
        files = {path.name for path in (tmp_path / name).iterdir()}
        manifest = json.loads((tmp_path / name / "clozekit.json").read_bytes())
        state = random.getstate(), signal.getsignal(signal.SIGINT), dict(os.environ), capfd.readouterr()
        return result, files, manifest["run"], (tmp_path / name / "model.safetensors").read_bytes(), state

    capfd.readouterr()
    expected, expected_messages = run_and_observe("plain"), caplog.messages
    assert run_and_observe("tracked", report_to="mlflow" if cause in BROKEN_MLFLOW else "wandb") == expected
    (warning,) = (message for message in caplog.messages if message not in expected_messages)
    assert cause in warning


def test_broken_tensorboard_logs_one_warning(finetune, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    assert finetune(out=tmp_path, report_to="tensorboard")["steps"] == 4
    assert sum("--report-to tensorboard failed: ModuleNotFoundError" in message for message in caplog.messages) == 1


def test_tracker_process_has_no_telemetry_and_runs_outside_the_output(finetune, tmp_path, monkeypatch):
    source = "import os; open('probe', 'w').write('{MLFLOW_DISABLE_TELEMETRY} {WANDB_DIR}'.format_map(os.environ))"
    (tmp_path / "mlflow.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "out/logs"))
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    finetune(out=".", report_to="mlflow")
    assert (tmp_path / "probe").read_text() == f"true {tmp_path}"


@pytest.mark.parametrize(
    ("name", "variable", "default"),
    [("mlflow", "MLFLOW_DISABLE_TELEMETRY", "true"), ("wandb", "WANDB_ERROR_REPORTING", "false")],
)
def test_telemetry_is_disabled_unless_configured(name, variable, default):
    for environment, expected in (({}, default), ({variable: "0"}, "0")):
        TRACKER_TYPES[name].build_config(environment)
        assert environment[variable] == expected


def test_wandb_run_collects_no_code_and_no_local_paths(finetune, in_process_trackers, tmp_path, monkeypatch):
    import wandb

    def record_settings(**arguments):
        run = init_run(**arguments)
        settings.append((run.settings.save_code, run.settings.x_disable_meta))
        return run

    settings, init_run = [], wandb.init
    monkeypatch.setenv("WANDB_SAVE_CODE", "true")
    monkeypatch.setattr(wandb, "init", record_settings)
    finetune(out=tmp_path, report_to="wandb")
    assert settings == [(False, True)]


def test_tensorboard_file_grows_under_an_open_reader(finetune, tmp_path, monkeypatch):
    def read_appended_bytes(event):
        if event["event"] == "dev" and not files:
            files.append(stack.enter_context((tmp_path / "curves.tfevents").open("rb")))
        chunks.extend(file.read() for file in files)

    files, chunks = [], []
    monkeypatch.setattr("clozekit.reporting.event_log._PLOT_INTERVAL_SECONDS", 0)
    with ExitStack() as stack:
        finetune(out=tmp_path, tensorboard=True, on_event=read_appended_bytes)
    assert sum(map(bool, chunks)) > 1
    assert (tmp_path / "curves.tfevents").read_bytes().startswith(b"".join(chunks))


def test_on_event_error_logs_one_warning(finetune, tmp_path, caplog):
    def raise_error(event):
        events.append(event.copy())
        event.get("losses", {}).clear()
        raise OSError(2, "missing")

    events = []
    assert finetune(out=tmp_path, on_event=raise_error)["steps"] == 4
    entries = read_entries(tmp_path)
    assert [event["step"] for event in events] == [entry["step"] for entry in entries]
    assert sum("on_event raised FileNotFoundError" in message for message in caplog.messages) == 1


def test_recipe_passes_trackers_and_events_to_its_steps(pretrained_directory, train_csv, tmp_path):
    step = {"verb": "finetune", "task": "classify", "model": str(pretrained_directory), "train": str(train_csv)}
    recipe = {"defaults": {"finetune": {"steps": 1}}, "steps": {"a": step, "b": step | {"report-to": []}}}
    (tmp_path / "recipe.json").write_text(json.dumps(recipe))
    events = []
    clozekit.run(tmp_path / "recipe.json", out=tmp_path, report_to="tensorboard", on_event=events.append)
    assert events == [entry | {"recipe_step": name} for name in "ab" for entry in read_entries(tmp_path / name)]
    assert [(tmp_path / name / "curves.tfevents").exists() for name in "ab"] == [True, False]


def test_invalid_tracking_arguments_fail_before_any_work(run_cli, tmp_path, monkeypatch):
    arguments = ["finetune", "classify", "--model", "absent", "--train", "absent.csv", "--out", tmp_path / "out"]
    status, _, error = run_cli(*arguments, "--report-to", "tensorboard", "--report-to", "wand")
    assert status == 2
    assert "--report-to cannot be 'wand': input should be 'tensorboard', 'mlflow' or 'wandb'" in error
    (tmp_path / "recipe.toml").write_text(f"steps.a = {{verb='pretrain', corpus='{__file__}', report-to='mlflow'}}")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "mlflow", None)
        for command in ([*arguments, "--report-to", "wandb,mlflow"], ["run", tmp_path / "recipe.toml", "--dry-run"]):
            assert "Run: pip install mlflow-skinny" in run_cli(*command)[2]
    with pytest.raises(ClozekitError, match="on_event cannot be 'print'"):
        clozekit.finetune("classify", on_event="print")
    assert run_cli(*arguments, "--on-event", "print")[0] == 2
