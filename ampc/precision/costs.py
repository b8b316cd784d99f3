"""What a placement costs on a GPU, in bytes of memory traffic."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import (
    constant_nodes,
    element_type,
    is_float_cast,
    nodes,
    op_name,
    operand,
    operands,
    produced_by,
    results,
    subgraphs,
)
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.seen import Sizes, sizes_seen
from ampc.graph.tensors import FLOATS, LOW, is_constant
from ampc.precision.cut import FIXED, End, Term, When, fixed
from ampc.precision.sites import Site, SiteGraph
from ampc.targets import Target

_SAVED = 2  # bytes per element that 16 bits save
_CAST = 6  # a cast reads one width and writes the other
_PRODUCTS_PER_BYTE = 50  # that tensor cores do on fp32 while a byte moves; twice that on 16 bits
_STORED = 8  # a weight left in fp32 costs file size and GPU memory, not only traffic
_FREE = ops.VIEWS | ops.SHAPE_READERS | {"Constant"}


def cost_terms(site_graph: SiteGraph, level: str, site_ends: Sequence[End]) -> Iterator[Term]:
    """The costs that are open to choice, given each site's variable or its settled type."""
    launch, sizes = site_graph.target.costs.launch, sizes_seen(site_graph.model)
    if sizes.synthetic:  # a probe is small so as to be quick, and launches would outweigh all else
        sizes = Sizes()
    folded = constant_nodes(site_graph.model.graph)
    for site, own in zip(site_graph.sites, site_ends, strict=True):
        if site.node not in folded and own not in FIXED and (traffic := _traffic(site, sizes)):
            yield Term(When.ANY_FP32, (own,), _SAVED * traffic)
    for value, reads in site_graph.reads.items():
        ends = [site_ends[e.index] if isinstance(e, Site) else fixed(e) for _, e in reads]
        writer = site_graph.writer.get(value)
        source = fixed(site_graph.enters_low(value)) if writer is None else site_ends[writer.index]
        if source in FIXED and FIXED.issuperset(ends):
            continue
        size = sizes.elements(value)
        if is_constant(value):
            yield Term(When.ANY_FP32, tuple(ends), _STORED * size)
            continue
        if site_graph.is_parameter(value):
            # Parameters are cast all together: before each step, or at O2 after each update.
            is_o2 = level == "O2"
            yield Term(When.ANY_FP32 if is_o2 else When.ANY_LOW, tuple(ends), _CAST * size)
        else:
            ends.append(source)
        is_folded = value.producer() in folded
        yield Term(When.MIXED, tuple(ends), 1 if is_folded else launch + _CAST * size)


def _traffic(site: Site, sizes: Sizes) -> int:
    if site.op in ops.VIEWS:
        return 0
    written = sum(map(sizes.elements, site.writes))
    read = written if site.op in ops.PICKS else sum(sizes.elements(r.value()) for r in site.reads)
    return written + read


def work(node: ir.Node, sizes: Sizes) -> float:
    """Multiplications, roughly: results, times the length of the sum behind each."""
    count = max(map(sizes.elements, node.outputs))
    first, second = operand(node, 0), operand(node, 1)
    if "Conv" in node.op_type and (dims := dims_of(second)) and isinstance(dims[0], int):
        sliding = sizes.elements(first) if node.op_type == "ConvTranspose" else count
        return sliding * sizes.elements(second) / max(dims[0], 1)
    if node.op_type in ("MatMul", "FusedMatMul") and (lengths := sizes.dims(first)):
        return count * lengths[-1]
    if node.op_type in ops.RECURRENT:  # each step of each sequence meets all the weights
        weights = sizes.elements(second) + sizes.elements(operand(node, 2))
        return math.prod(sizes.dims(first)[:2]) * weights
    return math.sqrt(count * sizes.elements(first) * sizes.elements(second))


def low_share(model: ir.Model, target: Target) -> float | None:
    """The share of matrix and convolution work in 16 bits. None if there is no such work."""
    sizes, low, total = sizes_seen(model), 0.0, 0.0
    for node in nodes(model.graph):
        if op_name(node) in ops.HEAVY:
            types = map(element_type, (*node.outputs, *node.inputs))
            amount = work(node, sizes)
            total += amount
            is_low = next((t for t in types if t in FLOATS), None) in LOW
            low += amount * (is_low or (target.fuses_widened_factors and _widens_factors(node)))
    return low / total if total else None


def _widens_factors(node: ir.Node) -> bool:
    casts = (produced_by(factor, "Cast") for factor in node.inputs[:2])
    are_widened = all(cast and element_type(cast.inputs[0]) in LOW for cast in casts)
    return are_widened and op_name(node) in ("MatMul", "Gemm")


class Cost(NamedTuple):
    traffic: float
    """A product that is bound by arithmetic counts as the bytes that would move meanwhile."""
    launches: int

    def total(self, launch: int) -> float:
        return self.traffic + self.launches * launch


def run_cost(model: ir.Model, sizes: Sizes, *, in_fp32: bool = False) -> Cost:
    """One run, with a kernel for each float node. ``in_fp32`` is as if nothing were lowered."""
    traffic, launches = 0.0, 0
    folded = constant_nodes(model.graph)
    for node in nodes(model.graph):
        if node not in folded and not (in_fp32 and is_float_cast(node)):
            moved = node_traffic(node, sizes, in_fp32=in_fp32)
            traffic += moved
            launches += moved > 0
    return Cost(traffic, launches)


def node_traffic(node: ir.Node, sizes: Sizes, *, in_fp32: bool = False) -> float:
    """One node's share of ``Cost.traffic``."""

    def width(value: ir.Value) -> int:
        dtype = element_type(value)
        return 0 if dtype not in FLOATS else 2 if dtype in LOW and not in_fp32 else 4

    op = op_name(node)
    if op in _FREE or subgraphs(node):
        return 0
    written, read = (
        sum(width(value) * sizes.elements(value) for value in values)
        for values in (results(node), operands(node))
    )
    moved: float = written + (written if op in ops.PICKS else read)
    if moved and op in ops.HEAVY:
        moved = max(moved, work(node, sizes) * width(node.outputs[0]) / 4 / _PRODUCTS_PER_BYTE)
    return moved
