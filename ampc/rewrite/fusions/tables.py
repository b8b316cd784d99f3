"""A table that is read at positions 0, 1, 2 and so on, which takes no list of positions."""

from __future__ import annotations

import numpy as np

from ampc.graph.builder import Tensor
from ampc.graph.query import operand
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.symbolic import known_ints
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import FOLD, rewrite


def _pattern(op: Ops, table: Pattern, positions: Pattern) -> Pattern:
    first = op.Slice(positions.constant().shaped(1, "N"), ...).shared().named("first")
    return op.Gather(table.constant().shaped("N", "D"), first, axis=0)


def _check(m: Match) -> str | None:
    stored, part = m["positions"].const_value, m.node("first")
    if stored is None or not np.array_equal(stored.numpy()[0], np.arange(stored.size)):
        return "the positions do not count from 0"
    if dims_of(operand(part, 1)) != (1,) or known_ints(operand(part, 3)) not in ([1], [-1]):
        return "the slice is not one of the positions alone"
    return None


@rewrite("slice-of-table", FOLD, _pattern, check=_check, opset=10)
def slice_of_table(m: Match) -> Tensor:
    rows = m.b.Reshape(m.table, [1, m.sizes["N"], m.sizes["D"]])  # folded as the model loads
    starts, ends, _, *steps = m.node("first").inputs[1:]
    return m.b.Slice(rows, starts, ends, [1], *steps)
