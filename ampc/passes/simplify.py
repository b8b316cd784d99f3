from __future__ import annotations

from ampc.passes import facts
from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.simplify.sweep import simplify
from ampc.support.options.rewriting import Simplify


@register("simplify", Simplify, preserves=(facts.RANGES,))
def run(context: Context, options: Simplify) -> bool:
    """Share common subexpressions, and fold transposes, reshapes and shape arithmetic."""
    simplify(context.model)
    return True
