from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.support.options.training import AttachLoss
from ampc.targets import find_target
from ampc.training.attaching import attach_loss
from ampc.training.base_model import prepare_base
from ampc.training.importing import move_to_opset


@register(
    "attach-loss",
    AttachLoss,
    needs=(facts.IMPORTED, facts.PARAMETERS),
    provides=(facts.LOSS,),
    preserves=(facts.RANGES,),
)
def run(context: Context, options: AttachLoss) -> bool:
    """Write out the loss and the norms, and make the parameters and all other state inputs."""
    draft = context.get(facts.PARAMETERS)
    move_to_opset(context.model, find_target(context.settings.target).opsets.complete)
    imported = context.get(facts.IMPORTED)
    prepare_base(context.model, imported, draft, options.keep_cache, context.warn, context.note)
    attach_loss(context.model, imported, draft, options, context.warn)
    context.put(facts.LOSS, draft)
    return True
