"""Seeding random ops, whose generators live in the session."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.edit import set_attribute
from ampc.graph.query import nodes

_SEED_RANGE = 2**24  # most ops hold their seed in a float


def seed_random_ops(model: ir.Model, seed: int) -> bool:
    """Give each random op a stream of its own, by its position. False if there are none."""
    random = [node for node in nodes(model.graph) if ops.is_random(node)]
    for index, node in enumerate(random):
        number = (seed * 7919 + index * 104729 + 1) % _SEED_RANGE
        set_attribute(node, "seed", number if node.op_type == "Dropout" else float(number))
    return bool(random)
