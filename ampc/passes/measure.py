from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ampc.passes import facts
from ampc.passes.calibrate import judging_baseline
from ampc.passes.context import Context
from ampc.passes.measurement import Measurement
from ampc.passes.reach import with_reach
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.support.options.precision import Measure

if TYPE_CHECKING:
    from collections.abc import Callable

    from ampc.runtime.calibration import Baseline


@register("measure", Measure, provides=(facts.MEASUREMENT, facts.HELD_OUT), analysis=True)
def run(context: Context, options: Measure) -> bool:
    """Compare the model, as it now is, with what calibration recorded, under true rounding."""
    if (baseline := judging_baseline(context, options)) is None:
        if options.validate is not None:
            context.warn("nothing was validated, since calibration did not run; give it data too")
        return False
    trial = context.find(facts.MODEL_ERRORS)
    if trial is not None and trial.criterion == baseline.criterion:
        measured = Measurement.of(trial.errors, baseline, trial.runs)
    else:
        measured = Measurement.of(baseline.errors(context.model), baseline)
    if options.validate is not None:
        from ampc.data.feeds import data_files

        context.protect(*data_files(options.validate))
        known = context.find(facts.HELD_OUT)
        if known is None or known.data is not options.validate:
            recorded = validation_baseline(baseline, options.validate, context.note)
            context.put(facts.HELD_OUT, known := facts.HeldOut(options.validate, recorded))
        held_out = known.baseline.judged_by(baseline.criterion)
        validation = Measurement.of(held_out.errors(context.model), held_out)
        measured = replace(measured, validation=validation)
    for caveat in measured.caveats:
        context.warn(caveat)
    lowering = context.find(facts.LOWERING)
    if lowering and lowering.ranges:
        coverage = with_reach(measured.coverage, context.model, lowering.ranges, context.warn)
        measured = replace(measured, coverage=coverage)
    context.put(facts.MEASUREMENT, measured)
    return False


def validation_baseline(baseline: Baseline, data: Any, note: Callable[[str], None]) -> Baseline:
    """The original model's outputs on other data, to be judged in the same way."""
    from ampc.data.decoding.feeds import model_batches
    from ampc.runtime.calibration import record_baseline

    batches = model_batches(data, baseline.model, note)
    try:
        found = record_baseline(baseline.model, batches, baseline.device, lambda _: None)
    except AmpcError as error:
        raise AmpcError(f"validate: {error}") from error
    if (kept := found.batches_kept) < found.batches_seen:
        note(f"only the first {kept} batches of the validation data were checked")
    return found.judged_by(baseline.criterion)
