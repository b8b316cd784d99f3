"""Follows sizes through the small integer tensors that exporters compute shapes with.

ONNX's own inference loses a dynamic batch at the first computed Reshape. Knowing that two sizes
are equal is what lets a gradient skip a reduction, and the runtime fuse a pattern.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ampc.graph.query import attribute, element_type, operand
from ampc.graph.shapes.dims import Dim, Dims, broadcast, capped, dims_of, product, quotient
from ampc.graph.tensors import BOOL, INT64

CONTENTS = "ampc.contents"

_LONGEST = 32
_TO_THE_END = 2**31 - 1
_TRACKED = (INT64, ir.DataType.INT32, BOOL)
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}
BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "Where"}
BROADCASTING |= _COMPARISONS


def contents(value: ir.Value | None) -> Dims | None:
    """The entries of an integer scalar or short vector, as far as they are known."""
    if value is None:
        return None
    tensor = value.const_value
    if tensor is not None:
        usable = tensor.dtype in _TRACKED and len(tensor.shape) <= 1 and tensor.size <= _LONGEST
        if usable and not value.is_graph_input():
            return tuple(tensor.numpy().astype(np.int64).reshape(-1).tolist())
        return None
    found: Dims | None = value.meta.get(CONTENTS)
    return found


def known_ints(value: ir.Value | None) -> list[int] | None:
    entries = contents(value)
    if entries is None:
        return None
    numbers = [entry for entry in entries if isinstance(entry, int)]
    return numbers if len(numbers) == len(entries) else None


def result_contents(node: ir.Node) -> Dims | None:
    """The entries of a standard op's first result, once its type and shape are inferred."""
    output, dims = node.outputs[0], dims_of(node.outputs[0])
    if dims is None or len(dims) > 1 or not node.inputs or element_type(output) not in _TRACKED:
        return None
    op = node.op_type
    if op in ("Shape", "Size"):
        shape = dims_of(node.inputs[0])
        if shape is None:
            return None
        if op == "Size":
            return (product(shape),)
        return shape[attribute(node, "start", 0) : attribute(node, "end")]
    first = contents(node.inputs[0])
    if op in ("Identity", "Squeeze", "Unsqueeze", "Reshape") or (
        op == "Cast" and output.dtype == INT64
    ):
        return first
    if op == "ConstantOfShape" and dims and isinstance(dims[0], int) and dims[0] <= _LONGEST:
        return (int(attribute(node, "value").numpy().item()),) * dims[0]
    if op == "Gather":
        indices = known_ints(node.inputs[1])
        if (
            first is None
            or indices is None
            or any(not -len(first) <= i < len(first) for i in indices)
        ):
            return None
        return tuple(first[index] for index in indices)
    if op == "Slice":
        starts, ends = known_ints(operand(node, 1)), known_ints(operand(node, 2))
        forward = operand(node, 4) is None or known_ints(operand(node, 4)) == [1]
        return first[starts[0] : ends[0]] if first and starts and ends and forward else None
    parts = [part for part in map(contents, node.inputs) if part is not None]
    if len(parts) != len(node.inputs):
        return None
    if op == "Concat":
        return tuple(entry for part in parts for entry in part)
    length = max(map(len, parts))
    if op in _ENTRYWISE and all(len(part) in (1, length) for part in parts):
        return tuple(map(_ENTRYWISE[op], *(p * length if len(p) == 1 else p for p in parts)))
    return None


def _add(left: Dim, right: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return left + right
    return left if right == 0 else right if left == 0 else None


def _equal(left: Dim, right: Dim) -> Dim:
    if left is None or right is None:
        return None
    if left == right or (isinstance(left, int) and isinstance(right, int)):
        return int(left == right)
    # A symbol is a size, so never negative.
    return 0 if any(isinstance(side, int) and side < 0 for side in (left, right)) else None


_ENTRYWISE: dict[str, Callable[..., Dim]] = {
    "Add": _add,
    "Sub": lambda left, right: _add(left, -right) if isinstance(right, int) else None,
    "Mul": lambda left, right: product((left, right)),
    "Div": quotient,
    "Abs": lambda entry: abs(entry) if isinstance(entry, int) else entry,
    "Equal": _equal,
    "Where": lambda test, yes, no: {1: yes, 0: no}.get(test),
}


def result_dims(node: ir.Node) -> Dims | None:
    """The shape of a standard op's first result, where symbols tell more than ONNX infers."""
    op = node.op_type
    if op in BROADCASTING:
        shapes = [shape for shape in map(dims_of, node.inputs) if shape is not None]
        return broadcast(shapes) if shapes and len(shapes) == len(node.inputs) else None
    rule = _SHAPE_RULES.get(op)
    return rule(node) if rule and node.inputs else None


def _requested(value: ir.Value | None) -> Dims | None:
    """A shape operand's entries, or as many unknowns as it has."""
    entries, dims = contents(value), dims_of(value)
    if entries is None and dims and isinstance(dims[0], int) and dims[0] <= _LONGEST:
        return (None,) * dims[0]
    return entries


def _reshape(node: ir.Node) -> Dims | None:
    source, wanted = dims_of(node.inputs[0]), _requested(operand(node, 1))
    if wanted is None:
        return None
    dims = list(wanted)
    if not attribute(node, "allowzero", 0):
        for axis, dim in enumerate(dims):
            if dim == 0:
                dims[axis] = source[axis] if source and axis < len(source) else None
    if -1 in dims:
        axis = dims.index(-1)
        rest, left = dims[:axis] + dims[axis + 1 :], list(source or [None])
        for dim in [dim for dim in rest if dim is not None]:
            if dim in left:  # cancels even a symbol that cannot be factored
                left.remove(dim)
                rest.remove(dim)
        dims[axis] = quotient(product(left), product(rest))
    return tuple(dims)


def _expand(node: ir.Node) -> Dims | None:
    source, wanted = dims_of(node.inputs[0]), _requested(operand(node, 1))
    return None if source is None or wanted is None else broadcast([source, wanted])


def _range(node: ir.Node) -> Dims | None:
    start, limit, step = (contents(operand(node, index)) for index in range(3))
    counts_up = start == (0,) and step == (1,) and limit and isinstance(limit[0], str)
    return limit if counts_up else None


def _flatten(node: ir.Node) -> Dims | None:
    source, axis = dims_of(node.inputs[0]), attribute(node, "axis", 1)
    return None if source is None else (product(source[:axis]), product(source[axis:]))


def _tile(node: ir.Node) -> Dims | None:
    source, repeats = dims_of(node.inputs[0]), contents(operand(node, 1))
    if source is None or repeats is None or len(source) != len(repeats):
        return None
    return tuple(map(product, zip(source, repeats, strict=True)))


def _matmul(node: ir.Node) -> Dims | None:
    left, right = dims_of(node.inputs[0]), dims_of(operand(node, 1))
    if left is None or right is None or min(len(left), len(right)) < 2:
        return None
    return (*broadcast([left[:-2], right[:-2]]), left[-2], right[-1])


def _slice(node: ir.Node) -> Dims | None:
    source = dims_of(node.inputs[0])
    starts, ends = _requested(operand(node, 1)), _requested(operand(node, 2))
    if source is None or starts is None or ends is None:
        return None
    axes = known_ints(node.inputs[3]) if operand(node, 3) else list(range(len(starts)))
    steps = _requested(node.inputs[4]) if operand(node, 4) else (1,) * len(starts)
    if axes is None or steps is None or any(not -len(source) <= a < len(source) for a in axes):
        return None
    dims = list(source)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        size, dims[axis] = source[axis], None
        if start == 0 and step == 1:
            if end == size or (isinstance(end, int) and end >= _TO_THE_END):
                dims[axis] = size
            elif isinstance(end, str) and isinstance(size, int):
                dims[axis] = capped(end, size)
        elif start == -1 and step == -1 and isinstance(end, int) and end <= -_TO_THE_END:
            dims[axis] = size
    return tuple(dims)


_SHAPE_RULES: dict[str, Callable[[ir.Node], Dims | None]] = {
    "ConstantOfShape": lambda node: _requested(node.inputs[0]),
    "Expand": _expand,
    "Flatten": _flatten,
    "MatMul": _matmul,
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Tile": _tile,
}
