"""MaxPool, with or without its indices."""

from __future__ import annotations

import math

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, results
from ampc.graph.shapes.dims import dims_of
from ampc.rewrite.decompositions.checks import is_fp32
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition

_TO_THE_END = 2**62


def _check(m: Match) -> str | None:
    dims = dims_of(m.root.inputs[0])
    is_sized = dims is not None and all(isinstance(dim, int) for dim in dims[2:])
    if m.attribute("auto_pad", "NOTSET").startswith("SAME") and not is_sized:
        return "its padding depends on sizes that are unknown"
    return "its indices are in column order" if m.attribute("storage_order") else is_fp32(m)


@decomposition("max-pool", "MaxPool", check=_check, opset=11)
def max_pool(m: Match) -> list[Tensor]:
    """One axis at a time, from the last, so that of equal maxima the first is chosen."""
    b, node, x = m.b, m.root, m.operands[0]
    kernel = attribute(node, "kernel_shape")
    strides, dilations = (
        attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations")
    )
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    pads = _pool_pads(node, x, spans, strides)
    places = None
    if len(results(node)) > 1:
        # In int32, and only ever gathered: a GPU provider may leave all else to the CPU.
        places = b.Reshape(b.Range(0, b.Size(x).cast(ir.DataType.INT32), 1), b.Shape(x))
        for axis in range(2, len(pads) // 2):
            if any(widths := pads[axis :: len(pads) // 2]):
                places = b.Gather(places, b.Pad(_positions(places, axis), widths), axis=axis)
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
        along = _positions(places, axis + 2)
        origins = [
            b.Gather(places, b.Slice(along, start, end, [0], step), axis=axis + 2)
            for start, end, _, step in windows
        ]
        x, places = parts[0], origins[0]
        for part, origin in zip(parts[1:], origins[1:], strict=True):
            # As a test of sign, this is not a threshold that the safety rules would keep in fp32.
            wins = b.Greater(part - x, 0.0)
            x, places = b.Max(x, part), b.Where(wins, origin, places)
    return [x] if places is None else [x, places.cast(ir.DataType.INT64)]


def _positions(x: Tensor, axis: int) -> Tensor:
    return x.builder.Range(0, x.builder.Gather(x.builder.Shape(x), axis), 1)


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
