from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.placement import place
from ampc.support.options.precision import Place


@register("place", Place, needs=(facts.CLASSIFICATION,), provides=(facts.PLAN,), analysis=True)
def run(context: Context, options: Place) -> bool:
    """Decide the remaining nodes, which completes the plan."""
    found = context.get(facts.CLASSIFICATION)
    context.put(facts.PLAN, place(found, options.placement, context.settings.level))
    return False
