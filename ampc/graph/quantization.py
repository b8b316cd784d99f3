"""Where a graph rounds floats to integers, and where it turns them back."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ampc.graph.ops import SHAPE_READERS, named
from ampc.graph.query import op_name, operands, produced_by

QUANTIZERS = named("QuantizeLinear DynamicQuantizeLinear", "QuantizeLinear")
DEQUANTIZERS = named("DequantizeLinear", "DequantizeLinear")
INTEGER_PRODUCTS = named("MatMulInteger ConvInteger")


def quantizer_of(node: ir.Node) -> ir.Node | None:
    """If ``node`` dequantizes what another node of its graph has just quantized, that other."""
    if op_name(node) not in DEQUANTIZERS:
        return None
    value = operands(node)[0]
    while (copy := produced_by(value, "Cast", "Identity")) and value.type == operands(copy)[0].type:
        value = operands(copy)[0]
    source = produced_by(value, *QUANTIZERS)
    return source if source is not None and source.graph is node.graph else None


def is_dynamic_scale(value: ir.Value | None) -> bool:
    """Whether it is the scale that DynamicQuantizeLinear chose, or that times a weight's."""
    factors = operands(node) if (node := produced_by(value, "Mul")) else [value]
    return any(
        factor is not None and produced_by(factor, "DynamicQuantizeLinear") and factor.index() == 1
        for factor in factors
    )


def integer_readers(quantizer: ir.Node) -> Iterator[ir.Node]:
    """The nodes that read the quantizer's result, other than to dequantize it."""
    pending = [quantizer.outputs[0]]
    while pending:
        value = pending.pop()
        for node in value.consumers():
            if op_name(node) in ("Cast", "Identity") and node.outputs[0].type == value.type:
                pending.append(node.outputs[0])
            elif quantizer_of(node) is not quantizer and op_name(node) not in SHAPE_READERS:
                yield node
