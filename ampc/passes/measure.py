from __future__ import annotations

from ampc.passes.context import Context
from ampc.passes.facts import Measurement
from ampc.passes.meet_tolerance import Search
from ampc.passes.registry import register
from ampc.runtime.calibration import Baseline
from ampc.support.settings import tolerance_for


@register("measure", analysis=True)
def run(context: Context, *, tolerance: float | None = None) -> None:
    """Compare the model, as it now is, with what calibration recorded, under true rounding."""
    limit = tolerance_for(context.settings.dtype, tolerance)
    if (baseline := context.find(Baseline)) is None:
        return
    search = context.find(Search)
    recent = [name for name, _ in context.timings[-3:]]
    # These two passes make exactly the model that the search last measured.
    is_current = search is not None and recent == ["meet-tolerance", "cast", "clean"]
    errors = search.errors if search and is_current else baseline.errors(context.model)
    context.put(Measurement.of(errors, baseline, limit, search.runs if search else 1))
