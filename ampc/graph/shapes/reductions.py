"""Which axes an op adds over, and how many terms that makes."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir

from ampc.graph.query import attribute, op_name, operand
from ampc.graph.shapes.dims import dims_of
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
    op, first, second = op_name(node), dims_of(operand(node, 0)), dims_of(operand(node, 1))
    if op in ("Conv", "ConvTranspose") and second:
        if op == "Conv":
            return count(second[1:])
        apart = count([attribute(node, "group", 1), *attribute(node, "strides", [])])
        return count([second[0], *second[2:]]) / apart
    if op in ("MatMul", "Gemm"):
        left = first and first[0 if attribute(node, "transA") else -1]
        right = second and second[-1 if attribute(node, "transB") else -min(2, len(second))]
        return min(count([left]), count([right]))
    if op == "Einsum":
        return _einsum_terms(node)
    if op == "AveragePool":
        return count(attribute(node, "kernel_shape"))
    axes = reduced_axes(node) if op.startswith(("Reduce", "Global")) else None
    return math.inf if axes is None or first is None else count(first[axis] for axis in axes)


def _einsum_terms(node: ir.Node) -> float:
    given, arrow, result = attribute(node, "equation").replace(" ", "").partition("->")
    sizes: dict[str, float] = {}
    for term, value in zip(given.split(","), node.inputs, strict=True):
        head, _, tail = term.partition("...")
        dims = dims_of(value) or (None,) * len(head + tail)
        named = (*dims[: len(head)], *dims[len(dims) - len(tail) :])
        for letter, dim in zip(head + tail, named, strict=True):
            sizes[letter] = min(sizes.get(letter, math.inf), count([dim]))
    kept = result if arrow else [letter for letter in sizes if given.count(letter) == 1]
    return math.prod(size for letter, size in sizes.items() if letter not in kept)
