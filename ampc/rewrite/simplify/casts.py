"""Removing casts that change nothing."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import (
    element_type,
    is_float_cast,
)
from ampc.graph.tensors import FLOAT, LOW
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern, changes_nothing
from ampc.rewrite.rule import CLEAN, of_stage, rewrite


def remove_redundant_casts(model: ir.Model, journal: Journal | None = None) -> bool:
    """Whether any went. The caller prunes."""
    return Driver(model, of_stage(CLEAN), journal).sweep() > 0


def _widened_and_cast(op: Ops, x: Pattern) -> Pattern:
    narrow = x.where(lambda value: element_type(value) in LOW)
    return op.Cast(op.Cast(narrow, to=int(FLOAT)).shared())


@rewrite("cast-of-widened", CLEAN, _widened_and_cast)
def cast_of_widened(m: Match) -> Tensor | None:
    """Widening is exact."""
    return m.amended(m.x) if is_float_cast(m.root) else None


@rewrite("idle-cast", CLEAN, lambda op, x: op.Cast(x))
def idle_cast(m: Match) -> Tensor | None:
    if not (is_float_cast(m.root) and changes_nothing(m.root)):
        return None
    return m.b.Identity(m.x) if m.outputs[0].is_graph_output() else m.x


@rewrite("repeated-cast", CLEAN, lambda op, x: op.Cast(x))
def repeated_cast(m: Match) -> Tensor | None:
    if not is_float_cast(m.root):
        return None
    first = m.scope.memo.setdefault((m.root.graph, m["x"], m.attribute("to")), m.outputs[0])
    return None if first is m.outputs[0] else m.b.wrap(first)
