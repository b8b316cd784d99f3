from __future__ import annotations

from ampc.passes import facts
from ampc.passes.calibrate import judging_baseline
from ampc.passes.context import Context
from ampc.passes.measurement import Measurement
from ampc.passes.registry import register
from ampc.precision.plan_file import PlanFile
from ampc.precision.search import Search
from ampc.support.options.precision import MeetTolerance


@register(
    "meet-tolerance",
    MeetTolerance,
    needs=(facts.CLASSIFICATION, facts.PLAN),
    provides=(facts.PLAN, facts.PINNED_PLAN, facts.PLAN_ERRORS, facts.UNTUNED),
    analysis=True,
)
def run(context: Context, options: MeetTolerance) -> bool:
    """Measure the plan's error, and return to fp32 the nodes to blame while it is too large."""
    if (baseline := judging_baseline(context, options)) is None:
        return False
    limit = baseline.criterion.limit
    found, given = context.get(facts.CLASSIFICATION), context.get(facts.PLAN)
    search = Search(found, baseline, limit, context.settings.level, context.progress)
    plan, errors = search.settle(given)
    if plan.decisions != given.decisions:
        title = "the plan that 'meet-tolerance' repaired"
        context.put(facts.UNTUNED, Measurement.of(search.first_errors, baseline))
        context.put(facts.PLAN, plan)
        context.put(facts.PINNED_PLAN, PlanFile.of(plan, context.settings, title))
    context.put(facts.PLAN_ERRORS, facts.Trial(errors, search.runs, baseline.criterion))
    return False
