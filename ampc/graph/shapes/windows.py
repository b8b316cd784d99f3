"""The sizes that convolutions and pools give."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.query import attribute, operand
from ampc.graph.shapes.dims import Dim, Dims, dims_of
from ampc.graph.shapes.size import add, ceil_divide, floor_divide, minimum, multiply

POOLS = ("MaxPool", "AveragePool", "LpPool")


@dataclass(frozen=True)
class Axis:
    """One spatial axis of a window op."""

    size: Dim
    reach: int
    stride: int
    before: int
    after: int

    @property
    def room(self) -> Dim:
        """How far the window can move."""
        return add(self.size, self.before + self.after - self.reach)

    def count(self, rounds_up: bool) -> Dim:
        if not rounds_up:
            return add(floor_divide(self.room, self.stride), 1)
        # At any opset, ONNX Runtime drops a last window that would begin in the padding.
        slack = min(self.after - self.reach + self.stride, 0)
        return ceil_divide(add(self.size, self.before + slack), self.stride)


def window_axes(node: ir.Node) -> Iterator[Axis]:
    """None at all, unless the input's rank and the kernel's sizes are known."""
    spatial = (dims_of(node.inputs[0]) or ())[2:]
    widths = attribute(node, "kernel_shape") or (dims_of(operand(node, 1)) or ())[2:]
    kernel = [width for width in widths if isinstance(width, int)]
    n = len(spatial)
    if len(kernel) == n:
        strides, dilations = (attribute(node, key) or [1] * n for key in ("strides", "dilations"))
        pads = attribute(node, "pads") or [0] * 2 * n
        for i, size in enumerate(spatial):
            yield Axis(size, (kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i], pads[n + i])


def _is_same(node: ir.Node) -> bool:
    return bool(attribute(node, "auto_pad", "").startswith("SAME"))


def _unknown(node: ir.Node) -> Dims:
    return (None,) * len(dims_of(node.inputs[0]) or ())


def windowed(node: ir.Node) -> Dims:
    axes, rounds_up = list(window_axes(node)), bool(attribute(node, "ceil_mode"))
    if not axes:
        return _unknown(node)
    if not _is_same(node):
        return None, None, *(axis.count(rounds_up) for axis in axes)
    if node.op_type in POOLS and any(n != 1 for n in attribute(node, "dilations", ())):
        return _unknown(node)  # ONNX Runtime pads these as if they were not dilated
    return None, None, *(ceil_divide(axis.size, axis.stride) for axis in axes)


def margins(conv: ir.Node) -> Iterator[Dim]:
    """What cannot be negative, since a Conv fails unless its window fits. A pool does not."""
    for axis in () if _is_same(conv) else window_axes(conv):
        yield from (axis.room, floor_divide(axis.room, axis.stride))


def transposed(node: ir.Node) -> Dims:
    axes = list(window_axes(node))
    if not axes or attribute(node, "output_shape"):
        return _unknown(node)
    dims = []
    for axis, extra in zip(axes, attribute(node, "output_padding", [0] * len(axes)), strict=True):
        stretched = multiply(axis.size, axis.stride)
        full = add(stretched, axis.reach - axis.stride + extra - axis.before - axis.after)
        dims.append(minimum(full, stretched) if _is_same(node) else full)
    return None, None, *dims


def floor_padding(node: ir.Node) -> list[int] | None:
    """For a pool with ``ceil_mode`` that ONNX miscounts: pads that do the same without the mode.

    Before opset 22, ONNX's inference counts the window that is dropped, and ONNX Runtime builds
    that size into the nodes that follow.
    """
    axes, after, is_miscounted = list(window_axes(node)), [], False
    for axis in axes:
        count, room = axis.count(True), axis.room
        if not isinstance(count, int) or not isinstance(room, int):
            return None
        is_miscounted |= count != -(-room // axis.stride) + 1
        after.append(axis.after + max((count - 1) * axis.stride - room, 0))
    changes_divisor = attribute(node, "count_include_pad") and after != [a.after for a in axes]
    if not is_miscounted or changes_divisor or _is_same(node):
        return None
    return [*(axis.before for axis in axes), *after]
