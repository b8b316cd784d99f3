"""Applying the fusions, at an opset that has their ops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from ampc.graph.edit import prune
from ampc.graph.opset import opset_of
from ampc.graph.query import nodes, op_name
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.legalize import has_kernel, raise_for
from ampc.rewrite.match import Scope
from ampc.rewrite.rule import FOLD, FUSE, KERNELS, Rewrite, of_stage
from ampc.targets import Target


def fuse(
    model: ir.Model, target: Target, may_raise_opset: bool, journal: Journal | None = None
) -> int:
    """Returns the number of patterns replaced."""
    return _sweep(of_stage(FUSE), Scope(model, target=target), may_raise_opset, journal)


def fuse_kernels(
    model: ir.Model,
    target: Target,
    dtype: ir.DataType,
    may_raise_opset: bool,
    journal: Journal | None = None,
    kept: Mapping[ir.Node, str] | None = None,
    peaks: Mapping[str, float] | None = None,
) -> int:
    """Likewise, for the fusions whose kernels the target has in ``dtype``."""
    opset = opset_of(model)
    offered = [
        r
        for r in of_stage(KERNELS)
        if (r.is_standard or target.kernels is not None)
        and all(has_kernel(target, op, max(opset, r.opset), dtype) for op in r.builds)
    ]
    scope = Scope(model, target=target, dtype=dtype, kept=kept or {}, peaks=peaks or {})
    count = sum(
        _sweep(stage, scope, may_raise_opset, journal) for stage in (of_stage(FOLD), offered)
    )
    if count:
        prune(model.graph)
    return count


def _sweep(
    offered: list[Rewrite], scope: Scope, may_raise_opset: bool, journal: Journal | None
) -> int:
    def driver(rewrites: list[Rewrite], journal: Journal | None = None) -> Driver:
        made = Driver(model, rewrites, journal)
        made.scope = replace(scope, memo={})
        return made

    model, without = scope.model, journal.without if journal else ()
    present = {op_name(node) for node in nodes(model.graph)}
    rewrites = [r for r in offered if r.name not in without and r.outputs[0].is_possible(present)]
    if not rewrites:
        return 0
    if may_raise_opset and scope.target is not None:
        newer = (r for r in rewrites if r.opset > opset_of(model))
        raise_for(model, scope.target, {r.opset for r in newer if any(driver([r]).find())})
    return driver(offered, journal).sweep()
