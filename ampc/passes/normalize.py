from __future__ import annotations

from ampc.graph.normalize import normalize
from ampc.passes.context import Context
from ampc.passes.registry import register


@register("normalize", requires=())
def run(context: Context) -> None:
    """Sort the nodes, inline local functions, make names unique, and infer types and shapes."""
    normalize(context.model)
