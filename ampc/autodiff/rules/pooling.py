"""Pools with a sliding window."""

from __future__ import annotations

import math

import numpy as np

from ampc.autodiff.rules.indexing import scatter_elements
from ampc.autodiff.rules.random import second_result
from ampc.autodiff.shapes import (
    Size,
    count,
    pad,
    reshape,
    reshape_like,
    size,
    sizes,
    unsqueeze,
)
from ampc.autodiff.table import Forward, Gradients, expansion, gradient_rule
from ampc.autodiff.windows import Window, automatic_padding, has_dynamic_padding, input_gradient
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import produced_by, results
from ampc.graph.tensors import INT64


@gradient_rule("MaxPool")
def max_pool(op: Forward, dy: Tensor) -> Gradients:
    b, x, window = op.b, op.x, Window.stated(op)
    if op.attribute("storage_order"):
        winners = b.multi("MaxPool", 2, x, **{**op.node.attributes, "storage_order": 0})[1]
    else:
        winners = b.wrap(second_result(b.model, op.node, INT64))
    apart = all(span <= stride for span, stride in zip(window.spans, window.strides, strict=True))
    total = b.vector(count(x, range(x.rank)))
    flat = scatter_elements(reshape(dy, -1), b.Reshape(winners, [-1]), 0, total, unique=apart)
    return reshape_like(flat, x)


@expansion("MaxPool")
def pool_before_relu(op: Forward) -> Gradients:
    """The two commute, and this way Relu and its gradient work on the smaller tensor."""
    relu, x = produced_by(op.x.value, "Relu"), op.x.value
    if relu is None or relu.graph is not op.node.graph or len(results(op.node)) > 1:
        return None
    if len(x.uses()) > 1 or x.is_graph_output():
        return None
    both = Builder.replacing(op.b.model, relu, op.node)
    return both.Relu(op.b.MaxPool(relu.inputs[0], **op.node.attributes))


@gradient_rule("AveragePool")
def average_pool(op: Forward, dy: Tensor) -> Gradients:
    b, x, window = op.b, op.x, Window.of(op)
    is_padded, overhangs = any(window.begins + window.ends), op.attribute("ceil_mode")
    if overhangs or (is_padded and not op.attribute("count_include_pad")):
        shares = dy / _divisors(op, window)
    else:
        shares = dy * (1 / math.prod(window.kernel))
    if window.kernel == window.strides == window.spans and not is_padded:
        return _repeat(shares, window.kernel, x)
    planes = reshape(shares, count(dy, [0, 1]), 1, *sizes(dy, 2))
    ones = b.constant(np.ones([1, 1, *window.kernel]), x.dtype)
    return reshape_like(input_gradient(planes, ones, window, x), x)


def _divisors(op: Forward, window: Window) -> Tensor:
    """How many entries each window averages."""
    b, axes = op.in_fp32("counts a pool's entries").b, list(range(2, op.x.rank))
    inside = b.Expand(b.constant(1, op.x.dtype), b.vector(1, 1, *sizes(op.x, 2)))
    counted = pad(inside, window.widths, fill=op.attribute("count_include_pad", 0))
    overhang = [0] * len(axes) + [stride - 1 for stride in window.strides]
    ones = np.ones([1, 1, *window.kernel])
    totals = b.Conv(
        counted, ones, pads=overhang, strides=window.strides, dilations=window.dilations
    )
    return b.Max(b.Slice(totals, [0] * len(axes), b.shape(op.y, 2), axes), 1)


def _repeat(shares: Tensor, kernel: list[int], x: Tensor) -> Tensor:
    """Windows that tile the operand need no convolution."""
    b, steps = shares.builder, sizes(shares, 2)
    spaced = unsqueeze(shares, range(3, 2 * x.rank - 2, 2))
    repeated = b.Expand(spaced, [n for k in kernel for n in (1, k)])
    lengths = [n * k for n, k in zip(steps, kernel, strict=True)]
    left_over: dict[int, tuple[Size, Size]] = {
        axis: (0, size(x, axis) - length) for axis, length in enumerate(lengths, 2)
    }
    return pad(reshape(repeated, *sizes(shares, 0, 2), *lengths), left_over)


@expansion("AveragePool")
def pool_with_dynamic_padding(op: Forward) -> Gradients:
    if not has_dynamic_padding(op):
        return None
    b, widths = op.b, automatic_padding(op)
    attributes = {**op.node.attributes, "auto_pad": None, "pads": None, "ceil_mode": None}
    average = b.AveragePool(pad(op.x, widths), **attributes)
    if op.attribute("count_include_pad"):
        return average
    inside = b.Expand(b.constant(1, op.x.dtype), b.vector(1, 1, *sizes(op.x, 2)))
    return average / b.AveragePool(pad(inside, widths), **attributes)


@expansion("LpPool", "GlobalLpPool")
def lp_pool(op: Forward) -> Gradients:
    b, p = op.in_fp32("sums powers").b, op.attribute("p", 2)
    powers = b.Pow(b.Abs(op.x), float(p))
    if op.node.op_type == "GlobalLpPool":
        total = b.ReduceSum(powers, list(range(2, op.x.rank)))
    else:
        attributes = {**op.node.attributes, "p": None, "count_include_pad": 1}
        window, counted = Window.stated(op), b.AveragePool(powers, **attributes)
        is_cut = op.attribute("ceil_mode")
        total = counted * (_divisors_of(counted) if is_cut else math.prod(window.kernel))
    is_empty = b.Equal(total, 0)  # where the root's slope is infinite
    return b.Where(is_empty, 0, b.Pow(b.Where(is_empty, 1, total), 1 / p))


def _divisors_of(average: Tensor) -> Tensor:
    node = average.value.producer()
    assert node is not None
    pool = Forward(node, average.builder)
    return _divisors(pool, Window.of(pool))
