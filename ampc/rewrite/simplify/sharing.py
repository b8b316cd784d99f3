"""Using what an earlier node has computed already."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Tensor
from ampc.graph.shapes.symbolic import contents
from ampc.graph.tensors import small_constant
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import ANYTHING, Ops, Pattern
from ampc.rewrite.rule import SIMPLIFY, rewrite
from ampc.rewrite.simplify.sizes import Sizes

SEEN = "seen"
"""In the memo: the first node of each kind in the graph at hand."""


def _holds_sizes(op: Ops) -> Pattern:
    return ANYTHING.where(lambda value: contents(value) is not None)


@rewrite("fold-sizes", SIMPLIFY, _holds_sizes)
def fold_sizes(m: Match) -> Tensor | None:
    sizes: Sizes = m.scope.memo[Sizes]
    return sizes.fold(m.b, m.root)


@rewrite("share-subexpression", SIMPLIFY, lambda op: ANYTHING)
def share_subexpression(m: Match) -> list[Tensor] | None:
    """Forward nodes are earlier than backward ones, so it is they that stay."""
    node = m.root
    if node.op_type == "Constant":
        return None
    inputs = [_operand_key(value) for value in node.inputs]
    key = (
        node.op_type,
        frozenset(inputs)
        if node.op_type in ops.COMMUTATIVE and len(inputs) == 2
        else tuple(inputs),
        frozenset(map(_attribute_key, node.attributes.values())),
        tuple(bool(value.name) for value in node.outputs),
        marks.KEEP_FP32 in node.meta.data,
        marks.SUMS_GRADIENTS in node.meta.data,
        node.meta.data.get(marks.FILLS_MASK),
    )
    first = m.scope.memo[SEEN].setdefault(key, node)
    if first is node or marks.role(first) not in (marks.role(node), marks.Role.FORWARD):
        return None
    return [m.b.wrap(value) for value in first.outputs]


def _operand_key(value: ir.Value | None) -> Hashable:
    array = small_constant(value)
    if array is None or array.dtype.kind in "OSU":
        return value
    return array.dtype, array.shape, array.tobytes()


def _attribute_key(item: ir.Attr) -> Hashable:
    if item.type == ir.AttributeType.TENSOR:
        return item.name, item.value.dtype, item.value.shape.numpy(), item.value.tobytes()
    return item.name, repr(item.value)
