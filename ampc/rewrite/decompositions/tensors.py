"""Steps that several decompositions share."""

from __future__ import annotations

from ampc.graph.builder import Tensor
from ampc.graph.query import operand
from ampc.rewrite.match import Match


def optional(m: Match, count: int) -> list[Tensor | None]:
    """The root's first operands, with None for each that is omitted."""
    values = (operand(m.root, index) for index in range(count))
    return [None if value is None else m.b.wrap(value) for value in values]


def positions(length: Tensor) -> Tensor:
    """0, 1, ... up to the one entry of ``length``."""
    return length.builder.Range(0, length.builder.Squeeze(length, [0]), 1)


def spread_to(x: Tensor, *sizes: int | Tensor) -> Tensor:
    """``x`` broadcast to these sizes. The Reshape proves that it is no larger."""
    b = x.builder
    shape = b.vector(*sizes)
    return b.Reshape(b.Expand(x, shape), shape)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From ``[batch, length, width]`` to ``[batch, heads, length, depth]``."""
    b, width = x.builder, x.shape[-1]
    assert isinstance(width, int)
    return b.Transpose(b.Reshape(x, [0, 0, heads, width // heads]), perm=[0, 2, 1, 3])


def join_heads(x: Tensor) -> Tensor:
    b, (_, heads, _, depth) = x.builder, x.shape
    width = heads * depth if isinstance(heads, int) and isinstance(depth, int) else -1
    return b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, width])
