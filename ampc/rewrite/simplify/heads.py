"""Keys and values that several heads share, used as they are and not copied for each head."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import scalar_constant
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import changes_nothing
from ampc.rewrite.rule import Stage, rewrite
from ampc.rewrite.simplify.shapes import same
from ampc.rewrite.simplify.views import order_of, swapping

FORWARD = Stage("forward")
"""Simplifications of a step's forward pass, which its backward pass then gains from too."""


class _Repeated(NamedTuple):
    source: ir.Value
    """``[batch, groups, 1, length, depth]``"""
    times: int
    is_swapped: bool
    factor: float


def _repeated(value: ir.Value) -> _Repeated | None:
    """Looks through what only scales or transposes each head's matrix, and keeps their order."""
    is_swapped, factor = False, 1.0
    while (node := value.producer()) and marks.STOPS_GRADIENT not in node.meta.data:
        op, source, after = op_name(node), next(iter(operands(node)), value), dims_of(value) or ()
        before = dims_of(source) or ()
        keeps_matrices = len(after) > 2 and same(before[-2:], after[-2:])
        if op == "Expand" and len(before) == len(after) == 5 and keeps_matrices:
            is_repeat = before[2] == 1 and same(before[:2], after[:2])
            times = after[2] if is_repeat and isinstance(after[2], int) else 1
            return _Repeated(source, times, is_swapped, factor) if times > 1 else None
        if op == "Transpose" and order_of(node) == swapping(len(after)):
            is_swapped = not is_swapped
        elif op == "Mul" and same(before, after) and (number := scalar_constant(node.inputs[1])):
            factor *= number
        elif not ((op in ops.VIEWS or changes_nothing(node)) and keeps_matrices):
            break
        value = source
    return None


@rewrite("shared-heads", FORWARD, lambda op, left, right: op.MatMul(left, right), opset=15)
def shared_heads(m: Match) -> Tensor | None:
    """The heads of a group become the rows of one matrix."""
    lefts, rights = dims_of(m["left"]) or (), dims_of(m["right"]) or ()
    if len(lefts) != 4 or len(rights) != 4 or not same(lefts[:2], rights[:2]):
        return None
    if (found := _repeated(m["right"])) is None:
        return None
    b, left, source = m.b, m.left, m.b.wrap(found.source)
    groups = b.size(source, 0) * b.size(source, 1)
    right = b.Reshape(source, b.vector(groups, b.shape(source, 3)), allowzero=1) * found.factor
    if found.is_swapped:
        right = b.Transpose(right, perm=[0, 2, 1])
    rows = b.vector(groups, b.size(left, 2) * found.times, b.size(left, 3))
    product = b.Reshape(left, rows, allowzero=1) @ right
    return b.Reshape(product, b.vector(b.shape(left, 0, 3), b.size(right, 2)), allowzero=1)
