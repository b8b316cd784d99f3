"""Comparing any two models under true rounding."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ampc.data.decoding.feeds import has_padding, model_batches
from ampc.data.decoding.roles import find_decoder
from ampc.data.feeds import required_inputs
from ampc.graph.caches import find_caches
from ampc.graph.io.load import ModelSource
from ampc.graph.query import element_type, name_of, op_name, values
from ampc.graph.tensors import dtype_name
from ampc.passes.manager import load_normalized, require_dtype
from ampc.passes.measure import validation_baseline
from ampc.passes.measurement import Measurement
from ampc.precision.record import read_record
from ampc.report.summary import measurement_table
from ampc.runtime.calibration import CannotRun, record_baseline
from ampc.runtime.criterion import Criterion
from ampc.runtime.devices import resolve_device
from ampc.runtime.divergence import trace_divergence
from ampc.runtime.generation import Generation, compare_generations, generating_decoder
from ampc.runtime.session import RunError
from ampc.support.errors import AmpcError, did_you_mean
from ampc.support.files import PathLike
from ampc.support.options.model import checked, options_of
from ampc.support.options.precision import Generate, Tolerances
from ampc.support.settings import Settings, default_target


@dataclass(frozen=True)
class Comparison:
    check: Measurement
    first_overflow: dict[str, str] | None
    """The ``name`` and ``op`` of the first node to give infinity or NaN, if the check failed."""
    first_divergence: dict[str, str] | None
    """Likewise, the first node whose result is further than the tolerance from the reference."""
    notes: list[str]
    generation: Generation | None = None
    """What the two generated, if that was asked for."""

    @property
    def error(self) -> float:
        return self.check.error

    @property
    def passed(self) -> bool:
        return self.check.passed and (self.generation is None or self.generation.passed)

    def to_dict(self) -> dict[str, Any]:
        located = {name: item for name, item in vars(self).items() if name != "check"}
        generation = self.generation and self.generation.to_dict()
        verdict = {"generation": generation, "passed": self.passed}
        return measurement_table(self.check) | located | verdict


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
    generate: int | None = None,
) -> Comparison:
    """Run both models on ``data``, or on synthetic inputs, and compare their outputs.

    ``target`` says whose kernels are run or emulated. By default it is the one that the candidate
    was converted for, or else the device's own, or else ``cuda``. With ``generate``, two decoders
    must also give that many greedy tokens alike, from each prompt. The rest is as in ``convert``.
    """
    given = {"tolerance": tolerance, "tolerances": tolerances, "ignore_outputs": ignore_outputs}
    options = Tolerances(**checked(given | {"metric": metric}, options_of(Tolerances)))
    generate = options_of(Generate)["generate"].check(generate, "generate")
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
    decoder = generating_decoder(expected, actual) if generate else None
    notes = list(_unfit_cache(expected, actual))
    batches = None if data is None else model_batches(data, expected, notes.append)
    try:
        baseline = record_baseline(expected, batches, resolved, lambda _: None)
    except CannotRun as error:
        raise AmpcError(f"the reference cannot be run: {error}") from error
    baseline = baseline.judged_by(criterion)
    errors = baseline.errors(actual)
    measured, recorded = Measurement.of(errors, baseline), [baseline]
    if validate is not None:
        held_out = validation_baseline(baseline, validate, notes.append)
        held_out_errors = held_out.errors(actual)
        recorded.append(held_out)
        if measured.passed:  # any failure is then to be traced on these
            baseline, errors = held_out, held_out_errors
        measured = replace(measured, validation=Measurement.of(held_out_errors, held_out))
    overflow = divergence = None
    if not measured.passed:
        worst = max(range(len(errors)), key=lambda index: baseline.worst(errors[index]))
        with contextlib.suppress(RunError):  # the failure itself is already in the report
            traced = trace_divergence(expected, actual, baseline.batch(worst)[0], resolved)
            judged = {name_of(value) for value in expected.graph.outputs} - {*criterion.ignored}
            failing = judged - {found.name for found in errors[worst] if found.passed}
            overflow = traced.first_overflow
            divergence = traced.first_above(criterion.limit, failing)
        notes += _padding(expected, baseline.batch(worst)[0])
    generation = None
    if decoder and generate:
        prompts = (feeds for each in recorded for feeds in each.given())
        generation = compare_generations(decoder, expected, actual, prompts, generate, resolved)
    notes += measured.caveats
    return Comparison(measured, _located(overflow), _located(divergence), notes, generation)


def _padding(reference: ir.Model, feeds: Mapping[str, Any]) -> Iterator[str]:
    """A token that attends to nothing is unlike any other, and can err far more."""
    if (decoder := find_decoder(reference)) and has_padding(decoder, feeds):
        yield (
            "the error counts the outputs at padded positions, which generation never reads; "
            "give each prompt as a batch of its own to leave them out"
        )


def _unfit_cache(reference: ir.Model, candidate: ir.Model) -> Iterator[str]:
    """Runs here take and give fp32, which would hide that a user cannot feed the cache back."""
    ends = {v.name: element_type(v) for v in (*candidate.graph.inputs, *candidate.graph.outputs)}
    for cache in find_caches(reference.graph):
        taken, given = ends.get(cache.past.name), ends.get(cache.present.name)
        if taken is not None and given is not None and taken != given:
            yield (
                f"the candidate gives {cache.present.name!r} as {dtype_name(given)} but takes "
                f"{cache.past.name!r} as {dtype_name(taken)}, so its cache needs a cast to go back"
            )
            return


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
