"""Sums and powers, whose results can overflow although their operands do not."""

from __future__ import annotations

import math

from ampc.graph import ops
from ampc.graph.shapes.reductions import terms
from ampc.precision.plan import SUMMATION
from ampc.precision.rules.base import (
    Findings,
    RuleContext,
    because,
    is_light,
    rule,
    scalar_operands,
)
from ampc.precision.sites import Site
from ampc.targets.arithmetic import IN_FP32, Holds

_FEW_TERMS = 64
_SUMS = ("ReduceSum", "ReduceL1", "ReduceLogSum")
_MEANS = ("ReduceMean", "GlobalAveragePool", "AveragePool")
_POWERS = ("Exp", "Pow", "ReduceProd", "Sinh", "Cosh")
_SHRINKING = ops.NORMS | {
    "Div", "Reciprocal", "Sqrt", "Log", "Softmax", "LogSoftmax", "Tanh", "Sigmoid", "Erf", "Clip",
    "Min", "ReduceLogSum",
}  # fmt: skip


def stays_large(site: Site) -> bool:
    is_scaled_down = site.op == "Mul" and any(abs(n) < 1 for n in scalar_operands(site))
    return site.op not in _SHRINKING and not is_scaled_down


def _with_sequel(context: RuleContext, site: Site) -> list[Site]:
    return [
        site,
        *context.downstream(site.writes if stays_large(site) else (), is_light, stays_large),
    ]


@rule("sum")
def long_sum(context: RuleContext) -> Findings:
    if not context.has_narrow_range:
        return
    ranges = context.ranges
    for site in context.forward(*_SUMS, *_MEANS):
        is_mean = site.op in _MEANS
        if (
            is_mean
            and Holds.SUM_OF_A_MEAN not in context.site_graph.arithmetic.get(site, IN_FP32).holds
        ):
            continue
        count = terms(site.node)
        peak = context.peak_on_data(site.node.outputs[0])
        if peak is not None and ranges and is_mean:
            is_safe = peak * count * ranges.headroom <= context.limit
        else:
            is_safe = count <= _FEW_TERMS or (peak is not None and count < math.inf)
        if not is_safe:
            sites = [site] if is_mean else _with_sequel(context, site)
            yield from because(sites, f"{site.node.name!r} adds up {_in_words(count)} terms")


@rule("accumulation")
def sixteen_bit_sum(context: RuleContext) -> Findings:
    """In the backward pass too: no loss scale brings back a term that was lost."""
    for site, found in context.site_graph.arithmetic.items():
        if Holds.RUNNING_SUM in found.holds and is_light(site):
            yield site, "its kernel would accumulate in 16 bits"
        if Holds.SQUARES in found.holds and context.has_narrow_range:
            why = f"{site.node.name!r} would square in 16 bits"
            yield from because(_with_sequel(context, site), why)


@rule(SUMMATION)
def long_product(context: RuleContext) -> Findings:
    if context.site_graph.target.sums_in_fp32(context.site_graph.dtype):
        return
    for site, found in context.site_graph.arithmetic.items():
        if Holds.RUNNING_SUM in found.holds and not is_light(site):
            yield site, f"its kernel would add up {_in_words(terms(site.node))} terms in 16 bits"


def _in_words(count: float) -> str:
    return "a varying number of" if count == math.inf else f"{count:.0f}"


@rule("growth")
def unmeasured_power(context: RuleContext) -> Findings:
    for site in context.forward(*_POWERS) if context.has_narrow_range else ():
        if context.peak(site.node.outputs[0]) is None:
            why = f"{site.node.name!r} grows quickly, and its range was not measured"
            yield from because(_with_sequel(context, site), why)
