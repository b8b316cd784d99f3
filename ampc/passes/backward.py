from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.options.training import Backward
from ampc.training.backward import add_backward
from ampc.training.scaling import Scaler, choose_scaling


@register(
    "backward",
    Backward,
    needs=(facts.LOSS,),
    provides=(facts.GRADIENTS,),
    preserves=(facts.RANGES,),
)
def run(context: Context, options: Backward) -> bool:
    """Add the backward pass, unless the model has its own. If scaled, it starts from an input."""
    draft, scaled = context.get(facts.LOSS), options.scaled
    context.put(facts.GRADIENTS, draft)
    if draft.gradients:
        return False
    if scaled is None:
        scaled = Scaler(*choose_scaling(context.settings, None, None, context.warn)).scales
    add_backward(context.model, draft, scaled, context.warn)
    return True
