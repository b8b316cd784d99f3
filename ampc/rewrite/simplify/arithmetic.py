"""Arithmetic that does nothing, or more than it needs to."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import (
    attribute,
    element_type,
    is_float_cast,
    operands,
)
from ampc.graph.shapes.dims import broadcast, dims_of
from ampc.graph.tensors import is_constant
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import ANYTHING, Ops, Pattern, changes_nothing
from ampc.rewrite.rule import SIMPLIFY, rewrite
from ampc.rewrite.simplify.shapes import keeps_shape, like, same


@rewrite("copy", SIMPLIFY, lambda op, x: op.Identity(x) | op.Cast(x))
def copy(m: Match) -> Tensor | None:
    if is_float_cast(m.root) and marks.ORIGINS not in m.root.meta and not is_constant(m["x"]):
        return None  # the model's own Cast keeps its type, which the planner must get to see
    return m.x if changes_nothing(m.root) else None


@rewrite("lone-operand", SIMPLIFY, lambda op, x: op.one_of("Concat", "Sum", "Max", "Min")(x))
def lone_operand(m: Match) -> Tensor:
    return m.x


@rewrite("neutral-operand", SIMPLIFY, lambda op, x: x + 0 | x - 0 | x * 1 | x / 1)
def neutral_operand(m: Match) -> Tensor | None:
    return m.x if keeps_shape(m.root, m["x"]) else None


@rewrite("double-negation", SIMPLIFY, lambda op, x: -op.Neg(x).shared())
def double_negation(m: Match) -> Tensor:
    return m.x


def _scatter_and_sum(op: Ops, other: Pattern, indices: Pattern, rows: Pattern) -> Pattern:
    blank = op.ConstantOfShape(...).shared().named("blank")
    return op.ScatterElements(blank, indices, rows, reduction="add").named("scattered") + other


@rewrite("scatter-into-sum", SIMPLIFY, _scatter_and_sum)
def scatter_into_sum(m: Match) -> Tensor | None:
    """A tied embedding's rows can be added straight to its other gradient, with no blank table."""
    fill, scatter = attribute(m.node("blank"), "value"), m.node("scattered")
    is_blank = fill is not None and not fill.numpy().any()
    if not (is_blank and keeps_shape(m.root, m["other"]) and keeps_shape(m.root, m["scattered"])):
        return None
    m.b.notes[marks.ORIGINS] = marks.lineage(scatter)
    return like(m, scatter, m.other, m.indices, m.rows)


def _scatter_at_widened(
    op: Ops, x: Pattern, indices: Pattern, shape: Pattern, rows: Pattern
) -> Pattern:
    narrow = indices.where(lambda value: element_type(value) == ir.DataType.INT32)
    return op.ScatterElements(x, op.Reshape(op.Cast(narrow).shared(), shape).named("view"), rows)


@rewrite("narrow-indices", SIMPLIFY, _scatter_at_widened)
def narrow_indices(m: Match) -> Tensor:
    """A scatter takes int32 indices as they are."""
    return like(m, m.root, m.x, like(m, m.node("view"), m.indices, m.shape), m.rows)


def _on_an_expansion(op: Ops, x: Pattern, shape: Pattern) -> Pattern:
    wide = op.Expand(x, shape).shared().named("wide")
    binary = op.one_of("Add", "Sub", "Mul", "Div")
    return binary(wide, ANYTHING) | op.one_of("Sub", "Div")(ANYTHING, wide) | -wide


@rewrite("late-expand", SIMPLIFY, _on_an_expansion)
def late_expand(m: Match) -> Tensor | None:
    """Arithmetic broadcasts by itself, and is cheaper before an Expand than after it."""
    others = operands(m.root)
    index = others.index(m["wide"])
    del others[index]
    narrow = [*others[:index], m["x"], *others[index:]]
    shapes = [dims for dims in map(dims_of, narrow) if dims is not None]
    if len(shapes) == len(narrow) and same(broadcast(shapes), dims_of(m.outputs[0])):
        return like(m, m.root, *narrow)
    if marks.role(m.root) == marks.Role.BACKWARD and all(dims_of(x) == () for x in others):
        return like(m, m.node("wide"), m.b.op(m.root.op_type, *narrow), m.shape)
    return None
