from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.support.options.training import ChooseParameters
from ampc.training.selection import choose_parameters


@register(
    "choose-parameters",
    ChooseParameters,
    needs=(facts.IMPORTED,),
    provides=(facts.PARAMETERS,),
    preserves=(facts.RANGES,),
)
def run(context: Context, options: ChooseParameters) -> bool:
    """Decide which weights are trained, and keep a copy of the forward model for export."""
    if context.holds(facts.LOSS):
        raise AmpcError("the loss is attached already, so the parameters cannot be chosen again")
    imported = context.get(facts.IMPORTED)
    draft = choose_parameters(context.model, imported, options, context.warn, context.note)
    context.put(facts.PARAMETERS, draft)
    return True
