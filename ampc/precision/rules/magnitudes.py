"""Constants that the type cannot hold, and the values that take their size from them.

Sizes are rough estimates, followed only from such constants. Worst-case bounds through a whole
network would grow without limit, and keep all of it in fp32.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import attribute, operand
from ampc.graph.tensors import (
    convert_array,
    finite_peak,
    scalar_constant,
    small_constant,
    smallest_normal,
)
from ampc.precision.mask_fills import fills_a_mask
from ampc.precision.rules.base import Findings, RuleContext, is_light, rule
from ampc.precision.sites import Site

_MARGIN = 16  # how far inside the type's range an estimate must be to count as safe
_TOLERABLE_LOSS = 4e-3
_TYPICAL_MASK = 1e9
_BOUNDED = ops.NORMS | {
    "Softmax", "Hardmax", "Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign", "Sign", "Sin", "Cos",
    "Atan", "Log", "Exp", "LSTM", "GRU", "RNN", "Attention", "Resize", "com.microsoft.BiasSoftmax",
}  # fmt: skip
_PRODUCTS = ops.HEAVY | ops.PRODUCTS


@rule("range")
def out_of_range(context: RuleContext) -> Findings:
    sizes: dict[ir.Value, tuple[float, str]] = {}
    pending: list[int] = []  # in running order, so that a site's operands are sized before it
    for value, size, why, readers in (*_constants(context), *_mask_inputs(context)):
        sizes[value] = (size, why)
        pending += (site.index for site in readers)
        if value in context.site_graph.writer:
            yield context.site_graph.writer[value], why
    heapq.heapify(pending)
    while pending:
        site = context.site_graph.sites[heapq.heappop(pending)]
        why = next(sizes[value][1] for value in site.inputs if value in sizes)
        yield site, why
        if marks.FITS_16_BITS in site.node.meta:
            continue
        size = _result_size(context, site, sizes)
        for value in site.writes:
            if value not in sizes and _is_extreme(context, site, value, size):
                sizes[value] = (size, why)
                for reader in context.site_graph.readers.get(value, ()):
                    heapq.heappush(pending, reader.index)


def _constants(context: RuleContext) -> Iterator[tuple[ir.Value, float, str, list[Site]]]:
    site_graph = context.site_graph
    stored = [(value, value) for value in site_graph.readers if value.const_value is not None]
    for site in site_graph.with_op("ConstantOfShape"):
        if (fill := attribute(site.node, "value")) is not None:
            stored.append((site.writes[0], ir.Value(const_value=fill)))
    for value, data in stored:
        readers = site_graph.readers.get(value, [])
        readers = [s for s in readers if not fills_a_mask(s.node, value)]
        peak = finite_peak(data)
        if peak > context.limit:
            yield value, peak, f"{value.name!r} holds {peak:.3g}, beyond the type's range", readers
        elif peak * _MARGIN > context.limit:
            readers = [s for s in readers if marks.FITS_16_BITS not in s.node.meta]
            unmeasured = [s for s in readers if any(context.peak(v) is None for v in s.writes)]
            yield value, peak, f"{value.name!r} holds {peak:.3g}, near the type's limit", unmeasured
        elif 0 < peak < smallest_normal(site_graph.dtype) * _MARGIN and _is_lost(context, data):
            why = f"{value.name!r} holds at most {peak:.3g}, which underflows"
            yield value, peak, why, [site for site in readers if not _is_bias(site, value)]
        elif divisions := [s for s in readers if s.op == "Div" and s.node.inputs[1] is value]:
            array = small_constant(data)
            least = 0.0 if array is None else float(np.abs(array[array != 0]).min(initial=1))
            if 0 < least < smallest_normal(site_graph.dtype):
                yield value, least, f"the divisor {value.name!r} holds {least:.3g}", divisions


def _is_lost(context: RuleContext, value: ir.Value) -> bool:
    assert value.const_value is not None
    exact = np.nan_to_num(value.const_value.numpy(), posinf=0, neginf=0)
    scale = np.float32(finite_peak(value))
    error = (convert_array(exact, context.site_graph.dtype).astype(np.float32) - exact) / scale
    return bool(np.linalg.norm(error) > _TOLERABLE_LOSS * np.linalg.norm(exact / scale))


def _is_bias(site: Site, value: ir.Value) -> bool:
    """A vanishing bias changes nothing, where a vanishing epsilon does."""
    if scalar_constant(value) is not None:
        return False
    return site.op in ("Add", "Sub") or (site.op != "Where" and operand(site.node, 2) is value)


def _mask_inputs(context: RuleContext) -> Iterator[tuple[ir.Value, float, str, list[Site]]]:
    """Float inputs that are added to scores ahead of a softmax, whatever calibration saw."""
    if not context.has_narrow_range:
        return
    scores = [site.inputs[0] for site in context.forward("Softmax", "LogSoftmax") if site.inputs]
    chain = context.upstream(scores, lambda s: s.op in ops.MOVES or s.op in ("Add", "Sum", "Cast"))
    added = [value for site in chain if site.op in ("Add", "Sum") for value in site.inputs]
    added += [
        v for site in context.forward("Attention") if (v := operand(site.node, 3)) is not None
    ]
    moved = context.upstream(added, lambda s: s.op in ops.MOVES or s.op == "Cast")
    for value in dict.fromkeys([*added, *(value for site in moved for value in site.inputs)]):
        is_fed = value.is_graph_input() and value.graph is context.site_graph.model.graph
        if is_fed and value.const_value is None and value in context.site_graph.readers:
            why = f"the input {value.name!r} may be a mask of large negative numbers"
            yield value, _TYPICAL_MASK, why, context.site_graph.readers[value]


def _result_size(
    context: RuleContext, site: Site, sizes: dict[ir.Value, tuple[float, str]]
) -> float:
    def size(value: ir.Value | None) -> float:
        if value in sizes:
            return sizes[value][0]
        is_stored = value in context.site_graph.readers and value.const_value is not None
        return finite_peak(value) if value is not None and is_stored else 1.0

    op, first, second = site.op, size(operand(site.node, 0)), size(operand(site.node, 1))
    if op in _BOUNDED:
        return 1.0
    if op in _PRODUCTS:
        bias = operand(site.node, 2)
        return max(first * second, 0.0 if bias is None else size(bias))
    if op in ("Div", "Reciprocal"):
        return first / (second or 1) if op == "Div" else 1 / (first or 1)
    if op in ("Sqrt", "Pow"):
        exponent = 0.5 if op == "Sqrt" else scalar_constant(operand(site.node, 1)) or 1.0
        return math.exp(min(max(exponent * math.log(first or 1), -200), 200))
    if op in ("Clip", "Min", "Max"):  # a far bound is never reached
        return max((size(v) for v in site.inputs if not _is_outer_bound(op, v)), default=1.0)
    return max(map(size, site.inputs))


def _is_outer_bound(op: str, value: ir.Value) -> bool:
    bound = scalar_constant(value)
    return bound is not None and (op == "Clip" or (bound > 0) == (op == "Min"))


def _is_extreme(context: RuleContext, site: Site, value: ir.Value, size: float) -> bool:
    floor = smallest_normal(context.site_graph.dtype) * _MARGIN
    if size == 0 or floor <= size <= context.limit / _MARGIN:
        return False
    if size < floor and marks.role(site.node) == marks.Role.BACKWARD:
        return False  # a small gradient is the loss scale's to lift
    # A mask measures as zero on a batch without padding, so only a product's measure is trusted.
    return is_light(site) or context.peak(value) is None
