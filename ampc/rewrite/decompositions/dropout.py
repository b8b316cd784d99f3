"""Dropout."""

from __future__ import annotations

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.ops import is_random
from ampc.graph.query import attribute, operand
from ampc.graph.tensors import BOOL, FLOAT, scalar_constant
from ampc.rewrite.decompositions.checks import is_fp32
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition


@decomposition("dropout", "Dropout", check=is_fp32, opset=12)
def dropout(m: Match) -> list[Tensor]:
    b, node, x = m.b, m.root, m.operands[0]
    if not is_random(node):
        return [b.Identity(x), b.Expand(b.constant(True, BOOL), b.Shape(x))]
    given, training = operand(node, 1), operand(node, 2)
    fixed = 0.5 if given is None else scalar_constant(given)
    seed = attribute(node, "seed")
    precise = b.noting({marks.KEEP_FP32: "16 bits would skew the dropout rate"})
    noise = precise.RandomUniformLike(
        x, dtype=int(FLOAT), seed=None if seed is None else float(seed)
    )
    if fixed is not None and scalar_constant(training):
        keep = noise >= fixed
        factor = b.Where(keep, b.constant(1 / (1 - fixed)), 0.0)
    else:
        ratio = b.constant(0.5) if given is None else b.wrap(given).cast(FLOAT)
        ratio = precise.Where(training, ratio, 0.0)
        keep = noise >= ratio
        factor = b.Where(keep, 1.0 / (1.0 - ratio), 0.0)
    return [b.noting({marks.AT_INFERENCE: 0}).Mul(x, factor), keep]
