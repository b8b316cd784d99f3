"""Reductions, global pools and cumulative sums."""

from __future__ import annotations

from ampc.autodiff.rules.indexing import scatter_elements
from ampc.autodiff.shapes import (
    count,
    divide_by_count,
    expand_like,
    inverse,
    reshape,
    reshape_like,
    sizes,
    sum_over,
    transpose,
    unsqueeze,
)
from ampc.autodiff.table import Forward, Gradients, gradient_rule
from ampc.graph.builder import Tensor
from ampc.graph.shapes.dims import dims_of
from ampc.support.errors import AmpcError


def _axes(op: Forward) -> list[int]:
    if op.node.op_type.startswith("Global"):
        return list(range(2, op.x.rank))
    axes = op.axes(1)
    if axes is None:
        return [] if op.attribute("noop_with_empty_axes") else list(range(op.x.rank))
    return sorted(set(axes))


def _kept(op: Forward, reduced: Tensor) -> Tensor:
    """A result or its gradient, in a shape that broadcasts against the operand."""
    if op.attribute("keepdims", 1) or dims_of(reduced.value) == ():
        return reduced
    axes = op.optional(1)
    return reduced if axes is None or axes.shape == (0,) else op.b.Unsqueeze(reduced, axes)


@gradient_rule("ReduceSum")
def reduce_sum(op: Forward, dy: Tensor) -> Gradients:
    return expand_like(_kept(op, dy), op.x)


@gradient_rule("ReduceMean", "GlobalAveragePool")
def reduce_mean(op: Forward, dy: Tensor) -> Gradients:
    b = op.b
    try:
        number = count(op.x, _axes(op))
    except AmpcError:  # the axes or the rank are known only at run time
        number = b.Unsqueeze(b.Size(op.x) / b.Max(b.Size(op.y), 1), [0])
    return expand_like(_kept(op, divide_by_count(dy, number)), op.x)


@gradient_rule("ReduceSumSquare")
def reduce_sum_square(op: Forward, dy: Tensor) -> Gradients:
    return _kept(op, dy * 2.0) * op.x


@gradient_rule("ReduceL1")
def reduce_l1(op: Forward, dy: Tensor) -> Gradients:
    return _kept(op, dy) * op.b.Sign(op.x)


@gradient_rule("ReduceL2")
def reduce_l2(op: Forward, dy: Tensor) -> Gradients:
    length = op.b.Where(op.y > 0, op.y, 1)  # the gradient at the origin is zero
    return _kept(op, dy) * (op.x / _kept(op, length))


@gradient_rule("ReduceLogSum")
def reduce_log_sum(op: Forward, dy: Tensor) -> Gradients:
    return expand_like(_kept(op, dy * op.b.Exp(-op.y)), op.x)


@gradient_rule("ReduceLogSumExp")
def reduce_log_sum_exp(op: Forward, dy: Tensor) -> Gradients:
    return _kept(op, dy) * op.b.Exp(op.x - _kept(op, op.y))


@gradient_rule("ReduceProd")
def reduce_prod(op: Forward, dy: Tensor) -> Gradients:
    op, axes = op.in_fp32("divides a long product"), _axes(op)
    if not axes:
        return dy
    b, x = op.b, op.x
    is_zero = b.Equal(x, 0).cast(x.dtype)
    nonzero = x + is_zero
    other_zeros = sum_over(is_zero, axes) - is_zero
    return b.Where(other_zeros > 0, 0, b.ReduceProd(nonzero, axes) / nonzero * _kept(op, dy))


@gradient_rule("ReduceMax", "ReduceMin", "GlobalMaxPool")
def reduce_extremum(op: Forward, dy: Tensor) -> Gradients:
    """The first of equal entries wins. Comparing with the result would fail once it is rounded."""
    b, x, axes = op.b, op.x, _axes(op)
    if not axes:
        return dy
    find = "ArgMin" if op.node.op_type == "ReduceMin" else "ArgMax"
    if len(axes) == 1:
        winners = b.op(find, x, axis=axes[0])
        kept = dy if dy.rank == x.rank else unsqueeze(dy, axes)
        return scatter_elements(kept, winners, axes[0], b.shape(x), unique=True)
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = transpose(x, order)
    rows = reshape(moved, *sizes(moved, 0, -len(axes)), count(x, axes))
    winners = b.op(find, rows, axis=-1)
    d_rows = scatter_elements(reshape_like(dy, winners), winners, -1, b.shape(rows), unique=True)
    return transpose(reshape_like(d_rows, moved), inverse(order))


@gradient_rule("CumSum")
def cumulative_sum(op: Forward, dy: Tensor) -> Gradients:
    reverse = 1 - op.attribute("reverse", 0)
    return op.b.CumSum(dy, op.inputs[1], exclusive=op.attribute("exclusive"), reverse=reverse)
