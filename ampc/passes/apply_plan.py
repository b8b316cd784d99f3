from __future__ import annotations

from dataclasses import replace

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.expiry import pin
from ampc.passes.registry import register
from ampc.precision.plan_file import PlanFile
from ampc.rewrite.journal import journal_of
from ampc.support.errors import AmpcError
from ampc.support.options.precision import ApplyPlan


@register(
    "apply-plan",
    ApplyPlan,
    provides=(facts.CLASSIFICATION, facts.PLAN, facts.PINNED_PLAN),
    analysis=True,
)
def run(context: Context, options: ApplyPlan) -> bool:
    """Take every node's precision from a saved plan, in place of classify and place."""
    if options.plan is None:
        raise AmpcError("pass 'apply-plan' needs its option 'plan', the file to apply")
    saved, settings = PlanFile.read(options.plan), context.settings
    context.protect(options.plan)
    for name in ("dtype", "level"):
        own, asked = getattr(saved.settings, name), getattr(settings, name)
        if own != asked:
            raise AmpcError(f"plan {options.plan} is for the {name} {own}, not {asked}")
    saved = replace(saved, settings=settings)  # it may be applied for another target
    journal_of(context.model).unfused = saved.unfused
    pin(context, saved, saved.fitted(context.model))
    return False
