"""Transposes and scalings that a product can do by itself."""

from __future__ import annotations

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import (
    attribute,
    operands,
)
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOATS
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import ANYTHING, Ops, Pattern
from ampc.rewrite.rule import SIMPLIFY, rewrite
from ampc.rewrite.simplify.shapes import keeps_shape, like
from ampc.rewrite.simplify.views import is_only_a_factor, order_of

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
