"""Gathers and Pads whose kernels would leave their last few elements unwritten.

Such a kernel rounds its count of elements to fp32, and starts enough blocks of 256 threads for
that. A count that rounds down onto a multiple of 256 is a block short. The cure is to ask for more
than is needed, and to cut the surplus off.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import attribute, operand, operands
from ampc.graph.shapes.dims import Dim, Dims, dims_of
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match
from ampc.rewrite.rule import LIMITS, decomposition
from ampc.targets.target import Limits

SPARE = 64
"""The most elements that can be missed: half of fp32's spacing, just below 2**31."""

LARGEST_BATCH = 2**16
"""The most rows that a dynamic batch is taken to have."""

_BATCHES = "batches"
_BLOCK = 256
_TYPICAL = 32  # stands for a dynamic size


def misses_its_tail(count: int, exact: int) -> bool:
    """Whether a kernel that counts exactly up to ``exact`` can miss some of ``count`` elements."""
    return 0 < count % _BLOCK <= _half_spacing(count, exact)


def _half_spacing(count: int, exact: int) -> int:
    return min(1 << (count // exact).bit_length() >> 1, SPARE)


def protect_tails(model: ir.Model, members: Iterable[ir.Node], limits: Limits) -> None:
    """Rewrite those of ``members`` that could miss their tail, for any sizes of the inputs."""
    if limits.exactly_counted is None:
        return
    batches = {dims[0] for value in model.graph.inputs if (dims := dims_of(value))} - {None}
    driver = Driver(model, [longer_tail])
    driver.scope.memo.update({Limits: limits, _BATCHES: batches})
    for node in list(members):
        driver.apply(node)


@decomposition("longer-tail", "Gather", "Pad", stage=LIMITS)
def longer_tail(m: Match) -> Tensor | None:
    dims, memo = dims_of(m.outputs[0]), m.scope.memo
    if not dims or not _is_at_risk(dims, memo[_BATCHES], memo[Limits].exactly_counted):
        return None
    is_gather = m.root.op_type == "Gather"
    return _longer_gather(m.b, m.root) if is_gather else _longer_pad(m.b, m.root, dims)


def _is_at_risk(dims: Dims, batches: set[Dim], exact: int) -> bool:
    known = math.prod(dim for dim in dims if isinstance(dim, int))
    unknown = [dim for dim in dims if not isinstance(dim, int)]
    if not unknown:
        return misses_its_tail(known, exact)
    is_bounded = len(unknown) == 1 and unknown[0] in batches
    missed = _half_spacing(known * LARGEST_BATCH, exact) if is_bounded else SPARE
    return math.gcd(known, _BLOCK) <= missed


def _spare_slices(later: Dims) -> int:
    """How many more positions of an axis add ``SPARE`` elements, given the sizes after it."""
    return math.ceil(SPARE / max(math.prod(dim for dim in later if isinstance(dim, int)), 1))


def _longer_gather(b: Builder, node: ir.Node) -> Tensor | None:
    x, indices = map(b.wrap, operands(node))
    dims, index_dims = dims_of(x.value), dims_of(indices.value)
    if dims is None or index_dims is None:
        return None
    axis = attribute(node, "axis", 0) % len(dims)
    spare = _spare_slices(dims[axis + 1 :])
    longer = b.Concat(b.Reshape(indices, [-1]), [0] * spare, axis=0)
    flat = b.Slice(b.Gather(x, longer, axis=axis), [0], [-spare], [axis])
    shape = b.vector(b.shape(x, 0, axis), b.shape(indices), b.shape(x, axis + 1))
    return b.Reshape(flat, shape, allowzero=1)


def _longer_pad(b: Builder, node: ir.Node, dims: Dims) -> Tensor | None:
    if attribute(node, "mode", "constant") != "constant" or operand(node, 3) is not None:
        return None

    def growth(axis: int) -> float:
        length = dims[axis]
        return _spare_slices(dims[axis + 1 :]) / (length if isinstance(length, int) else _TYPICAL)

    axis = min(range(len(dims)), key=growth)
    spare, more = _spare_slices(dims[axis + 1 :]), [0] * 2 * len(dims)
    more[len(dims) + axis] = spare
    x, widths, *fill = operands(node)
    return b.Slice(b.Pad(x, b.wrap(widths) + more, *fill), [0], [-spare], [axis])
