"""Reshapes, transposes and their like that cancel or merge."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Tensor
from ampc.graph.query import (
    attribute,
    op_name,
    operand,
    produced_by,
)
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.shapes.symbolic import contents, known_ints
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import SIMPLIFY, rewrite
from ampc.rewrite.simplify.shapes import keeps_shape, like, same

_VIEWS = ops.VIEWS - {"Identity"}


@rewrite("unchanged-shape", SIMPLIFY, lambda op, x: op.one_of(*_VIEWS, "Expand", "Tile")(x, ...))
def unchanged_shape(m: Match) -> Tensor | None:
    return m.x if keeps_shape(m.root, m["x"]) else None


@rewrite("no-padding", SIMPLIFY, lambda op, x, widths: op.Pad(x, widths, ...))
def no_padding(m: Match) -> Tensor | None:
    widths = known_ints(m["widths"])
    return m.x if widths is not None and not any(widths) else None


def _two_views(op: Ops, x: Pattern) -> Pattern:
    view = op.one_of(*_VIEWS)
    return view(view(x, ...).shared(), ...)


@rewrite("view-of-view", SIMPLIFY, _two_views)
def view_of_view(m: Match) -> Tensor | None:
    if keeps_shape(m.root, m["x"]):
        return m.x
    if (target := _constant_target(dims_of(m["x"]), dims_of(m.outputs[0]))) is not None:
        return _reshaped(m, target)
    if m.root.op_type != "Reshape" or not is_literal(m.root):
        return None
    return like(m, m.root, m.x, m.root.inputs[1])


def is_literal(reshape: ir.Node) -> bool:
    """Whether its target copies no size from its operand."""
    wanted = contents(operand(reshape, 1))
    return bool(attribute(reshape, "allowzero") or (wanted and not {0, None} & set(wanted)))


@rewrite("computed-target", SIMPLIFY, lambda op, x, shape: op.Reshape(x, shape))
def computed_target(m: Match) -> Tensor | None:
    if known_ints(m["shape"]) is not None:
        return None
    target = _constant_target(dims_of(m["x"]), dims_of(m.outputs[0]))
    return None if target is None else _reshaped(m, target)


def _scaled_view(op: Ops, x: Pattern, factor: Pattern, shape: Pattern) -> Pattern:
    scaled = (x * factor.scalar()).shared() | (x / factor.scalar()).shared()
    return op.Reshape(scaled.named("scaled"), shape)


@rewrite("scale-after-view", SIMPLIFY, _scaled_view)
def scale_after_view(m: Match) -> Tensor | None:
    """The runtime folds a constant factor into a MatMul, but only from right beside it."""
    scaling = m.node("scaled")
    if not is_only_a_factor(m.outputs[0]):
        return None
    if not keeps_shape(scaling, m["x"]) or marks.KEEP_FP32 in scaling.meta:
        return None
    if not all(node is m.root or op_name(node) == "MatMul" for node in m["scaled"].consumers()):
        return None
    m.b.notes[marks.ORIGINS] += marks.lineage(scaling)
    return m.b.op(scaling.op_type, like(m, m.root, m.x, m.shape), m.number("factor"))


def is_only_a_factor(value: ir.Value) -> bool:
    """Whether only MatMuls read it, perhaps with its last axes swapped."""
    readers, swap = value.consumers(), swapping(len(dims_of(value) or ()))
    return bool(readers) and all(
        order_of(node) == swap and is_only_a_factor(node.outputs[0])
        if op_name(node) == "Transpose"
        else op_name(node) == "MatMul"
        for node in readers
    )


def _swap_and_view(op: Ops, x: Pattern, shape: Pattern) -> Pattern:
    return op.Reshape(op.Transpose(x).named("swapped"), shape)


@rewrite("swap-after-view", SIMPLIFY, _swap_and_view)
def swap_after_view(m: Match) -> Tensor | None:
    """Exporters swap the last axes of keys between two views, which hides it from its neighbour."""
    before, after = dims_of(m["swapped"]) or (), dims_of(m.outputs[0]) or ()
    order = swapping(len(before))
    if len(after) < 2 or order_of(m.node("swapped")) != order or not same(before[-2:], after[-2:]):
        return None
    if not is_literal(m.root):
        return None
    view, readers = produced_by(m["x"], *_VIEWS), m.outputs[0].consumers()
    follows_one = view is not None and produced_by(view.inputs[0], "Transpose") is not None
    if not (follows_one or all(op_name(node) == "Transpose" for node in readers)):
        return None
    order = swapping(len(after))
    viewed = m.b.Reshape(m.x, m.b.Gather(m.shape, order), **m.root.attributes)
    viewed.value.shape = ir.Shape([after[axis] for axis in order])
    return m.b.Transpose(viewed, perm=order)


def swapping(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _two_transposes(op: Ops, x: Pattern) -> Pattern:
    return op.Transpose(op.Transpose(x).shared().named("inner"))


@rewrite("transpose-of-transpose", SIMPLIFY, _two_transposes)
def transpose_of_transpose(m: Match) -> Tensor | None:
    first, second = order_of(m.node("inner")), order_of(m.root)
    if first is None or second is None or second == sorted(second):
        return None
    return m.b.Transpose(m.x, perm=[first[axis] for axis in second])


@rewrite("idle-transpose", SIMPLIFY, lambda op, x: op.Transpose(x))
def idle_transpose(m: Match) -> Tensor | None:
    """One that moves no axis, or only those of size 1."""
    order, dims = order_of(m.root), dims_of(m["x"])
    if order is not None and order == sorted(order):
        return m.x
    if order is None or dims is None:
        return None
    moved = [axis for axis in order if dims[axis] != 1]
    target = _constant_target(dims, tuple(dims[axis] for axis in order))
    return _reshaped(m, target) if target is not None and moved == sorted(moved) else None


def order_of(transpose: ir.Node) -> list[int] | None:
    order, dims = attribute(transpose, "perm"), dims_of(transpose.inputs[0])
    if order is not None:
        return list(order)
    return list(reversed(range(len(dims)))) if dims else None


def _constant_target(source: Dims | None, wanted: Dims | None) -> list[int] | None:
    """A target in which 0 copies sizes or -1 infers one. With both, empty tensors would fail."""
    if wanted is None or 0 in wanted:
        return None
    free = [axis for axis, dim in enumerate(wanted) if not isinstance(dim, int)]
    copied = source is not None and all(same(source[a : a + 1], wanted[a : a + 1]) for a in free)
    if not copied and len(free) > 1:
        return None
    return [dim if isinstance(dim, int) else 0 if copied else -1 for dim in wanted]


def _reshaped(m: Match, target: list[int]) -> Tensor:
    result = m.b.Reshape(m.x, target)
    result.value.shape = m.outputs[0].shape
    return result
