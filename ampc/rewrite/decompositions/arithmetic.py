"""Arithmetic."""

from __future__ import annotations

import functools

from ampc.graph.builder import Tensor
from ampc.graph.query import element_type
from ampc.graph.tensors import FLOAT, FLOATS
from ampc.rewrite.match import Match
from ampc.rewrite.rule import decomposition


@decomposition("mean", "Mean")
def mean(m: Match) -> Tensor:
    return functools.reduce(m.b.Add, m.operands) / len(m.operands)


@decomposition("sum", "Sum")
def pairwise_sum(m: Match) -> Tensor:
    return functools.reduce(m.b.Add, m.operands)


@decomposition("fused-matmul", "com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(m: Match) -> Tensor:
    factors = []
    for x, side in zip(m.operands, "AB", strict=True):
        moves_batch, transposes = m.attribute(f"transBatch{side}"), m.attribute(f"trans{side}")
        order = list(range(x.rank)) if moves_batch or transposes else []
        if moves_batch:
            order = [*order[1:-1], 0, order[-1]]
        if transposes:
            order[-2:] = reversed(order[-2:])
        factors.append(x if order == sorted(order) else m.b.Transpose(x, perm=order))
    return (factors[0] @ factors[1]) * float(m.attribute("alpha", 1.0))


def _gives_floats(m: Match) -> str | None:
    return None if element_type(m.outputs[0]) in FLOATS else "its result is not a float"


@decomposition("sign", "Sign", check=_gives_floats)
def sign(m: Match) -> Tensor:
    x = m.operands[0]
    return (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@decomposition("constant-of-shape", "ConstantOfShape", check=_gives_floats)
def constant_of_shape(m: Match) -> Tensor:
    fill = m.attribute("value")
    number = m.b.constant(0, FLOAT) if fill is None else m.b.constant(fill.numpy().reshape(()))
    return m.b.Expand(number, m.operands[0])
