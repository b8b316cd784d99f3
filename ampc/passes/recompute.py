from __future__ import annotations

from ampc.graph.query import values_by_name
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.errors import AmpcError
from ampc.support.options.training import Recompute
from ampc.training.recompute.choose import choose
from ampc.training.recompute.joint import Joint
from ampc.training.recompute.rebuild import rebuild


@register("recompute", Recompute, needs=(facts.SCALER, facts.LOWERING), preserves=(facts.RANGES,))
def run(context: Context, options: Recompute) -> bool:
    """Have the backward pass compute forward tensors again, so that fewer are kept for it."""
    if not options.recompute:
        return False
    if context.holds(facts.UPDATE):
        raise AmpcError("the pass 'recompute' must come before 'update'")
    model, draft = context.model, context.get(facts.GRADIENTS)
    if draft.recomputes:
        return False
    fixed = {*draft.parameters, *draft.state, *filter(None, [draft.scale])}
    joint = Joint(model.graph, values_by_name(model.graph)[draft.loss], fixed)
    choice = choose(joint)
    if not (repeated := choice.repeated):
        context.note("nothing is recomputed: no choice would lower the peak by much")
        return False
    rebuild(model, joint, choice)
    draft.recomputes = True
    segments = len(set(repeated.values()))
    context.note(
        f"the backward pass repeats {len(repeated)} of {len(joint.forward)} forward nodes, "
        f"in {segments} segment{'s' * (segments > 1)}"
    )
    return True
