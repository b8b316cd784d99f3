from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.step.step import Step
from ampc.support.errors import AmpcError
from ampc.support.options import training
from ampc.training.optim.optimizer_table import from_table
from ampc.training.optim.optimizers import AdamW
from ampc.training.update import Update, keeps_masters


@register(
    "update",
    training.Update,
    needs=(facts.SCALER, facts.LOWERING),
    provides=(facts.UPDATE,),
    preserves=(facts.RANGES,),
)
def run(context: Context, options: training.Update) -> bool:
    """Unscale, check, clip and apply the gradients, skip on overflow, and move the loss scale."""
    if context.holds(facts.UPDATE):
        raise AmpcError("the pass 'update' can run only once")
    draft, chosen = context.get(facts.GRADIENTS), from_table(options.optimizer)
    update = Update(context.model, draft, context.settings, context.get(facts.SCALER))
    schedule = None
    if draft.own_update:
        context.note("the model's own update is kept, in fp32, and skipped on overflow")
        if chosen != AdamW():
            context.warn("the optimizer is not used, since the model has its own update")
        manifest = update.around_own_update()
    else:
        has_masters = keeps_masters(context.settings, options.master_weight, context.warn)
        manifest = update.with_optimizer(chosen, has_masters)
        schedule = chosen.learning_rate if callable(chosen.learning_rate) else None
    context.put(facts.UPDATE, Step(context.model, manifest, update.state.starts, schedule))
    return True
