from __future__ import annotations

from ampc.graph.tensors import LOW_TYPES
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.precision.plan import Classification
from ampc.precision.plan_file import PlanFile
from ampc.precision.sites import find_sites
from ampc.support.errors import AmpcError
from ampc.support.files import PathLike
from ampc.targets import find_target


@register("apply-plan", analysis=True, paths=("plan",))
def run(context: Context, *, plan: PathLike | None = None) -> None:
    """Take every node's precision from a saved plan, in place of classify and place."""
    if plan is None:
        raise AmpcError("pass 'apply-plan' needs its option 'plan', the file to apply")
    saved, settings = PlanFile.read(plan), context.settings
    context.protect(plan)
    for name in ("dtype", "level"):
        own, asked = getattr(saved.settings, name), getattr(settings, name)
        if own != asked:
            raise AmpcError(f"plan {plan} is for the {name} {own}, not {asked}")
    target = find_target(settings.target)
    site_graph = find_sites(context.model, LOW_TYPES[settings.dtype], target, saved.low_io)
    fitted = saved.fitted(site_graph)
    ties = [sites for sites, _ in site_graph.sequence_ties()]
    context.put(Classification(site_graph, list(fitted.decisions), ties))
    context.put(fitted)
    context.done |= {"classify", "place"}
