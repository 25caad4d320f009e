"""Fits each linear layer and layer norm of a network to given outputs, by least squares and in forward order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

_RIDGE = 1e-3  # pulls toward the current weights; relative to the mean variance of a module's inputs

ForwardHook = Callable[[str, Tensor, Tensor], Tensor | None]  # takes a module's name, input and output


@contextmanager
def register_hooks(network: nn.Module, module_names: list[str], hook: ForwardHook) -> Iterator[None]:
    """Call `hook` after each of the named modules. A tensor that it returns replaces the module's output."""

    def call_hook(name: str, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return hook(name, arguments[0], output)

    with ExitStack() as stack:
        for name in module_names:
            stack.enter_context(network.get_submodule(name).register_forward_hook(partial(call_hook, name)))
        yield


@torch.no_grad()
def fit_modules(network: nn.Module, targets: Mapping[str, Tensor], run_forward: Callable[[], object]) -> None:
    """Fit the modules in `targets` during one forward pass, so that each one compensates for the errors before it.

    Rows after those of a target are padding.
    """

    def fit_module(name: str, inputs: Tensor, outputs: Tensor) -> Tensor:
        module, row_count = network.get_submodule(name), len(targets[name])
        _update_parameters(module, inputs[:row_count], targets[name] - outputs[:row_count])
        fitted_outputs: Tensor = module.forward(inputs)
        return fitted_outputs

    with register_hooks(network, list(targets), fit_module):
        run_forward()


def _update_parameters(module: nn.Module, inputs: Tensor, errors: Tensor) -> None:
    weight, bias = module.get_parameter("weight"), module.bias
    if isinstance(module, nn.LayerNorm):
        inputs = functional.layer_norm(inputs, module.normalized_shape, eps=module.eps)
    input_mean = inputs.mean(0) * (bias is not None)
    inputs = inputs - input_mean
    ridge = _RIDGE * inputs.square().sum(0).mean() + 1e-12
    if isinstance(module, nn.LayerNorm):
        update = (inputs * errors).sum(0) / (inputs.square().sum(0) + ridge)
        mean_output = update * input_mean
    else:
        update = torch.linalg.solve(inputs.T @ inputs + ridge * torch.eye(inputs.shape[1]), inputs.T @ errors).T
        mean_output = update @ input_mean
    weight.add_(update)
    if isinstance(bias, Tensor):
        bias += errors.mean(0) - mean_output
