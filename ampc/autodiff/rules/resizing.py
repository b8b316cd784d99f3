"""Resize and GridSample."""

from __future__ import annotations

import functools
import itertools

from ampc.autodiff.rules.indexing import scatter_rows
from ampc.autodiff.shapes import (
    count,
    entry,
    identity_matrix,
    move_axes,
    positions,
    reshape,
    same_size,
    size,
    sizes,
    transpose,
    unsqueeze,
)
from ampc.autodiff.table import Forward, Gradients, expansion, gradient_rule
from ampc.graph.builder import Tensor
from ampc.graph.shapes.symbolic import contents
from ampc.graph.tensors import FLOAT, INT64, small_constant
from ampc.support.errors import AmpcError

_PROBES = "finds where a Resize reads"


@gradient_rule("Resize")
def resize(op: Forward, dy: Tensor) -> Gradients:
    """It acts on each axis alone, so resizing a probe shows what it does there, in any mode."""
    is_nearest = op.attribute("mode", "nearest") == "nearest"
    for index, axis in _resized_axes(op):
        if is_nearest and not _crops(op):
            wide, length = op.in_fp32(_PROBES), size(op.x, axis)
            probe = unsqueeze(positions(wide.b, length).cast(FLOAT), [1])
            origins = reshape(_resize_rows(wide, probe, index), -1).cast(INT64)
            dy = scatter_rows(dy, origins, axis, length)
        else:
            dy = _along(dy, axis, _weights(op, index, axis))
    return dy


@expansion("Resize")
def cubic_resize(op: Forward) -> Gradients:
    """The CPU provider moves a Transpose through this mode, into a layout that it then refuses."""
    if op.attribute("mode") != "cubic" or _crops(op):
        return None
    y = op.x
    for index, axis in _resized_axes(op):
        y = _along(y, axis, transpose(_weights(op, index, axis), [1, 0]))
    return y


def _resized_axes(op: Forward) -> list[tuple[int, int]]:
    """Each with its index in the node's scales or sizes."""
    if op.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise AmpcError("keep_aspect_ratio_policy must be 'stretch'")
    listed = enumerate(axis % op.x.rank for axis in op.attribute("axes", range(op.x.rank)))
    return [(n, axis) for n, axis in listed if _crops(op) or not _leaves_alone(op, n, axis)]


def _weights(op: Forward, index: int, axis: int) -> Tensor:
    """How much each result (row) takes of each entry (column)."""
    wide = op.in_fp32(_PROBES)
    probe = identity_matrix(wide.b, size(op.x, axis), op.x.dtype)
    return op.b.wrap(_resize_rows(wide, probe, index))


def _along(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    last = x.rank - 1
    return move_axes(move_axes(x, [axis], last) @ matrix, [last], axis)


def _crops(op: Forward) -> bool:
    return bool(op.attribute("coordinate_transformation_mode") == "tf_crop_and_resize")


def _leaves_alone(op: Forward, index: int, axis: int) -> bool:
    wanted = op.optional(3)
    if wanted is None:
        scales = small_constant(op.node.inputs[2])
        return scales is not None and scales[index] == 1
    known = contents(wanted.value)
    return same_size(op.y.shape[axis] if known is None else known[index], op.x.shape[axis])


def _resize_rows(op: Forward, probe: Tensor, index: int) -> Tensor:
    """Resize the rows of a matrix as the node does the ``index``th of its axes."""
    b, region, scales, wanted = op.b, None, None, None
    if (lengths := op.optional(3)) is not None:
        wanted = b.vector(1, 1, entry(lengths, index), size(probe, 1))
    elif (stated := small_constant(op.node.inputs[2])) is not None:
        scales = b.constant([1, 1, stated[index], 1], FLOAT)
    else:
        scales = b.Concat([1, 1], b.Gather(op.optional(2), [index]), [1], axis=0)
    if _crops(op):
        number = len(op.attribute("axes", range(op.x.rank)))
        start, end = (b.Gather(op.optional(1), [n]) for n in (index, index + number))
        region = b.Concat([0, 0], start, [0, 1, 1], end, [1], axis=0)
    attributes = {**op.node.attributes, "axes": None, "extrapolation_value": None}
    resized = b.Resize(unsqueeze(probe, [0, 1]), region, scales, wanted, **attributes)
    return b.Squeeze(resized, [0, 1])


@expansion("GridSample")
def grid_sample(op: Forward) -> Gradients:
    """A weighted sum of gathers, one for each corner of the cell that a point falls in."""
    b, (x, grid), mode = op.b, op.inputs, op.attribute("mode", "linear")
    if mode == "cubic" or op.attribute("padding_mode") == "reflection":
        raise AmpcError("its cubic mode and its reflection padding have no gradient rule")
    axes, points = range(2, x.rank), count(grid, range(1, grid.rank - 1))
    flat = reshape(x, *sizes(x, 0, 2), count(x, axes))
    grid = reshape(op.in_fp32("holds positions").inputs[1], size(grid, 0), 1, points, len(axes))
    # The grid lists the last axis first.
    sides = [_neighbors(op, grid.builder.Gather(grid, x.rank - 1 - a, axis=3), a) for a in axes]
    terms = []
    for corner in itertools.product(*sides):
        place, weight = corner[0]
        for axis, (index, share) in zip(axes[1:], corner[1:], strict=True):
            place, weight = place * size(x, axis) + index, weight * share
        places = b.Expand(place, b.vector(*sizes(x, 0, 2), points))
        terms.append(b.GatherElements(flat, places, axis=2) * weight)
    return reshape(functools.reduce(b.Add, terms), *sizes(x, 0, 2), *sizes(op.inputs[1], 1, -1))


def _neighbors(op: Forward, coordinate: Tensor, axis: int) -> list[tuple[Tensor, Tensor]]:
    """The indices that points read along one axis, with their weights."""
    b = coordinate.builder
    last = b.Squeeze(b.size(op.x, axis), [0]).cast(coordinate.dtype) - 1
    if op.attribute("align_corners"):
        at = (coordinate + 1) * (last * 0.5)
    else:
        at = (coordinate + 1) * ((last + 1) * 0.5) - 0.5
    if op.attribute("padding_mode") == "border":
        at = b.Clip(at, 0, last)
    if op.attribute("mode") == "nearest":
        found = [(b.Round(at), b.constant(1, at.dtype))]
    else:
        below = b.Floor(at)
        found = [(below, below + 1 - at), (below + 1, at - below)]
    return [
        (b.Clip(index, 0, last).cast(INT64), b.Where((index >= 0) & (index <= last), weight, 0))
        for index, weight in found
    ]
