"""Layers that export as int8 ONNX operators. They are only traced, and cannot run in torch."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clozekit.modeling.encoder import EncoderLayer
from clozekit.modeling.heads import CharacterHead
from clozekit.modeling.layers import Embedding, Linear, get_activation

_INT8_MAX, _UINT8_MAX, _SYMMETRIC_ZERO_POINT = 127, 255, 128
_GELU_MIN, _GELU_ZERO_POINT = -0.171, 32
_OUTLIER_RATIO = 4  # relative to the median channel; below it, smoothing does not justify its extra multiplication
_RANGE_MARGIN = 1.1  # widens a calibrated range, for texts with larger activations
_MIN_SCALE = 1e-12


class InputStatistics(NamedTuple):
    """The range of each input channel of a linear layer during calibration."""

    minima: Tensor
    maxima: Tensor
    row_count: int

    def compute_smoothing_factors(self) -> Tensor | None:
        """Return per-channel factors that move half of each outlier's magnitude into the weights, as in SmoothQuant.

        A few hidden channels can be 20 times larger than the others, as in XLM-R, and would determine every scale.
        """
        magnitudes = torch.maximum(self.maxima, -self.minima)
        if not 0 < _OUTLIER_RATIO * magnitudes.median() < magnitudes.max():
            return None
        return (magnitudes / magnitudes.median()).clamp(min=1).sqrt()


def _quantize_rows(matrix: Tensor, magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Return `matrix` as int8 values, and the scale of each row, which maps its largest of `magnitudes` to 127."""
    scales = magnitudes.amax(1).clamp(min=_MIN_SCALE) / _INT8_MAX
    return (matrix / scales[:, None]).round().to(torch.int8), scales


def _quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Without VNNI, x86 adds the uint8 x int8 products of two adjacent input channels in 16 bits.

    That cannot overflow if the sum of their weights is at most 128 in magnitude: 127, plus 1 from rounding.
    """
    pairs = nn.functional.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2))
    return _quantize_rows(weight, torch.maximum(pairs.abs().amax(2), pairs.sum(2).abs()))


class Int8Linear(nn.Module):
    """Quantizes its input with one scale per token, so that an output does not depend on the other tokens.

    Each input channel is divided by its smoothing factor, and its weight column is multiplied by it.
    """

    def __init__(self, linear: Linear | nn.Linear, smoothing: Tensor | None = None, follows_gelu: bool = False) -> None:
        super().__init__()
        self.input_scales = None if smoothing is None else nn.Buffer(1 / smoothing)
        weight, scales = _quantize_weight(linear.weight.detach() * (1 if smoothing is None else smoothing))
        self.weight, self.scales, self.bias = nn.Buffer(weight.T.contiguous()), nn.Buffer(scales), linear.bias
        self._follows_gelu = follows_gelu
        self._zero_point = _GELU_ZERO_POINT if follows_gelu else _SYMMETRIC_ZERO_POINT

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2) if self.input_scales is None else x.flatten(0, -2) * self.input_scales
        output = self._apply_linear(rows)
        return output if x.ndim == 2 else output.view(*x.shape[:-1], -1)

    def _apply_linear(self, rows: Tensor) -> Tensor:
        maxima = (rows if self._follows_gelu else rows.abs()).amax(1, keepdim=True)
        min_scale = -_GELU_MIN / _GELU_ZERO_POINT if self._follows_gelu else _MIN_SCALE
        token_scales = (maxima / (_UINT8_MAX - self._zero_point)).clamp(min=min_scale)
        # `QuantizeLinear` accepts a scale per row, but OpenVINO then returns an empty tensor.
        output = self._multiply_quantized(rows * token_scales.reciprocal(), 1.0, None) * token_scales
        return output if self.bias is None else output + self.bias

    def _multiply_quantized(self, rows: Tensor, input_scale: float, bias: Tensor | None) -> Tensor:
        scale, zero_point = torch.tensor(input_scale), torch.tensor(self._zero_point, dtype=torch.uint8)
        quantized = torch.onnx.ops.symbolic(
            "QuantizeLinear", (rows, scale, zero_point), dtype=torch.uint8, shape=rows.shape
        )
        return torch.onnx.ops.symbolic(
            "com.microsoft::MatMulIntegerToFloat",
            (quantized, self.weight, scale, self.scales, zero_point, *(() if bias is None else (None, bias))),
            dtype=torch.float32,
            shape=(rows.shape[0], self.scales.shape[0]),
            version=1,
        )


class StaticInt8Linear(Int8Linear):
    """Quantizes its input with one calibrated scale, so that the matrix product itself applies the scale and bias."""

    def __init__(self, linear: Linear | nn.Linear, statistics: InputStatistics) -> None:
        smoothing = statistics.compute_smoothing_factors()
        super().__init__(linear, smoothing)
        bounds = torch.stack([statistics.minima, statistics.maxima]) / (1 if smoothing is None else smoothing)
        minimum, maximum = min(_RANGE_MARGIN * bounds.min().item(), 0), max(_RANGE_MARGIN * bounds.max().item(), 0)
        self._input_scale = max((maximum - minimum) / _UINT8_MAX, _MIN_SCALE)
        self._zero_point = round(-minimum / self._input_scale)

    def _apply_linear(self, rows: Tensor) -> Tensor:
        return self._multiply_quantized(rows, self._input_scale, self.bias)


class Int8Embedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight, self.scales = map(nn.Buffer, _quantize_rows(weight.detach(), weight.detach().abs()))

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight).float() * nn.functional.embedding(ids, self.scales[:, None])


def collect_input_statistics(
    encoder: nn.Module, hidden_size: int, run_calibration: Callable[[], object]
) -> dict[nn.Module, InputStatistics]:
    """Record the inputs of size `hidden_size`, whose outlier channels are the same for any text.

    Outliers in the feed-forward activations depend on the text, so those are neither smoothed nor calibrated.
    """
    records: list[tuple[nn.Module, InputStatistics]] = []  # the hooks may run in several threads

    def record_range(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments[0].shape[-1] == hidden_size:
            rows = arguments[0].flatten(0, -2)
            records.append((module, InputStatistics(rows.amin(0), rows.amax(0), len(rows))))

    with ExitStack() as hooks:
        for module in encoder.modules():
            if type(module) in (Linear, nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(record_range))
        run_calibration()
    statistics: dict[nn.Module, InputStatistics] = {}
    for module, (minima, maxima, row_count) in records:
        total = statistics.get(module, InputStatistics(minima, maxima, 0))
        statistics[module] = InputStatistics(
            total.minima.minimum(minima), total.maxima.maximum(maxima), total.row_count + row_count
        )
    return statistics


def quantize_encoder(
    encoder: nn.Module, word_embeddings: nn.Module | None, statistics: Mapping[nn.Module, InputStatistics]
) -> None:
    """Replace the encoder's linear layers and `word_embeddings` in place. The pooler is small, and stays in fp32.

    Subclasses also stay in fp32, because they may compute something else, such as a scaled embedding.
    """
    token_count = max((value.row_count for value in statistics.values()), default=0)
    for layer in [module for module in encoder.modules() if isinstance(module, EncoderLayer)]:
        follows_gelu = layer.config.activation.startswith("gelu") and not layer.config.gated
        layer.set_submodule("ffn_out", Int8Linear(layer.ffn_out, follows_gelu=follows_gelu))
        if layer.config.activation == "gelu":  # twice as fast, and its error of 0.0005 is below the rounding error
            layer.activation = get_activation("gelu_pytorch_tanh")
        for name, module in list(layer.named_modules()):
            # In the last layer, some modules were calibrated only at the positions of the head.
            if type(module) is Linear and statistics[module].row_count == token_count:
                layer.set_submodule(name, StaticInt8Linear(module, statistics[module]))
    for name, module in list(encoder.named_modules()):
        if word_embeddings is not None and module is word_embeddings and type(module) in (Embedding, nn.Embedding):
            encoder.set_submodule(name, Int8Embedding(module.get_parameter("weight")))
        elif type(module) in (Linear, nn.Linear) and not name.startswith("pooler"):
            smoothing = statistics[module].compute_smoothing_factors() if module in statistics else None
            encoder.set_submodule(name, Int8Linear(module, smoothing))


def quantize_character_features(heads: nn.Module) -> None:
    """Replace the feature table of each character head, which takes 4 MB in fp32."""
    for head in heads.children():
        if isinstance(head, CharacterHead):
            head.quantized_features = Int8Embedding(head.features)
