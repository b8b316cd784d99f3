"""Patterns that ONNX Runtime turns into one kernel, unless a Cast lands inside them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ampc.graph.tensors import scalar_constant
from ampc.precision.sites import Layout, Site
from ampc.rewrites.gelu import find_gelus

_AFTER_AN_ADD = {
    "Gelu",
    "com.microsoft.Gelu",
    "com.microsoft.FastGelu",
    "LayerNormalization",
    "Softmax",
}


def fused_groups(layout: Layout, pairs: bool) -> Iterator[list[Site]]:
    """Written-out Gelus, which are one op in all but name, and with ``pairs`` the others."""
    for gelu in find_gelus(site.node for site in layout.with_op("Erf", "Tanh")):
        yield [site for node in gelu.nodes for site in layout.of_node.get(node, ())]
    if not pairs:
        return
    links = [
        (site, readers[0])
        for site in layout.with_op("MatMul", "Add", "Mul", "Div", "Sigmoid")
        if site.writes and len(readers := layout.readers.get(site.writes[0], [])) == 1
    ]
    # A product's patterns come first: where both cannot be kept, they save more.
    for test in (_extends_a_product, _fuses_elementwise):
        yield from ([first, second] for first, second in links if test(layout, first, second))


def _is_scaling(site: Site) -> bool:
    return site.op in ("Mul", "Div") and any(scalar_constant(v) is not None for v in site.inputs)


def _is_stored(layout: Layout, value: ir.Value) -> bool:
    return value.const_value is not None or layout.is_parameter(value)


def _extends_a_product(layout: Layout, first: Site, second: Site) -> bool:
    if first.op != "MatMul":
        return second.op == "MatMul" and _is_scaling(first)
    adds_bias = second.op == "Add" and any(_is_stored(layout, value) for value in second.inputs)
    return adds_bias or _is_scaling(second)


def _fuses_elementwise(layout: Layout, first: Site, second: Site) -> bool:
    if first.op == "Add":
        return second.op in _AFTER_AN_ADD
    if first.op == "Sigmoid" and second.op == "Mul":  # QuickGelu and SiLU
        before = layout.writer.get(first.inputs[0])
        sources = {first.inputs[0], *(before.inputs if before and _is_scaling(before) else ())}
        return not sources.isdisjoint(second.inputs)
    return _is_scaling(first) and second.op == "Sigmoid"
