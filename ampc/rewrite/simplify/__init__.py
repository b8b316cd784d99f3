"""Making a graph lean: shared subexpressions, and local rewrites."""

from ampc.rewrite.simplify import arithmetic, casts, guards, products, sharing, views

__all__ = ["arithmetic", "casts", "guards", "products", "sharing", "views"]
