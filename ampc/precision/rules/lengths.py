"""Values that grow with a dynamic axis, and so are far larger in use than on any probe."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import attribute, element_type, op_name, operands
from ampc.graph.shapes.dims import Dim, dims_of, follows_from_inputs
from ampc.graph.shapes.reductions import summed_sizes
from ampc.graph.shapes.seen import sizes_seen
from ampc.graph.shapes.size import Size
from ampc.graph.tensors import FLOATS, is_constant
from ampc.precision.rules.base import Findings, RuleContext, because, is_outer_product, rule
from ampc.precision.rules.sums import stays_large
from ampc.precision.sites import Site

_LONGER = 2**14
"""How many times longer than in calibration an axis may be: half a million, for a probe's 32."""
_ENOUGH_TO_ADD_UP = 8  # terms, after which a true sum has outgrown the largest of them
_SUMS = ("ReduceSum", "ReduceL1", "ReduceSumSquare", "CumSum", "MatMul", "Gemm", "Einsum")
_SCATTERS = ("ScatterND", "ScatterElements")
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

    def grows(site: Site) -> bool:
        return may_overflow(site) and not _is_weighted(context, site) and not _picks(context, site)

    def passes_it_on(site: Site) -> bool:
        return stays_large(site) and may_overflow(site) and not _is_weighted(context, site)

    for site in context.forward(*_SUMS, *_SCATTERS):
        sizes = _scattered_sizes(site.node) if site.op in _SCATTERS else summed_sizes(site.node)
        is_dynamic = any(type(size) is Size and follows_from_inputs(size) for size in sizes)
        if is_dynamic and grows(site):
            after = context.downstream(site.writes, lambda _: True, passes_it_on)
            yield from because([site, *after], f"{site.node.name!r} adds up along a dynamic axis")


def _scattered_sizes(node: ir.Node) -> Sequence[Dim]:
    """Those of the updates, if they are added into a fixed number of places."""
    data, _, updates = operands(node)
    has_fixed_size = all(isinstance(dim, int) for dim in dims_of(data) or (None,))
    is_sum = attribute(node, "reduction") == "add"
    return (dims_of(updates) or ()) if is_sum and has_fixed_size else ()


def _is_weighted(context: RuleContext, site: Site) -> bool:
    """Whether a factor adds up to one, as attention's weights do, or is divided by a variable."""
    scaled = context.upstream(site.inputs, lambda s: s.op in _SCALES)
    sources = (context.site_graph.writer.get(v) for s in (site, *scaled) for v in s.inputs)
    return any(source and (source.op in _NORMALIZES or _divides(source)) for source in sources)


def _picks(context: RuleContext, site: Site) -> bool:
    """Whether a product with zeros and ones, such as an alignment, was seen only to choose rows."""
    if site.op != "MatMul":
        return False
    factors = operands(site.node)
    first, second, result = (context.peak(value) for value in (*factors, *site.writes))
    if first is None or second is None or result is None or 1 not in (first, second):
        return False
    length = sizes_seen(context.site_graph.model).dims(factors[0])[-1]
    return length >= _ENOUGH_TO_ADD_UP and result <= first * second


def _divides(site: Site) -> bool:
    return site.op in ("Div", "Reciprocal") and not is_constant(operands(site.node)[-1])


def _position_biases(context: RuleContext) -> Findings:
    """Scores that a multiple of the position is added to, as by ALiBi, up to their Softmax.

    A fused attention's bias is small where it counts, once its rows' maxima are taken off.
    """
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
    masks = [site for site in context.forward("Max") if marks.FITS_16_BITS in site.node.meta]
    for softmax in (*context.forward("Softmax"), *masks):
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
