from __future__ import annotations

from ampc.passes import facts
from ampc.passes.calibrate import baseline_of
from ampc.passes.context import Context
from ampc.passes.measurement import Measurement
from ampc.passes.registry import register
from ampc.support.options.precision import Measure
from ampc.support.settings import tolerance_for


@register("measure", Measure, provides=(facts.MEASUREMENT,), analysis=True)
def run(context: Context, options: Measure) -> bool:
    """Compare the model, as it now is, with what calibration recorded, under true rounding."""
    if (baseline := baseline_of(context)) is not None:
        limit = tolerance_for(context.settings.dtype, options.tolerance)
        trial = context.find(facts.MODEL_ERRORS) or facts.Trial(baseline.errors(context.model), 1)
        context.put(facts.MEASUREMENT, Measurement.of(trial.errors, baseline, limit, trial.runs))
    return False
