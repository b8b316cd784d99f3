"""Gradient rules, one file to a family of ops. Importing this package registers them."""

from ampc.autodiff.rules import (  # noqa: F401
    activations,
    arithmetic,
    control_flow,
    convolution,
    indexing,
    losses,
    movement,
    normalization,
    pooling,
    products,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    rotary,
    sequences,
)
