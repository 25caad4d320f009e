"""Runs the training loop on a network and encoded examples."""

import torch

from clozekit.batching.batch import InMemoryDataset
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.serialization.weights import load_network
from clozekit.schemas.events import ProgressEvent
from clozekit.training.config import TrainingConfig
from clozekit.training.distributed import ProcessGroup
from clozekit.training.loop import Trainer
from support.samples import generate_examples

EXAMPLES = generate_examples([9, 12, 14, 21, 7, 8, 30, 5], "classes", 3, 100)


def build_config(**overrides):
    defaults = {"steps": 4, "batch_size": 4, "lr": 0.01, "warmup_steps": 2, "weight_decay": 0.1, "adam_epsilon": 1e-4}
    return TrainingConfig(**defaults | {"adam_beta2": 0.98, "clip": 0.5, "seed": 0} | overrides)


def load_backend(directory, head, dropout=0.0, precision="fp32") -> TorchBackend:
    network = load_network(directory, ModelConfig.from_directory(directory).with_dropout(dropout), head)
    return TorchBackend(network, DeviceContext(torch.device("cpu"), precision))


def train_network(backend: TorchBackend, examples, process_group=None, **overrides):
    """Return the sum of the losses of all steps, and the final weights."""
    dataset, config = InMemoryDataset(examples), build_config(**overrides)
    events = list(Trainer(backend, dataset, config, lambda: ({}, {}), process_group=process_group or ProcessGroup()))
    loss = sum(sum(event.losses.values()) * event.step_count for event in events if isinstance(event, ProgressEvent))
    return loss, backend.network.state_dict()
