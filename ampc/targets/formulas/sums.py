"""Sums that are added up in 16 bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import op_name
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.reductions import reduced_axes
from ampc.graph.tensors import FLOAT, INT64
from ampc.targets.arithmetic import Formula, Kernel

Adder = Callable[[Kernel, Tensor], Tensor]
"""Adds up the rows of a matrix."""


def in_fp32(k: Kernel, rows: Tensor) -> Tensor:
    return k.wide.ReduceSum(rows, [0], keepdims=0)


def in_order(k: Kernel) -> Tensor:
    """Of a Sum's operands, with each total rounded."""
    return functools.reduce(k.low.Add, map(k.operand, range(len(k.node.inputs))))


def in_turn(k: Kernel, terms: Tensor) -> tuple[Tensor, Tensor]:
    """The total along the first axis, and each total on the way, every one of them rounded."""
    b, body = k.wide, k.wide.nested("sum")
    total, term = body.input("total", FLOAT, None), body.input("term", FLOAT, None)
    following = body.output((total + term).cast(k.dtype).cast(FLOAT))
    body.output(following)
    zeros = b.Expand(0.0, b.Shape(terms, start=1))
    # A Scan needs at least one turn.
    padded = b.Concat(b.Unsqueeze(zeros, [0]), terms, axis=0)
    last, each = b.multi("Scan", 2, zeros, padded, body=body.graph, num_scan_inputs=1)
    return last, b.Slice(each, [1], [2**62])


def dealt(k: Kernel, rows: Tensor, hands: Tensor) -> Tensor:
    """Rows dealt out like cards, with zeros to fill the last round: ``[rounds, hands, width]``."""
    b = k.wide
    count, width = b.Shape(rows, end=1), b.Shape(rows, start=1)
    rounds = (count + hands - 1) / hands
    filler = b.Expand(0.0, b.Concat(rounds * hands - count, width, axis=0))
    shape = b.Concat(rounds, hands, width, axis=0)
    return b.Reshape(b.Concat(rows, filler, axis=0), shape, allowzero=1)


def in_lanes(lanes: int) -> Adder:
    """Each of a power of two of threads keeps a running sum, and they then add up in pairs."""

    def add(k: Kernel, rows: Tensor) -> Tensor:
        totals, _ = in_turn(k, dealt(k, rows, k.wide.constant([lanes])))
        for _ in range(int(math.log2(lanes))):
            totals = k.low.Add(*k.wide.multi("Split", 2, totals, axis=0, num_outputs=2))
        return k.wide.Squeeze(totals, [0])

    return add


def reduction(add: Adder) -> Formula:
    """A Reduce op or a GlobalAveragePool whose terms, sum and divisor are 16-bit."""

    def formula(k: Kernel) -> Tensor:
        b, op, x = k.wide, op_name(k.node), k.operand(0)
        exact = k.exactly()
        if op in ("ReduceSumSquare", "ReduceL2"):
            x = x * x
        elif op in ("ReduceL1", "ReduceLogSumExp"):
            x = b.Abs(x) if op == "ReduceL1" else k.low.Exp(x)
        axes, dims = reduced_axes(k.node), dims_of(k.node.inputs[0])
        if axes is None or dims is None:  # the order of the additions is not known
            total = b.ReduceSum(x, k.optional(1), keepdims=k.attribute("keepdims", 1))
        else:
            order = [*axes, *(axis for axis in range(len(dims)) if axis not in axes)]
            moved = x if order == sorted(order) else b.Transpose(x, perm=order)
            total = b.Reshape(add(k, b.Flatten(moved, axis=len(axes))), b.Shape(exact), allowzero=1)
        total = k.round(total)
        if op in ("ReduceMean", "GlobalAveragePool"):
            return b.Div(total, k.round(b.Size(x).cast(FLOAT) / b.Size(exact).cast(FLOAT)))
        if op in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
            return b.Sqrt(total) if op == "ReduceL2" else b.Log(total)
        return total

    return formula


def window_mean(k: Kernel) -> Tensor:
    """An AveragePool whose sum is 16-bit. Its error is that of a running sum of equal terms."""
    count = math.prod(k.attribute("kernel_shape"))
    total = k.exactly() * count
    error = math.sqrt(count / 3) * (k.wide.wrap(k.round(total)) - total)
    return (total + error) / count


def cumulative_sum(k: Kernel) -> Tensor:
    b, x = k.wide, k.wide.wrap(k.operand(0))
    shape = b.Shape(x)
    axis = b.Mod(b.Reshape(b.Cast(k.operand(1), to=INT64), [1]), b.Shape(shape))
    before, after = b.Slice(shape, [0], axis), b.Slice(shape, axis + 1, [2**62])
    folded = b.Concat(b.ReduceProd(before), b.Gather(shape, axis), b.ReduceProd(after), axis=0)

    def turned(terms: Tensor) -> Tensor:
        return b.Slice(terms, [-1], [-(2**62)], [0], [-1]) if k.attribute("reverse") else terms

    terms = turned(b.Transpose(b.Reshape(x, folded, allowzero=1), perm=[1, 0, 2]))
    if k.attribute("exclusive"):
        terms = b.Slice(b.Pad(terms, [1, 0, 0, 0, 0, 0]), [0], [-1])
    totals = turned(in_turn(k, terms)[1])
    return b.Reshape(b.Transpose(totals, perm=[1, 0, 2]), shape, allowzero=1)


def scatter_add(k: Kernel) -> Tensor:
    """ScatterND adds atomically, so every partial sum is rounded."""
    b, data = k.wide, k.operand(0)
    rows = b.Flatten(k.operand(1), axis=-1)
    count = b.Shape(rows, end=1)
    slice_shape = b.Slice(b.Shape(data), b.Shape(rows, start=1), [2**31])
    items = b.Reshape(k.operand(2), b.Concat(count, slice_shape, axis=0), allowzero=1)
    body = b.nested("scatter")
    turn = body.Unsqueeze(body.input("turn", INT64, []), [0])
    body.output(body.input("go", ir.DataType.BOOL, []))
    total, where = body.input("total", FLOAT, None), body.Gather(rows, turn)
    added = body.GatherND(total, where) + body.Gather(items, turn)
    body.output(body.ScatterND(total, where, added.cast(k.dtype).cast(FLOAT)))
    return b.Loop(b.Squeeze(count), None, data, body=body.graph)
