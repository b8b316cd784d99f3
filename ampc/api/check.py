"""Comparing any two models under true rounding."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ampc.data.feeds import read_batches, required_inputs
from ampc.graph.io.load import ModelSource
from ampc.graph.query import element_type, name_of, op_name, values
from ampc.passes.manager import load_normalized, require_dtype
from ampc.passes.measurement import Measurement
from ampc.precision.record import read_record
from ampc.report.summary import measurement_table
from ampc.runtime.calibration import CannotRun, record_baseline
from ampc.runtime.compare import worst_error
from ampc.runtime.devices import resolve_device
from ampc.runtime.divergence import trace_divergence
from ampc.runtime.session import RunError
from ampc.support.errors import AmpcError, did_you_mean
from ampc.support.settings import Settings, default_target, tolerance_for


@dataclass(frozen=True)
class Comparison:
    check: Measurement
    first_overflow: dict[str, str] | None
    """The ``name`` and ``op`` of the first node to give infinity or NaN, if the check failed."""
    first_divergence: dict[str, str] | None
    """Likewise, the first node whose result is further than the tolerance from the reference."""
    notes: list[str]

    @property
    def error(self) -> float:
        return self.check.error

    @property
    def passed(self) -> bool:
        return self.check.passed

    def to_dict(self) -> dict[str, Any]:
        located = {name: item for name, item in vars(self).items() if name != "check"}
        return measurement_table(self.check) | located


def check(
    reference: ModelSource,
    candidate: ModelSource,
    data: Any = None,
    tolerance: float | None = None,
    *,
    device: str = "auto",
    target: str | None = None,
) -> Comparison:
    """Run both models on ``data``, or on synthetic inputs, and compare their outputs.

    ``target`` says whose kernels are run or emulated. By default it is the one that the candidate
    was converted for, or else the device's own, or else ``cuda``.
    """
    expected, actual = load_normalized(reference), load_normalized(candidate)
    _match_interfaces(expected, actual)
    is_bfloat16 = any(element_type(v) == ir.DataType.BFLOAT16 for v in values(actual.graph))
    dtype = "bfloat16" if is_bfloat16 else "float16"
    record = read_record(actual)
    settings = Settings(
        dtype, target=target or (record.target if record else default_target(device))
    )
    require_dtype(settings)
    limit, resolved = (
        tolerance_for(dtype, tolerance),
        resolve_device(device, settings.target, dtype),
    )
    notes: list[str] = []
    batches = (
        None if data is None else read_batches(data, list(expected.graph.inputs), notes.append)
    )
    try:
        baseline = record_baseline(expected, batches, resolved, lambda _: None)
    except CannotRun as error:
        raise AmpcError(f"the reference cannot be run: {error}") from error
    errors = baseline.errors(actual)
    measured = Measurement.of(errors, baseline, limit)
    overflow = divergence = None
    if not measured.passed:
        worst = max(range(len(errors)), key=lambda index: worst_error(errors[index]))
        with contextlib.suppress(RunError):  # the failure itself is already in the report
            traced = trace_divergence(expected, actual, baseline.batch(worst)[0], resolved)
            overflow, divergence = traced.first_overflow, traced.first_above(limit)
    return Comparison(measured, _located(overflow), _located(divergence), notes)


def _located(node: ir.Node | None) -> dict[str, str] | None:
    if node is None:
        return None
    return {"name": name_of(node), "op": op_name(node), "result": name_of(node.outputs[0])}


def _match_interfaces(reference: ir.Model, candidate: ir.Model) -> None:
    pairs = (
        ("candidate", "output", reference.graph.outputs, candidate.graph.outputs),
        ("reference", "input", required_inputs(candidate.graph.inputs), reference.graph.inputs),
    )
    for model, kind, needed, offered in pairs:
        names = [name_of(value) for value in offered]
        for name in map(name_of, needed):
            if name not in names:
                raise AmpcError(f"the {model} has no {kind} {name!r}{did_you_mean(name, names)}")
