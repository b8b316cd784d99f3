"""Rewrites that keep a model's fp32 meaning and make it cheaper, or safer, to lower.

Importing the package registers the built-in rewrites.
"""

from ampc.rewrite import attention, decompositions, fusions, hazards, simplify, sums

__all__ = ["attention", "decompositions", "fusions", "hazards", "simplify", "sums"]
