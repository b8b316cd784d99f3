from __future__ import annotations

from ampc.graph.edit import prune
from ampc.graph.query import name_of, nodes, op_name
from ampc.graph.schemas import signature_of
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.passes.writing_out import write_out_refused
from ampc.rewrite.journal import journal_of
from ampc.rewrite.legalize import why_refused
from ampc.rewrite.simplify.casts import remove_redundant_casts
from ampc.support.errors import listing
from ampc.targets import Target, find_target


@register("clean", preserves=(facts.RANGES, facts.MODEL_ERRORS, facts.MEASUREMENT))
def run(context: Context) -> bool:
    """Remove casts that change nothing, and whatever no output depends on."""
    model, target = context.model, find_target(context.settings.target)
    is_modified = False
    if not target.falls_back and context.holds(facts.LOWERING):
        # Only now is it known which nodes are left in a type that the target lacks.
        is_modified = prune(model.graph)
        is_modified |= write_out_refused(model, target, journal_of(model), is_cast=True)
        _warn_of_refusals(context, target)
    return is_modified | remove_redundant_casts(model, journal_of(model)) | prune(model.graph)


def _warn_of_refusals(context: Context, target: Target) -> None:
    model, refused = context.model, dict[tuple[str, str], list[str]]()
    for node in nodes(model.graph):
        if why := why_refused(model, target, node, is_cast=True):
            if node.domain or signature_of(node, model.opset_imports) is None:
                why += "; if a plugin has it, name its types with --custom-op"
            refused.setdefault((op_name(node), why), []).append(name_of(node))
    for (op, why), names in refused.items():
        context.warn(f"the target {target.name} does not take the {op} {listing(names)}: {why}")
