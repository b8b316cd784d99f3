"""What a placement costs on a GPU, in bytes of memory traffic."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import operand, subgraphs
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Size
from ampc.graph.tensors import is_constant
from ampc.precision.cut import FIXED, End, Term, When, fixed
from ampc.precision.sites import Site, SiteGraph

_SAVED = 2  # bytes per element that 16 bits save
_CAST = 6  # a cast reads one width and writes the other
_STORED = 8  # a weight left in fp32 costs file size and GPU memory, not only traffic
_SYMBOL = 32  # stands for each size that is known only at run time
_UNKNOWN = 2**16


def cost_terms(site_graph: SiteGraph, level: str, site_ends: Sequence[End]) -> Iterator[Term]:
    """The costs that are open to choice, given each site's variable or its settled type."""
    launch = site_graph.target.costs.launch
    folded: set[ir.Value] = set()  # the runtime computes these once, when it loads the model
    for site, own in zip(site_graph.sites, site_ends, strict=True):
        if _is_folded(site.node, folded):
            folded.update(site.writes)
        elif own not in FIXED and (traffic := _traffic(site)):
            yield Term(When.ANY_FP32, (own,), _SAVED * traffic)
    for value, reads in site_graph.reads.items():
        ends = [site_ends[e.index] if isinstance(e, Site) else fixed(e) for _, e in reads]
        writer = site_graph.writer.get(value)
        source = fixed(site_graph.enters_low(value)) if writer is None else site_ends[writer.index]
        if source in FIXED and FIXED.issuperset(ends):
            continue
        size = elements(value)
        if is_constant(value):
            yield Term(When.ANY_FP32, tuple(ends), _STORED * size)
            continue
        if site_graph.is_parameter(value):
            # Parameters are cast all together: before each step, or at O2 after each update.
            is_o2 = level == "O2"
            yield Term(When.ANY_FP32 if is_o2 else When.ANY_LOW, tuple(ends), _CAST * size)
        else:
            ends.append(source)
        yield Term(When.MIXED, tuple(ends), 1 if value in folded else launch + _CAST * size)


def _is_folded(node: ir.Node, folded: set[ir.Value]) -> bool:
    for value in node.inputs:
        if value is not None and value not in folded and not is_constant(value):
            return False
    return bool(node.inputs) and not subgraphs(node)


def _traffic(site: Site) -> int:
    if site.op in ops.VIEWS:
        return 0
    written = sum(map(elements, site.writes))
    return written + (
        written if site.op in ops.PICKS else sum(elements(r.value()) for r in site.reads)
    )


def elements(value: ir.Value | None) -> int:
    """An estimate, where sizes are dynamic."""
    shape = None if value is None else value.shape
    return _UNKNOWN if shape is None else _elements(shape.dims)


@functools.lru_cache(maxsize=4096)
def _elements(dims: tuple[object, ...]) -> int:
    return math.prod(map(_estimate, dims))


def _estimate(dim: object) -> int:
    """A product keeps its factors. Any other formula counts as one size."""
    if type(dim) is Size and len(dim.terms) == 1:
        ((unknowns, coefficient),) = dim.terms.items()
        return abs(coefficient) * math.prod([_SYMBOL] * len(unknowns))
    return dim if isinstance(dim, int) and dim >= 0 else _SYMBOL


def work(node: ir.Node) -> float:
    """Multiplications, roughly: results, times the length of the sum behind each."""
    results = max(map(elements, node.outputs))
    first, second = operand(node, 0), operand(node, 1)
    if "Conv" in node.op_type and (dims := dims_of(second)) and isinstance(dims[0], int):
        sliding = elements(first) if node.op_type == "ConvTranspose" else results
        return sliding * elements(second) / max(dims[0], 1)
    if node.op_type in ("MatMul", "FusedMatMul") and (dims := dims_of(first)):
        return results * _elements(dims[-1:])
    return math.sqrt(results * elements(first) * elements(second))
