"""Ops that lose their CUDA kernels from opset 22, written with ops that keep theirs."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.ops import is_random
from ampc.graph.query import attribute, op_name, operand, operands, results
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import BOOL, FLOAT, scalar_constant

_TO_THE_END = 2**62


def can_decompose(node: ir.Node) -> bool:
    op, dims = op_name(node), dims_of(operand(node, 0))
    if op == "MaxPool":
        is_sized = dims is not None and all(isinstance(dim, int) for dim in dims[2:])
        pads_itself = attribute(node, "auto_pad", "NOTSET").startswith("SAME")
        return (is_sized or not pads_itself) and not attribute(node, "storage_order", 0)
    return op in DECOMPOSITIONS and (dims is not None or op != "InstanceNormalization")


def _elu(b: Builder, node: ir.Node) -> list[Tensor]:
    x, is_selu = b.wrap(operands(node)[0]), node.op_type == "Selu"
    alpha = attribute(node, "alpha", 1.6732631921768188 if is_selu else 1.0)
    gamma = attribute(node, "gamma", 1.0507010221481323) if is_selu else 1.0
    precise = b.noting({marks.KEEP_FP32: "exp(x) - 1 cancels near zero"})
    negative = precise.Exp(precise.Min(x, 0.0)) - 1.0
    return [b.Mul(b.Relu(x) + b.wrap(negative) * alpha, gamma)]


def _thresholded_relu(b: Builder, node: ir.Node) -> list[Tensor]:
    x = b.wrap(operands(node)[0])
    return [b.Where(x > attribute(node, "alpha", 1.0), x, 0.0)]


def _instance_norm(b: Builder, node: ir.Node) -> list[Tensor]:
    x, scale, bias = (b.wrap(value) for value in operands(node))
    spatial, per_channel = list(range(2, x.rank)), [-1] + [1] * (x.rank - 2)
    centered = x - b.ReduceMean(x, spatial)
    variance = b.ReduceMean(centered * centered, spatial)
    normal = centered / b.Sqrt(variance + attribute(node, "epsilon", 1e-5))
    return [normal * b.Reshape(scale, per_channel) + b.Reshape(bias, per_channel)]


def _dropout(b: Builder, node: ir.Node) -> list[Tensor]:
    x = b.wrap(operands(node)[0])
    if not is_random(node):
        return [b.Identity(x), b.Expand(b.constant(True, BOOL), b.Shape(x))]
    given, training = operand(node, 1), operand(node, 2)
    fixed = 0.5 if given is None else scalar_constant(given)
    seed = attribute(node, "seed")
    precise = b.noting({marks.KEEP_FP32: "16 bits would skew the dropout rate"})
    noise = precise.RandomUniformLike(
        x, dtype=int(FLOAT), seed=None if seed is None else float(seed)
    )
    if fixed is not None and scalar_constant(training):
        keep = noise >= fixed
        factor = b.Where(keep, b.constant(1 / (1 - fixed)), 0.0)
    else:
        ratio = b.constant(0.5) if given is None else b.wrap(given).cast(FLOAT)
        ratio = precise.Where(training, ratio, 0.0)
        keep = noise >= ratio
        factor = b.Where(keep, 1.0 / (1.0 - ratio), 0.0)
    return [b.noting({marks.AT_INFERENCE: 0}).Mul(x, factor), keep]


def _max_pool(b: Builder, node: ir.Node) -> list[Tensor]:
    """One axis at a time, from the last, so that of equal maxima the first is chosen."""
    x = b.wrap(operands(node)[0])
    kernel = attribute(node, "kernel_shape")
    strides, dilations = (
        attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations")
    )
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    pads = _pool_pads(node, x, spans, strides)
    places = None
    if len(results(node)) > 1:
        places = b.Reshape(b.Range(0, b.Size(x), 1), b.Shape(x))
        places = b.Pad(places, pads) if any(pads) else places
    x = b.Pad(x, pads, -math.inf) if any(pads) else x
    for axis in reversed(range(len(kernel))):
        offsets = range(0, spans[axis] + 1, dilations[axis])
        windows = [
            ([o], [o - spans[axis] or _TO_THE_END], [axis + 2], [strides[axis]]) for o in offsets
        ]
        parts = [b.Slice(x, *window) for window in windows]
        if places is None:
            x = b.Max(*parts)
            continue
        x, whole, places = parts[0], places, b.Slice(places, *windows[0])
        for part, window in zip(parts[1:], windows[1:], strict=True):
            # As a test of sign, this is not a threshold that the safety rules would keep in fp32.
            wins = b.Greater(part - x, 0.0)
            x, places = b.Max(x, part), b.Where(wins, b.Slice(whole, *window), places)
    return [x] if places is None else [x, places]


def _pool_pads(node: ir.Node, x: Tensor, spans: list[int], strides: list[int]) -> list[int]:
    count, mode = len(spans), attribute(node, "auto_pad", "NOTSET")
    given = list(attribute(node, "pads", [0] * 2 * count))
    before, after = given[:count], given[count:]
    for axis, (span, stride) in enumerate(zip(spans, strides, strict=True)):
        if mode.startswith("SAME"):
            size = x.shape[axis + 2]
            assert isinstance(size, int)
            total = max((math.ceil(size / stride) - 1) * stride + span + 1 - size, 0)
            before[axis] = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after[axis] = total - before[axis]
        elif attribute(node, "ceil_mode", 0):  # but no window may begin past the input
            after[axis] = min(after[axis] + stride - 1, span)
    return [0, 0, *before, 0, 0, *after]


DECOMPOSITIONS: dict[str, Callable[[Builder, ir.Node], list[Tensor]]] = {
    "Dropout": _dropout,
    "Elu": _elu,
    "InstanceNormalization": _instance_norm,
    "MaxPool": _max_pool,
    "Selu": _elu,
    "ThresholdedRelu": _thresholded_relu,
}
