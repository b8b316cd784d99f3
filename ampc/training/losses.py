"""The built-in losses. Each is a mean, computed in fp32."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import fresh_name, remove_node
from ampc.graph.query import attribute, name_of, operand, operands, produced_by, values
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, FLOATS, INT64, dtype_name
from ampc.step.manifest import Objective
from ampc.support.errors import AmpcError

LABELS = "labels"
CROSS_ENTROPY = "cross_entropy"
IGNORE_INDEX = -100

_ELEMENTWISE: dict[str, Callable[[Builder, Tensor, Tensor], Tensor]] = {
    "mse": lambda b, x, y: b.Mul(*[x - y] * 2),
    "l1": lambda b, x, y: b.Abs(x - y),
    "bce_with_logits": lambda b, x, y: b.Softplus(x) - x * y,
}
KINDS = (CROSS_ENTROPY, *_ELEMENTWISE)
NOTES = {marks.ROLE: marks.Role.LOSS, marks.KEEP_FP32: "it computes the loss"}


def build_loss(
    b: Builder, objective: Objective, prediction: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The loss, and the count that it is a mean over, where that depends on the labels."""
    prediction = prediction.cast(FLOAT)
    if objective.kind != CROSS_ENTROPY:
        return b.ReduceMean(_ELEMENTWISE[objective.kind](b, prediction, labels), keepdims=0), None
    labels, smoothing = labels.cast(INT64), objective.label_smoothing
    ignored = b.Equal(labels, objective.ignore_index)
    log_p = b.LogSoftmax(prediction, axis=-1)
    picked = b.GatherElements(log_p, b.Unsqueeze(b.Where(ignored, 0, labels), [-1]), axis=-1)
    if smoothing:
        picked = (1 - smoothing) * picked + smoothing * b.ReduceMean(log_p, [-1])
    count = b.ReduceSum((~ignored).cast(FLOAT), keepdims=0)
    total = b.ReduceSum(b.Where(ignored, 0.0, b.Squeeze(picked, [-1])), keepdims=0)
    return -total / b.Max(count, 1.0), count  # a batch with no label left has a loss of 0


def attach_loss(
    model: ir.Model, objective: Objective, prediction: ir.Value
) -> tuple[Tensor, Tensor | None, Objective]:
    """Add the labels and the loss."""
    b = Builder(model, prefix="loss", notes=NOTES)
    dims = dims_of(prediction)
    if not isinstance(prediction.type, ir.TensorType) or prediction.dtype not in FLOATS:
        raise AmpcError(
            f"{objective.kind} needs a float tensor, and {prediction.name!r} is not one"
        )
    if objective.kind == CROSS_ENTROPY:
        if dims is not None and dims[-1:] in ((), (1,)):
            raise AmpcError(
                f"cross_entropy needs two or more classes on the last axis, and "
                f"{prediction.name!r} has shape {list(dims)}; for one logit use bce_with_logits"
            )
        objective = _with_classes(objective, prediction)
        labels = _labels(b, INT64, dims and dims[:-1])
    else:
        labels = _labels(b, FLOAT, dims)
    return *build_loss(b, objective, b.wrap(prediction), labels), objective


def recognize_loss(loss: ir.Value) -> Objective | None:
    """The settings of a SoftmaxCrossEntropyLoss node that ``cross_entropy`` can stand for."""
    node = produced_by(loss, "SoftmaxCrossEntropyLoss")
    if node is None or operand(node, 2) or attribute(node, "reduction", "mean") != "mean":
        return None
    logits, labels = operands(node)
    is_log_p_read = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
    if is_log_p_read or len(dims_of(logits) or ()) != 2 or not labels.is_graph_input():
        return None
    ignored = attribute(node, "ignore_index", IGNORE_INDEX)
    return _with_classes(
        Objective(CROSS_ENTROPY, name_of(logits), name_of(labels), ignored), logits
    )


def rebuild_loss(model: ir.Model, loss: ir.Value, objective: Objective) -> Tensor | None:
    """Replace a recognized node, for which CUDA has no kernel. Returns the count of labels."""
    node = loss.producer()
    assert node is not None
    b = Builder.replacing(model, node).noting(NOTES)
    rebuilt, count = build_loss(b, objective, *map(b.wrap, operands(node)))
    b.replace(loss, rebuilt)
    remove_node(node)
    return count


def _with_classes(objective: Objective, logits: ir.Value) -> Objective:
    classes = (dims_of(logits) or (None,))[-1]
    return dataclasses.replace(objective, classes=classes if isinstance(classes, int) else None)


def _labels(b: Builder, dtype: ir.DataType, dims: tuple[object, ...] | None) -> Tensor:
    for value in values(b.graph):
        if value.name == LABELS and value not in b.graph.inputs:
            raise AmpcError(
                f"the model has a tensor named {LABELS!r}, which the loss needs for its input; "
                "rename that tensor"
            )
    for value in b.graph.inputs:
        if value.name == LABELS:
            has = dims_of(value)
            if value.dtype != dtype or (has and dims is not None and len(has) != len(dims)):
                raise AmpcError(
                    f"the model's own input {LABELS!r} does not suit the loss, which needs "
                    f"{dtype_name(dtype)} of shape {list(dims or ())}"
                )
            return b.wrap(value)
    labels = b.input(fresh_name(b.model, LABELS), dtype, dims)
    labels.value.name = LABELS  # even if a node has that name
    return labels
