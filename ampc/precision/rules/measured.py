"""Tensors that calibration saw near either end of the type's range."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.tensors import smallest_normal
from ampc.precision.rules.base import Findings, Scene, rule


@rule("overflow")
def overflow(scene: Scene) -> Findings:
    if scene.ranges is None:
        return
    headroom, layout = scene.ranges.headroom, scene.layout
    peaks: dict[ir.Value, float | None] = {v: scene.peak(v) for v in layout.readers}
    for site in layout.sites:
        for value in site.writes:
            if site.node.meta.get(marks.FILLS_MASK):
                peaks[value] = None
            elif (peak := scene.peak(value)) is not None or site.op not in ops.EXACT:
                peaks[value] = peak
            else:  # made after calibration, of numbers that were measured
                peaks[value] = max((peaks.get(source) or 0.0 for source in site.inputs), default=0)
    for value, peak in peaks.items():
        if peak is not None and peak * headroom > scene.limit:
            place = "beyond" if peak > scene.limit else f"within a factor of {headroom:g} of"
            yield (
                value,
                f"{value.name!r} reaches {peak:.3g}, {place} the limit of {scene.limit:.5g}",
            )


@rule("underflow")
def underflow(scene: Scene) -> Findings:
    floor = smallest_normal(scene.layout.dtype)
    for value in scene.layout.readers if scene.ranges else ():
        if (peak := scene.peak(value)) and peak < floor:
            yield value, f"{value.name!r} never exceeds {peak:.3g}, where the type loses its digits"
