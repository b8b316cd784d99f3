"""How a model uses its stored tensors: which a gradient reaches, and which belong to layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from ampc.autodiff.table import NO_GRADIENT
from ampc.graph import ops
from ampc.graph.query import ancestors, element_type, op_name, produced_by, subgraphs
from ampc.graph.tensors import FLOAT, FLOATS

WEIGHT_OPERANDS = {
    **dict.fromkeys(ops.LAYERS, (0, 1, 2)),
    **dict.fromkeys(ops.RECURRENT, (1, 2, 3, 7)),
    **dict.fromkeys(ops.AFFINE_NORMS, (1, 2)),
    "PRelu": (1,),
}
FIRST_SETTING = {
    **dict.fromkeys(
        ("Clip", "Dropout", "Pad", "Resize", "Upsample", "CastLike", "RotaryEmbedding",
         "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "QuantizeLinear",
         "DequantizeLinear"), 1),
    "BatchNormalization": 3,
}  # fmt: skip
"""By op, the operand from which on all are settings or statistics."""
_VIEWS = ops.REARRANGES | {"Cast"}


def influences(roots: Iterable[ir.Value]) -> set[ir.Value]:
    """The float values that a gradient can reach from ``roots``."""
    found: set[ir.Value] = set()
    pending: list[ir.Value | None] = [*roots]
    while pending:
        value = pending.pop()
        if value is None or value in found or element_type(value) not in (None, *FLOATS):
            continue
        found.add(value)
        if (node := value.producer()) is not None and op_name(node) not in NO_GRADIENT:
            pending += node.inputs[: FIRST_SETTING.get(op_name(node))]
            pending += (output for graph in subgraphs(node) for output in graph.outputs)
    return found


def cut_off(
    stored: Mapping[str, ir.Value], roots: Iterable[ir.Value], reached: set[ir.Value]
) -> dict[str, list[ir.Node]]:
    """The tensors that change the loss, but only through ops with no slope, and their readers."""
    upstream = ancestors(roots, stop=lambda value: bool(produced_by(value, "Shape", "Size")))
    readers = {
        name: [
            node
            for node, index in uses(value)
            if node in upstream and index < FIRST_SETTING.get(op_name(node), index + 1)
        ]
        for name, value in stored.items()
        if value not in reached and value.dtype == FLOAT
    }
    return {name: found for name, found in readers.items() if found}


def is_layer_weight(value: ir.Value) -> bool:
    """Whether ``value`` is read, after a layer's input, as its weight, bias or statistics."""
    return value.dtype == FLOAT and any(
        index > 0
        and (index in WEIGHT_OPERANDS.get(op_name(node), ()) or "Normalization" in node.op_type)
        for node, index in uses(value)
    )


def weights_by_bias(weights: Mapping[str, ir.Value]) -> dict[str, str]:
    """For each of these that is a layer's bias, the one that is that layer's weight."""
    operand = {use: name for name, value in weights.items() for use in uses(value)}
    found = {}
    for (node, index), name in operand.items():
        layer = node if index == 2 and op_name(node) in WEIGHT_OPERANDS else None
        if op_name(node) == "Add" and len(weights[name].shape or ()) == 1:
            layer = produced_by(node.inputs[1 - index], *ops.LAYERS)
        if layer is not None and op_name(layer) not in ops.RECURRENT and (layer, 1) in operand:
            found[name] = operand[layer, 1]
    return found


def uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """The nodes that compute with ``value``, or with a view of it, and as which operand."""
    pending = [value]
    while pending:
        for node, index in pending.pop().uses():
            if op_name(node) in _VIEWS and index == 0:
                pending.append(node.outputs[0])
            elif op_name(node) not in ("Shape", "Size"):
                yield node, index
