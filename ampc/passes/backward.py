from __future__ import annotations

from ampc.autodiff.patches import MOST_GATHERED
from ampc.graph.tensors import LOW_TYPES
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.options.training import Backward
from ampc.targets import find_target
from ampc.training.backward import add_backward
from ampc.training.batch_sums import sum_by_products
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
    model, target = context.model, find_target(context.settings.target)
    model.meta[MOST_GATHERED] = target.limits.gathered_elements
    add_backward(model, draft, scaled, context.warn)
    if target.sums_in_fp32(LOW_TYPES[context.settings.dtype]):
        sum_by_products(model)
    return True
