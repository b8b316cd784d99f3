"""How a model uses its stored tensors: which a gradient reaches, and which belong to layers."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping

import onnx_ir as ir

from ampc.autodiff.table import NO_GRADIENT
from ampc.graph import ops
from ampc.graph.quantization import INTEGER_PRODUCTS, QUANTIZERS, is_dynamic_scale, quantizer_of
from ampc.graph.query import ancestors, element_type, op_name, produced_by, subgraphs
from ampc.graph.tensors import FLOAT, FLOATS

WEIGHT_OPERANDS = {
    **dict.fromkeys(ops.LAYERS, (0, 1, 2)),
    **dict.fromkeys(ops.RECURRENT, (1, 2, 3, 7)),
    **dict.fromkeys(ops.AFFINE_NORMS, (1, 2)),
    "PRelu": (1,),
    **dict.fromkeys(ops.named("", "Attention QAttention"), (1, 2)),
    **dict.fromkeys(ops.named("", "BiasGelu FastGelu"), (1,)),
    **dict.fromkeys(ops.NORMS - ops.AFFINE_NORMS, (2, 3, 4, 5, 6)),
    "com.microsoft.FusedMatMul": (0, 1),
    "com.microsoft.MultiHeadAttention": (3,),
}
_ALL_BUT_THE_FIRST = range(1, 9)
_SETTINGS: dict[str, Container[int]] = {
    **dict.fromkeys(
        ops.named(
            """CastLike Clip DequantizeLinear Dropout NegativeLogLikelihoodLoss Pad QuantizeLinear
            Resize RotaryEmbedding SoftmaxCrossEntropyLoss Upsample""",
            "DequantizeLinear GatherBlockQuantized QuantizeLinear RotaryEmbedding",
        ),
        _ALL_BUT_THE_FIRST,
    ),
    "BatchNormalization": (3, 4),
    **dict.fromkeys(
        ops.named("", "DynamicQuantizeMatMul MatMulIntegerToFloat MatMulNBits"), (2, 3)
    ),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.QAttention": (3, 4),
}
_VIEWS = ops.REARRANGES | {"Cast"}


def is_setting(node: ir.Node, index: int) -> bool:
    """Whether an operand is a bound, a statistic, a quantization scale or the like."""
    return index in _SETTINGS.get(op_name(node), ())


def influences(roots: Iterable[ir.Value]) -> set[ir.Value]:
    """The values that a gradient can reach from ``roots``: floats, and their quantized forms."""
    found: set[ir.Value] = set()
    pending: list[ir.Value | None] = [*roots]
    while pending:
        value = pending.pop()
        if value is None or value in found or not _carries_gradient(value):
            continue
        found.add(value)
        node = value.producer()
        if node is not None and (
            quantizer := quantizer_of(node) or produced_by(value, *QUANTIZERS)
        ):
            pending.append(quantizer.inputs[0])
        elif node is not None and op_name(node) not in NO_GRADIENT:
            pending += (item for at, item in enumerate(node.inputs) if not is_setting(node, at))
            pending += (output for graph in subgraphs(node) for output in graph.outputs)
    return found


def _carries_gradient(value: ir.Value) -> bool:
    if element_type(value) in (None, *FLOATS):
        return not is_dynamic_scale(value)
    return produced_by(value, "DynamicQuantizeLinear", *INTEGER_PRODUCTS) is not None


def cut_off(
    stored: Mapping[str, ir.Value], roots: Iterable[ir.Value], reached: set[ir.Value]
) -> dict[str, list[ir.Node]]:
    """The tensors that change the loss, but only through ops with no slope, and their readers."""
    upstream = ancestors(roots, stop=lambda value: bool(produced_by(value, "Shape", "Size")))
    readers = {
        name: [
            node for node, index in uses(value) if node in upstream and not is_setting(node, index)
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
