"""The shapes of the tensors in a sequence, and of what is taken from it."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.query import attribute, operand, operands
from ampc.graph.shapes.dims import Dims, common, dims_of, total
from ampc.graph.shapes.symbolic import LONGEST, contents, known_ints

ITEMS = "ampc.items"
"""In a sequence's ``meta``: its ``Items``, or None."""


@dataclass(frozen=True)
class Items:
    shapes: tuple[Dims | None, ...]
    is_complete: bool = True
    """Whether ``shapes`` lists the tensors in order. If not, each has one of these shapes."""

    @property
    def common(self) -> Dims | None:
        return functools.reduce(common, self.shapes) if self.shapes else None


def _items(node: ir.Node) -> Items | None:
    found: Items | None = operands(node)[0].meta.get(ITEMS)
    return found


def result_items(node: ir.Node) -> Items | None:
    """For a standard op that gives a sequence."""
    op = node.op_type
    if op in ("SequenceEmpty", "SequenceConstruct"):
        return Items(tuple(map(dims_of, node.inputs)))
    if op == "SplitToSequence":
        return _pieces(node)
    if op not in ("SequenceInsert", "SequenceErase", "Identity") or not (items := _items(node)):
        return None
    if op == "SequenceInsert":
        shapes = (*items.shapes, dims_of(operand(node, 1)))
        if items.is_complete and operand(node, 2) is None and len(shapes) <= LONGEST:
            return Items(shapes)
        return Items((Items(shapes).common,), False)
    return items if op == "Identity" else Items(items.shapes, False)


def _pieces(node: ir.Node) -> Items | None:
    dims, axis, lengths = dims_of(node.inputs[0]), attribute(node, "axis", 0), operand(node, 1)
    if not dims:
        return None
    before, size, after = dims[: axis % len(dims)], dims[axis], dims[axis % len(dims) + 1 :]
    if lengths is None:
        piece = (*before, *[1] * attribute(node, "keepdims", 1), *after)
        if isinstance(size, int) and size <= LONGEST:
            return Items((piece,) * size)
        return Items((piece,), False)
    if dims_of(lengths) and (listed := contents(lengths)):
        return Items(tuple((*before, length, *after) for length in listed))
    return Items(((*before, None, *after),), False)


def taken(node: ir.Node, _: object) -> Dims | None:
    """The result of SequenceAt."""
    items, index = _items(node), known_ints(operand(node, 1))
    if items is None:
        return None
    return items.shapes[index[0]] if index and items.is_complete else items.common


def joined(node: ir.Node, _: object) -> Dims | None:
    """The result of ConcatFromSequence."""
    items, axis = _items(node), attribute(node, "axis")
    if items is None or items.common is None:
        return None
    dims = list(items.common)
    if attribute(node, "new_axis"):
        dims.insert(axis % (len(dims) + 1), len(items.shapes) if items.is_complete else None)
    else:
        length = total(shape[axis] for shape in items.shapes if shape is not None)
        dims[axis] = length if items.is_complete else None
    return tuple(dims)
