"""Constant factors after a layer, such as a LayerScale, folded into its weight and bias."""

from __future__ import annotations

import numpy as np

from ampc.graph.builder import Tensor
from ampc.graph.edit import scaled_constant
from ampc.graph.query import element_type, name_of
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, Array, finite_peak, largest, smallest_normal
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import FOLD, rewrite

_MARGIN = 16


def _pattern(op: Ops, x: Pattern, weight: Pattern, bias: Pattern, factor: Pattern) -> Pattern:
    weight, bias = weight.constant().shaped("K", "D"), bias.constant().shaped("D")
    product = op.MatMul(x, weight).named("product")
    layer = product + bias | product | op.Gemm(x, weight, bias, transB=0).named("product")
    layer = layer.named("layer")
    return layer * factor.constant() | layer / factor.constant()


def _factors(m: Match) -> Array:
    assert m["factor"].const_value is not None
    array = m["factor"].const_value.numpy().reshape(-1)
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / array if m.root.op_type == "Div" else array


def _check(m: Match) -> str | None:
    dims, weight = dims_of(m["factor"]) or (), m["weight"]
    if element_type(weight) != FLOAT:
        return "it is not in fp32"
    if dims[-1:] not in ((), (1,), (m.sizes["D"],)) or set(dims[:-1]) - {1}:
        return "the factor is not one number for each column"
    if len(dims) > len(dims_of(m["layer"]) or [1]):
        return "the factor adds an axis"
    if m.get("bias") is None and _factors(m).size == 1:
        return "the runtime takes a lone factor into the product by itself"
    if len(weight.uses()) > 1 or weight.is_graph_output():
        return f"{name_of(weight)!r} is read elsewhere, and would be stored twice"
    dtype, peak = m.scope.dtype, finite_peak(weight) * float(np.abs(_factors(m)).max(initial=0))
    if not smallest_normal(dtype) * _MARGIN**2 < peak < largest(dtype) / _MARGIN:
        return f"the weight would reach {peak:.3g}, which 16 bits hold badly"
    return m.range_objection(m.root.outputs[0])


@rewrite("scale-into-weight", FOLD, _pattern, check=_check)
def scale_into_weight(m: Match) -> Tensor:
    weight, bias = (
        value and scaled_constant(m.scope.model, value, _factors(m))
        for value in (m["weight"], m.get("bias"))
    )
    product = m.node("product")
    if product.op_type == "Gemm":
        return m.b.Gemm(m.x, weight, bias, **product.attributes)
    return m.x @ weight if bias is None else m.x @ weight + bias
