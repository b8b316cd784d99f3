"""Gradients that are sums over the batch, such as a bias's, as products with a row of ones.

A kernel that sums over leading axes may add atomically, in 16 bits and in any order. A product
that adds in fp32 is exact, and takes one launch in place of two.
"""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import prune, take_over
from ampc.graph.query import attribute, nodes, op_name, operands, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.reductions import reduced_axes


def sum_by_products(model: ir.Model) -> None:
    """Rewrite the backward sums whose terms a product needs in 16 bits anyway.

    The others are left to the planner, since a product would force a Cast on them.
    """
    for node in nodes(model.graph):
        if op_name(node) != "ReduceSum" or marks.role(node) is not marks.Role.BACKWARD:
            continue
        terms, axes = operands(node)[0], reduced_axes(node)
        if marks.KEEP_FP32 in node.meta or not axes or not _meets_a_product(terms):
            continue
        dims = dims_of(terms) or ()
        kept = axes[-1] + 1
        if kept < len(dims) and all(axis in axes or dims[axis] == 1 for axis in range(kept)):
            b = Builder.replacing(model, node)
            x, ones = b.wrap(terms), kept if attribute(node, "keepdims", 1) else kept - len(axes)
            total = _column_sums(b.Flatten(x, axis=kept))
            total = b.Reshape(total, b.vector([1] * ones, b.shape(x, kept)), allowzero=1)
            take_over(model, node.outputs[0], total.value)
    prune(model.graph)


def _column_sums(matrix: Tensor) -> Tensor:
    b = matrix.builder
    return b.Gemm(b.Expand(b.constant(1, matrix.dtype), b.vector(1, b.size(matrix, 0))), matrix)


def _meets_a_product(value: ir.Value) -> bool:
    """Whether a product writes it or reads it, perhaps in another shape."""
    pending = [value]
    while pending:
        for reader in pending.pop().consumers():
            if op_name(reader) in ops.LAYERS:
                return True
            if op_name(reader) in ops.VIEWS | {"Transpose"}:
                pending.append(reader.outputs[0])
    return produced_by(value, *ops.LAYERS) is not None
