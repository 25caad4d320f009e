import numpy as np
import pytest
import torch
from support.distillation import use_small_distillation
from support.parity import assert_loads_in_transformers
from support.samples import generate_classification_rows, generate_examples, save_random_model
from support.task_rows import TASK_VARIANTS

import clozekit
from clozekit.batching.batch import Batch
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.attention import FlashAttention, probe_flash_attention
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.serialization.weights import load_network
from clozekit.schemas.option_groups import DeviceOptions
from clozekit.schemas.records import Record
from clozekit.training.step_executor import CompiledStepExecutor, CudaGraphStepExecutor, StepExecutor

pytestmark = pytest.mark.gpu


def build_backend(model_directory, head_name, device, precision, dropout=0.0) -> TorchBackend:
    config = ModelConfig.from_directory(model_directory).with_dropout(dropout)
    network = load_network(model_directory, config, head_name).train()
    return TorchBackend(network, DeviceContext.from_options(DeviceOptions(device=device, precision=precision)))


def generate_batches(backend, head_name, batch_count, row_count=12):
    vocab_size, rng = backend.network.config.vocab_size, np.random.default_rng(0)
    output_size = 3 if head_name == "classes" else vocab_size
    return [
        Batch.concatenate(generate_examples(rng.integers(4, 70, row_count), head_name, output_size, vocab_size, seed))
        for seed in range(batch_count)
    ]


def compute_loss_and_gradient(executor: StepExecutor, batches):
    executor.clear_gradients()
    loss = sum(
        executor.accumulate_gradients(batch, torch.ones(1, device=executor.backend.device_context.device)).item()
        for batch in batches
    )
    return loss, torch.cat([parameter.grad.flatten().cpu() for parameter in executor.backend.network.parameters()])


def assert_matches_cpu(executor, model_directory, head_name, batches, tolerance):
    loss, gradient = compute_loss_and_gradient(executor, batches)
    cpu_executor = StepExecutor(build_backend(model_directory, head_name, "cpu", "fp32"))
    expected_loss, expected_gradient = compute_loss_and_gradient(cpu_executor, batches)
    assert loss == pytest.approx(expected_loss, rel=tolerance / 4)
    assert (gradient - expected_gradient).norm() / expected_gradient.norm() < tolerance


@pytest.mark.parametrize("head_name", ["words", "classes"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.06), ("fp16", 0.02)])
def test_eager_and_cuda_graph_gradients_match_cpu(
    model_type, head_name, precision, tolerance, tokenizer_directory, tmp_path
):
    model_directory = save_random_model(model_type, head_name, tokenizer_directory, tmp_path, classifier_pooling="mean")
    backend = build_backend(model_directory, head_name, "cuda", precision)
    assert backend.input_builder.attention_type == "flash"
    batches = generate_batches(backend, head_name, 3)
    mixed_size_batches = [batches[1], *generate_batches(backend, head_name, 1, row_count=40), batches[0]]
    assert_matches_cpu(StepExecutor(backend), model_directory, head_name, batches, tolerance)
    graph_executor = CudaGraphStepExecutor(backend, batches, use_compile=False)
    assert_matches_cpu(graph_executor, model_directory, head_name, batches, tolerance)
    assert_matches_cpu(graph_executor, model_directory, head_name, mixed_size_batches, tolerance)


@pytest.mark.parametrize(("model_type", "head_name"), [("roberta", "words"), ("modernbert", "classes")])
def test_compiled_gradients_match_cpu(model_type, head_name, tokenizer_directory, tmp_path):
    model_directory = save_random_model(model_type, head_name, tokenizer_directory, tmp_path)
    backend = build_backend(model_directory, head_name, "cuda", "bf16")
    batches = generate_batches(backend, head_name, 3)
    for executor_type in (CompiledStepExecutor, CudaGraphStepExecutor):
        assert_matches_cpu(executor_type(backend, batches, use_compile=True), model_directory, head_name, batches, 0.06)


@pytest.mark.parametrize("feature", ["variable-length attention", "a CUDA graph"])
def test_training_continues_without_a_failing_feature(
    feature, pretrained_directory, train_csv, tmp_path, monkeypatch, caplog, request
):
    def attend_or_fail(self, query, *arguments):
        if feature == "variable-length attention":
            raise RuntimeError("no kernel image is available")
        query.sum().item()  # synchronizing invalidates a capture
        return original_attend(self, query, *arguments)

    original_attend = FlashAttention.__call__
    probe_flash_attention.cache_clear()
    request.addfinalizer(probe_flash_attention.cache_clear)
    monkeypatch.setattr(FlashAttention, "__call__", attend_or_fail)
    options = {"train": train_csv, "epochs": 8, "dropout": 0.1, "device": "cuda"}
    clozekit.finetune("classify", model=pretrained_directory, out=tmp_path, **options)
    assert f"without {feature}, which failed" in caplog.text
    assert clozekit.evaluate(tmp_path, generate_classification_rows(60, seed=1))["metrics"]["accuracy"] > 0.95


@pytest.mark.parametrize("compiles", [False, True])
def test_cuda_graph_dropout_is_seeded(compiles, tokenizer_directory, tmp_path):
    model_directory = save_random_model("bert", "words", tokenizer_directory, tmp_path)
    backend = build_backend(model_directory, "words", "cuda", "bf16", dropout=0.2)
    batches = generate_batches(backend, "words", 1)
    executor = CudaGraphStepExecutor(backend, batches, compiles)
    losses = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        losses.append(compute_loss_and_gradient(executor, batches)[0])
    assert losses[0] == losses[2] != losses[1]


def test_forward_and_backward_do_not_synchronize(transformers_model):
    backend = build_backend(transformers_model, "words", "cuda", "bf16")
    batches, loss_weights = generate_batches(backend, "words", 2), torch.ones(1, device="cuda")
    executors = [StepExecutor(backend), CudaGraphStepExecutor(backend, batches, use_compile=False)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [executor.accumulate_gradients(batches[0], loss_weights) for executor in executors]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.01)


@pytest.mark.parametrize("scenario", ["bf16", "fp16", "fp32", "pre-ampere"])
def test_pretrain_finetune_and_evaluate_on_gpu(scenario, corpus_path, train_csv, tmp_path, monkeypatch):
    if scenario == "pre-ampere":
        monkeypatch.setattr("clozekit.modeling.device._AMPERE", (99, 0))
        assert DeviceContext.from_options(DeviceOptions()).precision == "fp16"
    options = {"device": "cuda", "precision": None if scenario == "pre-ampere" else scenario}
    pretrained_directory, finetuned_directory = tmp_path / "pretrained", tmp_path / "finetuned"
    result = clozekit.pretrain(
        corpus_path, out=pretrained_directory, layers=2, width=64, max_length=48, steps=150, **options
    )
    assert result["dev"]["metrics"]["loss"] < 3.6
    clozekit.finetune(
        "classify", model=pretrained_directory, train=train_csv, out=finetuned_directory, epochs=8, **options
    )
    result = clozekit.evaluate(finetuned_directory, generate_classification_rows(60, seed=1), **options)
    assert result["metrics"]["accuracy"] > 0.95
    assert_loads_in_transformers(finetuned_directory, "classes", [Record("el pan de hoy")])


@pytest.mark.parametrize("variant", ["nested", "multiple-choice", "retrieve"])
def test_finetune_and_distill_on_gpu(variant, pretrained_directory, tmp_path, monkeypatch):
    use_small_distillation(monkeypatch)
    monkeypatch.setattr("clozekit.tasks.retrieve._mine_neighbors", lambda _: ())  # GPU images lack bm25s
    (task, generate_rows, _), teacher = TASK_VARIANTS[variant], tmp_path / "teacher"
    options = {"train": generate_rows(160, 0), "dev": generate_rows(40, 1), "steps": 50, "device": "cuda"}
    clozekit.finetune(task, model=pretrained_directory, out=teacher, **options)
    comparison = clozekit.distill(teacher, out=tmp_path / "student", speedup=2, **options)["comparison"]
    expected = clozekit.evaluate(teacher, options["dev"], device="cpu")["metrics"][comparison["metric"]]
    assert comparison["teacher"]["score"] == pytest.approx(expected, abs=0.05)
    assert min(comparison[name]["score"] for name in ("teacher", "student")) > 0.7
