"""The built-in losses. Each is a mean, and is built in fp32."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import fresh_name, remove_node
from ampc.graph.query import (
    ancestors,
    attribute,
    name_of,
    op_name,
    operand,
    operands,
    produced_by,
    values,
)
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, FLOATS, INT64, dtype_name, scalar_constant
from ampc.step.manifest import CAUSAL_LM, CROSS_ENTROPY, Objective
from ampc.support.errors import AmpcError

LABELS = "labels"
IGNORE_INDEX = -100

_ELEMENTWISE: dict[str, Callable[[Builder, Tensor, Tensor], Tensor]] = {
    "mse": lambda b, x, y: b.Mul(*[x - y] * 2),
    "l1": lambda b, x, y: b.Abs(x - y),
    "bce_with_logits": lambda b, x, y: b.Softplus(x) - x * y,
}
KINDS = (CROSS_ENTROPY, CAUSAL_LM, *_ELEMENTWISE)
CLASS_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
NOTES = {marks.ROLE: marks.Role.LOSS, marks.KEEP_FP32: marks.COMPUTES_THE_LOSS}


def build_loss(
    b: Builder,
    objective: Objective,
    prediction: Tensor,
    labels: Tensor,
    *,
    class_weights: Sequence[float] = (),
) -> tuple[Tensor, Tensor | None]:
    """The loss, and the count that it is a mean over, where that depends on the labels."""
    prediction = prediction.cast(FLOAT)
    if not objective.has_classes:
        return b.ReduceMean(_ELEMENTWISE[objective.kind](b, prediction, labels), keepdims=0), None
    axis, smoothing = objective.class_axis, objective.label_smoothing
    weights = b.constant(class_weights, FLOAT) if class_weights else None
    ignored, classes, shares = counted(
        b, targets(b, objective, labels), objective.ignore_index, weights
    )
    log_p = b.LogSoftmax(prediction, axis=axis)
    picked = b.GatherElements(log_p, b.Unsqueeze(classes, [axis]), axis=axis)
    if weights is not None:
        picked *= b.Unsqueeze(shares, [axis])
    if smoothing:
        if weights is not None:
            log_p *= np.reshape(class_weights, [-1, *[1] * (-axis - 1)])
        picked = (1 - smoothing) * picked + smoothing * b.ReduceMean(log_p, [axis])
    count = b.ReduceSum(shares, keepdims=0)
    total = b.ReduceSum(b.Where(ignored, 0.0, b.Squeeze(picked, [axis])), keepdims=0)
    # A batch with no label left has a loss of 0.
    divisor = b.Max(count, 1.0) if weights is None else b.Where(count > 0.0, count, 1.0)
    return -total / divisor, count


def targets(b: Builder, objective: Objective, labels: Tensor) -> Tensor:
    """The class that each position should predict. Shifting these spares a copy of the logits."""
    labels = labels.cast(INT64)
    if objective.kind != CAUSAL_LM:
        return labels
    last = b.Expand(b.constant(objective.ignore_index), b.Shape(b.Slice(labels, [0], [1], [-1])))
    shifted = b.Concat(b.Slice(labels, [1], [2**63 - 1], [-1]), last, axis=-1)
    return b.Reshape(shifted, b.shape(labels), allowzero=1)  # so that its shape can be proved


def counted(
    b: Builder, labels: Tensor, ignore_index: int | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """For each label: whether it is ignored, a class that exists, and its weight in the mean."""
    ignored = b.Equal(labels, IGNORE_INDEX if ignore_index is None else ignore_index)
    classes = b.Where(ignored, 0, labels)
    shares = (~ignored).cast(FLOAT)
    return ignored, classes, shares if weights is None else shares * b.Gather(weights, classes)


def attach_loss(
    model: ir.Model, objective: Objective, prediction: ir.Value, class_weights: Sequence[float]
) -> tuple[Tensor, Tensor | None, Objective]:
    """Add the labels and the loss."""
    b = Builder(model, prefix="loss", notes=NOTES)
    dims = dims_of(prediction)
    if not isinstance(prediction.type, ir.TensorType) or prediction.dtype not in FLOATS:
        raise AmpcError(
            f"{objective.kind} needs a float tensor, and {prediction.name!r} is not one"
        )
    if objective.has_classes:
        objective = _with_classes(_with_checked_axis(objective, prediction), prediction)
        if class_weights and objective.classes != len(class_weights):
            raise AmpcError(
                f"class_weights has {len(class_weights)} numbers, but {prediction.name!r} has "
                f"{objective.classes or 'no fixed number of'} classes"
            )
        axis = objective.class_axis
        labels = _labels(b, INT64, dims and dims[:axis] + dims[axis:][1:])
    else:
        labels = _labels(b, FLOAT, dims)
    return *build_loss(
        b, objective, b.wrap(prediction), labels, class_weights=class_weights
    ), objective


def _with_checked_axis(objective: Objective, logits: ir.Value) -> Objective:
    """With the class axis counted from the end."""
    kind, axis, dims = objective.kind, objective.class_axis, dims_of(logits)
    if dims is None:
        if axis >= 0:
            raise AmpcError(f"the rank of {logits.name!r} is unknown; give a negative class_axis")
        return objective
    shape = f"{logits.name!r} has shape {list(dims)}"
    if dims and not -len(dims) <= axis < len(dims):
        raise AmpcError(f"class_axis is {axis}, but {shape}")
    if not dims or dims[axis] == 1:
        place = "the last axis" if axis == -1 else f"axis {axis}"
        raise AmpcError(
            f"{kind} needs two or more classes on {place}, and {shape}; "
            "for one logit use bce_with_logits"
        )
    if kind == CAUSAL_LM:
        positions = dims[-2:-1] if axis % len(dims) == len(dims) - 1 else dims[-1:]
        if positions in ((), (1,)):
            raise AmpcError(f"causal_lm needs logits for two or more positions, and {shape}")
    return dataclasses.replace(objective, class_axis=axis % len(dims) - len(dims))


def probabilities_behind(logits: ir.Value) -> ir.Node | None:
    """The Softmax or Sigmoid whose numbers ``logits`` holds, in whatever order."""
    node = logits.producer()
    while node is not None and op_name(node) not in ("Softmax", "Sigmoid"):
        given = operands(node)
        if op_name(node) in ops.REARRANGES | ops.PICKS | {"Cast", "Dropout", "Clip"}:
            node = given[0].producer()
            continue
        neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(op_name(node))
        rest = [value for value in given if neutral is None or scalar_constant(value) != neutral]
        is_copy = len(rest) == 1 and (neutral is not None or op_name(node) == "Concat")
        node = rest[0].producer() if is_copy else None
    return node


def class_losses(graph: ir.Graph, loss: ir.Value) -> dict[ir.Node, Objective]:
    """The standard's loss nodes in a graph's own loss, whose labels come from the batch alone."""
    found, upstream = {}, ancestors([loss])
    for node in graph:
        if op_name(node) not in CLASS_LOSSES or node not in upstream:
            continue
        scores, labels = operands(node)[:2]
        makers = ancestors([labels])
        read = [labels, *(value for maker in makers for value in operands(maker))]
        is_fed = any(value.is_graph_input() and value.dtype not in FLOATS for value in read)
        is_fed = is_fed and len(dims_of(scores) or (0, 0)) > 1
        if is_fed and not any(op_name(n) in ops.HEAVY or ops.is_random(n) for n in makers):
            names, ignored = (name_of(scores), name_of(labels)), attribute(node, "ignore_index")
            objective = Objective(CROSS_ENTROPY, *names, ignored, class_axis=1)
            found[node] = _with_classes(objective, scores)
    return found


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
    dims = dims_of(logits)
    classes = dims[objective.class_axis] if dims else None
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
