"""A scatter that adds, for a target whose scatters can only overwrite."""

from __future__ import annotations

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import operands, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import INT64
from ampc.rewrite.decompositions.checks import is_ranked_fp32
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition


def _check(m: Match) -> str | None:
    return is_ranked_fp32(m) if m.attribute("reduction") == "add" else "it does not add"


@decomposition("scatter-add", "ScatterElements", check=_check, opset=13)
def scatter_add(m: Match) -> Tensor:
    """Each update becomes the total of all that share its place, so any of them may be written.

    The work grows with the square of the number of updates along the axis.
    """
    b = m.b.noting({marks.KEEP_FP32: "it adds gradients at repeated indices"})
    data, indices, updates = map(b.wrap, m.operands)
    axis = m.attribute("axis", 0) % data.rank
    column = _column(indices, data.rank, axis)
    length = b.Squeeze(b.size(data, axis), [0])
    places = (indices if column is None else column).cast(INT64)
    places = b.Where(places < 0, places + length, places)
    if column is None:
        is_shared = b.Equal(b.Unsqueeze(places, [axis + 1]), b.Unsqueeze(places, [axis]))
        terms = b.Where(is_shared, b.Unsqueeze(updates, [axis]), 0.0)
        totals = b.ReduceSum(terms, [axis + 1], keepdims=0)
    else:
        places = b.Expand(b.Reshape(places, [-1]), b.Gather(b.Shape(updates), [axis]))
        is_shared = b.Equal(b.Unsqueeze(places, [1]), places).cast(data.dtype)
        shape = b.Shape(updates)
        width = b.ReduceProd(b.Slice(b.Concat(shape, [1], axis=0), [axis + 1], [2**62]))
        rows = b.Reshape(updates, b.Concat(b.Slice(shape, [0], [axis + 1]), width, axis=0))
        totals = b.Reshape(is_shared @ rows, shape)
    totals = b.GatherElements(data, indices, axis=axis) + totals
    return b.ScatterElements(data, indices, totals, axis=axis)


def _column(indices: Tensor, rank: int, axis: int) -> Tensor | None:
    """The indices of whole rows, if these are stretched from such, as for an embedding's table."""
    expand = produced_by(indices.value, "Expand")
    source = operands(expand)[0] if expand else None
    dims = dims_of(source)
    if source is None or dims is None:
        return None
    others = (size for at, size in enumerate(dims, rank - len(dims)) if at != axis)
    return indices.builder.wrap(source) if all(size == 1 for size in others) else None
