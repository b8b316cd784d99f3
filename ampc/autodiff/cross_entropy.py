"""A LogSoftmax that is read only at the labels, in a form whose large tensors can be 16-bit.

The usual gradient, ``softmax - one_hot``, needs fp32: once the model is sure, the label's entry
cancels and the others underflow. Here the label's logit is taken out first. The softmax over the
other classes always adds up to 1, and how sure the model is becomes one fp32 number for each row::

    margin = logsumexp(other logits) - label's logit
    log p  = -softplus(margin)
    its gradient = sigmoid(margin) * (one_hot - softmax(other logits))
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.autodiff.shapes import in_fp32, move_axes, reshape_like, same_size
from ampc.autodiff.table import Joint, has_built_in_rule
from ampc.graph import marks, ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import take_over
from ampc.graph.query import attribute, op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.reductions import reduced_axes
from ampc.graph.tensors import FLOAT, Array, is_constant
from ampc.rewrite.pattern import changes_nothing

_FEW_CLASSES = 64  # up to here, a classifier's logits cost less than this form's launches
_FAR_BELOW = 64  # exp(-64) is nothing beside 1
_PER_ROW = "it is one number for each row of a cross-entropy"
_LOSS_OPS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


@dataclass(frozen=True)
class _Smoothing:
    """A weighted sum of each row's log-probabilities, as label smoothing takes."""

    result: ir.Value
    weights: Array


@dataclass(frozen=True)
class _Pattern:
    log_softmax: ir.Node
    axis: int
    pick: ir.Node
    smoothing: _Smoothing | None


def cross_entropies(
    b: Builder, needed: Collection[ir.Node], active: Collection[ir.Value], roots: list[ir.Value]
) -> Iterator[Joint]:
    """Rewrite each one that a gradient passes through. ``roots`` follow what replaces them."""
    for node in list(b.graph):
        is_passed = node in needed and node.outputs[0] in active and node.outputs[0] not in roots
        if op_name(node) == "LogSoftmax" and is_passed and (found := _recognize(node, needed)):
            old = [found.pick.outputs[0], *([found.smoothing.result] if found.smoothing else [])]
            joint = _rewrite(b.model, found)
            for before, after in zip(old, joint.results, strict=True):
                after.shape = before.shape
                take_over(b.model, before, after)
                roots[:] = [after if root is before else root for root in roots]
            if found.smoothing:
                b.graph.sort()  # its readers may be ahead of the labels
            yield joint


def _recognize(node: ir.Node, needed: Collection[ir.Node]) -> _Pattern | None:
    log_p = node.outputs[0]
    dims = dims_of(log_p)
    if not dims or log_p.dtype != FLOAT:
        return None
    axis = attribute(node, "axis", -1) % len(dims)
    if len(dims) <= 2 and isinstance(classes := dims[axis], int) and classes <= _FEW_CLASSES:
        return None
    if any(reader.graph is not node.graph for reader in log_p.consumers()):
        return None
    readers = [r for r in log_p.consumers() if r in needed and op_name(r) not in ops.SHAPE_READERS]
    picks = [reader for reader in readers if _picks_one_in_each_row(reader, axis)]
    others = [reader for reader in readers if reader not in picks]
    if len(picks) != 1 or len(others) > 1 or not all(map(has_built_in_rule, (node, *readers))):
        return None
    smoothing = _smoothing(others[0], log_p, axis) if others else None
    return None if others and not smoothing else _Pattern(node, axis, picks[0], smoothing)


def _picks_one_in_each_row(node: ir.Node, axis: int) -> bool:
    if op_name(node) != "GatherElements":
        return False
    dims, places = (dims_of(value) or () for value in node.inputs)
    if len(places) != len(dims) or attribute(node, "axis", 0) % len(dims) != axis:
        return False
    # GatherElements may leave rows out, which a loss op may not.
    is_of_loss = any(op_name(origin) in _LOSS_OPS for origin in marks.lineage(node))
    has_all_rows = all(same_size(dims[a], places[a]) for a in range(len(dims)) if a != axis)
    return places[axis] == 1 and (has_all_rows or is_of_loss)


def _smoothing(node: ir.Node, log_p: ir.Value, axis: int) -> _Smoothing | None:
    dims = dims_of(log_p) or ()
    if not isinstance(classes := dims[axis], int):
        return None
    weights: Array = np.ones(classes, np.float32)
    if op_name(node) == "Mul":
        factor = next((v.const_value for v in operands(node) if is_constant(v)), None)
        readers, along = node.outputs[0].consumers(), (classes, *[1] * (len(dims) - 1 - axis))
        if factor is None or factor.shape != along or len(readers) != 1:
            return None
        if node.outputs[0].is_graph_output() or readers[0].graph is not node.graph:
            return None
        weights, node = factor.numpy().ravel(), readers[0]
    is_sum = op_name(node) in ("ReduceSum", "ReduceMean") and reduced_axes(node) == [axis]
    if not (is_sum and weights.any()):
        return None
    return _Smoothing(node.outputs[0], weights / (classes if node.op_type == "ReduceMean" else 1))


def _rewrite(model: ir.Model, found: _Pattern) -> Joint:
    logits, axis, smoothing = operands(found.log_softmax)[0], found.axis, found.smoothing
    for reader, index in found.log_softmax.outputs[0].uses():
        if op_name(reader) in ops.SHAPE_READERS:
            reader.replace_input_with(index, logits)
    _mark_upstream(logits)
    b = _on_logits(Builder.replacing(model, found.log_softmax, found.pick))
    places = b.wrap(operands(found.pick)[1])
    moved = move_axes(b.wrap(logits), [axis], places.rank - 1)
    rows, labels = b.Flatten(moved, axis=-1), b.Reshape(places, [-1, 1])

    own = b.GatherElements(rows, labels, axis=1)
    # A constant fill could be past the type's range, or above the other logits.
    others = b.ScatterElements(rows, labels, own - b.Abs(own) - _FAR_BELOW, axis=1)
    shares = b.Softmax(others, axis=1)
    best = b.ArgMax(others, axis=1)  # its share is the one that is sure not to underflow
    top, top_share = (_wide(b.GatherElements(x, best, axis=1)) for x in (others, shares))
    wide = top.builder
    margin = top - own - wide.Log(top_share)
    log_p = -wide.Softplus(margin)
    results = [reshape_like(log_p, wide.wrap(places))]
    if smoothing:
        total = _weighted_sums(rows, smoothing.weights) + (log_p - own) * _sum(smoothing.weights)
        is_kept = len(dims_of(smoothing.result) or ()) == places.rank
        total = reshape_like(total, wide.wrap(places))
        results.append(total if is_kept else wide.Squeeze(total, [axis]))

    def rule(back: Builder, d_log_p: Tensor | None, d_total: Tensor | None = None) -> Tensor:
        large = _on_logits(back)
        pull = _as_column(d_log_p) if d_log_p else _wide(large.constant(0.0))
        if d_total and smoothing:
            d_rows = _smoothed_gradient(
                large.wrap(shares), margin, labels, pull, _as_column(d_total), smoothing.weights
            )
        else:
            minus_one = large.Expand(-1.0, large.shape(labels))
            slope = large.ScatterElements(shares, labels, minus_one, axis=1)
            d_rows = slope * -(pull * pull.builder.Sigmoid(margin))
        return move_axes(reshape_like(d_rows, large.wrap(moved)), [places.rank - 1], axis)

    return Joint(b.built, logits, [result.value for result in results], rule)


def _sum(weights: Array) -> float:
    return float(weights.sum(dtype=np.float64))


def _weighted_sums(rows: Tensor, weights: Array) -> Tensor:
    """A product adds in fp32. Its factors are scaled so that 16 bits hold them, and the result."""
    peak, count = float(np.abs(weights).max()), 1 << (weights.size - 1).bit_length()
    means = rows.builder.Gemm(rows, weights[:, None] / peak, alpha=1 / count)
    return _wide(means) * (peak * count)


def _smoothed_gradient(
    shares: Tensor, margin: Tensor, labels: Tensor, pull: Tensor, d_total: Tensor, weights: Array
) -> Tensor:
    b, wide, peak = shares.builder, d_total.builder, float(np.abs(weights).max())
    spread = d_total * _sum(weights)
    at_label = (pull + spread) * wide.Sigmoid(margin)
    if np.ptp(weights) == 0:
        by_class = of_label = d_total * float(weights[0])
    else:
        by_class = b.Mul(d_total * peak, weights / peak)
        of_label = d_total * wide.Gather(weights, labels)
    dense = shares * -at_label + by_class
    return b.ScatterElements(dense, labels, at_label + of_label - spread, axis=1)


def _as_column(gradient: Tensor) -> Tensor:
    return _wide(gradient).builder.Reshape(gradient, [-1, 1])


def _wide(tensor: Tensor) -> Tensor:
    return in_fp32(tensor, _PER_ROW)


def _on_logits(b: Builder) -> Builder:
    made = b.noting({marks.ON_LOGITS: True})
    if _is_of_the_loss(made.notes):
        made.notes.pop(marks.KEEP_FP32, None)
    return made


def _is_of_the_loss(notes: dict[str, object]) -> bool:
    return notes.get(marks.KEEP_FP32) in (None, marks.COMPUTES_THE_LOSS)


def _mark_upstream(logits: ir.Value) -> None:
    """A graph's own loss starts at the last layer, with the bias, the shift and the reshaping.

    Other arithmetic stays fp32, since no range is measured inside a loss.
    """
    node = logits.producer()
    while node and marks.role(node) is marks.Role.LOSS and _is_of_the_loss(node.meta.data):
        if changes_nothing(node):  # a Cast to fp32 for the loss's sake, which needs it no longer
            node.op_type = "Identity"
            node.attributes.clear()
        if op_name(node) == "Add":
            sources = [value for value in operands(node) if value.const_value is None]
        else:
            sources = operands(node)[:1] if op_name(node) in ops.REARRANGES else []
        if len(sources) != 1:
            return
        node.meta.pop(marks.KEEP_FP32, None)
        node.meta[marks.ON_LOGITS] = True
        node = sources[0].producer()
