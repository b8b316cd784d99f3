from __future__ import annotations

from ampc.graph import marks
from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.hazards import avoid_hazards
from ampc.rewrite.journal import journal_of
from ampc.rewrite.legalize import write_out_unsupported
from ampc.rewrite.simplify.packed_heads import move_heads_together
from ampc.rewrite.simplify.sweep import simplify
from ampc.rewrite.sums import join_sums
from ampc.support.options.rewriting import Simplify
from ampc.targets import find_target


@register("simplify", Simplify, preserves=(facts.RANGES,))
def run(context: Context, options: Simplify) -> bool:
    """Share common subexpressions, and fold transposes, reshapes and shape arithmetic."""
    model, journal = context.model, journal_of(context.model, options.without_rewrites)
    simplify(model, journal)
    # The backward pass may have added nodes that the target cannot run.
    target, is_step = find_target(context.settings.target), marks.PARAMETERS in model.meta
    if is_step and write_out_unsupported(model, target, journal):
        simplify(model, journal)
    if is_step and move_heads_together(model, journal):
        simplify(model, journal)
    if is_step:
        join_sums(model, target)
        avoid_hazards(model)
    return True
