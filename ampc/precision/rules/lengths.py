"""Values that grow with a dynamic axis, and so are far larger in use than on any probe."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import element_type, op_name, operands
from ampc.graph.shapes.dims import follows_from_inputs
from ampc.graph.shapes.reductions import summed_sizes
from ampc.graph.shapes.size import Size
from ampc.graph.tensors import FLOATS, is_constant
from ampc.precision.rules.base import Findings, RuleContext, because, is_outer_product, rule
from ampc.precision.rules.sums import stays_large
from ampc.precision.sites import Site

_LONGER = 2**14
"""How many times longer than in calibration an axis may be: half a million, for a probe's 32."""
_SUMS = ("ReduceSum", "ReduceL1", "ReduceSumSquare", "CumSum", "MatMul", "Gemm", "Einsum")
_SCALES = ops.MOVES | {"Cast", "Mul", "Dropout"}
_NORMALIZES = {"Softmax", "Hardmax", "OneHot", "com.microsoft.BiasSoftmax"}
_LINEAR = ops.MOVES | {"Cast", "Add", "Sub", "Mul", "Div", "Neg", "Abs"}
_COUNTS_UP = ("Range", "CumSum")


@rule("length")
def grows_with_length(context: RuleContext) -> Findings:
    yield from _position_biases(context)
    if context.has_narrow_range:
        yield from _long_sums(context)


def _long_sums(context: RuleContext) -> Findings:
    """A sum along a dynamic axis, and all that takes its size from it, until something divides."""

    def may_overflow(site: Site) -> bool:
        peaks = [context.peak(value) for value in site.writes]
        return any(peak is not None and peak * _LONGER > context.limit for peak in peaks)

    def passes_it_on(site: Site) -> bool:
        return stays_large(site) and may_overflow(site) and not _is_weighted(context, site)

    for site in context.forward(*_SUMS):
        sizes = summed_sizes(site.node)
        is_dynamic = any(type(size) is Size and follows_from_inputs(size) for size in sizes)
        if is_dynamic and may_overflow(site) and not _is_weighted(context, site):
            after = context.downstream(site.writes, lambda _: True, passes_it_on)
            yield from because([site, *after], f"{site.node.name!r} adds up along a dynamic axis")


def _is_weighted(context: RuleContext, site: Site) -> bool:
    """Whether a factor adds up to one, as attention's weights do, or is divided by a variable."""
    scaled = context.upstream(site.inputs, lambda s: s.op in _SCALES)
    sources = (context.site_graph.writer.get(v) for s in (site, *scaled) for v in s.inputs)
    return any(source and (source.op in _NORMALIZES or _divides(source)) for source in sources)


def _divides(site: Site) -> bool:
    return site.op in ("Div", "Reciprocal") and not is_constant(operands(site.node)[-1])


def _position_biases(context: RuleContext) -> Findings:
    """Scores that a multiple of the position is added to, as by ALiBi, up to their Softmax."""
    sources = [
        site
        for site in context.forward("Cast", *_COUNTS_UP)
        if site.op != "Cast" or _counts_up(operands(site.node)[0])
    ]
    positions = {value for site in sources for value in site.writes}
    scaled = context.downstream(
        positions, lambda s: s.op in _LINEAR or is_outer_product(s), lambda _: True
    )
    if not scaled:
        return
    reached = set(scaled)
    for softmax in context.forward("Softmax"):
        if path := context.upstream(softmax.inputs, reached.__contains__):
            why = f"{softmax.node.name!r} reads scores that grow with the position"
            yield from because([softmax, *path], why)


def _counts_up(value: ir.Value) -> bool:
    """Whether these integers are made from positions by arithmetic alone."""
    pending, seen = [value], {value}
    while pending:
        found = pending.pop()
        node = found.producer()
        if node is None or element_type(found) in (*FLOATS, ir.DataType.BOOL):
            continue
        if (op := op_name(node)) in _COUNTS_UP:
            return True
        if op in _LINEAR:
            data = operands(node)[:1] if op in ops.PICKS | ops.REARRANGES else operands(node)
            pending += (source for source in data if source not in seen)
            seen.update(data)
    return False
