from __future__ import annotations

from ampc.graph.edit import prune
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.journal import journal_of
from ampc.rewrite.simplify.casts import remove_redundant_casts


@register("clean", preserves=(facts.RANGES, facts.MODEL_ERRORS, facts.MEASUREMENT))
def run(context: Context) -> bool:
    """Remove casts that change nothing, and whatever no output depends on."""
    model = context.model
    return remove_redundant_casts(model, journal_of(model)) | prune(model.graph)
