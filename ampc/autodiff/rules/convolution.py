"""Conv and ConvTranspose, in any number of dimensions."""

from __future__ import annotations

from dataclasses import replace

from ampc.autodiff.patches import bias_gradient, weight_gradient
from ampc.autodiff.shapes import channel_sum, pad, per_channel
from ampc.autodiff.table import Forward, Gradients, expansion, gradient_rule
from ampc.autodiff.windows import (
    Window,
    automatic_padding,
    has_dynamic_padding,
    input_gradient,
)
from ampc.graph.builder import Tensor
from ampc.support.errors import AmpcError


@gradient_rule("Conv")
def conv(op: Forward, dy: Tensor) -> Gradients:
    (x, weight, *bias), window = op.inputs, Window.of(op)
    dx = input_gradient(dy, weight, window, x) if op.needs(0) else None
    if not op.needs(1):
        return [dx, None, *(channel_sum(dy) for _ in bias)]
    return [dx, weight_gradient(dy, x, window), *(bias_gradient(dy, x, window) for _ in bias)]


@expansion("Conv")
def conv_with_dynamic_padding(op: Forward) -> Gradients:
    if not has_dynamic_padding(op):
        return None
    attributes = {**op.node.attributes, "auto_pad": None, "pads": None}
    return op.b.Conv(pad(op.x, automatic_padding(op)), *op.inputs[1:], **attributes)


@gradient_rule("ConvTranspose")
def conv_transpose(op: Forward, dy: Tensor) -> Gradients:
    (x, weight, *bias), window = op.inputs, _transposed_window(op)
    # Less than a stride of output padding adds no window, and the pads can stay equal.
    spare = zip(window.ends, _output_padding(op), window.strides, strict=True)
    window = replace(window, ends=[end - n if n >= stride else end for end, n, stride in spare])
    dx = window.convolve(dy, weight) if op.needs(0) else None
    d_weight = weight_gradient(x, dy, window) if op.needs(1) else None
    return [dx, d_weight, *(channel_sum(dy) for _ in bias)]


@expansion("ConvTranspose")
def conv_transpose_with_unequal_pads(op: Forward) -> Gradients:
    """CUDA has no kernel for it, so the pads become a crop."""
    (x, weight, *bias), window = op.inputs, _transposed_window(op)
    if window.begins == window.ends:
        return None
    attributes = {**op.node.attributes, **dict.fromkeys(("auto_pad", "pads", "output_shape"))}
    crops = {axis: (-begin, -end) for axis, (begin, end) in window.widths.items()}
    y = pad(op.b.ConvTranspose(x, weight, **attributes), crops)
    return y + per_channel(bias[0], x.rank) if bias else y


def _output_padding(op: Forward) -> list[int]:
    return list(op.attribute("output_padding", [0] * (op.x.rank - 2)))


def _transposed_window(op: Forward) -> Window:
    """With the pads that ``auto_pad`` or ``output_shape`` stands for."""
    window, mode = Window.stated(op), op.attribute("auto_pad", "NOTSET")
    wanted, begins, ends = op.attribute("output_shape"), [], []
    for n, extra in enumerate(_output_padding(op)):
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
        ends.append(total - begin)
    return replace(window, begins=begins, ends=ends)
