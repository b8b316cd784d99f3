"""Patterns that ONNX Runtime turns into one kernel, unless a Cast lands inside them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from ampc.graph.tensors import scalar_constant
from ampc.precision.sites import Site, SiteGraph
from ampc.rewrite.gelu import find_gelus

_AFTER_AN_ADD = {
    "Gelu",
    "com.microsoft.Gelu",
    "com.microsoft.FastGelu",
    "LayerNormalization",
    "Softmax",
}


def fused_groups(site_graph: SiteGraph, pairs: bool) -> Iterator[list[Site]]:
    """Written-out Gelus, which are one op in all but name, and with ``pairs`` the others."""
    for gelu in find_gelus(site.node for site in site_graph.with_op("Erf", "Tanh")):
        yield [site for node in gelu.nodes for site in site_graph.of_node.get(node, ())]
    if not pairs:
        return
    links = [
        (site, readers[0])
        for site in site_graph.with_op("MatMul", "Add", "Mul", "Div", "Sigmoid")
        if site.writes and len(readers := site_graph.readers.get(site.writes[0], [])) == 1
    ]
    # A product's patterns come first: where both cannot be kept, they save more.
    for test in (_extends_a_product, _fuses_elementwise):
        yield from ([first, second] for first, second in links if test(site_graph, first, second))


def _is_scaling(site: Site) -> bool:
    return site.op in ("Mul", "Div") and any(scalar_constant(v) is not None for v in site.inputs)


def _is_stored(site_graph: SiteGraph, value: ir.Value) -> bool:
    return value.const_value is not None or site_graph.is_parameter(value)


def _extends_a_product(site_graph: SiteGraph, first: Site, second: Site) -> bool:
    if first.op != "MatMul":
        return second.op == "MatMul" and _is_scaling(first)
    adds_bias = second.op == "Add" and any(_is_stored(site_graph, value) for value in second.inputs)
    return adds_bias or _is_scaling(second)


def _fuses_elementwise(site_graph: SiteGraph, first: Site, second: Site) -> bool:
    if first.op == "Add":
        return second.op in _AFTER_AN_ADD
    if first.op == "Sigmoid" and second.op == "Mul":  # QuickGelu and SiLU
        before = site_graph.writer.get(first.inputs[0])
        sources = {first.inputs[0], *(before.inputs if before and _is_scaling(before) else ())}
        return not sources.isdisjoint(second.inputs)
    return _is_scaling(first) and second.op == "Sigmoid"
