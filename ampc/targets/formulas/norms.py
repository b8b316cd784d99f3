"""Norms that take their statistics in fp32, and apply them in 16 bits."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, op_name
from ampc.targets.arithmetic import Kernel


def _moments(k: Kernel, x: Tensor, axes: Tensor) -> tuple[Tensor, Tensor]:
    b = k.wide
    mean = b.ReduceMean(x, axes)
    centered = b.Sub(x, mean)
    return mean, b.ReduceMean(centered * centered, axes)


def _axes_from(k: Kernel, x: Tensor, first: int) -> Tensor:
    b = k.wide
    return b.Range(first, 0 if first < 0 else b.Size(b.Shape(x)), 1)


def _per_channel(k: Kernel, index: int) -> Tensor:
    """An operand with one number for each channel, shaped to broadcast."""
    b = k.wide
    ones = b.Shape(k.operand(0), start=2) * 0 + 1
    return k.low.wrap(b.Reshape(k.operand(index), b.Concat(b.constant([-1]), ones, axis=0)))


def layer_norm(k: Kernel) -> Tensor:
    """LayerNormalization and its RMS and Skip forms, with the mean and the gain rounded."""
    b, op, x = k.wide, op_name(k.node), k.operand(0)
    is_rms, skips = "Simplified" in op or op == "RMSNormalization", "Skip" in op
    scale, bias = k.operand(1 + skips), None if is_rms else k.optional(2 + skips)
    if skips:
        offset = k.optional(3 if is_rms else 4)
        x = x + k.operand(1) if offset is None else x + k.operand(1) + offset
    axes = _axes_from(k, x, k.attribute("axis", -1))
    if is_rms:
        variance = b.ReduceMean(b.Mul(x, x), axes)
    else:
        mean, variance = _moments(k, x, axes)
        x = x - k.round(mean)
    y = x * k.round(1.0 / b.Sqrt(variance + epsilon_of(k.node))) * scale
    return y if bias is None else y + bias


def instance_norm_with_rounded_gain(k: Kernel) -> Tensor:
    b, x = k.wide, k.operand(0)
    mean, variance = _moments(k, x, _axes_from(k, x, 2))
    gain = b.Div(_per_channel(k, 1), b.Sqrt(variance + epsilon_of(k.node)))
    return x * k.round(gain) + k.round(b.Sub(_per_channel(k, 2), mean * gain))


def instance_norm_with_rounded_variance(k: Kernel) -> Tensor:
    """At a batch above 1. A single image takes a kernel that works in fp32."""
    b, x = k.wide, k.operand(0)
    mean, variance = _moments(k, x, _axes_from(k, x, 2))
    guarded = b.Add(k.round(variance), k.low.constant(epsilon_of(k.node)))
    normal = b.Sub(x, k.round(mean)) / b.Sqrt(guarded)
    rounded = normal * _per_channel(k, 1) + _per_channel(k, 2)
    return b.Where(b.Shape(x, end=1) > 1, rounded, k.exactly())


def batch_norm(k: Kernel) -> Tensor:
    """At inference, with every step in 16 bits."""
    scale, bias, mean, variance = (_per_channel(k, index) for index in range(1, 5))
    inverse = k.round(1.0 / k.wide.Sqrt(variance + epsilon_of(k.node)))
    return (k.operand(0) - mean) * inverse * scale + bias


def epsilon_of(node: ir.Node) -> float:
    return float(attribute(node, "epsilon", 1e-12 if "Skip" in node.op_type else 1e-5))
