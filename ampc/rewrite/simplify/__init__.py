"""Making a graph lean: shared subexpressions, and local rewrites."""

from ampc.rewrite.simplify import (
    arithmetic,
    casts,
    guards,
    heads,
    packed_heads,
    packed_layers,
    products,
    sharing,
    views,
)

__all__ = [
    "arithmetic", "casts", "guards", "heads", "packed_heads", "packed_layers", "products",
    "sharing", "views",
]  # fmt: skip
