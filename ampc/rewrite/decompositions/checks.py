"""Checks that several decompositions share."""

from __future__ import annotations

from ampc.graph.query import element_type, operand
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.rewrite.match import Match


def is_fp32(m: Match) -> str | None:
    return None if element_type(m.root.inputs[0]) == FLOAT else "it is not in fp32"


def is_ranked_fp32(m: Match) -> str | None:
    return "its rank is unknown" if dims_of(m.root.inputs[0]) is None else is_fp32(m)


def without(m: Match, *attributes: str, **operands: int) -> str | None:
    """Refuses a node that sets one of these attributes, or has one of these operands."""
    used = [name for name in attributes if m.attribute(name)]
    used += [name for name, index in operands.items() if operand(m.root, index) is not None]
    return f"it uses {used[0]}" if used else None
