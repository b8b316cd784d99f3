"""Applying the fusions, at an opset that has their ops."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph.opset import opset_of
from ampc.graph.query import nodes, op_name
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.legalize import raise_for
from ampc.rewrite.rule import FUSE, of_stage
from ampc.targets import Target


def fuse(
    model: ir.Model, target: Target, may_raise_opset: bool, journal: Journal | None = None
) -> int:
    """Returns the number of patterns replaced."""
    without = journal.without if journal else ()
    present = {op_name(node) for node in nodes(model.graph)}
    rewrites = [
        r for r in of_stage(FUSE) if r.name not in without and r.outputs[0].is_possible(present)
    ]
    if not rewrites:
        return 0
    newer = (r for r in rewrites if may_raise_opset and r.opset > opset_of(model))
    raise_for(model, target, {r.opset for r in newer if any(Driver(model, [r]).find())})
    return Driver(model, of_stage(FUSE), journal).sweep()
