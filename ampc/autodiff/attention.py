"""What the gradient of a softmax can take from the attention around it."""

from __future__ import annotations

import onnx_ir as ir

from ampc.autodiff.shapes import assume_shape, reshape, same_size, sizes, sum_over
from ampc.autodiff.table import Forward, has_built_in_rule
from ampc.graph import ops
from ampc.graph.builder import Tensor
from ampc.graph.query import op_name, operands, produced_by
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.tensors import scalar_constant


def guard_of(weights: ir.Value) -> ir.Node | None:
    """The Where that zeroes the NaN which a softmax gives for a fully masked row."""
    readers = [node for node in weights.consumers() if op_name(node) not in ("IsNaN", "Shape")]
    if len(readers) != 1 or op_name(guard := readers[0]) != "Where":
        return None
    test = produced_by(guard.inputs[0], "IsNaN")
    is_guard = test and test.inputs[0] is weights and scalar_constant(guard.inputs[1]) == 0
    is_beside = guard.graph is weights.graph and guard.outputs[0].shape == weights.shape
    return guard if is_guard and is_beside else None


def row_term(op: Forward) -> Tensor | None:
    """``sum(dy * y)`` along a softmax's rows, if they go only into a product with values.

    Each row of that product is linear in a row of ``y``, so the same sum over the product and its
    gradient is equal. There a row is as long as a head, and not as long as the sequence.
    """
    y, product = op.y, _product_of(op)
    if product is None or op.attribute("axis", -1) not in (-1, y.rank - 1):
        return None
    rows, output = dims_of(product.inputs[0]) or (), op.b.wrap(product.outputs[0])
    dims = dims_of(output.value)
    if dims is None or len(dims) < 2 or not _same_sizes(dims[:-1], rows[:-1]):
        return None
    if not isinstance(width := dims[-1], int) or (isinstance(rows[-1], int) and rows[-1] <= width):
        return None
    d_output = assume_shape(op.b.wrap(op.gradients[output.value]), output.value)
    total = sum_over(d_output * output, [-1])
    return total if rows == y.shape else reshape(total, *sizes(y, 0, -1), 1)


def _product_of(op: Forward) -> ir.Node | None:
    """The MatMul that takes the rows, after any masks, dropout and views that keep them whole."""
    value = op.y.value
    while (dims := dims_of(value)) and value not in op.seeded:
        uses = [use for use in value.uses() if _passes_gradient(op, use.node)]
        if len(uses) != 1:
            return None
        node, index = uses[0]
        if node.graph is not op.node.graph or not has_built_in_rule(node):
            return None
        if op_name(node) == "MatMul":
            is_matrix = len(dims_of(node.inputs[1]) or ()) > 1
            return node if index == 0 and is_matrix else None
        value = node.outputs[0]
        after = dims_of(value) or ()
        if op_name(node) in ops.VIEWS:
            if not _same_sizes(dims[-1:], after[-1:]):
                return None
        elif not (_same_sizes(dims, after) and _scales_entries(node, index)):
            return None
    return None


def _passes_gradient(op: Forward, node: ir.Node) -> bool:
    """A reader in a subgraph may, through the node that holds it."""
    return node.graph is not op.node.graph or any(v in op.gradients for v in node.outputs)


def _scales_entries(node: ir.Node, index: int) -> bool:
    if op_name(node) == "Where":
        return scalar_constant(operands(node)[3 - index]) == 0
    is_copy = op_name(node) == "Cast" and node.outputs[0].type == operands(node)[0].type
    return is_copy or op_name(node) == "Mul" or (op_name(node) == "Dropout" and index == 0)


def _same_sizes(left: Dims, right: Dims) -> bool:
    return len(left) == len(right) and all(map(same_size, left, right))
