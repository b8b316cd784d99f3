"""A minimum cut, on SciPy's maximum flow."""

from __future__ import annotations

import numpy as np

_SOURCE, _SINK = 0, 1
_UNCUTTABLE = 2**30  # SciPy's capacities wrap silently at 2**31


class Network:
    """Variables, each to be put on the side of the source or of the sink at the least cost."""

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

    def charge_if_any_on_sink_side(self, members: list[int], cost: int) -> None:
        hub = members[0] if len(members) == 1 else self._new_vertex()
        self.edges.append((_SOURCE, hub, cost))
        self._uncuttable += [(hub, member) for member in members if member != hub]

    def charge_if_any_on_source_side(self, members: list[int], cost: int) -> None:
        hub = members[0] if len(members) == 1 else self._new_vertex()
        self.edges.append((hub, _SINK, cost))
        self._uncuttable += [(member, hub) for member in members if member != hub]

    def source_side(self) -> set[int]:
        """Among equally cheap choices, as few vertices as can be."""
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
