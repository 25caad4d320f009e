"""Losses over two groups of rows followed by padding rows, compared with `torch.nn.functional`."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from clozekit.batching.batch import IGNORE_INDEX, Batch, HeadInput
from clozekit.batching.flat import BatchShape
from clozekit.modeling.inputs import build_input_tensors
from clozekit.modeling.losses import compute_cross_entropy_sum, compute_loss_sum, compute_sampled_cross_entropy_sum

FOLLOWS = [0, 1, 1, 0, 1]
FIRST_ROW_WEIGHTS = [[1], [0], [0], [2], [0]]


def assert_same_gradients(actual_loss, expected_loss, logits):
    assert torch.allclose(*(torch.autograd.grad(loss, logits)[0] for loss in (actual_loss, expected_loss)), atol=1e-6)


def assert_matches_reference(loss_name, output_size, targets, weights, compute_expected):
    extras = {"follows": np.array(FOLLOWS, np.int8), "weights": np.array(weights, np.float32)}
    head_input = HeadInput(np.arange(5), np.array(targets), extras)
    tensors = build_input_tensors(
        Batch({"ids": np.zeros(5, int)}, np.array([5]), {"head": head_input}), BatchShape(5, 1, 5, {"head": 8})
    )
    head_tensors = {name.removeprefix("head."): tensor for name, tensor in tensors.items()}
    logits = torch.randn(8, output_size, generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual, expected = compute_loss_sum(loss_name, logits, head_tensors), compute_expected(logits[:3], logits[3:5])
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(actual, expected, logits)


def test_cross_entropy_pools_groups_by_logsumexp():
    def compute_expected(first_group, second_group):
        pooled = torch.stack([first_group.logsumexp(0), second_group.logsumexp(0)])
        return functional.cross_entropy(pooled, torch.tensor([2, 0]), torch.tensor([2.0, 0, 1]), reduction="sum")

    assert_matches_reference("cross_entropy", 3, [2, 2, 2, 0, 0], FIRST_ROW_WEIGHTS, compute_expected)


def test_binary_cross_entropy_pools_groups_by_maximum():
    def compute_expected(first_group, second_group):
        pooled, pos_weight = torch.stack([first_group.amax(0), second_group.amax(0)]), torch.tensor([3, 1])
        return functional.binary_cross_entropy_with_logits(pooled, torch.eye(2), reduction="sum", pos_weight=pos_weight)

    targets, weights = np.eye(2, dtype=np.float32)[[0, 0, 0, 1, 1]], [[3, 1], [0, 0], [0, 0], [1, 1], [0, 0]]
    assert_matches_reference("binary_cross_entropy", 2, targets, weights, compute_expected)


def test_mse_pools_groups_by_mean():
    def compute_expected(first_group, second_group):
        return (first_group.mean() - 1) ** 2 + 2 * (second_group.mean() + 2) ** 2

    targets = np.array([[1], [1], [1], [-2], [-2]], np.float32)
    assert_matches_reference("mse", 1, targets, FIRST_ROW_WEIGHTS, compute_expected)


def test_cosine_loss_compares_consecutive_groups():
    def compute_expected(first_group, second_group):
        return (functional.cosine_similarity(first_group.mean(0), second_group.mean(0), dim=0) - 0.5) ** 2

    assert_matches_reference("cosine", 4, np.full((5, 1), 0.5, np.float32), [[0], [0], [0], [1], [0]], compute_expected)


def test_choice_loss_normalizes_within_each_group():
    def compute_expected(first_group, second_group):
        return -(first_group.log_softmax(0)[[1, 2], [0, 1]].sum() + second_group.log_softmax(0)[0, 1])

    targets = np.array([[0, 0], [1, 0], [0, 1], [0, 1], [0, 0]], np.int8)
    assert_matches_reference("choice", 2, targets, [[1]] * 5, compute_expected)


def test_probability_underflow_preserves_gradient_and_validation_loss():
    logits, targets = torch.tensor([[200.0, 0, 0], [1, 2, 3]], requires_grad=True), torch.tensor([1, 2])
    actual = compute_cross_entropy_sum(logits * 1, targets)
    expected = functional.cross_entropy(logits, targets, reduction="sum")
    assert actual.isfinite()
    assert_same_gradients(actual, expected, logits)
    assert compute_cross_entropy_sum(logits.detach().clone(), targets).item() == pytest.approx(expected.item())


def build_zipfian_layer():
    """Return the features, weight, bias and targets of 12 rows and 500 classes. The last two rows are padding."""
    torch.manual_seed(0)
    features, weight, bias = torch.randn(12, 8), 0.2 * torch.randn(500, 8), -torch.arange(1, 501.0).log()
    targets = torch.tensor([0, 0, 1, 3, 7, 20, 90, 90, 300, 499, IGNORE_INDEX, IGNORE_INDEX])
    return features.requires_grad_(), weight.requires_grad_(), bias.requires_grad_(), targets


def test_sampled_softmax_has_the_mean_loss_and_gradients_of_the_full_softmax():
    *inputs, targets = build_zipfian_layer()
    expected = functional.cross_entropy(functional.linear(*inputs), targets, reduction="sum")
    samples = torch.stack([compute_sampled_cross_entropy_sum(*inputs, targets, 60) for _ in range(400)])
    assert samples.std() > 0
    assert samples.mean().item() == pytest.approx(expected.item(), rel=0.003)
    gradients = (torch.autograd.grad(loss, inputs) for loss in (samples.mean(), expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert (actual_gradient - expected_gradient).norm() < 0.02 * expected_gradient.norm()


def test_sampled_softmax_is_exact_if_the_sample_covers_the_classes():
    *inputs, targets = build_zipfian_layer()
    expected = functional.cross_entropy(functional.linear(*inputs), targets, reduction="sum")
    assert compute_sampled_cross_entropy_sum(*inputs, targets, 488).item() == pytest.approx(expected.item())
