"""Norms that are written out in small ops: their squares overflow and their epsilons vanish."""

from __future__ import annotations

from ampc.graph import marks, ops
from ampc.precision.rules.base import (
    Findings,
    RuleContext,
    because,
    is_light,
    is_square,
    rule,
    scalar_operands,
)
from ampc.precision.sites import Site
from ampc.rewrite.driver import Driver
from ampc.rewrite.fusions.norms import layer_norm, rms_norm

_LARGEST_EPSILON = 1.001e-4
_REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
_RESHAPES = ops.VIEWS | {"Expand", "Cast"}
_ON_THE_WAY_TO_A_DIVISOR = _RESHAPES | {"Sqrt", "Reciprocal", "Pow"}


def _is_guard(site: Site) -> bool:
    return site.op in ("Add", "Max", "Clip") and any(
        0 < number <= _LARGEST_EPSILON for number in scalar_operands(site)
    )


def _leads_on(site: Site) -> bool:
    is_scalar_step = site.op in ("Div", "Add", "Max", "Clip") and bool(scalar_operands(site))
    return site.op in _ON_THE_WAY_TO_A_DIVISOR or is_scalar_step


@rule("norm")
def written_out_norm(context: RuleContext) -> Findings:
    if "ReduceMean" in context.site_graph.of_op:
        for norm in Driver(context.site_graph.model, [layer_norm, rms_norm]).find():
            op = "LayerNormalization" if norm.rewrite is layer_norm else "RMSNormalization"
            yield from ((node, f"it is part of a written-out {op}") for node in norm.nodes)
    for site in context.forward("ReduceMean", "ReduceSum"):
        square = context.site_graph.writer.get(site.inputs[0]) if site.inputs else None
        if square is not None and is_square(square):
            after = context.downstream(site.writes, is_light, _leads_on)
            yield from because([square, site, *after], "it computes or uses a mean of squares")


@rule("statistics")
def trained_batch_norm(context: RuleContext) -> Findings:
    if marks.PARAMETERS in context.site_graph.model.meta:
        for site in context.site_graph.with_op("BatchNormalization"):
            if len(site.reads) > 1:
                yield site, "its 16-bit kernel would round its scale, bias and statistics too"


@rule("epsilon")
def tiny_epsilon(context: RuleContext) -> Findings:
    def is_statistic(site: Site) -> bool:
        return site.op in _REDUCTIONS | _RESHAPES | {"Sqrt", "Abs"} or is_square(site)

    for site in filter(_is_guard, context.forward("Add", "Max", "Clip")):
        after = context.downstream(site.writes, is_light, _leads_on)
        if any(later.op in ("Div", "Sqrt", "Reciprocal", "Pow", "Log") for later in after):
            before = context.upstream(site.inputs, is_statistic)
            why = f"{site.node.name!r} guards it with a tiny epsilon"
            yield from because([*before, site, *after], why)
