"""The cheapest choice between two types for many variables at once, as one minimum cut."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

End = int | Literal["low", "fp32"]
"""A variable, or a type that is fixed."""

FIXED: frozenset[End] = frozenset({"low", "fp32"})

_SOURCE, _SINK = 0, 1  # the side of the 16-bit variables, and that of the fp32 ones
_UNCUTTABLE = 2**30  # SciPy's capacities wrap silently at 2**31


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
    network = _Network()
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
            network.charge_if_any_fp32(free, cost)
        if when is not When.ANY_FP32 and "low" not in ends:
            network.charge_if_any_low(free, cost)
    low = network.source_side()
    return {variable: vertex in low for variable, vertex in network.vertices.items()}


class _Network:
    def __init__(self) -> None:
        self.vertices: dict[int, int] = {}
        self.edges: list[tuple[int, int, int]] = []
        self._uncuttable: list[tuple[int, int]] = []
        self._count = 2

    def _new_vertex(self) -> int:
        self._count += 1
        return self._count - 1

    def vertex(self, variable: int) -> int:
        if variable not in self.vertices:
            self.vertices[variable] = self._new_vertex()
        return self.vertices[variable]

    def charge_if_any_fp32(self, members: list[int], cost: int) -> None:
        hub = members[0] if len(members) == 1 else self._new_vertex()
        self.edges.append((_SOURCE, hub, cost))
        self._uncuttable += [(hub, member) for member in members if member != hub]

    def charge_if_any_low(self, members: list[int], cost: int) -> None:
        hub = members[0] if len(members) == 1 else self._new_vertex()
        self.edges.append((hub, _SINK, cost))
        self._uncuttable += [(member, hub) for member in members if member != hub]

    def source_side(self) -> set[int]:
        if not self.edges:
            return set()
        from scipy.sparse import csgraph, csr_array  # slow to import, and often not needed

        unit = sum(cost for _, _, cost in self.edges) // (_UNCUTTABLE - len(self.edges)) + 1
        scaled = [(tail, head, -(-cost // unit)) for tail, head, cost in self.edges]
        table = np.array(scaled + [(*edge, _UNCUTTABLE) for edge in self._uncuttable], np.int32)
        capacity = csr_array((table[:, 2], (table[:, 0], table[:, 1])), (self._count,) * 2)
        residual = capacity - csgraph.maximum_flow(capacity, _SOURCE, _SINK).flow
        reached = csgraph.breadth_first_order(residual > 0, _SOURCE, return_predecessors=False)
        return set(reached.tolist())
