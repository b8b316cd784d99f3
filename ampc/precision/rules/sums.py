"""Sums and powers, whose results can overflow although their operands do not."""

from __future__ import annotations

import math
from collections import Counter

from ampc.graph.query import attribute
from ampc.graph.shapes.dims import dims_of, product
from ampc.precision.op_lists import NORMS
from ampc.precision.rules.base import (
    Findings,
    RuleContext,
    because,
    is_light,
    rule,
    scalar_operands,
)
from ampc.precision.sites import Site

_FEW_TERMS = 64
_SUMS = ("ReduceSum", "ReduceL1", "ReduceLogSum")
_POWERS = ("Exp", "Pow", "ReduceProd", "Sinh", "Cosh")
_SHRINKING = NORMS | {
    "Div", "Reciprocal", "Sqrt", "Log", "Softmax", "LogSoftmax", "Tanh", "Sigmoid", "Erf", "Clip",
    "Min", "ReduceLogSum",
}  # fmt: skip


def _terms(site: Site) -> float:
    """How many numbers each result adds up; infinite if that depends on the input."""
    before, after = dims_of(site.node.inputs[0]), dims_of(site.node.outputs[0])
    if before is None or after is None:
        return math.inf
    count = product((Counter(before) - Counter(after)).elements())
    return count if isinstance(count, int) else math.inf


def _stays_large(site: Site) -> bool:
    is_scaled_down = site.op == "Mul" and any(abs(n) < 1 for n in scalar_operands(site))
    return site.op not in _SHRINKING and not is_scaled_down


def _with_sequel(context: RuleContext, site: Site) -> list[Site]:
    return [
        site,
        *context.downstream(site.writes if _stays_large(site) else (), is_light, _stays_large),
    ]


@rule("sum")
def long_sum(context: RuleContext) -> Findings:
    if not context.has_narrow_range:
        return
    ranges = context.ranges
    for site in context.forward(*_SUMS, "ReduceMean"):
        terms = _terms(site)
        peak = context.peak(site.node.outputs[0]) if ranges and not ranges.synthetic else None
        if peak is not None and ranges and site.op == "ReduceMean":
            is_safe = peak * terms * ranges.headroom <= context.limit
        else:
            is_safe = terms <= _FEW_TERMS or (peak is not None and terms < math.inf)
        if not is_safe:
            count = "a varying number of" if terms == math.inf else terms
            # The CUDA kernel of ReduceMean stores the sum in 16 bits before it divides.
            sites = [site] if site.op == "ReduceMean" else _with_sequel(context, site)
            yield from because(sites, f"{site.node.name!r} adds up {count} terms")


@rule("accumulation")
def sixteen_bit_kernel(context: RuleContext) -> Findings:
    for site in context.site_graph.with_op("ScatterND", "ScatterElements"):
        if attribute(site.node, "reduction", "none") in ("add", "mul"):
            yield site, "its kernel would accumulate in 16 bits"
    for site in context.site_graph.with_op("ReduceSumSquare") if context.has_narrow_range else ():
        yield from because(
            _with_sequel(context, site), f"{site.node.name!r} would square in 16 bits"
        )


@rule("growth")
def unmeasured_power(context: RuleContext) -> Findings:
    for site in context.forward(*_POWERS) if context.has_narrow_range else ():
        if context.peak(site.node.outputs[0]) is None:
            why = f"{site.node.name!r} grows quickly, and its range was not measured"
            yield from because(_with_sequel(context, site), why)
