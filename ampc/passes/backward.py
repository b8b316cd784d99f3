from __future__ import annotations

from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.training.backward import add_backward
from ampc.training.draft import Draft
from ampc.training.scaling import Scaler, choose_scaling


@register("backward", requires=("loss",))
def run(context: Context, *, scaled: bool | None = None) -> bool:
    """Add the backward pass, unless the model has its own. If scaled, it starts from an input."""
    draft = context.get(Draft)
    if draft.gradients:
        return False
    if scaled is None:
        scaled = Scaler(*choose_scaling(context.settings, None, None, context.warn)).scales
    add_backward(context.model, draft, scaled, context.warn)
    return True
