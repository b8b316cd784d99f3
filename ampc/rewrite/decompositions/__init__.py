"""Ways to write one op in others. Each consumer selects those that it needs."""

from ampc.rewrite.decompositions import (
    activations,
    arithmetic,
    convolution,
    dropout,
    norms,
    pooling,
)

__all__ = ["activations", "arithmetic", "convolution", "dropout", "norms", "pooling"]
