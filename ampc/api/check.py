"""Comparing any two models under true rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ampc.data.feeds import read_batches, required_inputs
from ampc.graph.io.load import ModelSource
from ampc.graph.query import element_type, name_of, op_name, values
from ampc.passes.manager import load_normalized, require_dtype
from ampc.passes.measure import validation_baseline
from ampc.passes.measurement import Measurement
from ampc.precision.record import read_record
from ampc.report.summary import measurement_table
from ampc.runtime.calibration import CannotRun, record_baseline
from ampc.runtime.criterion import Criterion
from ampc.runtime.devices import resolve_device
from ampc.runtime.divergence import trace_divergence
from ampc.runtime.session import RunError
from ampc.support.errors import AmpcError, did_you_mean
from ampc.support.files import PathLike
from ampc.support.options.model import checked, options_of
from ampc.support.options.precision import Tolerances
from ampc.support.settings import Settings, default_target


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
    tolerances: Mapping[str, float] | None = None,
    ignore_outputs: Sequence[str] = (),
    metric: Callable[..., float] | PathLike | None = None,
    validate: Any = None,
) -> Comparison:
    """Run both models on ``data``, or on synthetic inputs, and compare their outputs.

    ``target`` says whose kernels are run or emulated. By default it is the one that the candidate
    was converted for, or else the device's own, or else ``cuda``. The rest is as in ``convert``.
    """
    given = {"tolerance": tolerance, "tolerances": tolerances, "ignore_outputs": ignore_outputs}
    options = Tolerances(**checked(given | {"metric": metric}, options_of(Tolerances)))
    expected, actual = load_normalized(reference), load_normalized(candidate)
    is_bfloat16 = any(element_type(v) == ir.DataType.BFLOAT16 for v in values(actual.graph))
    dtype = "bfloat16" if is_bfloat16 else "float16"
    record = read_record(actual)
    settings = Settings(
        dtype, target=target or (record.target if record else default_target(device))
    )
    require_dtype(settings)
    criterion = Criterion.of(expected, dtype, options)
    _match_interfaces(expected, actual, criterion.ignored)
    resolved = resolve_device(device, settings.target, dtype)
    notes: list[str] = []
    batches = (
        None if data is None else read_batches(data, list(expected.graph.inputs), notes.append)
    )
    try:
        baseline = record_baseline(expected, batches, resolved, lambda _: None)
    except CannotRun as error:
        raise AmpcError(f"the reference cannot be run: {error}") from error
    baseline = baseline.judged_by(criterion)
    errors = baseline.errors(actual)
    measured = Measurement.of(errors, baseline)
    if validate is not None:
        held_out = validation_baseline(baseline, validate, notes.append)
        held_out_errors = held_out.errors(actual)
        if measured.passed:  # any failure is then to be traced on these
            baseline, errors = held_out, held_out_errors
        measured = replace(measured, validation=Measurement.of(held_out_errors, held_out))
    overflow = divergence = None
    if not measured.passed:
        worst = max(range(len(errors)), key=lambda index: baseline.worst(errors[index]))
        with contextlib.suppress(RunError):  # the failure itself is already in the report
            traced = trace_divergence(expected, actual, baseline.batch(worst)[0], resolved)
            overflow, divergence = traced.first_overflow, traced.first_above(criterion.limit)
    return Comparison(measured, _located(overflow), _located(divergence), notes + measured.caveats)


def _located(node: ir.Node | None) -> dict[str, str] | None:
    if node is None:
        return None
    return {"name": name_of(node), "op": op_name(node), "result": name_of(node.outputs[0])}


def _match_interfaces(reference: ir.Model, candidate: ir.Model, ignored: Collection[str]) -> None:
    compared = [value for value in reference.graph.outputs if value.name not in ignored]
    pairs = (
        ("candidate", "output", compared, candidate.graph.outputs),
        ("reference", "input", required_inputs(candidate.graph.inputs), reference.graph.inputs),
    )
    for model, kind, needed, offered in pairs:
        names = [name_of(value) for value in offered]
        for name in map(name_of, needed):
            if name not in names:
                raise AmpcError(f"the {model} has no {kind} {name!r}{did_you_mean(name, names)}")
