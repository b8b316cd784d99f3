"""Attention's guard against NaN, where its softmax can give none."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, operands
from ampc.graph.tensors import scalar_constant
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import SIMPLIFY, rewrite


def _guarded(op: Ops, scores: Pattern) -> Pattern:
    weights = op.Softmax(scores.where(_holds_no_infinity)).shared()
    return op.Where(op.IsNaN(weights).shared(), 0, weights.named("weights"))


def _holds_no_infinity(scores: ir.Value) -> bool:
    """Whether they are a product, perhaps reshaped, scaled and masked with a finite fill."""
    while (node := scores.producer()) and op_name(node) != "MatMul":
        given = operands(node)
        if fill := node.meta.data.get(marks.FILLS_MASK):
            scores = given[3 - fill.position]
        elif op_name(node) in ops.VIEWS or _is_scaling(node):
            scores = given[0]
        else:
            return False
    return node is not None


def _is_scaling(node: ir.Node) -> bool:
    return op_name(node) in ("Mul", "Div") and bool(scalar_constant(node.inputs[1]))


@rewrite("idle-guard", SIMPLIFY, _guarded)
def idle_guard(m: Match) -> Tensor:
    """It is for a row that is masked with -inf. Here it could only hide an overflow."""
    return m.weights
