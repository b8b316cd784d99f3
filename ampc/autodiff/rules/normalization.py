"""Normalizations. Statistics are fp32; the tensors of full size need not be."""

from __future__ import annotations

import functools
import math

import numpy as np

from ampc.autodiff.shapes import (
    assume_shape,
    channel_sum,
    count,
    divide_by_count,
    divided,
    in_fp32,
    pad,
    per_channel,
    reshape,
    reshape_like,
    size,
    sizes,
    sum_over,
    unbroadcast,
)
from ampc.autodiff.table import Forward, Gradients, expansion, gradient_rule
from ampc.graph.builder import Tensor
from ampc.graph.query import results
from ampc.graph.shapes.dims import static_dims
from ampc.graph.spread import is_never_flat
from ampc.graph.tensors import LOW_TYPES, largest
from ampc.support.errors import AmpcError

_STATISTICS = "computes a norm's statistics"
_EXTRA_COLUMNS = 8  # which keeps rows aligned for vector loads
_RUNTIME = "com.microsoft"


def _standardize(x: Tensor, axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """``x`` at zero mean and unit variance from ``axis`` on, and the inverse deviation."""
    b = x.builder
    # With a 1-D scale, ONNX Runtime fuses this with an Add before it, and drops the inverse.
    ones = b.Expand(b.constant(1, x.dtype), b.vector([1] * min(axis, 1), b.shape(x, axis)))
    normal, _, inverse = b.multi("LayerNormalization", 3, x, ones, axis=axis, epsilon=epsilon)
    return assume_shape(normal, x.value), inverse.cast(x.dtype)


def _scaled_mean(x: Tensor, scale: Tensor, axis: int) -> Tensor:
    """The mean of ``x * scale`` from ``axis`` on, with those axes kept."""
    b, dims = x.builder, static_dims(scale.value)
    if dims is None or dims != x.shape[axis:]:
        return b.ReduceMean(x * scale, list(range(axis, x.rank)))
    # One launch in place of three; and CUDA's ReduceMean would store the sum in 16 bits.
    means = b.Gemm(b.Flatten(x, axis=axis), b.Reshape(scale, [-1, 1]), alpha=1 / math.prod(dims))
    return reshape(means, *sizes(x, 0, axis), [1] * len(dims))


def _standardize_gradient(
    op: Forward, dy: Tensor, scale: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    """The gradient of the operand, and the terms that add up to the gradient of ``scale``."""
    epsilon = op.attribute("epsilon", 1e-5)
    normal, inverse = _standardize(op.x, axis, epsilon)  # one kernel, and nothing to save
    terms = dy * normal
    centered = (
        dy * scale - _scaled_mean(dy, scale, axis) - normal * _scaled_mean(terms, scale, axis)
    )
    if epsilon * largest(LOW_TYPES["float16"]) ** 2 > 4 or _has_spread(op, axis):
        return centered * inverse, terms
    # For a constant row the inverse is past fp16's range, though the deviation is within it.
    return centered / (1 / in_fp32(inverse, _STATISTICS)), terms


def _has_spread(op: Forward, axis: int) -> bool:
    return axis == op.x.rank - 1 and is_never_flat(op.x.value)


@gradient_rule("LayerNormalization")
def layer_norm(op: Forward, dy: Tensor) -> Gradients:
    x, scale, *bias = op.inputs
    dx, terms = _standardize_gradient(op, dy, scale, op.attribute("axis", -1) % x.rank)
    return [dx, unbroadcast(terms, scale), *(unbroadcast(dy, shift) for shift in bias)]


@gradient_rule("InstanceNormalization")
def instance_norm(op: Forward, dy: Tensor) -> Gradients:
    dx, terms = _standardize_gradient(op, dy, per_channel(op.inputs[1], op.x.rank), 2)
    return dx, channel_sum(terms), channel_sum(dy)


@expansion("GroupNormalization")
def group_norm(op: Forward) -> Gradients:
    (x, scale, bias), groups = op.inputs, op.attribute("num_groups")
    grouped = reshape(x, size(x, 0), groups, divided(count(x, range(1, x.rank)), groups))
    normal, _ = _standardize(grouped, 2, op.attribute("epsilon", 1e-5))
    return reshape_like(normal, x) * per_channel(scale, x.rank) + per_channel(bias, x.rank)


@gradient_rule("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(op: Forward, dy: Tensor) -> Gradients:
    x, scale = op.inputs
    axes = list(range(op.attribute("axis", -1) % x.rank, x.rank))
    epsilon, width = op.attribute("epsilon", 1e-5), x.shape[-1]
    is_plain = op.node.op_type == "RMSNormalization" and len(axes) == 1 and epsilon > 1e-8
    if is_plain and isinstance(width, int):
        (normal, inverse), root = _normal_and_inverse(x, width, epsilon), None
    else:
        wide = op.in_fp32(_STATISTICS).b
        root = wide.Sqrt(divide_by_count(wide.ReduceSumSquare(x, axes), count(x, axes)) + epsilon)
        normal = x / root
    dy, factor = dy.cast(x.dtype), scale.cast(x.dtype)
    terms = dy * normal
    tangent = dy * factor - normal * _scaled_mean(terms, factor, axes[0])
    dx = tangent * inverse if root is None else tangent / root
    return dx, unbroadcast(terms, scale).cast(scale.dtype)


def _normal_and_inverse(x: Tensor, width: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """``x`` over its root mean square, and one over that, with no fp32 copy of ``x``.

    The op keeps its statistic to itself, so it is given some more columns that hold a constant, and
    divides those too. Their squares stand for a part of epsilon.
    """
    b, total = x.builder, width + _EXTRA_COLUMNS
    constant = 2.0 ** math.floor(math.log2(width * epsilon / _EXTRA_COLUMNS) / 2)
    rest = (width * epsilon - _EXTRA_COLUMNS * constant**2) / total
    columns = b.Expand(b.constant(constant, x.dtype), b.vector(b.shape(x, 0, -1), _EXTRA_COLUMNS))
    gains = np.array([1] * width + [1 / constant] * _EXTRA_COLUMNS) * math.sqrt(width / total)
    both = b.RMSNormalization(
        b.Concat(x, columns, axis=-1), b.constant(gains, x.dtype), epsilon=rest
    )
    normal, inverse, _ = b.multi("Split", 3, both, [width, 1, _EXTRA_COLUMNS - 1], axis=-1)
    return assume_shape(normal, x.value), inverse


@expansion("SkipLayerNormalization", domain=_RUNTIME)
def skip_layer_norm(op: Forward) -> Gradients:
    x, skip, scale, *_ = op.inputs
    bias = op.optional(4)
    total = x + skip if bias is None else x + skip + bias
    epsilon = op.attribute("epsilon", 1e-12)
    normed = op.b.multi("LayerNormalization", 3, total, scale, op.optional(3), epsilon=epsilon)
    return [*normed, total]


@expansion("SkipSimplifiedLayerNormalization", domain=_RUNTIME)
def skip_rms_norm(op: Forward) -> Gradients:
    b, (x, skip, scale, *_), bias = op.b, op.inputs, op.optional(3)
    total = x + skip if bias is None else x + skip + bias
    inverse = 1 / b.Sqrt(b.ReduceMean(total * total, [-1]) + op.attribute("epsilon", 1e-12))
    return [total * inverse * scale, None, inverse, total]


@gradient_rule("BatchNormalization")
def batch_norm(op: Forward, dy: Tensor) -> Gradients:
    """With stored statistics. The training form is rewritten before differentiation."""
    if op.attribute("training_mode") or len(results(op.node)) > 1:
        raise AmpcError("in training mode it must be decomposed first")
    x = op.x
    _, scale, _, mean, variance = op.in_fp32(_STATISTICS).inputs
    inverse = 1 / variance.builder.Sqrt(variance + op.attribute("epsilon", 1e-5))
    gain = scale * inverse
    normal = (x - per_channel(mean, x.rank)) * per_channel(inverse, x.rank)
    d_scale, d_bias = channel_sum(dy * normal), channel_sum(dy)
    d_variance = gain * inverse * d_scale * -0.5
    return dy * per_channel(gain, x.rank), d_scale, d_bias, -gain * d_bias, d_variance


@gradient_rule("LpNormalization")
def lp_norm(op: Forward, dy: Tensor) -> Gradients:
    b, x, y, axes = op.b, op.x, op.y, [op.attribute("axis", -1)]
    is_euclidean = op.attribute("p", 2) == 2
    wide = op.in_fp32(_STATISTICS).b
    length = wide.op("ReduceL2" if is_euclidean else "ReduceL1", x, axes)
    slope = y if is_euclidean else b.Sign(x)
    return b.Where(length > 0, (dy - slope * sum_over(dy * y, axes)) / length, 0)


@expansion("LRN")
def local_response_norm(op: Forward) -> Gradients:
    wide, width = op.in_fp32(_STATISTICS), op.attribute("size")
    b, channels = wide.b, size(op.x, 1)
    squares = pad(wide.x * wide.x, {1: ((width - 1) // 2, width // 2)})
    shifted = (b.Slice(squares, [n], b.vector(channels + n), [1]) for n in range(width))
    energy = functools.reduce(b.Add, shifted) * (op.attribute("alpha", 1e-4) / width)
    return op.x * b.Pow(energy + op.attribute("bias", 1.0), -op.attribute("beta", 0.75))
