"""A scatter that adds, for a target whose scatters can only overwrite."""

from __future__ import annotations

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import operands, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import INT64
from ampc.rewrite.decompositions.checks import is_ranked_fp32
from ampc.rewrite.decompositions.tensors import positions
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition


def _check(m: Match) -> str | None:
    return is_ranked_fp32(m) if m.attribute("reduction") == "add" else "it does not add"


@decomposition("scatter-add", "ScatterElements", check=_check, opset=13)
def scatter_add(m: Match) -> Tensor:
    b = m.b.noting({marks.KEEP_FP32: "it adds gradients at repeated indices"})
    data, indices, updates = map(b.wrap, m.operands)
    axis = m.attribute("axis", 0) % data.rank
    column, length = _column(indices, data.rank, axis), b.size(data, axis)
    places = (indices if column is None else column).cast(INT64)
    places = b.Where(places < 0, places + length, places)
    totals = (_by_element if column is None else _by_row)(places, updates, axis, length)
    others = [at for at in range(data.rank) if at != axis]
    if any(data.shape[at] is None or data.shape[at] != updates.shape[at] for at in others):
        totals = b.Pad(totals, b.vector([0] * data.rank, b.Shape(data) - b.Shape(totals)))
    return data + totals


def _check_rows(m: Match) -> str | None:
    indices, updates = (dims_of(value) for value in m.root.inputs[1:])
    is_known = indices and isinstance(indices[-1], int) and updates is not None
    return _check(m) if is_known else "the length of its index tuples is unknown"


@decomposition("scatter-add-rows", "ScatterND", check=_check_rows, opset=13)
def scatter_add_rows(m: Match) -> Tensor:
    b = m.b.noting({marks.KEEP_FP32: "it adds at repeated indices"})
    data, indices, updates = map(b.wrap, m.operands)
    depth = indices.shape[-1]
    assert isinstance(depth, int)
    sizes, tuples = b.shape(data, 0, depth), b.Flatten(indices, axis=-1)
    tuples = b.Where(tuples < 0, tuples + sizes, tuples)
    places = b.Gather(tuples, 0, axis=1)
    for axis in range(1, depth):
        places = places * b.size(data, axis) + b.Gather(tuples, axis, axis=1)
    rows = b.Flatten(updates, axis=indices.rank - 1)
    length = sizes if depth == 1 else b.ReduceProd(sizes)
    return data + b.Reshape(_by_row(places, rows, 0, length), b.shape(data))


def _by_element(places: Tensor, updates: Tensor, axis: int, length: Tensor) -> Tensor:
    """Every place is compared with every index."""
    b = updates.builder
    each = b.Reshape(positions(length), [-1, *[1] * (updates.rank - axis)])
    is_here = b.Equal(each, b.Unsqueeze(places, [axis]))
    terms = b.Where(is_here, b.Unsqueeze(updates, [axis]), 0.0)
    return b.ReduceSum(terms, [axis + 1], keepdims=0)


def _by_row(places: Tensor, updates: Tensor, axis: int, length: Tensor) -> Tensor:
    """Each row becomes the total of all that share its place, so a place may take any one of them.

    The work grows with the square of the number of rows, and not with the table's length.
    """
    b, rank = updates.builder, updates.rank
    shape, count = b.shape(updates), b.size(updates, axis)
    places = b.Expand(b.Reshape(places, [-1]), count)
    is_shared = b.Equal(b.Unsqueeze(places, [1]), places).cast(updates.dtype)
    rows = b.Reshape(updates, b.vector(b.shape(updates, 0, axis + 1), -1))
    totals = b.Reshape(is_shared @ rows, shape)
    with_zeros = b.Pad(totals, [0] * rank + [int(at == axis) for at in range(rank)])
    taken = b.ScatterND(b.Expand(count, length), b.Unsqueeze(places, [1]), positions(count))
    return b.Gather(with_zeros, taken, axis=axis)


def _column(indices: Tensor, rank: int, axis: int) -> Tensor | None:
    """The indices of whole rows, if these are stretched from such, as for an embedding's table."""
    expand = produced_by(indices.value, "Expand")
    source = operands(expand)[0] if expand else None
    dims = dims_of(source)
    if source is None or dims is None:
        return None
    others = (size for at, size in enumerate(dims, rank - len(dims)) if at != axis)
    return indices.builder.wrap(source) if all(size == 1 for size in others) else None
