from __future__ import annotations

from ampc.graph.edit import prune
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.casts import remove_redundant_casts


@register("clean", preserves=(facts.RANGES, facts.MODEL_ERRORS, facts.MEASUREMENT))
def run(context: Context) -> bool:
    """Remove casts that change nothing, and whatever no output depends on."""
    return remove_redundant_casts(context.model) | prune(context.model.graph)
