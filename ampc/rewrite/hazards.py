"""Patterns that ONNX Runtime's own optimizer gets wrong, written so that it does not find them.

A model has to be right in any session, so turning those optimizations off in ampc's is not enough.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ampc.graph.builder import Tensor
from ampc.graph.ops import is_random
from ampc.graph.opset import opset_of
from ampc.graph.query import element_type, op_name, operand
from ampc.graph.shapes.dims import dims_of, static_dims
from ampc.graph.tensors import LOW, scalar_constant
from ampc.rewrite.driver import Driver
from ampc.rewrite.journal import Journal
from ampc.rewrite.match import Match
from ampc.rewrite.rule import HAZARDS, decomposition, of_stage
from ampc.rewrite.simplify.views import order_of


def avoid_hazards(model: ir.Model, journal: Journal | None = None) -> int:
    """Returns the number of nodes replaced. Simplifying afterwards would bring some back."""
    return Driver(model, of_stage(HAZARDS), journal).sweep()


def _rank(value: ir.Value | None) -> int | None:
    dims = dims_of(value)
    return None if dims is None else len(dims)


@decomposition("vector-as-column", "MatMul", stage=HAZARDS, opset=13)
def vector_as_column(m: Match) -> Tensor | None:
    """A Transpose that is folded into a product with a vector is then ignored.

    The runtime moves transposes before it folds them, so every such product is rewritten.
    """
    left, right = m.root.inputs
    if _rank(right) != 1 or _rank(left) == 1:
        return None
    b = m.b
    return b.Squeeze(b.MatMul(left, b.Unsqueeze(right, [1])), [-1])


@decomposition("hide-batch-transpose", "Transpose", stage=HAZARDS, opset=5)
def hide_batch_transpose(m: Match) -> Tensor | None:
    """The runtime starts to fold one that moves the first axis into a product, through a Cast.

    If the factors differ in rank it gives up half way, and the process crashes.
    """
    order = order_of(m.root) or []
    rank = len(order)
    foldable = ([*range(1, rank), 0], [*range(1, rank - 1), 0, rank - 1])
    if rank < 3 or order not in foldable:
        return None
    if all(_rank(f) == rank for product in _products(m.outputs[0]) for f in product.inputs):
        return None
    b = m.b
    if opset_of(b.model) < 15:
        moved = b.Transpose(m.operands[0], perm=order)
        if dims := static_dims(m.outputs[0]):  # a Reshape that it sees to be idle, it removes
            return b.Reshape(b.Flatten(moved), list(dims))
        return b.Reshape(moved, [0] * rank)
    moved = b.Transpose(b.Unsqueeze(m.operands[0], [0]), perm=[0, *(axis + 1 for axis in order)])
    return b.Reshape(moved, b.shape(moved, 1), allowzero=1)


def hide_casts_of_transposes(model: ir.Model, transposes: Iterable[ir.Node]) -> None:
    """For a lowered model. Providers add casts of their own, so any 16-bit end is at risk."""
    driver = Driver(model, [hide_batch_transpose])
    for node in transposes:
        ends = (node.outputs[0], *(product.outputs[0] for product in _products(node.outputs[0])))
        if any(element_type(value) in LOW for value in ends):
            driver.apply(node)


def _products(value: ir.Value) -> Iterator[ir.Node]:
    """The MatMuls that read a value, directly or through what the runtime may remove."""
    for node in value.consumers():
        op = op_name(node)
        is_scaling = op in ("Mul", "Div") and any(map(scalar_constant, node.inputs))
        if op == "MatMul":
            yield node
        elif is_scaling or op in ("Cast", "Identity", "Dropout"):
            yield from _products(node.outputs[0])


@decomposition("scalar-as-vector", "Tanh", "Gelu", stage=HAZARDS, opset=13)
def scalar_as_vector(m: Match) -> Tensor | None:
    """These may become a fused Gelu, whose kernels refuse a scalar."""
    if _rank(operand(m.root, 0)) != 0:
        return None
    b = m.b
    return b.Squeeze(
        b.op(m.root.op_type, b.Unsqueeze(m.operands[0], [0]), **m.root.attributes), [0]
    )


@decomposition("read-dropout-mask", "Dropout", stage=HAZARDS, opset=12)
def read_dropout_mask(m: Match) -> list[Tensor | None] | None:
    """One whose mask is not read, as in a frozen layer, is removed even in training mode."""
    node = m.root
    if not is_random(node) or any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
        return None
    dropped, mask = m.b.multi("Dropout", 2, *node.inputs, **node.attributes)
    return [m.b.Where(mask, dropped, 0), *[None] * (len(node.outputs) - 1)]
