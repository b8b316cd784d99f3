"""Products of integers, as float products of dequantized factors."""

from __future__ import annotations

import functools

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.query import operand, produced_by
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT
from ampc.rewrite.decompositions.attention import attend_to_self, check_packed
from ampc.rewrite.decompositions.tensors import optional
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import DECOMPOSE, decomposition, rewrite


def _dequantized(q: Tensor | None, scale: Tensor | None, zero: Tensor | None) -> Tensor:
    """With one scale, or one for each column."""
    assert q is not None and scale is not None
    b = q.builder
    if dims_of(scale.value) in ((), (1,)):
        return b.DequantizeLinear(q, scale, zero)
    if zero is not None and dims_of(zero.value) != dims_of(scale.value):
        zero = b.Expand(zero, b.shape(scale))
    return b.DequantizeLinear(q, scale, zero, axis=-1)


def _scaled_integers(
    op: Ops, a: Pattern, w: Pattern, a_scale: Pattern, w_scale: Pattern
) -> Pattern:
    product = op.one_of("MatMulInteger", "ConvInteger")(a, w, ...).named("product")
    return op.Cast(product) * (a_scale * w_scale).shared()


def _check_scales(m: Match) -> str | None:
    quantizer = produced_by(m["a"], "DynamicQuantizeLinear")
    if quantizer is None or m["a_scale"] is not quantizer.outputs[1]:
        return "its first factor is not quantized as it runs"
    dims = dims_of(m["w_scale"])
    is_by_column = m.node("product").op_type == "MatMulInteger" and len(dims or ()) == 1
    return None if dims in ((), (1,)) or is_by_column else "its weight has a table of scales"


@rewrite("integer-product", DECOMPOSE, _scaled_integers, check=_check_scales, opset=13)
def integer_product(m: Match) -> Tensor:
    node = m.node("product")
    a_zero, w_zero = (m.b.wrap(v) if v else None for v in (operand(node, 2), operand(node, 3)))
    a, w = _dequantized(m.a, m.a_scale, a_zero), _dequantized(m.w, m.w_scale, w_zero)
    return m.b.op(node.op_type.removesuffix("Integer"), a, w, **node.attributes)


def _has_vectors(*indices: int, m: Match) -> str | None:
    shapes = (dims_of(operand(m.root, index)) for index in indices)
    is_plain = all(dims is not None and len(dims) < 2 for dims in shapes)
    return None if is_plain else "it has a table of scales"


@decomposition(
    "dynamic-product",
    "com.microsoft.DynamicQuantizeMatMul",
    check=lambda m: _has_vectors(2, m=m),
    opset=13,
)
def dynamic_product(m: Match) -> Tensor:
    x, w, w_scale, w_zero, bias = optional(m, 5)
    a = _dequantized(*m.b.multi("DynamicQuantizeLinear", 3, x))
    y = a @ _dequantized(w, w_scale, w_zero)
    return y if bias is None else y + bias


@decomposition(
    "scaled-integer-product",
    "com.microsoft.MatMulIntegerToFloat",
    check=lambda m: _has_vectors(2, 3, m=m),
    opset=13,
)
def scaled_integer_product(m: Match) -> Tensor:
    a, w, a_scale, w_scale, a_zero, w_zero, bias = optional(m, 7)
    if a_scale is not None and dims_of(a_scale.value) not in ((), (1,)):  # they come in any order
        a_scale, w_scale = w_scale, a_scale
    y = _dequantized(a, a_scale, a_zero) @ _dequantized(w, w_scale, w_zero)
    return y if bias is None else y + bias


@decomposition(
    "quantized-attention",
    "com.microsoft.QAttention",
    check=functools.partial(check_packed, mask=5),
    opset=18,
)
def quantized_attention(m: Match) -> list[Tensor]:
    a, w, bias, a_scale, w_scale, mask, a_zero, w_zero, past = optional(m, 9)
    packed = _dequantized(a, a_scale, a_zero) @ _dequantized(w, w_scale, w_zero) + bias
    return attend_to_self(m, packed, mask, past, None)


@decomposition("dynamic-quantize", "DynamicQuantizeLinear", opset=13)
def dynamic_quantize(m: Match) -> list[Tensor]:
    b = m.b.noting({marks.KEEP_FP32: "quantization scales stay exact"})
    x = b.wrap(m.operands[0])
    least, greatest = b.Min(b.ReduceMin(x, keepdims=0), 0.0), b.Max(b.ReduceMax(x, keepdims=0), 0.0)
    scale = b.Where(greatest > least, (greatest - least) / 255, b.constant(1, FLOAT))
    zero = b.QuantizeLinear(-least, scale, b.constant(0, ir.DataType.UINT8))
    return [b.QuantizeLinear(x, scale, zero), scale, zero]


IN_FLOATS = (integer_product, dynamic_product, scaled_integer_product, quantized_attention)
