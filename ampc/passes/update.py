from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.step.step import Step
from ampc.support.errors import AmpcError
from ampc.training.draft import Draft
from ampc.training.finish import finish_step
from ampc.training.optim.optimizer_table import from_table
from ampc.training.optim.optimizers import AdamW, Optimizer
from ampc.training.scaling import Scaler
from ampc.training.update import Update, keeps_masters


@register("update", requires=("scale-loss", "cast"))
def run(
    context: Context,
    *,
    optimizer: Optimizer | Mapping[str, Any] | str = "adamw",
    master_weight: bool | None = None,
) -> None:
    """Unscale, check, clip and apply the gradients, skip on overflow, and move the loss scale."""
    if context.find(Step) is not None:
        raise AmpcError("the pass 'update' can run only once")
    draft, chosen = context.get(Draft), from_table(optimizer)
    update = Update(context.model, draft, context.settings, context.get(Scaler))
    if draft.own_update:
        context.note("the model's own update is kept, in fp32, and skipped on overflow")
        if chosen != AdamW():
            context.warn("the optimizer is not used, since the model has its own update")
        context.put(Step(context.model, update.around_own_update(), update.state.starts))
        return
    has_masters = keeps_masters(context.settings, master_weight, context.warn)
    manifest = update.with_optimizer(chosen, has_masters)
    schedule = chosen.learning_rate if callable(chosen.learning_rate) else None
    context.put(Step(context.model, manifest, update.state.starts, schedule))


def step_of(context: Context) -> Step:
    """The finished step of a pipeline that ran ``update``. Call it after the last pass."""
    step = context.find(Step)
    if step is None:
        raise AmpcError("a training step needs the pass 'update'")
    if not step.manifest.fingerprint:
        step.model = context.model
        finish_step(step, context.get(Draft))
    return step
