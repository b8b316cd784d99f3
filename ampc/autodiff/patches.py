"""The gradient of a convolution's weight: a matrix product with the patches that it slid over."""

from __future__ import annotations

import itertools
import math

from ampc.autodiff.shapes import (
    END,
    Size,
    count,
    divided,
    move_axes,
    pad,
    plus,
    positions,
    reshape,
    size,
    sizes,
    sum_over,
    times,
    transpose,
    unsqueeze,
)
from ampc.autodiff.windows import Window
from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.shapes.dims import dims_of
from ampc.rewrite.tails import LARGEST_BATCH, SPARE

MOST_GATHERED = "ampc.most_gathered"
"""In ``model.meta``: the most elements that one Gather may give, or None."""

_ALIGNED = 8  # tensor cores want rows of a multiple of this
_MOST_PARTS = 9  # bounds the nodes of a gradient whose sizes are dynamic


def weight_gradient(dy: Tensor, x: Tensor, window: Window) -> Tensor:
    """A matrix product of ``dy`` with the patches of ``x``, which are gathered channels last.

    A Conv with ``dy`` as its kernel needs less memory, but providers have no fast path for it.
    Patches that are too many for one Gather are taken a few of the kernel's taps at a time.
    """
    b, group, taps = dy.builder, window.group, math.prod(window.kernel)
    is_by_image = suits_each_image(dy, x, window)
    if is_by_image and taps == 1:
        images = _as_images(_strided(pad(x, window.widths), window))
        total = sum_over(_as_images(dy) @ transpose(images, [0, 2, 1]), [0], keep=False)
        return reshape(total, size(dy, 1), size(x, 1), window.kernel)
    spatial = range(2, x.rank)
    inner, outer = divided(size(x, 1), group), divided(size(dy, 1), group)
    batch, padded = size(x, 0), pad(x, window.widths)
    lengths = [plus(size(x, 2 + n), window.begins[n] + window.ends[n]) for n in range(len(spatial))]
    if group == 1:  # the CPU provider has a fast path only for moving a single axis
        pixels = transpose(reshape(padded, batch, inner, times(lengths)), [0, 2, 1])
    else:
        pixels = transpose(reshape(padded, batch, group, inner, times(lengths)), [1, 0, 3, 2])
    rows, groups = count(dy, [0, *spatial]), [group] * (group > 1)
    d_rows = _by_channel(dy) if group == 1 else reshape(_by_channel(dy), group, outer, rows)

    def product(patches: Tensor, width: Size, height: Size = rows) -> Tensor:
        if is_by_image:
            area = count(dy, spatial)
            assert isinstance(area, int)
            matrices = reshape(patches, divided(height, area), area, inner * width)
            return sum_over(_as_images(dy) @ matrices, [0], keep=False)
        matrix = reshape(patches, groups, height, inner * width)
        return b.Gemm(d_rows, matrix) if group == 1 else d_rows @ matrix

    if taps == 1:
        if max(window.strides) > 1:
            pixels = b.Gather(pixels, _positions(dy, lengths, window), axis=pixels.rank - 2)
        return reshape(product(pixels, 1), size(dy, 1), inner, window.kernel)
    table, limit = _positions(dy, lengths, window), b.model.meta.get(MOST_GATHERED)
    widths = [taps] if limit is None else _taps_per_part(dy, x, window, limit)
    if len(widths) == 1:
        height = rows
        if limit is not None and not isinstance(rows, int):
            # More rows than one Gather can take make the Reshape fail, rather than be wrong.
            height = b.Min(rows, limit / b.vector(size(x, 1) * taps))
        whole = product(b.Gather(pixels, table, axis=pixels.rank - 2), taps, height)
    else:
        parts, edges = [], [0, *itertools.accumulate(widths)]
        for width, start, stop in zip(widths, edges, edges[1:], strict=False):
            some = b.Slice(table, b.vector(start), b.vector(stop), [1])
            parts.append(product(b.Gather(pixels, some, axis=pixels.rank - 2), width))
        whole = b.Concat(*parts, axis=-1)
    return move_axes(reshape(whole, size(dy, 1), window.kernel, inner), [x.rank - 1], 1)


def bias_gradient(dy: Tensor, x: Tensor, window: Window) -> Tensor:
    """From the form of ``dy`` that the weight's gradient takes. A sum along rows is exact."""
    if suits_each_image(dy, x, window):
        return sum_over(sum_over(_as_images(dy), [2], keep=False), [0], keep=False)
    return sum_over(_by_channel(dy), [1], keep=False)


def suits_each_image(dy: Tensor, x: Tensor, window: Window) -> bool:
    """Whether to take one product for each image and add them up, which transposes nothing.

    That pays where an image's product is much smaller than the transposes that it spares.
    """
    area, inner, outer = count(dy, range(2, dy.rank)), x.shape[1], dy.shape[1]
    if not (isinstance(area, int) and isinstance(inner, int) and isinstance(outer, int)):
        return False
    taps = math.prod(window.kernel)
    spared = area * (outer + inner if taps == 1 else outer)
    return window.group == 1 and area % _ALIGNED == 0 and 2 * taps * inner * outer <= spared


def _as_images(x: Tensor) -> Tensor:
    return reshape(x, *sizes(x, 0, 2), count(x, range(2, x.rank)))


def _strided(x: Tensor, window: Window) -> Tensor:
    n = len(window.strides)
    if max(window.strides) == 1:
        return x
    return x.builder.Slice(x, [0] * n, [END] * n, list(range(2, 2 + n)), window.strides)


def _by_channel(dy: Tensor) -> Tensor:
    """A matrix with one row for each channel."""
    return reshape(move_axes(dy, [1], 0), size(dy, 1), count(dy, [0, *range(2, dy.rank)]))


def _taps_per_part(dy: Tensor, x: Tensor, window: Window, limit: int) -> list[Size]:
    """With dynamic sizes, each part takes all the taps that fit, and the later ones often none.

    An empty part launches nothing. If the parts are too few, the result has the wrong size, and
    the run fails.
    """
    b, taps = dy.builder, math.prod(window.kernel)
    per_row = plus(count(dy, range(2, dy.rank)), SPARE) * size(x, 1)
    per_tap = times([per_row, size(x, 0)])
    if isinstance(per_tap, int):
        fitting = max(limit // max(per_tap, 1), 1)
        return [min(fitting, taps - start) for start in range(0, taps, fitting)]
    surely_fitting = 1
    if isinstance(per_row, int):
        surely_fitting = max(limit // max(per_row * _largest_batch(x, limit), 1), 1)
    parts = min(math.ceil(taps / surely_fitting), _MOST_PARTS)
    if parts == 1:
        return [taps]
    room, left, widths = limit / b.Max(per_tap, 1), b.vector(taps), list[Size]()
    for _ in range(parts):
        widths.append(width := b.Min(left, room))
        left = left - width
    return widths


def _largest_batch(x: Tensor, limit: int) -> int:
    """Past this, the forward pass would itself hold a tensor of over ``limit`` elements."""
    largest_row = 1
    for node in x.builder.graph:
        if marks.role(node) is marks.Role.BACKWARD:
            break
        batch, *row = dims_of(node.outputs[0]) or [None]
        known = [dim for dim in row if isinstance(dim, int)]
        if batch is not None and batch == x.shape[0] and len(known) == len(row):
            largest_row = max(largest_row, math.prod(known))
    return min(limit // largest_row, LARGEST_BATCH)


def _positions(dy: Tensor, lengths: list[Size], window: Window) -> Tensor:
    """For each output position and tap, the flat position that it reads."""
    b, n = dy.builder, len(lengths)
    flat = None
    for axis, (length, steps) in enumerate(zip(lengths, sizes(dy, 2), strict=True)):
        corners = positions(b, steps) * window.strides[axis]
        offsets = b.constant(list(range(0, window.spans[axis], window.dilations[axis])))
        along = unsqueeze(corners, range(1, 2 * n - axis)) + unsqueeze(offsets, range(1, n - axis))
        flat = along if flat is None else flat * length + along
    assert flat is not None
    return reshape(flat, count(dy, range(2, dy.rank)), math.prod(window.kernel))
