"""The cheapest choice between two types for many variables at once, as one minimum cut."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

from ampc.graph.min_cut import Network

End = int | Literal["low", "fp32"]
"""A variable, or a type that is fixed."""

FIXED: frozenset[End] = frozenset({"low", "fp32"})


class When(enum.Enum):
    ANY_LOW = enum.auto()
    ANY_FP32 = enum.auto()
    MIXED = enum.auto()


class Term(NamedTuple):
    """A cost that is paid once, however many of its ends meet the condition."""

    when: When
    ends: tuple[End, ...]
    cost: int


def fixed(low: bool) -> End:
    return "low" if low else "fp32"


def cheapest(terms: Iterable[Term]) -> dict[int, bool]:
    """Whether each variable is 16-bit. Among equally cheap choices, as few as can be."""
    network = Network()  # the source's side is 16-bit
    for when, ends, cost in terms:
        free = [network.vertex(end) for end in dict.fromkeys(ends) if isinstance(end, int)]
        if not free:
            continue
        if when is When.MIXED and len(free) <= 2 and FIXED.isdisjoint(ends):
            if len(free) == 2:
                network.edges += [(free[0], free[1], cost), (free[1], free[0], cost)]
            continue
        # "Mixed" is "any is fp32" plus "any is 16-bit", less a constant.
        if when is not When.ANY_LOW and "fp32" not in ends:
            network.charge_if_any_on_sink_side(free, cost)
        if when is not When.ANY_FP32 and "low" not in ends:
            network.charge_if_any_on_source_side(free, cost)
    low = network.source_side()
    return {variable: vertex in low for variable, vertex in network.vertices.items()}
