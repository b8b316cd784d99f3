"""ConvTranspose as a Conv."""

from __future__ import annotations

from ampc.graph.builder import Tensor
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition

_TO_THE_END = 2**62


def _check(m: Match) -> str | None:
    if m.attribute("auto_pad", "NOTSET") != "NOTSET" or m.attribute("output_shape"):
        return "its pads are not stated"
    pads = list(m.attribute("pads", ()))
    if pads[: len(pads) // 2] != pads[len(pads) // 2 :]:
        return "its pads are unequal, which a crop deals with more cheaply"
    is_sized = dims_of(m.root.inputs[0]) and static_dims(m.root.inputs[1])
    return None if is_sized else "the shape of its operand or of its weight is unknown"


@decomposition("conv-transpose", "ConvTranspose", check=_check, opset=13)
def conv_transpose(m: Match) -> Tensor:
    """Zeros go between the operand's entries, and the kernel is mirrored."""
    b, (x, weight, *bias), group = m.b, m.operands, m.attribute("group", 1)
    channels, per_group, *kernel = static_dims(weight.value) or ()
    n, axes = len(kernel), list(range(2, x.rank))
    strides, dilations = (m.attribute(name, [1] * n) for name in ("strides", "dilations"))
    pads, extra = m.attribute("pads", [0] * 2 * n), m.attribute("output_padding", [0] * n)
    if max(strides) > 1:
        spaced = b.Unsqueeze(x, list(range(3, 2 + 2 * n, 2)))
        gaps = [width for stride in strides for width in (0, stride - 1)]
        lengths = b.shape(x, 2) * list(strides)
        spread = b.Pad(spaced, [0] * (spaced.rank + 2) + gaps)
        x = b.Reshape(spread, b.vector(b.shape(x, 0, 2), lengths))
    reaches = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    begins = [reaches[i] - pads[i] for i in range(n)]
    ends = [reaches[i] - pads[n + i] + extra[i] - (strides[i] - 1) for i in range(n)]
    if min(begins + ends) < 0:
        stops = [end if end < 0 else _TO_THE_END for end in ends]
        x = b.Slice(x, [max(-begin, 0) for begin in begins], stops, axes)
    mirrored = weight
    for axis, size in zip(axes, kernel, strict=True):
        mirrored = b.Gather(mirrored, list(reversed(range(size))), axis=axis)
    grouped = b.Reshape(mirrored, [group, channels // group, per_group, -1])
    swapped = b.Transpose(grouped, perm=[0, 2, 1, 3])
    swapped = b.Reshape(swapped, [group * per_group, channels // group, *kernel])
    widths = [max(width, 0) for width in begins + ends]
    return b.Conv(x, swapped, *bias, pads=widths, dilations=list(dilations), group=group)
