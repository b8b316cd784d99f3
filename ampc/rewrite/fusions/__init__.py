"""Rewrites that turn several nodes into fewer, or into a form that 16 bits can hold."""

from ampc.rewrite.fusions import (
    biases,
    gelu,
    instance_norms,
    masks,
    norms,
    scales,
    skip_norms,
    tables,
)

__all__ = ["biases", "gelu", "instance_norms", "masks", "norms", "scales", "skip_norms", "tables"]
