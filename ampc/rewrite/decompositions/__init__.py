"""Ways to write one op in others. Each consumer selects those that it needs."""

from ampc.rewrite.decompositions import (
    activations,
    arithmetic,
    attention,
    convolution,
    dropout,
    embeddings,
    norms,
    pooling,
    quantized,
    scatters,
)

__all__ = [
    "activations", "arithmetic", "attention", "convolution", "dropout", "embeddings", "norms",
    "pooling", "quantized", "scatters",
]  # fmt: skip
