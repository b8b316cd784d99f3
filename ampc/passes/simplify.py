from __future__ import annotations

from ampc.passes.context import Context
from ampc.passes.registry import register
from ampc.rewrite.simplify.sweep import simplify


@register("simplify")
def run(context: Context) -> None:
    """Share common subexpressions, and fold transposes, reshapes and shape arithmetic."""
    simplify(context.model)
