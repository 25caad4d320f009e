import pytest
import torch
from support.training import EXAMPLES, load_backend, train_network
from torch import distributed

from clozekit.modeling.heads import Head
from clozekit.training import gradient_exchange
from clozekit.training.distributed import ProcessGroup


@pytest.fixture
def bucket_sizes(monkeypatch):
    """Simulate a second rank with the same values, and return the sizes of the asynchronous all-reduces."""
    sizes, original_all_reduce = [], distributed.all_reduce

    def double_and_reduce(tensor, async_op=False):
        sizes.extend([len(tensor)] * async_op)
        return original_all_reduce(tensor.mul_(2), async_op=async_op)

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(distributed, "all_reduce", double_and_reduce)
    monkeypatch.setattr(ProcessGroup, "all_gather", lambda _, value: [value, value])
    yield sizes
    distributed.destroy_process_group()


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_overlapped_steps_equal_those_with_one_all_reduce(micro_batch_size, bucket_sizes, bert_directory, monkeypatch):
    def train_weights():
        backend, group = load_backend(bert_directory, "classes"), ProcessGroup(world_size=2)
        return train_network(backend, EXAMPLES, group, clip=0, micro_batch_size=micro_batch_size)[1]

    weights = train_weights()
    assert sum(bucket_sizes) == 3 * sum(tensor.numel() for tensor in weights.values())  # all steps but the first
    monkeypatch.setattr(gradient_exchange, "_MAX_OVERLAPPED_MICRO_BATCHES", 0)
    torch.testing.assert_close(weights, train_weights(), rtol=0, atol=0)


def test_parameter_without_a_gradient_disables_the_overlap(bucket_sizes, bert_directory):
    backend = load_backend(bert_directory, "classes")
    backend.network.unused = torch.nn.Parameter(torch.ones(1))
    train_network(backend, EXAMPLES, ProcessGroup(world_size=2))
    assert not bucket_sizes


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_overlapped_step_is_retried_only_if_its_forward_pass_runs_out_of_memory(
    phase, bucket_sizes, bert_directory, monkeypatch
):
    losses, original_compute_loss = [], Head.compute_loss

    def raise_memory_error(*_):
        raise torch.OutOfMemoryError

    def compute_failing_loss(*arguments):
        losses.append(original_compute_loss(*arguments))
        if len(losses) == 3:
            raise_memory_error() if phase == "forward" else losses[-1].register_hook(raise_memory_error)
        return losses[-1]

    def train_weights():
        return train_network(load_backend(bert_directory, "classes"), EXAMPLES, ProcessGroup(world_size=2))[1]

    expected = train_weights()
    monkeypatch.setattr(Head, "compute_loss", compute_failing_loss)
    if phase == "forward":
        torch.testing.assert_close(train_weights(), expected, rtol=1e-3, atol=1e-4)
    else:
        with pytest.raises(torch.OutOfMemoryError):
            train_weights()
