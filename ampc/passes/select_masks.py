from __future__ import annotations

from ampc.graph.edit import prune
from ampc.graph.tensors import LOW_TYPES
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.masks import select_masks


@register("select-masks")
def run(context: Context) -> bool:
    """Turn attention masks of 0 and a huge negative number into selections that 16 bits hold."""
    changed = select_masks(context.model, LOW_TYPES[context.settings.dtype]) > 0
    if changed:
        prune(context.model.graph)
    return changed
