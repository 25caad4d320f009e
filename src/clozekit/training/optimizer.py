"""Fused AdamW with gradient clipping and fp16 loss scaling, optionally with SOAP for the linear layers' weights."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from clozekit.modeling.device import DeviceContext
from clozekit.modeling.heads import CharacterHead
from clozekit.modeling.layers import Linear
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.training.config import TrainingConfig
from clozekit.training.distributed import ProcessGroup
from clozekit.training.soap import Soap

# Use the functional API: torch's optimizer classes import the compiler, which takes over a second.
try:
    from torch.optim.functional import adamw
except ModuleNotFoundError:  # torch 2.11, which GPU images ship
    from torch.optim.adamw import adamw

_INITIAL_LOSS_SCALE = 2.0**14
_LOSS_SCALE_GROWTH = 2 ** (1 / 1000)  # doubles after 1,000 steps without overflow


class Optimizer:
    def __init__(
        self,
        network: AnyNetwork,
        config: TrainingConfig,
        device_context: DeviceContext,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self._config, self._process_group = config, process_group or ProcessGroup()
        self.parameter_names = [name for name, parameter in network.named_parameters() if parameter.requires_grad]
        self.parameters: list[Tensor] = [network.get_parameter(name) for name in self.parameter_names]
        # Word embeddings have no weight decay, which would shrink the rows of tokens that are absent from the data.
        word_embeddings = set(network.get_word_embeddings().parameters())
        lr_multipliers: dict[Tensor, float] = dict.fromkeys(network.get_output_parameters(), config.head_boost)
        character_heads = (module for module in network.modules() if isinstance(module, CharacterHead))
        lr_multipliers |= {head.features: config.feature_boost for head in character_heads}
        self._soap_groups = _build_soap_groups(network, device_context) if config.optimizer == "soap" else []
        soap_parameters = {parameter for group in self._soap_groups for parameter in group.parameters}
        by_settings = defaultdict(list)
        for parameter in self.parameters:
            if parameter not in soap_parameters:
                weight_decay = config.weight_decay if parameter.ndim > 1 and parameter not in word_embeddings else 0.0
                by_settings[weight_decay, lr_multipliers.get(parameter, 1.0)].append(parameter)
        self._adam_groups = [_AdamGroup(parameters, *settings) for settings, parameters in by_settings.items()]
        self._uses_loss_scaling = device_context.precision == "fp16"
        self.loss_scale = torch.tensor(
            _INITIAL_LOSS_SCALE if self._uses_loss_scaling else 1.0, device=device_context.device
        )

    def get_state(self) -> dict[str, Tensor]:
        """Return the tensors that a step modifies, without copying them, by their checkpoint keys."""
        names = dict(zip(self.parameters, self.parameter_names, strict=True))
        state = {"loss_scale": self.loss_scale} if self._uses_loss_scaling else {}
        for group in self._adam_groups:
            for prefix, tensors in {"weights": group.parameters, **group.state}.items():
                state |= {
                    f"{prefix}.{names[key]}": tensor for key, tensor in zip(group.parameters, tensors, strict=True)
                }
        for index, soap in enumerate(self._soap_groups):
            state |= {f"weights.{names[parameter]}": parameter for parameter in soap.parameters}
            state |= {f"soap.{index}.{name}": tensor for name, tensor in soap.get_state().items()}
        return state

    @torch.no_grad()
    def step(self, learning_rate: float) -> Tensor:
        """Update the weights, unless a gradient is not finite. Return 1 if the step was skipped, else 0."""
        config = self._config
        gradient_norm = _compute_norm(_get_gradients(self.parameters)) / self.loss_scale
        is_skipped = (~gradient_norm.isfinite()).float()
        grad_scale = self.loss_scale * ((gradient_norm / config.clip).clamp(min=1) if config.clip else 1)
        run_adamw = partial(
            adamw,
            fused=True,
            found_inf=is_skipped,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            eps=config.adam_epsilon,
            amsgrad=False,
            maximize=False,
        )
        for group in self._adam_groups:
            exp_avgs, exp_avg_sqs, steps = group.state.values()
            tensors = group.parameters, _get_gradients(group.parameters), exp_avgs, exp_avg_sqs
            lr = learning_rate * group.lr_multiplier
            run_adamw(*tensors, [], steps, lr=lr, weight_decay=group.weight_decay, grad_scale=grad_scale)
        for soap in self._soap_groups:
            run_adam = partial(run_adamw, lr=learning_rate, weight_decay=0.0)
            decay = (1 - is_skipped) * learning_rate * config.weight_decay
            soap.step(
                _get_gradients(soap.parameters), grad_scale, run_adam, decay, self._process_group.broadcast_tensor
            )
        if self._uses_loss_scaling:
            self.loss_scale *= torch.where(is_skipped > 0, 0.5, _LOSS_SCALE_GROWTH)
        return is_skipped


class _AdamGroup:
    def __init__(self, parameters: list[Tensor], weight_decay: float, lr_multiplier: float) -> None:
        self.parameters, self.weight_decay, self.lr_multiplier = parameters, weight_decay, lr_multiplier
        self.state = {  # by checkpoint key prefix
            "means": [torch.zeros_like(parameter) for parameter in parameters],
            "squares": [torch.zeros_like(parameter) for parameter in parameters],
            "steps": [parameter.new_zeros(()) for parameter in parameters],
        }


def _build_soap_groups(network: AnyNetwork, device_context: DeviceContext) -> list[Soap]:
    """Group linear weights by block shape. The blocks of a fused QKV or gated projection are separate matrices."""
    by_shape = defaultdict(list)
    for name, module in network.named_modules():
        if isinstance(module, Linear):
            block_count = 3 if name.endswith("qkv") else 2 if name.endswith("ffn_in") and network.config.gated else 1
            out_features, in_features = module.weight.shape
            by_shape[out_features // block_count, in_features].append(module.weight)
    dtype = torch.bfloat16 if device_context.precision == "bf16" else torch.float32  # squared gradients underflow fp16
    return [Soap(parameters, shape, dtype) for shape, parameters in by_shape.items()]


def _get_gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]


def _compute_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].is_cuda:
        return torch.nn.utils.get_total_norm(gradients)
    return torch.stack([torch.dot(gradient.view(-1), gradient.view(-1)) for gradient in gradients]).sum().sqrt()
