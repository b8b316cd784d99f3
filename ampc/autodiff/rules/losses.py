"""The standard's loss ops, which have no CUDA kernels."""

from __future__ import annotations

from ampc.autodiff.table import Forward, Gradients, expansion
from ampc.graph.builder import Tensor


@expansion("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(op: Forward) -> Gradients:
    log_probabilities = op.b.LogSoftmax(op.x, axis=1)
    return _negative_log_likelihood(op, log_probabilities), log_probabilities


@expansion("NegativeLogLikelihoodLoss")
def negative_log_likelihood(op: Forward) -> Gradients:
    return _negative_log_likelihood(op, op.x)


def _negative_log_likelihood(op: Forward, log_probabilities: Tensor) -> Tensor:
    b, labels, class_weights = op.b, op.inputs[1], op.optional(2)
    wide = op.in_fp32("reduces the loss").b
    ignore_index, reduction = op.attribute("ignore_index"), op.attribute("reduction", "mean")
    ignored = None if ignore_index is None else b.Equal(labels, ignore_index)
    if ignored is not None:
        labels = b.Where(ignored, 0, labels)
    picked = b.GatherElements(log_probabilities, b.Unsqueeze(labels, [1]), axis=1)
    losses = -wide.Squeeze(picked, [1])
    weights = None if class_weights is None else wide.Gather(class_weights, labels)
    if ignored is not None:
        losses = wide.Where(ignored, 0, losses)
        weights = wide.Where(ignored, 0, weights or wide.constant(1, losses.dtype))
    if class_weights is not None:
        losses = losses * weights
    if reduction == "none":
        return losses
    if reduction == "mean" and weights is None:
        return wide.ReduceMean(losses, keepdims=0)
    total = wide.ReduceSum(losses, keepdims=0)
    return total / wide.ReduceSum(weights, keepdims=0) if reduction == "mean" else total
