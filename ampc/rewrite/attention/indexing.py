"""A padding mask that is indexed by each batch row and key position, which only slices it."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.query import attribute, element_type, operands, produced_by
from ampc.graph.shapes.dims import Dim, dims_of, product
from ampc.graph.shapes.size import quotient
from ampc.graph.tensors import BOOL
from ampc.rewrite.attention.bands import Ramp, ramp_of
from ampc.rewrite.attention.layouts import is_view
from ampc.rewrite.attention.sizes import sizes_in
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import ATTENTION, rewrite


def _pattern(op: Ops, x: Pattern, places: Pattern) -> Pattern:
    flags = x.where(lambda value: element_type(value) == BOOL)
    return op.GatherND(flags, places, batch_dims=0) | op.Gather(flags, places, axis=0)


def _corner(m: Match) -> tuple[ir.Value, list[Dim]] | None:
    """The matrix, and how many of its first rows and columns are taken."""
    x, dims = m["x"], dims_of(m["places"]) or ()
    if m.root.op_type == "GatherND":
        pair = produced_by(m["places"], "Concat")
        if pair is None or attribute(pair, "axis") not in (-1, len(dims) - 1):
            return None
        ramps = [ramp_of(part) for part in operands(pair)]
        axes = [axis for ramp in ramps if ramp for axis in ramp.slopes]
        is_plain = len(axes) == 2 == dims[-1] and ramps == [Ramp(0, {axis: 1}) for axis in axes]
        dims = (*dims[:-1], 1)
    else:
        while len(dims_of(x) or ()) != 2 or (dims_of(x) or ())[1] == 1:
            if (node := x.producer()) is None or not is_view(node):
                return None
            x = operands(node)[0]
        ramp, width = ramp_of(m["places"]), (dims_of(x) or ())[1]
        axes = sorted(ramp.slopes) if ramp else []
        is_flat = product((dims_of(m["x"]) or [None])[1:]) == 1
        is_plain = is_flat and len(axes) == 2 and ramp == Ramp(0, {axes[0]: width, axes[1]: 1})
    if not is_plain or axes[0] >= axes[1] or len(dims_of(x) or ()) != 2:
        return None
    counts = [dims[axis] for axis in axes]
    return (x, counts) if quotient(product(dims), product(counts)) == 1 else None


def _check(m: Match) -> str | None:
    if _corner(m) is None:
        return "its indices are not proved to count rows and columns from zero"
    is_known = sizes_in(m.scope).can_compute(*dims_of(m.outputs[0]) or [None])
    return None if is_known else "its sizes do not follow from those of the inputs"


@rewrite("mask-by-ranges", ATTENTION, _pattern, check=_check, opset=13)
def mask_by_ranges(m: Match) -> Tensor | None:
    b, sizes, corner = m.b, sizes_in(m.scope), _corner(m)
    if corner is None:
        return None
    ends = b.vector(*(sizes.read(b, count) or 0 for count in corner[1]))
    dims = dims_of(m.outputs[0]) or ()
    shape = b.vector(*(sizes.read(b, dim) or 0 for dim in dims))
    return b.Reshape(b.Slice(corner[0], [0, 0], ends), shape)
