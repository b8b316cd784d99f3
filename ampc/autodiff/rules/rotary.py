"""Rotary embeddings."""

from __future__ import annotations

from ampc.autodiff.table import RULES, Forward, Gradients, Rule
from ampc.graph.builder import Tensor


def rotary_embedding(op: Forward, dy: Tensor) -> Gradients:
    """The same turn, backwards."""
    _, cos, sin, *positions = op.inputs
    return op.b.RotaryEmbedding(dy, cos, -sin, *positions, **op.node.attributes)


RULES["RotaryEmbedding"] = Rule(rotary_embedding, fixed=(1, 2))
