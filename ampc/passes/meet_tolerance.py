from __future__ import annotations

from collections import defaultdict

from ampc.graph.query import name_of
from ampc.passes import facts
from ampc.passes.calibrate import judging_baseline
from ampc.passes.context import Context
from ampc.passes.measurement import Measurement
from ampc.passes.registry import register
from ampc.passes.search_record import SearchRecord
from ampc.precision.plan import Plan
from ampc.precision.plan_file import PlanFile
from ampc.precision.search import Search
from ampc.rewrite.attention.rewrites import LOOSE
from ampc.rewrite.journal import journal_of
from ampc.support.options.precision import MeetTolerance

_NOT_SMOOTH = "a gradient does not show an overflow or a changed choice"


@register(
    "meet-tolerance",
    MeetTolerance,
    needs=(facts.CLASSIFICATION, facts.PLAN),
    provides=(facts.PLAN, facts.PINNED_PLAN, facts.PLAN_ERRORS, facts.UNTUNED, facts.SEARCH),
    analysis=True,
)
def run(context: Context, options: MeetTolerance) -> bool:
    """Measure the plan's error, and return to fp32 the nodes to blame while it is too large."""
    if (baseline := judging_baseline(context, options)) is None:
        return False
    limit = baseline.criterion.limit
    found, given = context.get(facts.CLASSIFICATION), context.get(facts.PLAN)
    from ampc.runtime.sensitivity import Sensitivity  # loads the runtime

    gradients = Sensitivity(baseline, context.progress)
    level = context.settings.level
    search = Search(found, baseline, limit, level, context.progress, gradients, options.max_trials)
    if any(entry.rewrite == LOOSE for entry in journal_of(context.model).applied):
        # Empty rows that fail are for undoing the rewrite, and no choice of types mends them.
        search.is_futile = lambda: (
            not Measurement.of(baseline.errors(context.model), baseline).passed
        )
    plan, errors = search.settle(given)
    if plan.decisions != given.decisions:
        title = "the plan that 'meet-tolerance' repaired"
        context.put(facts.UNTUNED, Measurement.of(search.first_errors, baseline))
        context.put(facts.PLAN, plan)
        context.put(facts.PINNED_PLAN, PlanFile.of(plan, context.settings, title))
    if plan.decisions != given.decisions or search.shares or search.was_cut_short:
        shares = _by_node(search.shares, given)
        why = gradients.obstacle or (_NOT_SMOOTH if search.trials and not shares else None)
        record = SearchRecord(search.trials, gradients.runs, search.was_cut_short, why, shares)
        context.put(facts.SEARCH, record)
    context.put(facts.PLAN_ERRORS, facts.Trial(errors, search.runs, baseline.criterion))
    return False


def _by_node(shares: dict[int, float], plan: Plan) -> dict[str, float]:
    found: defaultdict[str, float] = defaultdict(float)
    for index, share in shares.items():
        found[name_of(plan.site_graph.sites[index].node)] += share
    return dict(sorted(found.items(), key=lambda item: -item[1]))
