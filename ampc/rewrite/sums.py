"""A value's gradients, added up by one kernel and not in pairs."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import operands
from ampc.rewrite.driver import Driver
from ampc.rewrite.legalize import has_kernel
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import LIMITS, rewrite
from ampc.rewrite.simplify.shapes import keeps_shape
from ampc.targets import Target

_MOST_TERMS = 4  # all of them are held until the sum runs


def join_sums(model: ir.Model, target: Target) -> None:
    if has_kernel(target, "Sum", model.opset_imports[""]):
        Driver(model, [one_sum]).sweep()


def _two_sums(op: Ops, last: Pattern) -> Pattern:
    return op.one_of("Add", "Sum")(...).named("partial") + last


@rewrite("one-sum", LIMITS, _two_sums)
def one_sum(m: Match) -> Tensor | None:
    terms = [*operands(m.node("partial")), m["last"]]
    if len(terms) > _MOST_TERMS or not all(keeps_shape(m.root, term) for term in terms):
        return None
    return m.b.Sum(*terms) if all(marks.SUMS_GRADIENTS in n.meta for n in m.nodes) else None
