"""Rewrites that turn several nodes into fewer, or into a form that 16 bits can hold."""

from ampc.rewrite.fusions import gelu, masks, norms

__all__ = ["gelu", "masks", "norms"]
