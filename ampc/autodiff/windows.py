"""The geometry of convolutions and pools, and the gradient of their operand."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ampc.autodiff.shapes import (
    Size,
    divided,
    flip,
    move_axes,
    pad,
    plus,
    reshape,
    size,
    sizes,
)
from ampc.autodiff.table import Forward
from ampc.graph.builder import Tensor
from ampc.graph.opset import opset_of
from ampc.support.errors import AmpcError


@dataclass(frozen=True)
class Window:
    """Each list has one entry for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    begins: list[int]
    ends: list[int]
    group: int = 1

    @classmethod
    def stated(cls, op: Forward) -> Window:
        """From the attributes, leaving ``auto_pad`` aside."""
        kernel: list[Any] = list(op.attribute("kernel_shape") or op.inputs[1].shape[2:])
        if not all(isinstance(length, int) for length in kernel):
            raise AmpcError("its kernel's size is known only at run time")
        n = len(kernel)
        is_stated = op.attribute("auto_pad", "NOTSET") == "NOTSET"
        pads = list(op.attribute("pads", [0] * 2 * n)) if is_stated else [0] * 2 * n
        strides, dilations = (list(op.attribute(key, [1] * n)) for key in ("strides", "dilations"))
        return cls(kernel, strides, dilations, pads[:n], pads[n:], op.attribute("group", 1))

    @classmethod
    def of(cls, op: Forward) -> Window:
        """That of a Conv or a pool whose padding does not depend on dynamic sizes."""
        window = cls.stated(op)
        widths = automatic_padding(op)
        if not widths:
            return window
        begins, ends = (
            [n for n in side if isinstance(n, int)] for side in zip(*widths.values(), strict=True)
        )
        return replace(window, begins=begins, ends=ends)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    @property
    def widths(self) -> dict[int, tuple[Size, Size]]:
        return dict(enumerate(zip(self.begins, self.ends, strict=True), 2))

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        pads = self.begins + self.ends
        if min(pads) < 0:
            x, pads = pad(x, self.widths), [0] * len(pads)
        return x.builder.Conv(
            x, weight, pads=pads, strides=self.strides, dilations=self.dilations, group=self.group
        )


def automatic_padding(op: Forward) -> dict[int, tuple[Size, Size]]:
    """What ``auto_pad`` adds to each axis of a Conv's or a pool's operand."""
    mode, window = op.attribute("auto_pad", "NOTSET"), Window.stated(op)
    widths: dict[int, tuple[Size, Size]] = {}
    if mode.startswith("SAME"):
        for axis, (span, stride) in enumerate(zip(window.spans, window.strides, strict=True), 2):
            length = 1 if stride == 1 else size(op.x, axis)
            if isinstance(length, int):
                total = max(span - 1 - (length - 1) % stride, 0)
                halves: tuple[Size, Size] = total // 2, total - total // 2
            else:
                needed = op.b.Max(span - 1 - op.b.Mod(length - 1, stride), 0)
                halves = needed / 2, (needed + 1) / 2
            widths[axis] = halves if mode == "SAME_UPPER" else halves[::-1]
    return widths


def has_dynamic_padding(op: Forward) -> bool:
    return op.attribute("auto_pad", "").startswith("SAME") and any(
        stride > 1 and not isinstance(dim, int)
        for stride, dim in zip(op.attribute("strides", ()), op.x.shape[2:], strict=False)
    )


def input_gradient(dy: Tensor, weight: Tensor, window: Window, x: Tensor) -> Tensor:
    """The gradient of a convolution's operand, whose spatial sizes are those of ``x``."""
    b, axes = dy.builder, list(range(2, dy.rank))
    # A Conv costs two more launches, but takes unequal pads, and bf16 from opset 22.
    if max(window.strides) == 1 and (window.begins != window.ends or opset_of(b.model) >= 22):
        begins, ends = (
            [span - 1 - width for span, width in zip(window.spans, side, strict=True)]
            for side in (window.begins, window.ends)
        )
        mirrored = flip(weight, [a for a, k in zip(axes, window.kernel, strict=True) if k > 1])
        return replace(window, begins=begins, ends=ends).convolve(dy, _swap(mirrored, window.group))
    # CUDA takes only equal pads, so what they leave over is sliced off.
    pads = list(map(min, window.begins, window.ends))
    starts = [begin - shared for begin, shared in zip(window.begins, pads, strict=True)]
    extra, fits = [], not any(starts)
    for n, stride in enumerate(window.strides):
        length, steps = x.shape[2 + n], dy.shape[2 + n]
        short = 0 if max(window.strides) == 1 else None
        if isinstance(length, int) and isinstance(steps, int):
            short = starts[n] + length - ((steps - 1) * stride + window.spans[n] - 2 * pads[n])
        extra.append(stride - 1 if short is None else max(short, 0))
        fits &= extra[-1] == short
    dx = b.ConvTranspose(
        dy,
        weight,
        pads=pads * 2,
        output_padding=extra,
        strides=window.strides,
        dilations=window.dilations,
        group=window.group,
    )
    if fits:
        return dx
    stops = (plus(size(x, axis), start) for axis, start in zip(axes, starts, strict=True))
    return b.Slice(dx, starts, b.vector(*stops), axes)


def _swap(weight: Tensor, group: int) -> Tensor:
    """Exchange a weight's input and output channels, within each group."""
    if group == 1:
        return move_axes(weight, [1], 0)
    inner, kernel = size(weight, 1), sizes(weight, 2)
    outer = divided(size(weight, 0), group)
    grouped = reshape(weight, group, outer, inner, *kernel)
    return reshape(move_axes(grouped, [2], 1), inner * group, outer, *kernel)
