"""Pairs of nodes that a runtime turns into one kernel, unless a Cast lands between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import op_name, operands
from ampc.graph.tensors import scalar_constant


@dataclass(frozen=True)
class Fusion:
    first: frozenset[str]
    second: frozenset[str]
    """The only reader of the first."""
    holds: Callable[[ir.Node, ir.Node], bool] = lambda first, second: True


def _is_scaling(node: ir.Node) -> bool:
    has_scalar = any(scalar_constant(value) is not None for value in node.inputs)
    return op_name(node) in ("Mul", "Div") and has_scalar


def _gates_itself(sigmoid: ir.Node, product: ir.Node) -> bool:
    x = operands(sigmoid)[0]
    before = x.producer()
    sources = {x, *(before.inputs if before and _is_scaling(before) else ())}
    return not sources.isdisjoint(product.inputs)


_MATMUL, _ADD, _SCALINGS, _SIGMOID = map(ops.named, ("MatMul", "Add", "Mul Div", "Sigmoid"))

PRODUCT_AND_BIAS = Fusion(
    _MATMUL, _ADD, lambda _, add: any(value.const_value is not None for value in operands(add))
)
SCALED_PRODUCT = (
    Fusion(_SCALINGS, _MATMUL, lambda scaling, _: _is_scaling(scaling)),
    Fusion(_MATMUL, _SCALINGS, lambda _, scaling: _is_scaling(scaling)),
)
BIAS_AND_GELU = Fusion(_ADD, ops.named("Gelu", "Gelu FastGelu"))
SKIP_AND_NORM = Fusion(_ADD, ops.named("LayerNormalization"))
BIAS_AND_SOFTMAX = Fusion(_ADD, ops.named("Softmax"))
QUICK_GELU = (
    Fusion(_SCALINGS, _SIGMOID, lambda scaling, _: _is_scaling(scaling)),
    Fusion(_SIGMOID, ops.named("Mul"), _gates_itself),
)
CONV_AND_ACTIVATION = Fusion(
    ops.named("Conv"), ops.named("Clip HardSigmoid HardSwish LeakyRelu Relu Sigmoid Tanh")
)
