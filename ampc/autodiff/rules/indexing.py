"""Gathers and scatters. Indices may repeat, and may be negative."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ampc.autodiff.shapes import (
    Size,
    count,
    in_fp32,
    pad,
    positions,
    reshape,
    reshape_like,
    size,
    sizes,
    unsqueeze,
    zeros,
    zeros_like,
)
from ampc.autodiff.table import Forward, Gradients, gradient_rule
from ampc.graph import marks, ops
from ampc.graph.builder import Tensor
from ampc.graph.query import operands, produced_by
from ampc.graph.tensors import INT64, is_constant, scalar_constant, small_constant
from ampc.support.errors import AmpcError

_ADDS_UP = "adds gradients at repeated indices"
_FEW_ROWS = 4  # as in a table of token types


def scatter_elements(
    dy: Tensor, indices: Tensor, axis: int, shape: Tensor, unique: bool = False
) -> Tensor:
    """The gradient of GatherElements from a tensor of ``shape``."""
    b = (dy if unique else in_fp32(dy, _ADDS_UP)).builder
    blank = zeros(b, shape, dy.dtype)
    total = b.ScatterElements(blank, indices, dy, axis=axis, reduction=None if unique else "add")
    return dy.builder.wrap(total)


def scatter_rows(
    dy: Tensor, indices: Tensor, axis: int, length: Size, unique: bool = False
) -> Tensor:
    """The gradient of Gather along an axis of ``length``."""
    shape = dy.builder.vector(*sizes(dy, 0, axis), length, *sizes(dy, axis + indices.rank))
    return scatter_elements(*_as_elements(dy, indices, axis), axis, shape, unique)


def _as_elements(rows: Tensor, indices: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Operands for ScatterElements. The CPU's ScatterND loses updates when its threads collide."""
    b, depth = rows.builder, indices.rank
    if depth != 1:
        number = count(indices, range(depth))
        rows = reshape(rows, *sizes(rows, 0, axis), number, *sizes(rows, axis + depth))
    column = b.Reshape(indices, [-1, *[1] * (rows.rank - axis - 1)]).cast(ir.DataType.INT32)
    return rows, b.Expand(column, b.shape(rows))


def _row_numbers(indices: Tensor, x: Tensor, batch_dims: int = 0) -> tuple[Tensor, int]:
    """Index tuples as positions along the leading axes of ``x``, and how many axes that is."""
    b, width = x.builder, indices.shape[-1]
    if not isinstance(width, int):
        raise AmpcError("the length of its index tuples is known only at run time")
    columns = [
        unsqueeze(positions(b, size(x, axis)), range(1, indices.rank - 1 - axis))
        for axis in range(batch_dims)
    ]
    indices = b.Where(indices < 0, indices + b.shape(x, batch_dims, batch_dims + width), indices)
    columns += (b.Gather(indices, n, axis=-1) for n in range(width))
    numbers = columns[0]
    for axis, column in enumerate(columns[1:], 1):
        numbers = numbers * b.Squeeze(b.size(x, axis), [0]) + column
    return numbers, len(columns)


def _are_distinct(indices: Tensor) -> bool:
    stated = small_constant(indices.value)
    return (
        stated is not None and bool((stated >= 0).all()) and np.unique(stated).size == stated.size
    )


def _are_positions(indices: Tensor) -> bool:
    """Whether they are distinct constants or a count, or a part of either."""
    while node := produced_by(indices.value, *ops.VIEWS, "Slice"):
        indices = indices.builder.wrap(operands(node)[0])
    if count_up := produced_by(indices.value, "Range"):
        start, _, step = map(scalar_constant, count_up.inputs)
        return start is not None and start >= 0 and step is not None and step > 0
    return _are_distinct(indices)


@gradient_rule("Gather")
def gather(op: Forward, dy: Tensor) -> Gradients:
    x, indices = op.inputs
    axis = op.attribute("axis", 0) % x.rank
    for node in marks.lineage(op.node):
        if (padding := node.meta.data.get(marks.PADDING_ROW)) is not None:
            is_padding = unsqueeze(op.b.Equal(indices, padding), range(indices.rank, dy.rank))
            dy = op.b.Where(is_padding, 0, dy)
    length, picked = size(x, axis), scalar_constant(indices.value)
    if picked is not None and indices.rank <= 1:
        index, row = int(picked), unsqueeze(dy, [axis] * (1 - indices.rank))
        before = index if index >= 0 else length + index
        return pad(row, {axis: (before, length - (index + 1) if index >= 0 else -1 - index)})
    is_small_table = axis == 0 and x.rank == 2 and isinstance(length, int) and length <= _FEW_ROWS
    if is_small_table and indices.rank > 1 and not is_constant(indices.value):
        return _sums_by_row(dy, indices, length)
    return scatter_rows(dy, indices, axis, length, _are_positions(indices))


def _sums_by_row(dy: Tensor, indices: Tensor, length: Size) -> Tensor:
    """In a scatter, all of a batch's tokens would queue to add to the same few rows."""
    b = dy.builder
    rows = b.Mod(b.Reshape(indices, [1, -1]).cast(INT64), length)
    is_in_row = b.Equal(rows, unsqueeze(positions(b, length), [1]))
    return b.Gemm(is_in_row.cast(dy.dtype), b.Flatten(dy, axis=-1))


@gradient_rule("GatherElements")
def gather_elements(op: Forward, dy: Tensor) -> Gradients:
    (x, indices), axis = op.inputs, op.attribute("axis", 0)
    return scatter_elements(dy, indices, axis, op.b.shape(x), unique=indices.shape[axis] == 1)


@gradient_rule("TopK")
def top_k(op: Forward, dy: Tensor) -> Gradients:
    indices = op.b.wrap(op.node.outputs[1])
    return scatter_elements(dy, indices, op.attribute("axis", -1), op.b.shape(op.x), unique=True)


@gradient_rule("GatherND")
def gather_nd(op: Forward, dy: Tensor) -> Gradients:
    x, indices = op.inputs
    numbers, depth = _row_numbers(indices, x, op.attribute("batch_dims", 0))
    return reshape_like(scatter_rows(dy, numbers, 0, count(x, range(depth))), x)


@gradient_rule("Compress")
def compress(op: Forward, dy: Tensor) -> Gradients:
    b, (x, condition), axis = op.b, op.inputs, op.attribute("axis")
    length = count(x, range(x.rank)) if axis is None else size(x, axis)
    kept = b.Compress(positions(b, length), condition, axis=0)
    return reshape_like(scatter_rows(dy, kept, (axis or 0) % x.rank, length, unique=True), x)


@gradient_rule("ScatterElements", "ScatterND")
def scatter(op: Forward, dy: Tensor) -> Gradients:
    reduction = op.attribute("reduction", "none")
    if reduction in ("mul", "max", "min"):
        op = op.in_fp32("finds the entries that a scatter's result came from")
    b, (data, indices, updates) = op.b, op.inputs
    dy, axis = b.wrap(dy), op.attribute("axis")

    def put(into: Tensor, values: Tensor, how: str | None = None) -> Tensor:
        if op.node.op_type == "ScatterElements" or how is None:
            return b.op(op.node.op_type, into, indices, values, axis=axis, reduction=how)
        numbers, depth = _row_numbers(indices, data)
        table = reshape(into, count(data, range(depth)), *sizes(data, depth))
        rows, places = _as_elements(values, numbers, 0)
        return reshape_like(b.ScatterElements(table, places, rows, reduction=how), data)

    def take(source: Tensor) -> Tensor:
        if op.node.op_type == "ScatterND":
            return b.GatherND(source, indices)
        return b.GatherElements(source, indices, axis=axis)

    if reduction == "add":
        return dy, None, take(dy)
    if reduction == "mul":
        is_zero = b.Equal(updates, 0).cast(updates.dtype)
        nonzero = updates + is_zero
        other_zeros = take(put(zeros_like(data), is_zero, "add")) - is_zero
        d_updates = b.Where(other_zeros > 0, 0, take(put(dy * data, nonzero, "mul")) / nonzero)
        return put(dy, updates, "mul"), None, d_updates
    if reduction in ("max", "min"):  # ties share
        best = put(data, updates, reduction)
        stays, wins = (b.Equal(*p).cast(dy.dtype) for p in ((data, best), (updates, take(best))))
        share = dy / put(stays, wins, "add")
        return share * stays, None, take(share) * wins
    d_updates = take(dy)
    if op.needs(2) and not _are_distinct(indices):
        d_updates = b.Where(_survivors(data, updates, put, take), d_updates, 0)
    return put(dy, zeros_like(updates)), None, d_updates


def _survivors(
    data: Tensor, updates: Tensor, put: Callable[..., Tensor], take: Callable[[Tensor], Tensor]
) -> Tensor:
    """Which updates are not overwritten by others at the same index."""
    b = data.builder
    numbers = reshape(positions(b, count(updates, range(updates.rank))), b.shape(updates))
    return b.Equal(take(put(zeros(b, b.shape(data), INT64), numbers)), numbers)
