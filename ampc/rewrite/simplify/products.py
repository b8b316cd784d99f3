"""Transposes and scalings that a product can do by itself."""

from __future__ import annotations

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import (
    attribute,
    op_name,
    operands,
)
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOATS
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import ANYTHING, Ops, Pattern
from ampc.rewrite.rule import SIMPLIFY, rewrite
from ampc.rewrite.simplify.shapes import keeps_shape, like
from ampc.rewrite.simplify.views import is_only_a_factor, order_of, swapping

_ALPHAS = (2**-10, 2**10)  # a 16-bit kernel rounds its factor


def _transposed_gemm(op: Ops, left: Pattern, right: Pattern) -> Pattern:
    return op.Transpose(op.Gemm(left, right).named("product"))


@rewrite("transposed-product", SIMPLIFY, _transposed_gemm)
def transposed_product(m: Match) -> Tensor | None:
    gemm = m.node("product")
    if order_of(m.root) != [1, 0]:
        return None
    flips = {"transA": 1 - attribute(gemm, "transB", 0), "transB": 1 - attribute(gemm, "transA", 0)}
    m.b.notes[marks.ORIGINS] = marks.lineage(gemm)
    return m.b.Gemm(m.right, m.left, alpha=attribute(gemm, "alpha"), **flips)


def _swapped_product(op: Ops, left: Pattern, right: Pattern) -> Pattern:
    return op.Transpose(op.MatMul(op.Transpose(left).shared().named("flipped"), right))


@rewrite("swapped-product", SIMPLIFY, _swapped_product)
def swapped_product(m: Match) -> Tensor | None:
    """The runtime folds a factor's transposition into a product, but not the result's."""
    rank = len(dims_of(m["left"]) or ())
    if rank < 3 or len(dims_of(m["right"]) or ()) != rank:
        return None
    if not order_of(m.root) == order_of(m.node("flipped")) == swapping(rank):
        return None
    return m.b.Transpose(m.right, perm=swapping(rank)) @ m.left


def _product_of_a_transpose(op: Ops, x: Pattern) -> Pattern:
    product, flipped = op.one_of("Gemm", "MatMul"), op.Transpose(x).shared().named("flipped")
    return product(flipped, ...) | product(ANYTHING, flipped, ...)


@rewrite("transposed-factor", SIMPLIFY, _product_of_a_transpose, opset=11)
def transposed_factor(m: Match) -> Tensor | None:
    factors = operands(m.root)
    if factors[0].dtype not in FLOATS or any(len(dims_of(x) or ()) != 2 for x in factors[:2]):
        return None
    if order_of(m.node("flipped")) != [1, 0]:
        return None
    index = factors.index(m["flipped"])
    factors[index], flag = m["x"], ("transA", "transB")[index]
    return m.b.Gemm(*factors, **{**m.root.attributes, flag: 1 - m.attribute(flag, 0)})


def _scaled_product(op: Ops, factor: Pattern, shape: Pattern) -> Pattern:
    product = (op.Gemm(ANYTHING, ANYTHING) | op.MatMul(...)).named("product")
    return (op.Reshape(product, shape).named("view") | product) * factor.scalar()


@rewrite("scale-into-product", SIMPLIFY, _scaled_product)
def scale_into_product(m: Match) -> Tensor | None:
    """A gradient's constant factor. The runtime folds it into a MatMul from right beside it."""
    product, view = m.node("product"), m.get("view")
    alpha = attribute(product, "alpha", 1.0) * m.number("factor")
    if marks.role(m.root) is not marks.Role.BACKWARD or marks.KEEP_FP32 in m.root.meta:
        return None
    if not _ALPHAS[0] <= abs(alpha) <= _ALPHAS[1] or not keeps_shape(m.root, view or m["product"]):
        return None
    if product.op_type == "Gemm":
        scaled = m.b.Gemm(*product.inputs, **{**product.attributes, "alpha": alpha})
    elif view is None or is_only_a_factor(m.outputs[0]):
        return None
    else:
        scaled = m.product * alpha
    return scaled if view is None else like(m, m.node("view"), scaled, m.shape)


def _product_of_weighted_rows(op: Ops, rows: Pattern, weights: Pattern, other: Pattern) -> Pattern:
    weighted = (rows.shaped("N", "C") * weights.where(_is_column)).shared().named("weighted")
    return op.Gemm(weighted, other) | op.Gemm(other, weighted)


def _is_column(value: ir.Value) -> bool:
    return (dims_of(value) or ())[1:] == (1,)


@rewrite("weigh-narrow-side", SIMPLIFY, _product_of_weighted_rows)
def weigh_narrow_side(m: Match) -> Tensor | None:
    """The logits' gradient has a factor for each row, which can go on the last layer's input."""
    notes, classes = m.node("weighted").meta, m.sizes["C"]
    if marks.ON_LOGITS not in notes or marks.KEEP_FP32 in notes or not isinstance(classes, int):
        return None
    widths = [_other_width(reader, m["weighted"]) for reader in m["weighted"].consumers()]
    if not keeps_shape(m.node("weighted"), m["rows"]):
        return None
    if None in widths or sum(filter(None, widths)) >= classes:
        return None
    b, index = m.b.noting({marks.ON_LOGITS: True}), m.root.inputs.index(m["weighted"])
    factors = [m.rows, m.other] if index == 0 else [m.other, m.rows]
    is_flipped, other_is_flipped = _flips(m.root, index)
    # The rows are an axis of the result, or the axis that the product adds along.
    if is_flipped == index:
        return b.Mul(like(m, m.root, *factors), _along(b, m.weights, index))
    factors[1 - index] = b.Mul(m.other, _along(b, m.weights, index ^ other_is_flipped))
    return like(m, m.root, *factors)


def _other_width(node: ir.Node, rows: ir.Value) -> int | None:
    """The size that a Gemm's other factor gives to its result."""
    if op_name(node) != "Gemm" or len(factors := operands(node)) > 2 or factors[0] is factors[1]:
        return None
    width = (dims_of(node.outputs[0]) or (None, None))[1 - factors.index(rows)]
    return width if isinstance(width, int) else None


def _flips(gemm: ir.Node, index: int) -> tuple[int, int]:
    """Whether it transposes this factor, and the other."""
    flips = attribute(gemm, "transA", 0), attribute(gemm, "transB", 0)
    return flips[index], flips[1 - index]


def _along(b: Builder, column: Tensor, axis: int) -> Tensor:
    return b.Reshape(column, [1, -1]) if axis else column
