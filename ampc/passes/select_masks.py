from __future__ import annotations

from ampc.graph.edit import prune
from ampc.graph.tensors import LOW_TYPES
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.fusions.masks import select_masks
from ampc.rewrite.journal import journal_of
from ampc.support.options.rewriting import SelectMasks


@register("select-masks", SelectMasks, preserves=(facts.RANGES,))
def run(context: Context, options: SelectMasks) -> bool:
    """Turn attention masks of 0 and a huge negative number into selections that 16 bits hold."""
    model = context.model
    changed = (
        select_masks(
            model, LOW_TYPES[context.settings.dtype], journal_of(model, options.without_rewrites)
        )
        > 0
    )
    if changed:
        prune(context.model.graph)
    return changed
