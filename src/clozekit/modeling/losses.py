"""Loss functions. Consecutive logit rows can form a group with one target, such as the windows of a document."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from clozekit.batching.batch import IGNORE_INDEX
from clozekit.modeling.config import LossName
from clozekit.modeling.inputs import HeadTensors

_CHUNK_ELEMENT_COUNT = 2**18
_MIN_PROBABILITY = torch.finfo(torch.float32).tiny


def _compute_cross_entropy(logits: Tensor, targets: Tensor, group_ids: Tensor) -> Tensor:
    """`targets` has a class index for each row, or a probability for each row and class."""
    return functional.cross_entropy(_reduce_logsumexp(logits, group_ids), targets, reduction="none")[:, None]


def _compute_binary_cross_entropy(logits: Tensor, targets: Tensor, group_ids: Tensor) -> Tensor:
    max_logits = _reduce_groups(logits, group_ids, "amax")
    return functional.binary_cross_entropy_with_logits(max_logits, targets.clamp(min=0), reduction="none")


def _compute_squared_error(logits: Tensor, targets: Tensor, group_ids: Tensor) -> Tensor:
    return (_reduce_groups(logits, group_ids, "mean") - targets) ** 2


def _compute_cosine_loss(logits: Tensor, targets: Tensor, group_ids: Tensor) -> Tensor:
    """A pair is two consecutive groups. Only the first row of the second group has a nonzero weight."""
    embeddings = _reduce_groups(logits, group_ids, "mean")
    return (functional.cosine_similarity(embeddings, embeddings.roll(1, 0))[:, None] - targets) ** 2


def _compute_choice_loss(logits: Tensor, targets: Tensor, group_ids: Tensor) -> Tensor:
    """Return the cross-entropy over the rows of each group, per column. `targets` is 1 in the correct row."""
    return targets * (_reduce_logsumexp(logits, group_ids) - logits)


# Each function maps logits, targets and group ids to unweighted losses, with a row for each row of logits.
LOSSES: dict[LossName, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cross_entropy": _compute_cross_entropy,
    "binary_cross_entropy": _compute_binary_cross_entropy,
    "mse": _compute_squared_error,
    "cosine": _compute_cosine_loss,
    "choice": _compute_choice_loss,
}


def compute_loss_sum(loss_name: LossName, logits: Tensor, head_tensors: HeadTensors) -> Tensor:
    """Return the weighted sum of the losses, or without groups the cross-entropy. Padding rows contribute nothing."""
    if "follows" not in head_tensors:
        return compute_cross_entropy_sum(logits, head_tensors["targets"])
    group_ids = (1 - head_tensors["follows"]).cumsum(0) - 1
    return (LOSSES[loss_name](logits.float(), head_tensors["targets"], group_ids) * head_tensors["weights"]).sum()


def _reduce_logsumexp(values: Tensor, group_ids: Tensor) -> Tensor:
    maxima = _reduce_groups(values.detach(), group_ids, "amax")
    return maxima + _reduce_groups((values - maxima).exp(), group_ids, "sum").log()


def _reduce_groups(values: Tensor, group_ids: Tensor, reduction: str) -> Tensor:
    """Replace each row with the `reduction` of its group."""
    index = group_ids[:, None].expand_as(values)
    reduced = torch.zeros_like(values).scatter_reduce(0, index, values, reduction, include_self=False)
    return reduced.index_select(0, group_ids)


def compute_cross_entropy_sum(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy, computed in fp32. On a CPU, this overwrites `logits`."""
    if logits.is_cuda:
        return functional.cross_entropy(logits.float(), targets, ignore_index=IGNORE_INDEX, reduction="sum")
    return cast(Tensor, _ChunkedCrossEntropy.apply(logits, targets))


def compute_sampled_cross_entropy_sum(
    features: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, negative_count: int
) -> Tensor:
    """Estimate the summed cross-entropy of a linear layer from the target classes and `negative_count` or more others.

    The others are a priority sample (Duffield et al., 2007) by `exp(bias)`. Dividing each term by its probability of
    inclusion makes the softmax's denominator unbiased.
    """
    if (candidate_count := len(targets) + negative_count) >= len(weight):
        return compute_cross_entropy_sum(functional.linear(features, weight, bias), targets)
    log_weights = bias.detach().index_fill(0, targets.clamp(min=0), torch.inf)
    priorities, class_ids = (log_weights + torch.empty_like(bias).exponential_()).topk(candidate_count + 1)
    class_ids = class_ids[:-1].sort().values
    log_probabilities = (log_weights[class_ids] - priorities[-1]).clamp(max=0)
    logits = functional.linear(features, functional.embedding(class_ids, weight), bias[class_ids] - log_probabilities)
    return compute_cross_entropy_sum(logits, torch.searchsorted(class_ids, targets).where(targets >= 0, IGNORE_INDEX))


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Overwrites the logits with their gradient in cache-sized chunks, which avoids a full fp32 copy.

    It replaces `functional.linear_cross_entropy`, whose chunked mode multiplies bf16 matrices in fp32 on a CPU.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        has_target = targets != IGNORE_INDEX
        chunk_size = max(2, _CHUNK_ELEMENT_COUNT // logits.shape[1])
        target_chunks = (targets * has_target)[:, None].split(chunk_size)
        log_probabilities = []
        for chunk, chunk_targets in zip(logits.detach().split(chunk_size), target_chunks, strict=True):
            if not ctx.needs_input_grad[0]:
                log_probabilities.append(torch.gather(chunk.log_softmax(-1, dtype=torch.float32), 1, chunk_targets))
                continue
            # One softmax gives both loss and gradient. fp32 underflow caps the loss at 87; the gradient is exact.
            probabilities = chunk.softmax(-1, dtype=torch.float32)
            target_probabilities = torch.gather(probabilities, 1, chunk_targets)
            log_probabilities.append(target_probabilities.clamp(min=_MIN_PROBABILITY).log())
            chunk.copy_(probabilities.scatter_(1, chunk_targets, target_probabilities - 1))
        ctx.gradient, ctx.has_target = logits.detach(), has_target
        return -(torch.cat(log_probabilities)[:, 0] * has_target).sum()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        gradient, ctx.gradient = ctx.gradient, None
        gradient.index_fill_(0, (~ctx.has_target).nonzero()[:, 0], 0)
        return gradient.mul_(grad_output.item()), None
