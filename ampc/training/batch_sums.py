"""Gradients that are sums over the batch, such as a bias's, as products with a row of ones.

A kernel that sums over leading axes may add atomically, in 16 bits and in any order. A product
that adds in fp32 is exact, and takes one launch in place of two.
"""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Tensor
from ampc.graph.edit import prune
from ampc.graph.query import op_name, operands, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.reductions import reduced_axes
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match
from ampc.rewrite.rule import LIMITS, decomposition


def sum_by_products(model: ir.Model) -> None:
    """Rewrite the backward sums whose terms a product needs in 16 bits anyway.

    The others are left to the planner, since a product would force a Cast on them.
    """
    Driver(model, [sum_by_product]).sweep()
    prune(model.graph)


@decomposition("sum-by-product", "ReduceSum", stage=LIMITS)
def sum_by_product(m: Match) -> Tensor | None:
    if marks.role(m.root) is not marks.Role.BACKWARD or marks.KEEP_FP32 in m.root.meta:
        return None
    terms, axes = operands(m.root)[0], reduced_axes(m.root)
    if not axes or not _meets_a_product(terms):
        return None
    dims, kept = dims_of(terms) or (), axes[-1] + 1
    if kept >= len(dims) or any(axis not in axes and dims[axis] != 1 for axis in range(kept)):
        return None
    b, ones = m.b, kept if m.attribute("keepdims", 1) else kept - len(axes)
    total = _column_sums(b.Flatten(terms, axis=kept))
    return b.Reshape(total, b.vector([1] * ones, b.shape(b.wrap(terms), kept)), allowzero=1)


def _column_sums(matrix: Tensor) -> Tensor:
    b = matrix.builder
    return b.Gemm(b.Expand(b.constant(1, matrix.dtype), b.vector(1, b.size(matrix, 0))), matrix)


def _meets_a_product(value: ir.Value) -> bool:
    """Whether a product writes it or reads it, perhaps in another shape or before a partial sum."""
    if source := produced_by(value, "ReduceSum"):
        viewed = produced_by(operands(source)[0], *ops.VIEWS)
        return _meets_a_product(operands(viewed or source)[0])
    pending = [value]
    while pending:
        for reader in pending.pop().consumers():
            if op_name(reader) in ops.LAYERS:
                return True
            if op_name(reader) in ops.VIEWS | {"Transpose"}:
                pending.append(reader.outputs[0])
    return produced_by(value, *ops.LAYERS) is not None
