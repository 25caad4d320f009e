"""Adds a head that outputs each token's hidden state, so that a student can be trained on those of its teacher."""

from dataclasses import replace

import torch

from clozekit.modeling.config import STATES_HEAD, HeadConfig, LossName
from clozekit.modeling.heads import Head, ProjectionHead
from clozekit.modeling.transformers_adapter import AnyNetwork


def select_distillation_loss(config: HeadConfig) -> LossName:
    """The groups of these losses come from gold annotations, so the outputs of their heads are matched directly."""
    needs_annotations = config.loss == "cosine" or (config.loss == "choice" and config.uses_character_features)
    return "mse" if needs_annotations else config.loss


@torch.no_grad()
def add_states_head(network: AnyNetwork, output_size: int) -> None:
    """The head is a linear map. It starts as the identity if `output_size` is the hidden size, and otherwise at 0."""
    head = ProjectionHead(network.config, HeadConfig(output_size, loss="mse", is_custom=True))
    weight = head.get_parameter("weight")
    weight.copy_(torch.eye(*weight.shape) * (output_size == network.config.hidden_size))
    network.head_configs[STATES_HEAD] = head.config
    network.heads[STATES_HEAD] = head.to(next(network.parameters()).device)


def remove_states_head(network: AnyNetwork) -> None:
    if network.head_configs.pop(STATES_HEAD, None):
        del network.heads[STATES_HEAD]


def use_distillation_losses(network: AnyNetwork) -> None:
    for name, config in network.head_configs.items():
        network.head_configs[name] = replace(config, loss=select_distillation_loss(config))
        if isinstance(head := dict(network.heads).get(name), Head):
            head.config = network.head_configs[name]
