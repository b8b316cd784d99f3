"""Tensors that calibration saw near either end of the type's range."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.query import operands
from ampc.graph.tensors import smallest_normal
from ampc.precision.rules.base import Findings, RuleContext, rule


@rule("overflow")
def overflow(context: RuleContext) -> Findings:
    if context.ranges is None:
        return
    headroom, site_graph = context.ranges.headroom, context.site_graph
    peaks: dict[ir.Value, float | None] = {v: context.peak(v) for v in site_graph.readers}
    for site in site_graph.sites:
        for value in site.writes:
            if fill := site.node.meta.get(marks.FILLS_MASK):  # calibration saw the fill
                peaks[value] = peaks.get(operands(site.node)[3 - fill.position])
            elif marks.FITS_16_BITS in site.node.meta:
                peaks[value] = None
            elif (peak := context.peak(value)) is not None or site.op not in ops.EXACT:
                peaks[value] = peak
            else:  # made after calibration, of numbers that were measured
                peaks[value] = max((peaks.get(source) or 0.0 for source in site.inputs), default=0)
    for value, peak in peaks.items():
        if peak is not None and peak * headroom > context.limit:
            place = "beyond" if peak > context.limit else f"within a factor of {headroom:g} of"
            yield (
                value,
                f"{value.name!r} reaches {peak:.3g}, {place} the limit of {context.limit:.5g}",
            )


@rule("underflow")
def underflow(context: RuleContext) -> Findings:
    floor = smallest_normal(context.site_graph.dtype)
    for value in context.site_graph.readers if context.ranges else ():
        if (peak := context.peak(value)) and peak < floor:
            yield value, f"{value.name!r} never exceeds {peak:.3g}, where the type loses its digits"
