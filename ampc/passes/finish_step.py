from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.training.finish import finish_step


@register("finish-step", needs=(facts.UPDATE,), provides=(facts.STEP,), preserves=(facts.RANGES,))
def run(context: Context) -> bool:
    """Drop the outputs that only held values in place, and write the step's manifest."""
    if context.holds(facts.STEP):
        return False
    step = context.get(facts.UPDATE)
    step.model = context.model  # a user's pass may have made a new one
    finish_step(step, context.get(facts.GRADIENTS))
    context.put(facts.STEP, step)
    return True
