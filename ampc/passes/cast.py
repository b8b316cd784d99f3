from __future__ import annotations

from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.casting import apply_plan
from ampc.precision.plan import Plan
from ampc.precision.record import write_record


@register("cast", requires=("place",))
def run(context: Context) -> None:
    """Carry out the plan: change types, convert weights, and insert one cast per value and type."""
    plan = context.get(Plan)
    write_record(plan, context.settings.level)
    apply_plan(plan)
