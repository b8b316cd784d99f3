"""Connected groups of nodes."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from ampc.graph.query import element_type, operands, subgraphs
from ampc.graph.tensors import FLOAT
from ampc.precision.plan import Groups


def fp32_islands(kept: Mapping[ir.Node, int]) -> list[list[int]]:
    """The positions of the nodes that fp32 tensors connect. The largest group comes first."""
    groups = Groups(max(kept.values(), default=0) + 1)
    for node, position in kept.items():
        returned = (value for graph in subgraphs(node) for value in graph.outputs)
        for value in (*operands(node), *returned):
            source = value.producer()
            if source is not None and source in kept and element_type(value) == FLOAT:
                groups.merge(position, kept[source])
    members: dict[int, list[int]] = {}
    for position in kept.values():
        members.setdefault(groups.leader(position), []).append(position)
    return sorted(members.values(), key=len, reverse=True)
