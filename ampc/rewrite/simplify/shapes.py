"""Questions about shapes that several simplifications ask."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.rewrite.match import Match


def same(left: Dims | None, right: Dims | None) -> bool:
    return left is not None and None not in left and left == right


def keeps_shape(node: ir.Node, value: ir.Value | None) -> bool:
    return same(dims_of(value), dims_of(node.outputs[0]))


def like(m: Match, node: ir.Node, *inputs: ir.Value | Tensor | None) -> Tensor:
    """The node again, on other operands, with a result of the same shape."""
    result = m.b.op(node.op_type, *inputs, **node.attributes)
    result.value.shape = node.outputs[0].shape or result.value.shape
    return result
