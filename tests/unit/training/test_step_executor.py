"""Injects failures of the GPU's fast paths. tests/integration/test_gpu.py does so on a GPU."""

from unittest.mock import MagicMock

import pytest
import torch
from support.training import EXAMPLES, load_backend, train_network

from clozekit.modeling.attention import FlashAttention, probe_flash_attention
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.inputs import InputBuilder
from clozekit.training import step_executor


class PaddedBuilderNamedFlash(InputBuilder):
    def __call__(self, batch, shape=None):
        return InputBuilder(self.config, self.device, "padded")(batch, shape)


def build_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


@pytest.mark.parametrize("error", [RuntimeError("no kernel image"), ImportError("no varlen"), TypeError("window_size")])
def test_failing_flash_kernel_is_replaced_with_one_warning(error, bert_directory, monkeypatch, caplog):
    expected_loss, _ = train_network(load_backend(bert_directory, "classes"), EXAMPLES)
    probe_flash_attention.cache_clear()
    monkeypatch.setattr(DeviceContext, "supports_flash_attention", lambda *_: True)
    monkeypatch.setattr(FlashAttention, "__call__", build_failing_function(error))
    losses = [train_network(load_backend(bert_directory, "classes"), EXAMPLES)[0] for _ in range(2)]
    assert losses == [expected_loss] * 2
    assert caplog.messages == [f"Continuing without variable-length attention, which failed: {error}"]


@pytest.mark.parametrize(
    ("is_long_run", "has_compiler", "expected_failures"),
    [
        (False, True, ["a CUDA graph"]),
        (True, True, ["a CUDA graph"]),
        (True, False, ["compilation", "a CUDA graph"]),
    ],
)
def test_run_continues_without_the_fast_paths_that_fail(
    is_long_run, has_compiler, expected_failures, bert_directory, monkeypatch, caplog
):
    def compile_method(method, dynamic):
        def call_method(*arguments):
            compiled_calls.append(method)
            return method(*arguments)

        return call_method if has_compiler else build_failing_function(RuntimeError("no C compiler"))

    compiled_calls, backend = [], load_backend(bert_directory, "classes")
    _, expected = train_network(load_backend(bert_directory, "classes"), EXAMPLES)
    backend.input_builder = PaddedBuilderNamedFlash(backend.network.config, torch.device("cpu"), "flash")
    monkeypatch.setattr(step_executor, "_SAMPLE_STEP_COUNT", 1)
    monkeypatch.setattr(step_executor, "_FLOPS_TO_COMPILE", 0 if is_long_run else torch.inf)
    monkeypatch.setattr(torch, "compile", compile_method)
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    for name in ("Stream", "current_stream", "stream", "CUDAGraph", "graph_pool_handle", "default_generators"):
        monkeypatch.setattr(torch.cuda, name, MagicMock(**{"return_value.__exit__.return_value": False}))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", MagicMock(), raising=False)
    monkeypatch.setattr(torch.cuda, "graph", build_failing_function(RuntimeError("capture is unsupported")))
    torch.testing.assert_close(train_network(backend, EXAMPLES)[1], expected, rtol=1e-3, atol=1e-4)
    warnings = [message for message in caplog.messages if "failed" in message]
    assert [warning.partition(",")[0] for warning in warnings] == [
        f"Training continues without {name}" for name in expected_failures
    ]
    assert (len(compiled_calls) > 3 * (len(backend.network.encoder.layers) + 1)) == (is_long_run and has_compiler)
