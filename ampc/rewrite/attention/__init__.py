"""Attention: found by its structure in ``find``, and written as a fused op in ``lowering``."""

from ampc.rewrite.attention import indexing, neighbors, rewrites, rotary

__all__ = ["indexing", "neighbors", "rewrites", "rotary"]
