"""Proofs that a tensor holds one number throughout, or one on each side of a diagonal."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, element_type, op_name, operand, operands
from ampc.graph.shapes.dims import Dim, Dims, dims_of
from ampc.graph.shapes.size import add, at_least, multiply, subtract
from ampc.graph.shapes.symbolic import flat_contents
from ampc.graph.tensors import BOOL, FLOAT, FLOATS, INT64, Array, is_constant
from ampc.rewrite.attention.sizes import slices

_LONGEST_CHAIN = 24
_ROW, _COLUMN = -2, -1
_COUNTING = (INT64, ir.DataType.INT32, FLOAT)
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add, "And": np.logical_and, "Div": np.divide, "Equal": np.equal,
    "Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less,
    "LessOrEqual": np.less_equal, "Mul": np.multiply, "Neg": np.negative, "Not": np.logical_not,
    "Or": np.logical_or, "Pow": np.power, "Reciprocal": np.reciprocal, "Sqrt": np.sqrt,
    "Sub": np.subtract, "Where": np.where, "Xor": np.logical_xor,
}  # fmt: skip
_ORDERINGS = ops.COMPARISONS - {"Equal"}


class Band(NamedTuple):
    """On the last two axes, ``lower`` where ``column - row <= diagonal`` and else ``upper``."""

    lower: float
    upper: float
    diagonal: Dim = 0

    @property
    def is_uniform(self) -> bool:
        return self.lower == self.upper


class Ramp(NamedTuple):
    """``start``, plus each axis' index times its slope. Axes count from the end."""

    start: Dim
    slopes: dict[int, Dim]


def uniform(value: ir.Value | None) -> float | None:
    """The number in all of a tensor's places."""
    found = None if value is None else band_of(value)
    return found.lower if found is not None and found.is_uniform else None


def scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The operand and the factor, if the node multiplies by one known number."""
    if op_name(node) not in ("Mul", "Div") or element_type(node.outputs[0]) != FLOAT:
        return None
    left, right = operands(node)
    for value, other in ((left, right), (right, left))[: 1 + (node.op_type == "Mul")]:
        if set(dims_of(other) or ()) <= {1} and (number := uniform(other)):
            return value, number if node.op_type == "Mul" else 1 / number
    return None


def band_of(value: ir.Value, depth: int = _LONGEST_CHAIN) -> Band | None:
    dims, node = dims_of(value), value.producer()
    if dims is None or not depth:
        return None
    if is_constant(value) and value.const_value is not None:
        return _stored_band(value.const_value.numpy())
    if (entries := set(flat_contents(value) or ())) and len(entries) == 1:
        entry = entries.pop()
        if isinstance(entry, int):
            return Band(entry, entry)
    if node is None:
        return None
    op = op_name(node)
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return Band(0, 0) if fill is None else _stored_band(fill.numpy())
    if op in _ORDERINGS and (found := _compared(node)):
        return found
    if op in _FUNCTIONS or op == "Cast":
        return _elementwise(node, dims, depth)
    if op in ops.REARRANGES | ops.PICKS | {"Trilu"}:
        found = band_of(operands(node)[0], depth - 1)
        return found and _moved(node, found, dims)
    return None


def _stored_band(array: Array) -> Band | None:
    if not array.size or array.dtype.kind not in "bfiu":
        return None
    first = float(array.flat[0])
    if float(array.flat[-1]) == first and (array == first).all():
        return Band(first, first)
    if array.ndim < 2 or 1 in array.shape[-2:]:
        return None
    row = array[(0,) * (array.ndim - 1)]
    diagonal, last = int((row == first).sum()) - 1, float(row[-1])
    expected = np.where(np.tri(array.shape[-2], array.shape[-1], diagonal), first, last)
    return Band(first, last, diagonal) if (array == expected).all() else None


def _elementwise(node: ir.Node, dims: Dims, depth: int) -> Band | None:
    op, dtype, parts = node.op_type, element_type(node.outputs[0]), []
    for value in operands(node):
        found = band_of(value, depth - 1)
        if found is None or not (found.is_uniform or _keeps_plane(value, dims)):
            return None
        parts.append(found)
    diagonals = {part.diagonal for part in parts if not part.is_uniform}
    if len(diagonals) > 1 or dtype is None or (op in ("Div", "Pow") and dtype not in FLOATS):
        return None
    pairs = [np.array(part[:2], float) for part in parts]
    with np.errstate(all="ignore"):
        lower, upper = (pairs[0] if op == "Cast" else _FUNCTIONS[op](*pairs)).astype(dtype.numpy())
    if math.isnan(lower) or math.isnan(upper):
        return None
    return Band(float(lower), float(upper), diagonals.pop() if diagonals else 0)


def _keeps_plane(value: ir.Value, dims: Dims) -> bool:
    return (dims_of(value) or ())[-2:] == dims[-2:]


def _moved(node: ir.Node, found: Band, dims: Dims) -> Band | None:
    op = node.op_type
    if op == "Trilu":
        shift = 0 if operand(node, 1) is None else (flat_contents(node.inputs[1]) or [None])[0]
        if not found.is_uniform or shift is None:
            return None
        if attribute(node, "upper", 1):
            return Band(0, found.lower, subtract(shift, 1))
        return Band(found.lower, 0, shift)
    if found.is_uniform:
        return found
    if op == "Slice":
        diagonal = found.diagonal
        for axis, start, step in slices(node):
            if step != 1 or not at_least(start, 0):
                return None
            sign = {_ROW: 1, _COLUMN: -1}.get(axis % len(dims) - len(dims), 0)
            diagonal = add(diagonal, multiply(start, sign))
        return found._replace(diagonal=diagonal)
    is_in_place = op in ops.VIEWS or op == "Expand"
    return found if is_in_place and _keeps_plane(operands(node)[0], dims) else None


def _compared(node: ir.Node) -> Band | None:
    """An ordering of two ramps, such as the positions of keys and of queries."""
    left, right = (ramp_of(value) for value in operands(node))
    if left is None or right is None:
        return None
    if node.op_type.startswith("Less"):
        left, right = right, left
    start, slopes = _combined(left, right, -1)
    start = start if node.op_type.endswith("OrEqual") else subtract(start, 1)
    # It is now true where the ramp is not negative.
    if slopes == {_ROW: 1, _COLUMN: -1}:
        return Band(1, 0, start)
    if slopes == {_ROW: -1, _COLUMN: 1}:
        return Band(0, 1, subtract(-1, start))
    if all(at_least(slope, 0) for slope in slopes.values()) and at_least(start, 0):
        return Band(1, 1)
    if all(at_least(0, slope) for slope in slopes.values()) and at_least(-1, start):
        return Band(0, 0)
    return None


def _combined(left: Ramp, right: Ramp, sign: Dim) -> Ramp:
    axes = {*left.slopes, *right.slopes}
    slopes = {a: add(left.slopes.get(a, 0), multiply(right.slopes.get(a, 0), sign)) for a in axes}
    start = add(left.start, multiply(right.start, sign))
    return Ramp(start, {axis: slope for axis, slope in slopes.items() if slope != 0})


def ramp_of(value: ir.Value, depth: int = _LONGEST_CHAIN) -> Ramp | None:
    dims, node = dims_of(value), value.producer()
    if dims is None or not depth or element_type(value) not in _COUNTING:
        return None
    if (entries := flat_contents(value)) and len(entries) == 1 and entries[0] is not None:
        return Ramp(entries[0], {})
    if is_constant(value) and value.const_value is not None:
        return _stored_ramp(value.const_value.numpy())
    if node is None:
        return None
    op, inputs = op_name(node), operands(node)
    if op == "Range":
        start, _, step = ((flat_contents(part) or [None])[0] for part in inputs)
        return Ramp(start, {_COLUMN: 1}) if step == 1 and start is not None else None
    if op in ("Add", "Sub", "Mul"):
        left = ramp_of(inputs[0], depth - 1)
        right = left and ramp_of(inputs[1], depth - 1)
        if left is None or right is None:
            return None
        if op != "Mul":
            return _combined(left, right, 1 if op == "Add" else -1)
        ramp, factor = (right, left) if right.slopes else (left, right)
        return None if factor.slopes else _combined(Ramp(0, {}), ramp, factor.start)
    if op not in ops.VIEWS | {"Cast", "Expand"} or element_type(inputs[0]) == BOOL:
        return None
    found = ramp_of(inputs[0], depth - 1)
    if found is None or op in ("Cast", "Expand"):
        return found
    before, after = _long_axes(dims_of(inputs[0]) or ()), _long_axes(dims)
    if list(before.values()) != list(after.values()):
        return None
    places = dict(zip(before, after, strict=True))
    return Ramp(found.start, {places[a]: n for a, n in found.slopes.items() if a in places})


def _long_axes(dims: Dims) -> dict[int, Dim]:
    return {axis - len(dims): dim for axis, dim in enumerate(dims) if dim != 1}


def _stored_ramp(array: Array) -> Ramp | None:
    axes, numbers = _long_axes(array.shape), array.reshape(-1)
    if len(axes) > 1 or not array.size or not float(numbers[0]).is_integer():
        return None
    is_counting = bool((np.diff(numbers) == 1).all())
    return Ramp(int(numbers[0]), dict.fromkeys(axes, 1)) if is_counting else None
