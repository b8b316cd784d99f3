"""Ops whose gradient divides by a number that 16 bits may round to zero.

The forward result can be harmless: the root of a square that underflowed is merely 0. But the
gradient is then infinite, whatever the loss scale, and one such element skips the whole step.
"""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import operand
from ampc.graph.tensors import is_constant, scalar_constant
from ampc.precision.rules.base import Findings, RuleContext, because, rule, scalar_operands
from ampc.precision.sites import Site

_STEEP_AT_ZERO = ("Sqrt", "Log", "Reciprocal", "Pow", "LpNormalization", "ReduceLogSum")
_STEEP_AT_ONE = ("Acos", "Acosh", "Asin", "Atanh")
_SHRINKING = ops.named(
    "Abs Exp Pow ReduceL1 ReduceL2 ReduceSumSquare Sigmoid Softmax Softplus Tanh"
)
"""Their results, like products, can be far nearer to zero or to one than their operands."""
_BOUNDING = ops.named("Clip Max Min")
_CARRYING = ops.MOVES | _BOUNDING | ops.named(
    "Add AveragePool Cast Div GlobalAveragePool Mean Mul Neg ReduceMax ReduceMean ReduceSum Sqrt"
    " Sub Sum"
)  # fmt: skip
_SAFE_FLOOR = 1e-3
_FARTHEST = 8


@rule("slope")
def steep_slope(context: RuleContext) -> Findings:
    steep = list(context.forward("Div", *_STEEP_AT_ZERO, *_STEEP_AT_ONE))
    if not steep or marks.PARAMETERS not in context.site_graph.model.meta:
        return
    backward = (node for node in context.nodes if marks.role(node) is marks.Role.BACKWARD)
    differentiated = {origin.name for node in backward for origin in marks.lineage(node)[1:]}
    for site in steep:
        value = operand(site.node, int(site.op == "Div"))
        if value is None or site.node.name not in differentiated:
            continue
        why = f"the gradient of {site.node.name!r} divides by what may round to zero"
        if site.op in _STEEP_AT_ONE:
            guards = context.upstream([value], lambda s: s.op in _BOUNDING | ops.VIEWS)
            yield from because([site, *guards], why)
        elif context.has_narrow_range and not _is_whole_power(site):
            sources = _magnitude(context, value, _FARTHEST)
            if sources or (sources is not None and site.op != "Div"):
                yield from because([site, *sources], why)


def _is_whole_power(site: Site) -> bool:
    return site.op == "Pow" and (scalar_constant(operand(site.node, 1)) or 0) >= 1


def _magnitude(context: RuleContext, value: ir.Value, depth: int) -> list[Site] | None:
    """The sites that make ``value`` of squares or the like. None if it has a floor."""
    site = context.site_graph.writer.get(value)
    if site is None or not depth:
        return []
    if _has_floor(context, site):
        return None
    varying = [source for source in site.inputs if not is_constant(source)]
    if site.op in _SHRINKING or (site.op == "Mul" and len(varying) == 2):
        return [site]
    is_filter_bank = site.op in ops.LAYERS and len(varying) == 1
    if site.op not in _CARRYING and not is_filter_bank:
        return []
    if is_filter_bank:  # a frozen layer looks the same, but does not read squares
        depth = min(depth, 4)
    parts = [_magnitude(context, source, depth - 1) for source in dict.fromkeys(varying)]
    if parts and all(part is None for part in parts) and site.op not in ("Sub", "Neg"):
        return None
    before = [member for part in parts for member in part or ()]
    return [site, *before] if before else []


def _has_floor(context: RuleContext, site: Site) -> bool:
    if site.op == "Clip":
        return (scalar_constant(operand(site.node, 1)) or 0) >= _SAFE_FLOOR
    writers = filter(None, map(context.site_graph.writer.get, site.inputs))
    is_offset = site.op == "Max" or (site.op == "Add" and all(w.op != "Neg" for w in writers))
    return is_offset and any(number >= _SAFE_FLOOR for number in scalar_operands(site))
