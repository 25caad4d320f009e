import gc
import io
import os
import signal
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from huggingface_hub.constants import HF_HOME
from hypothesis import HealthCheck, settings
from support.browser import launch_browser, open_page
from support.samples import (
    MODEL_TYPES,
    generate_classification_rows,
    generate_corpus_text,
    save_random_model,
    write_csv,
)
from support.task_rows import TASK_VARIANTS

import clozekit
from clozekit.cli.app import main
from clozekit.reporting.curves import draw_curves, extract_series

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    max_examples=60,
    database=None,
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with SIGINT ignored
gc.set_threshold(100_000)  # with the default, collections take a fifth of the time of the tests that read datasets


def pytest_collection_finish():
    """Exclude the imported libraries, about a million objects, from later garbage collections."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolate_private_cache(tmp_path_factory):
    """Redirect clozekit's cache, and keep the Hugging Face cache, whose default location has the same parent."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def skip_repeated_curves():
    """Leave curves.png empty, and draw each set of series once, in memory. Drawing is slower than most runs here."""
    drawn_tags = set()

    def draw_curves_once(entries, path):
        if (tags := tuple(extract_series(entries))) not in drawn_tags:
            draw_curves(entries, io.BytesIO())
            drawn_tags.add(tags)
        path.touch()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clozekit.reporting.event_log.draw_curves", draw_curves_once)
        yield


@pytest.fixture(scope="session", autouse=True)
def reuse_onnx_registry():
    """Build the exporter's table of operators once. torch rebuilds it in every export, for a quarter of the time."""
    with pytest.MonkeyPatch.context() as patch:
        with suppress(ModuleNotFoundError):  # a GPU image has no ONNX packages
            from torch.onnx._internal.exporter._registration import ONNXRegistry

            patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(scope="session")
def data_directory():
    if not os.environ.get("CLOZEKIT_DATA"):
        pytest.skip("set CLOZEKIT_DATA to the directory of public datasets")
    return Path(os.environ["CLOZEKIT_DATA"])


@pytest.fixture(scope="session")
def corpus_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text(generate_corpus_text(), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def train_csv(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("train_csv") / "train.csv", generate_classification_rows(120))


@pytest.fixture(scope="session")
def tokenizer_directory(corpus_path, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("tokenizer")
    clozekit.tokenizer(corpus_path, out=output_directory, vocab_size=400)
    return output_directory


@pytest.fixture(scope="session")
def pretrained_directory(corpus_path, tokenizer_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("pretrained")
    clozekit.pretrain(
        corpus_path, out=output_directory, tokenizer=tokenizer_directory, layers=2, width=64, max_length=48, steps=60
    )
    return output_directory


@pytest.fixture(scope="session")
def classifier_directory(pretrained_directory, train_csv, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("classifier")
    clozekit.finetune("classify", model=pretrained_directory, train=train_csv, out=output_directory, epochs=6)
    return output_directory


@pytest.fixture(scope="session")
def get_finetuned_directory(pretrained_directory, tmp_path_factory):
    """Return a cached function that fine-tunes a model for a key of `TASK_VARIANTS` and returns its directory."""

    @cache
    def finetune_variant(variant_name):
        task, generate_rows, options = TASK_VARIANTS[variant_name]
        output_directory = tmp_path_factory.mktemp(variant_name)
        train_rows, dev_rows = generate_rows(160, 0), generate_rows(20, 1)
        clozekit.finetune(
            task, model=pretrained_directory, train=train_rows, dev=dev_rows, out=output_directory, epochs=5, **options
        )
        return output_directory

    return finetune_variant


@pytest.fixture(scope="session")
def exported_directory(classifier_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("exported")
    clozekit.export(classifier_directory, out=output_directory, int8=True)
    return output_directory


@pytest.fixture(params=MODEL_TYPES)
def model_type(request):
    return request.param


@pytest.fixture
def transformers_model(model_type, tokenizer_directory, tmp_path):
    """Return the directory of a randomly initialized masked language model of each type, saved by transformers."""
    return save_random_model(model_type, "words", tokenizer_directory, tmp_path / "transformers_model")


@pytest.fixture
def run_cli(capsys):
    """Return a function that runs the CLI in-process and returns its exit status, stdout and stderr."""

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="module")
def open_browser_page():
    """Return `open_page` for a shared browser. In session scope, Playwright's event loop would break `asyncio.run`."""
    with launch_browser() as browser:
        yield partial(open_page, browser)


@pytest.fixture(scope="session")
def jumanpp_on_path(tmp_path_factory):
    """Append a fake jumanpp to PATH. An installed jumanpp takes precedence."""
    executable = tmp_path_factory.mktemp("bin") / "jumanpp"
    executable.write_text(
        f"#!{sys.executable}\n" + (Path(__file__).parent / "support/fake_jumanpp.py").read_text("utf-8"), "utf-8"
    )
    executable.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{executable.parent}")
        yield


@pytest.fixture
def bert_directory(tokenizer_directory, tmp_path):
    return save_random_model("bert", "classes", tokenizer_directory, tmp_path)
