"""Which axes an op adds over, and how many terms that makes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from ampc.graph.query import attribute, op_name, operand, operands
from ampc.graph.shapes.dims import Dim, dims_of
from ampc.graph.shapes.symbolic import known_ints


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Those of a Reduce op or a global pool, in order and counted from the front, if known."""
    dims = dims_of(node.inputs[0])
    if dims is None:
        return None
    if node.op_type.startswith("Global"):
        return list(range(2, len(dims)))
    given = operand(node, 1)
    axes = attribute(node, "axes", []) if given is None else known_ints(given)
    if axes is None:
        return None
    if not axes and not attribute(node, "noop_with_empty_axes"):
        return list(range(len(dims)))
    return sorted(axis % len(dims) for axis in axes)


def count(dims: Iterable[object]) -> float:
    """The product of some sizes; infinite if one depends on the input."""
    return math.prod(dim if isinstance(dim, int) else math.inf for dim in dims)


def terms(node: ir.Node) -> float:
    """How many numbers each result of a reduction or a product adds up; perhaps infinite."""
    op, weights = op_name(node), dims_of(operand(node, 1))
    if op in ("Conv", "ConvTranspose") and weights:
        if op == "Conv":
            return count(weights[1:])
        apart = count([attribute(node, "group", 1), *attribute(node, "strides", [])])
        return count([weights[0], *weights[2:]]) / apart
    if op == "AveragePool":
        return count(attribute(node, "kernel_shape"))
    return count(summed_sizes(node))


def summed_sizes(node: ir.Node) -> list[Dim]:
    """The sizes of the axes that a reduction, a CumSum or a matrix product adds along."""
    op, first, second = op_name(node), dims_of(operand(node, 0)), dims_of(operand(node, 1))
    if op in ("MatMul", "Gemm"):
        left = first[0 if attribute(node, "transA") else -1] if first else None
        is_last = attribute(node, "transB") or len(second or ()) == 1
        right = second[-1 if is_last else -2] if second else None
        return [_best_known(left, right)]
    if op == "Einsum":
        return _einsum_sizes(node)
    axes = reduced_axes(node) if op.startswith(("Reduce", "Global")) else None
    if op == "CumSum":
        axes = known_ints(operands(node)[1])
    return [None] if axes is None or first is None else [first[axis] for axis in axes]


def _best_known(*dims: Dim) -> Dim:
    return min(dims, key=lambda dim: (count([dim]), dim is None))


def _einsum_sizes(node: ir.Node) -> list[Dim]:
    given, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    sizes: dict[str, Dim] = {}
    for term, value in zip(given.split(","), node.inputs, strict=True):
        head, _, tail = term.partition("...")
        dims = dims_of(value) or (None,) * len(head + tail)
        named = (*dims[: len(head)], *dims[len(dims) - len(tail) :])
        for letter, dim in zip(head + tail, named, strict=True):
            sizes[letter] = _best_known(sizes.get(letter), dim)
    kept = result if arrow else [letter for letter in sizes if given.count(letter) == 1]
    return [size for letter, size in sizes.items() if letter not in kept]
