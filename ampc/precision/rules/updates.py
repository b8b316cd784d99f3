"""Small changes to large numbers, which rounding would swallow."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import operand
from ampc.graph.tensors import finite_peak, is_constant, scalar_constant, step_at_one
from ampc.precision.rules.base import (
    Findings,
    RuleContext,
    because,
    is_light,
    rule,
    scalar_operands,
)
from ampc.precision.sites import Site

_SMALL_STEP = 1.001e-2
_ADDITIONS = ("Add", "Sub", "Sum")


def _scales_down(site: Site) -> bool:
    if site.op == "Div":
        return abs(scalar_constant(operand(site.node, 1)) or 0) * _SMALL_STEP >= 1
    return any(0 < abs(n) <= _SMALL_STEP for n in scalar_operands(site))


def _carries_on(site: Site) -> bool:
    return site.op in _ADDITIONS or site.op in ops.MOVES or site.op in ("If", "Loop", "Scan")


@rule("update")
def small_update(context: RuleContext) -> Findings:
    scaled = {
        v for s in context.site_graph.with_op("Mul", "Div") if _scales_down(s) for v in s.writes
    }
    for site in context.forward(*_ADDITIONS) if scaled else ():
        small = [value in scaled for value in site.inputs]
        bases = [v for v, is_small in zip(site.inputs, small, strict=True) if not is_small]
        if any(small) and any(scalar_constant(value) is None for value in bases):
            after = context.downstream(site.writes, _carries_on, lambda s: s.op != "Sub")
            yield from because([site, *after], f"{site.node.name!r} makes a small update")


@rule("offset")
def large_offset(context: RuleContext) -> Findings:
    """Beside a constant this large, the type's steps are an eighth or more."""
    large = 0.125 / step_at_one(context.site_graph.dtype)
    for site in context.forward(*_ADDITIONS):
        for value in filter(is_constant, site.inputs):
            peak = finite_peak(value)
            if peak >= max(large, 100):
                after = context.downstream(site.writes, is_light, _carries_on)
                why = f"{site.node.name!r} adds {peak:.3g}, which swallows small differences"
                yield from because([site, *after], why)


@rule("accumulator")
def loop_accumulator(context: RuleContext) -> Findings:
    """A carried value that each iteration adds to, rather than computes anew."""

    def keeps_the_total(site: Site) -> bool:
        return _carries_on(site) or (site.op in ("Mul", "Div") and bool(scalar_operands(site)))

    for site in context.site_graph.sites:
        if not site.carried or not isinstance(site.writes[0].type, ir.TensorType):
            continue

        def inside(other: Site, carried: Site = site) -> bool:
            return other is not carried and keeps_the_total(other)

        onward = set(context.downstream(site.writes[:1], inside, inside))
        cycle = context.upstream(site.inputs[1:], onward.__contains__)
        if any(step.op in (*_ADDITIONS, "Mul", "Div") for step in cycle):
            yield from because([site, *cycle], f"{site.key!r} accumulates over a loop")
