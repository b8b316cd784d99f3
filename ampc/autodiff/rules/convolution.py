"""Conv and ConvTranspose, in any number of dimensions."""

from __future__ import annotations

from dataclasses import replace

from ampc.autodiff.shapes import channel_sum, pad
from ampc.autodiff.table import Forward, Gradients, expansion, gradient_rule
from ampc.autodiff.windows import (
    Window,
    automatic_padding,
    has_dynamic_padding,
    input_gradient,
    weight_gradient,
)
from ampc.graph.builder import Tensor
from ampc.support.errors import AmpcError


@gradient_rule("Conv")
def conv(op: Forward, dy: Tensor) -> Gradients:
    (x, weight, *bias), window = op.inputs, Window.of(op)
    dx = input_gradient(dy, weight, window, x) if op.needs(0) else None
    d_weight = weight_gradient(dy, x, window) if op.needs(1) else None
    return [dx, d_weight, *(channel_sum(dy) for _ in bias)]


@expansion("Conv")
def conv_with_dynamic_padding(op: Forward) -> Gradients:
    if not has_dynamic_padding(op):
        return None
    attributes = {**op.node.attributes, "auto_pad": None, "pads": None}
    return op.b.Conv(pad(op.x, automatic_padding(op)), *op.inputs[1:], **attributes)


@gradient_rule("ConvTranspose")
def conv_transpose(op: Forward, dy: Tensor) -> Gradients:
    (x, weight, *bias), window = op.inputs, _mirrored_window(op)
    dx = window.convolve(dy, weight) if op.needs(0) else None
    d_weight = weight_gradient(x, dy, window) if op.needs(1) else None
    return [dx, d_weight, *(channel_sum(dy) for _ in bias)]


def _mirrored_window(op: Forward) -> Window:
    """That of the Conv which leads from a ConvTranspose's result back to its operand."""
    window, mode = Window.stated(op), op.attribute("auto_pad", "NOTSET")
    wanted, begins, ends = op.attribute("output_shape"), [], []
    for n, extra in enumerate(op.attribute("output_padding", [0] * len(window.kernel))):
        stride, length = window.strides[n], op.x.shape[2 + n]
        begin, total = window.begins[n], window.begins[n] + window.ends[n]
        if wanted is not None or mode.startswith("SAME"):
            total = window.spans[n] + extra - stride
            if wanted is None:
                total = max(total, 0)
            elif isinstance(length, int):
                total += length * stride - wanted[n - len(window.kernel)]
            else:
                raise AmpcError("with output_shape, its operand's spatial sizes must be static")
            begin = (max(total, 0) + (mode != "SAME_UPPER")) // 2
        begins.append(begin)
        # Less than a stride of output padding adds no window, and the pads can stay equal.
        ends.append(total - begin - (extra if extra >= stride else 0))
    return replace(window, begins=begins, ends=ends)
