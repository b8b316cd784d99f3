"""Making a graph lean: shared subexpressions, and local rewrites."""

from ampc.rewrite.simplify import arithmetic, casts, products, sharing, views

__all__ = ["arithmetic", "casts", "products", "sharing", "views"]
