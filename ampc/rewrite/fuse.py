"""Applying the fusions, at an opset that has their ops."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from ampc.graph.edit import prune
from ampc.graph.ops import NORMS
from ampc.graph.opset import opset_of
from ampc.graph.query import nodes, op_name
from ampc.graph.shapes.inference import Inference
from ampc.rewrite.attention.rewrites import EXACT, LOOSE, wanted_opsets
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.legalize import has_kernel, raise_for
from ampc.rewrite.match import Match, Scope
from ampc.rewrite.rule import ATTENTION, FOLD, FUSE, KERNELS, REWRITES, Rewrite, Stage, of_stage
from ampc.rewrite.simplify import casts, views
from ampc.targets import Target


def _unless_before_a_norm(m: Match) -> str | None:
    """Such a Cast hides that the next residual reads the same sum as the norm."""
    is_before = any(op_name(node) in NORMS for node in m.outputs[0].consumers())
    return None if is_before else "no norm reads it"


_CANCELLING = [
    views.unchanged_shape,
    views.view_of_view,
    views.transpose_of_transpose,
    views.idle_transpose,
    replace(casts.idle_cast, check=_unless_before_a_norm),
]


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
    spoken_for: Mapping[ir.Node, str] | None = None,
) -> int:
    """Likewise, for the fusions whose kernels the target has in ``dtype``."""

    def offered(stage: Stage) -> list[Rewrite]:
        return [
            r
            for r in of_stage(stage)
            if (r.is_standard or target.kernels is not None)
            and all(has_kernel(target, op, max(opset, r.opset), dtype) for op in r.builds)
        ]

    def sweep(rewrites: list[Rewrite], scope: Scope) -> int:
        if replaced := _sweep(rewrites, scope, may_raise_opset, journal):
            prune(model.graph)
        return replaced

    opset = opset_of(model)
    scope = Scope(model, target=target, dtype=dtype, kept=kept or {}, peaks=peaks or {})
    without = journal.without if journal else set()
    scope.standard_ops = without >= beyond_the_standard()  # which is how a plan remembers it
    count = sweep(offered(FOLD), scope)
    attending = replace(scope, spoken_for=spoken_for or {})
    if may_raise_opset and not without >= {EXACT, LOOSE}:
        raise_for(model, target, set(wanted_opsets(replace(attending, memo={}))))
    if fused := sweep(offered(ATTENTION), attending):
        # A mask's sizes no longer broadcast into the shapes after it, which proves more equal.
        Inference(model.opset_imports).main_graph(model.graph)
    return count + fused + sweep(_CANCELLING, scope) + sweep(offered(KERNELS), scope)


def fuse_rotations(
    model: ir.Model, target: Target, dtype: ir.DataType, may_raise_opset: bool, journal: Journal
) -> int:
    """Of those, the one that a step takes too: a rotation's gradient is a rotation."""
    rotary = REWRITES["rotary-embedding"]
    if not has_kernel(target, "RotaryEmbedding", max(opset_of(model), rotary.opset), dtype):
        return 0
    count = _sweep([rotary], Scope(model, target=target, dtype=dtype), may_raise_opset, journal)
    if count:
        prune(model.graph)
    return count


def beyond_the_standard() -> set[str]:
    """The rewrites that build only ops of the runtime's own."""
    return {r.name for stage in (ATTENTION, KERNELS) for r in of_stage(stage) if not r.is_standard}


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
