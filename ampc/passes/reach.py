"""How far beyond its checked inputs a lowered model holds, and what to warn of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import onnx_ir as ir

from ampc.graph.query import element_type, is_float_cast, name_of, operands, values
from ampc.graph.tensors import LOW
from ampc.precision.ranges import MagnitudeProbe, Ranges
from ampc.runtime.coverage import Coverage, Reach
from ampc.support.errors import listing


def with_reach(
    coverage: Coverage, model: ir.Model, ranges: Ranges, warn: Callable[[str], None]
) -> Coverage:
    low = _in_16_bits(model) if coverage.unrun or ranges.magnitudes or ranges.rows else set()
    if count := len(coverage.unrun):
        computed = (v for v in values(model.graph) if v.name in ranges.idle and v.producer())
        is_lowered = any(element_type(v) in LOW and _name(v) in coverage.unrun for v in computed)
        outcome = "unchecked" if is_lowered else "kept in fp32"
        warn(
            f"{count} node{'s' * (count > 1)} never ran and {'are' if count > 1 else 'is'} "
            f"{outcome}: {listing(coverage.unrun)}; give data that reaches them"
        )
    lost = ranges.rows.at_risk(ir.DataType.FLOAT16) if ranges.rows else []
    if lost := [name for name in lost if name in low]:
        warn(f"{lost[0]!r} is 16-bit, and overflows on some ids in {listing(coverage.rows)}")
    found = tuple(_reach(probe, coverage, low) for probe in ranges.magnitudes)
    for probe, reach in zip(ranges.magnitudes, found, strict=True):
        if probe.is_likely and not reach.holds:
            is_quiet = probe.runs[0].level < 1
            warn(
                f"with {listing(reach.inputs)} {reach.description} the model "
                f"{'underflows' if is_quiet else 'overflows'} in 16 bits: it holds for "
                f"{'peaks down' if is_quiet else 'magnitudes up'} to {reach.level:.3g}; "
                "if such inputs can come, give data or use bfloat16"
            )
    return replace(coverage, magnitudes=found)


def _name(value: ir.Value) -> str:
    node = value.producer()
    return "" if node is None else name_of(node)


def _reach(probe: MagnitudeProbe, coverage: Coverage, low: set[str]) -> Reach:
    for run in probe.runs:
        if low.isdisjoint(run.at_risk(ir.DataType.FLOAT16)):
            return Reach(probe.inputs, probe.description, run is probe.runs[0], run.level)
    checked = (coverage.inputs[name] for name in probe.inputs)
    level = min(max(abs(seen.least or 0), abs(seen.greatest or 0)) for seen in checked)
    return Reach(probe.inputs, probe.description, False, level)


def _in_16_bits(model: ir.Model) -> set[str]:
    """Names as calibration knew them: lowering may have left one on either side of a Cast."""
    names = set()
    for value in values(model.graph):
        if element_type(value) in LOW:
            names.add(name_of(value))
            for node in (value.producer(), *value.consumers()):
                if node is not None and is_float_cast(node):
                    names.update(map(name_of, (*operands(node), *node.outputs)))
    return names
