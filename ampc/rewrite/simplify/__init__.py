"""Making a graph lean: shared subexpressions, and local rewrites."""

from ampc.rewrite.simplify import arithmetic, casts, guards, heads, products, sharing, views

__all__ = ["arithmetic", "casts", "guards", "heads", "products", "sharing", "views"]
