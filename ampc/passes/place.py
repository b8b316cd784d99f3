from __future__ import annotations

from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.placement import place
from ampc.precision.plan import Classification
from ampc.support.settings import PLACEMENTS, choose


@register("place", requires=("classify",), analysis=True)
def run(context: Context, *, placement: str | None = "optimal") -> None:
    """Decide the remaining nodes, which completes the plan."""
    chosen = choose("placement", placement or "optimal", PLACEMENTS)
    context.put(place(context.get(Classification), chosen, context.settings.level))
