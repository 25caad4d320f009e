"""Initializes a smaller network from a trained one, by removing layers, attention heads and channels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from clozekit.arrays import IntArray
from clozekit.batching.batch import Batch
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import STATES_HEAD, EncoderConfig
from clozekit.modeling.inputs import InputBuilder
from clozekit.modeling.layers import Linear
from clozekit.modeling.layerwise_fit import fit_modules, register_hooks
from clozekit.modeling.network import Network
from clozekit.modeling.pooled_head import CLASS_HEAD, build_pooled_head_parameters

_WORD_EMBEDDINGS = "encoder.embeddings.words.weight"


@dataclass(frozen=True)
class _Reduction:
    """Maps the teacher's tensors to the student's sizes."""

    basis: Tensor  # [teacher's hidden size, student's]
    kept_inputs: Mapping[str, Tensor]  # by module name, for the modules whose inputs are not hidden states
    kept_outputs: Mapping[str, Tensor]

    def reduce_state(self, state: Mapping[str, Tensor], student: Network) -> dict[str, Tensor]:
        return {
            name: self._reduce_parameter(name, state[name], like.shape) for name, like in student.state_dict().items()
        }

    def _reduce_parameter(self, name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
        module_name = name.rpartition(".")[0]
        if name.endswith("norm.weight") and tensor.shape != shape and module_name not in self.kept_outputs:
            return tensor @ self.basis.square()  # the diagonal of the projected scaling matrix
        if tensor.ndim == 2:
            tensor = self._reduce_columns(tensor, shape[1], self.kept_inputs.get(module_name)).T
        return self.reduce_outputs(module_name, tensor, shape[0]).t()

    def reduce_outputs(self, module_name: str, outputs: Tensor, size: int) -> Tensor:
        return self._reduce_columns(outputs, size, self.kept_outputs.get(module_name))

    def _reduce_columns(self, tensor: Tensor, size: int, kept_indices: Tensor | None) -> Tensor:
        if kept_indices is not None:
            return tensor[..., kept_indices]
        block_count, remainder = divmod(tensor.shape[-1], len(self.basis))
        if tensor.shape[-1] == size or remainder or size != block_count * self.basis.shape[1]:
            return tensor[..., :size]  # only the zero feed-forward block of a pooling layer is truncated
        return (torch.unflatten(tensor, -1, (block_count, -1)) @ self.basis).flatten(-2)


def prune_network(
    teacher: TorchBackend, student: Network, has_pooled_head: bool, token_ids: IntArray | None, batches: Sequence[Batch]
) -> None:
    """Set the weights of `student`, whose layers are the teacher's lowest ones and then any pooling layer.

    It keeps the heads and feed-forward units to which the logits of `batches` are most sensitive, and the principal
    components of the hidden states. `token_ids` selects word embeddings.
    """
    state = {name: tensor.float().cpu() for name, tensor in teacher.network.state_dict().items()}
    has_pooling_layer = has_pooled_head and not student.head_configs[CLASS_HEAD].pools_tokens
    layer_prefixes = [f"encoder.layers.{index}." for index in range(student.config.num_layers - has_pooling_layer)]
    module_names = [
        name
        for name, module in student.named_modules()
        if isinstance(module, Linear | nn.LayerNorm)
        and name.startswith(("encoder.embeddings", "encoder.final_norm", *layer_prefixes))
    ]
    kept_inputs, kept_outputs = _select_channels(
        _measure_sensitivities(teacher, layer_prefixes, batches), student.config
    )
    for head in (f"heads.{name}" for name in student.heads if not (has_pooled_head and name == CLASS_HEAD)):
        if f"{head}.dense.weight" in state:  # the outputs of an activation function cannot be rotated
            units = _select_largest(
                state[f"{head}.weight"].norm(dim=0), len(student.get_parameter(f"{head}.dense.weight"))
            )
            kept_inputs[head] = kept_outputs[f"{head}.dense"] = kept_outputs[f"{head}.norm"] = units
    basis = _compute_basis(teacher, module_names, batches, student.config.hidden_size)
    reduction = _Reduction(basis, kept_inputs, kept_outputs)
    words = reduction.reduce_outputs("", state[_WORD_EMBEDDINGS], student.config.embedding_dim)
    state[_WORD_EMBEDDINGS] = words if token_ids is None else words[torch.from_numpy(token_ids)]
    if has_pooled_head:
        student.load_state_dict(_reduce_pooled_state(state, reduction, teacher.network.config, student))
    else:
        student.load_state_dict(reduction.reduce_state(state, student))

    outputs_by_module = defaultdict[str, list[Tensor]](list)
    for name, _, outputs in _iter_activations(teacher, module_names, batches):
        size = len(student.get_parameter(f"{name}.weight"))
        outputs_by_module[name].append(reduction.reduce_outputs(name, outputs, size))
    targets = {name: torch.cat(outputs_by_module.pop(name)) for name in module_names}
    inputs = InputBuilder(student.config, torch.device("cpu"), "grouped")(Batch.concatenate(batches))
    full_vocabulary = {_WORD_EMBEDDINGS.removeprefix("encoder."): words}  # the batches have the teacher's token ids
    fit_modules(
        student.eval(), targets, lambda: torch.func.functional_call(student.encoder, full_vocabulary, (inputs, None))
    )


def _iter_activations(
    backend: TorchBackend, module_names: list[str], batches: Iterable[Batch]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each module's name, inputs and outputs for all tokens of each batch, in fp32 on the CPU."""
    activations: list[tuple[str, Tensor, Tensor]] = []
    for batch in batches:
        activations.clear()
        hooks = register_hooks(backend.network, module_names, lambda *arguments: activations.append(arguments))
        with hooks, torch.no_grad(), backend.device_context.autocast():
            backend.network.eval().get_encoder()(backend.input_builder(batch), None)
        for name, inputs, outputs in activations:
            yield name, inputs[: len(batch)].float().cpu(), outputs[: len(batch)].float().cpu()


def _compute_basis(teacher: TorchBackend, module_names: list[str], batches: Iterable[Batch], size: int) -> Tensor:
    """Return the principal components of the inputs and outputs of the layer norms."""
    hidden_size = teacher.network.config.hidden_size
    if size == hidden_size:
        return torch.eye(size)
    moments = torch.zeros(hidden_size, hidden_size)
    for _, *tensors in _iter_activations(teacher, [name for name in module_names if name.endswith("norm")], batches):
        if tensors[0].shape[1] == hidden_size:  # ELECTRA's embeddings are smaller
            rows = functional.layer_norm(torch.cat(tensors), [hidden_size])
            moments.addmm_(rows.T, rows)
    components = functional.pad(torch.linalg.eigh(moments).eigenvectors[:, 1 - size :], (1, 0))
    # A layer norm subtracts the mean of the channels. This reflection makes that the direction of the zero column.
    normal = functional.normalize(torch.eye(size)[0] - size**-0.5, dim=0)
    return components - 2 * (components @ normal).outer(normal)


def _measure_sensitivities(
    teacher: TorchBackend, layer_prefixes: Sequence[str], batches: Iterable[Batch]
) -> dict[str, Tensor]:
    """Estimate the squared change of the logits if a head or unit is replaced by its mean, from random projections."""
    network, generator = teacher.network.eval(), torch.Generator().manual_seed(0)
    module_names = [prefix + name for prefix in layer_prefixes for name in ("attention_out", "ffn_out")]
    activations, sensitivities = dict[str, Tensor](), defaultdict[str, Tensor](lambda: torch.zeros(()))

    def record_inputs(name: str, inputs: Tensor, _: Tensor) -> None:
        activations[name] = inputs

    for batch in batches:
        with register_hooks(network, module_names, record_inputs), teacher.device_context.autocast():
            outputs = network.compute_logits(teacher.input_builder(batch))
        logits = [rows for head, rows in outputs.items() if head != STATES_HEAD]
        directions = [torch.randn(rows.shape, generator=generator).to(rows) for rows in logits]
        gradients = torch.autograd.grad(logits, list(activations.values()), directions)
        for (name, inputs), gradient in zip(activations.items(), gradients, strict=True):
            changes = (inputs.detach().float() - inputs.detach().float().mean(0)) * gradient
            group_size = network.config.head_dim if name.endswith("attention_out") else 1
            squared_changes = changes.unflatten(1, (-1, group_size)).sum(2).square().sum(0)
            sensitivities[name] = sensitivities[name] + squared_changes.cpu()
    return sensitivities


def _select_channels(
    sensitivities: Mapping[str, Tensor], config: EncoderConfig
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the kept inputs of each block's output projection, and the kept outputs of its input projection."""
    blocks = {  # the input projection is a stack, such as of queries, keys and values
        "attention_out": ("qkv", 3, config.num_heads, config.head_dim),
        "ffn_out": ("ffn_in", 1 + config.gated, config.intermediate_size, 1),
    }
    kept_inputs, kept_outputs = {}, {}
    for name, scores in sensitivities.items():
        layer_name, _, module_name = name.rpartition(".")
        input_name, stack_size, group_count, group_size = blocks[module_name]
        groups = _select_largest(scores, group_count)
        channels = torch.arange(stack_size * len(scores) * group_size).view(stack_size, -1, group_size)[:, groups]
        kept_inputs[name], kept_outputs[f"{layer_name}.{input_name}"] = channels[0].flatten(), channels.flatten()
    return kept_inputs, kept_outputs


def _reduce_pooled_state(
    state: dict[str, Tensor], reduction: _Reduction, teacher_config: EncoderConfig, student: Network
) -> dict[str, Tensor]:
    """Give the student's pooled head its constant parameters, plus the teacher's reduced differences from its own."""
    weight, bias, shift = (f"heads.{CLASS_HEAD}.{key}" for key in ("weight", "bias", "dense.bias"))
    teacher_constants, constants = (
        build_pooled_head_parameters(config, student.head_configs[CLASS_HEAD])
        for config in (teacher_config, student.config)
    )
    names = zip(constants, teacher_constants, strict=True)  # they differ in the index of the pooling layer
    differences = {name: state[source] - teacher_constants[source] for name, source in names if source in state}
    reduced = reduction.reduce_state(state | differences, student)
    reduced[weight] *= (teacher_config.hidden_size / student.config.hidden_size) ** 0.5  # its inputs are normalized
    reduced[bias] = state[bias] + state[weight] @ teacher_constants[shift] - reduced[weight] @ constants[shift]
    return reduced | {name: reduced[name] + constants[name] for name in differences}


def _select_largest(scores: Tensor, count: int) -> Tensor:
    return scores.topk(count).indices.sort().values
