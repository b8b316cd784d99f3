from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.casting import apply_plan
from ampc.precision.record import write_record


@register(
    "cast",
    needs=(facts.PLAN,),
    provides=(facts.LOWERING, facts.MODEL_ERRORS),
    preserves=(facts.RANGES,),
)
def run(context: Context) -> bool:
    """Carry out the plan: change types, convert weights, and insert one cast per value and type."""
    plan = context.get(facts.PLAN)
    write_record(plan, context.settings.level)
    apply_plan(plan)
    context.put(facts.LOWERING, facts.Lowering(plan, context.find(facts.RANGES)))
    if trial := context.find(facts.PLAN_ERRORS):
        context.put(facts.MODEL_ERRORS, trial)
    return True
