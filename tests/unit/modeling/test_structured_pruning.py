from dataclasses import replace

import numpy as np
import pytest
import torch
from support.samples import generate_examples, save_random_model

from clozekit.batching.batch import Batch
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.architectures.heads import build_head_config
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.mean_layer import is_mean_layer
from clozekit.modeling.network import Network
from clozekit.modeling.pooled_head import build_pooled_head_parameters
from clozekit.modeling.serialization.weights import load_network
from clozekit.modeling.structured_pruning import prune_network
from clozekit.schemas.option_groups import DeviceOptions


def prune_and_compare(network, student, head, has_pooled_head=False):
    """Return the logits of the teacher and of the student on examples that the pruning did not use."""
    context = DeviceContext.from_options(DeviceOptions(device="cpu", precision="fp32"))
    examples = generate_examples([40] * 40, head, 3, network.config.vocab_size)
    teacher = TorchBackend(network, context)
    prune_network(teacher, student, has_pooled_head, None, [Batch.concatenate(examples[:20])])
    backends = teacher, TorchBackend(student, context)
    return [backend.compute_logits(Batch.concatenate(examples[20:]))[head] for backend in backends]


def halve_width(config):
    size = config.hidden_size // 2
    return replace(config, hidden_size=size, num_heads=config.num_heads // 2)


@torch.no_grad()
def restrict_to_subspace(network, rank):
    """Confine the hidden states to `rank` directions that mix all channels, and disable half of the heads."""
    size, generator = network.config.hidden_size, torch.Generator().manual_seed(0)
    directions = torch.randn(size, rank, generator=generator)
    basis = torch.linalg.qr(directions - directions.mean(0)).Q
    for name, parameter in network.encoder.named_parameters():
        if "norm" in name:
            parameter.fill_(name.endswith("weight"))
        elif name.startswith("embeddings"):
            parameter.copy_(parameter @ basis @ basis.T)
        elif "_out" in name:
            parameter.copy_(basis @ basis.T @ parameter)
    for layer in network.encoder.layers:
        layer.attention_out.weight[:, : size // 2] = 0


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
def test_redundant_feed_forward_units_are_merged_without_changing_the_logits(model_type, tokenizer_directory, tmp_path):
    directory = save_random_model(model_type, "tags", tokenizer_directory, tmp_path)
    network = load_network(directory, ModelConfig.from_directory(directory), "tags")
    with torch.no_grad():
        for layer in network.encoder.layers:  # units 24 to 47 repeat units 0 to 23, and contribute less
            for parameter in layer.ffn_in.parameters():
                halves = parameter.unflatten(0, (-1, 2, 24))
                halves[:, 1] = halves[:, 0]
            layer.ffn_out.weight[:, 24:] = 0.3 * layer.ffn_out.weight[:, :24] * torch.rand(1, 24)
            layer.ffn_out.weight.div_(layer.ffn_out.weight.norm(dim=0)[:24].repeat(2))
    student = Network(replace(network.config, intermediate_size=40), network.head_configs)
    expected, actual = prune_and_compare(network, student, "tags")
    assert np.abs(actual - expected).mean() < 0.02 * expected.std()


def test_half_the_width_keeps_the_logits_if_the_hidden_states_are_in_a_subspace(tokenizer_directory, tmp_path):
    directory = save_random_model("bert", "tags", tokenizer_directory, tmp_path)
    network = load_network(directory, ModelConfig.from_directory(directory), "tags")
    restrict_to_subspace(network, rank=network.config.hidden_size // 4)
    expected, actual = prune_and_compare(network, Network(halve_width(network.config), network.head_configs), "tags")
    assert np.abs(actual - expected).mean() < 0.05 * expected.std(axis=0).mean()


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_narrow_student_keeps_the_used_units_of_a_nonlinear_head(model_type, tokenizer_directory, tmp_path):
    directory = save_random_model(model_type, "classes", tokenizer_directory, tmp_path)
    network = load_network(directory, ModelConfig.from_directory(directory), "classes")
    restrict_to_subspace(network, rank=network.config.hidden_size // 4)
    network.heads["classes"].weight.data[:, ::2] = 0
    expected, actual = prune_and_compare(network, Network(halve_width(network.config), network.head_configs), "classes")
    assert np.abs(actual - expected).mean() < 0.05 * expected.std(axis=0).mean()


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_narrow_student_keeps_the_pooled_head(model_type, tokenizer_directory, tmp_path):
    directory = save_random_model(model_type, "tags", tokenizer_directory, tmp_path)
    config = ModelConfig.from_directory(directory).with_head("classes", ["a", "b", "c"], None).with_pooled_head(True)
    network = load_network(directory, config, "classes", new_head_seed=0)
    restrict_to_subspace(network, rank=network.config.hidden_size // 4)
    network.load_state_dict(build_pooled_head_parameters(network.config, network.head_configs["classes"]), strict=False)
    student = Network(halve_width(network.config), {"classes": build_head_config(config, "classes")})
    expected, actual = prune_and_compare(network, student, "classes", has_pooled_head=True)
    assert is_mean_layer(student.encoder.layers[-1], student.config)
    assert np.abs(actual - expected).mean() < 0.1 * expected.std(axis=0).mean()
