"""Computes the entries of small integer tensors, which may be numbers or sizes.

ONNX's own inference loses a dynamic batch at the first computed Reshape. Knowing that two sizes
are equal is what lets a gradient skip a reduction, and the runtime fuse a pattern.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph.query import attribute, element_type, name_of, op_name, operand, operands
from ampc.graph.shapes import size
from ampc.graph.shapes.dims import Dim, Dims, dims_of, product, static_dims
from ampc.graph.shapes.rules import listed
from ampc.graph.shapes.size import at_least
from ampc.graph.shapes.symbolic import LONGEST, TRACKED, flat_contents, known_ints
from ampc.graph.tensors import BOOL, Array, small_constant

_VIEWS = {"Identity", "Squeeze", "Unsqueeze", "Reshape", "Flatten"}
_EXACT_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)
_FLOAT_STEPS = 6  # how far back a float is followed
_HOLD_ANY_SIZE = (ir.DataType.INT64, ir.DataType.INT32)


def result_contents(node: ir.Node, opsets: Mapping[str, int]) -> list[Dims | None]:
    """The entries of a standard op's results, once their types and shapes are inferred."""
    nothing: list[Dims | None] = [None] * len(node.outputs)
    shapes = [dims for dims in map(static_dims, node.outputs) if dims is not None]
    if len(shapes) < len(nothing) or not node.inputs:
        return nothing
    if any(math.prod(dims) > LONGEST for dims in shapes):
        return nothing
    try:
        found = _entries(node, shapes, opsets)
    except (IndexError, ValueError, TypeError):  # such a node fails when it is run, too
        return nothing
    return [
        _fitted(entries, value.dtype) if len(entries) == math.prod(dims) else None
        for entries, value, dims in zip(found, node.outputs, shapes, strict=False)
    ] or nothing


def _fitted(entries: Dims, dtype: ir.DataType | None) -> Dims | None:
    """Leaves unknown whatever would wrap around."""
    if dtype is None or dtype not in TRACKED:
        return None
    least, most = _limits(dtype)
    return tuple(
        entry
        if (least <= entry <= most if isinstance(entry, int) else dtype in _HOLD_ANY_SIZE)
        else None
        for entry in entries
    )


@functools.cache
def _limits(dtype: ir.DataType) -> tuple[int, int]:
    return (0, 1) if dtype == BOOL else (int(dtype.min), int(dtype.max))


def _entries(node: ir.Node, shapes: list[tuple[int, ...]], opsets: Mapping[str, int]) -> list[Dims]:
    op, first = node.op_type, node.inputs[0]
    if op in ("Shape", "Size"):
        if (dims := dims_of(first)) is None:
            return []
        start, end = attribute(node, "start", 0), attribute(node, "end")
        return [(product(dims),) if op == "Size" else dims[start:end]]
    if op == "ConstantOfShape":
        return [(int(attribute(node, "value").numpy().item()),) * math.prod(shapes[0])]
    if op == "Cast" or op in _VIEWS:
        entries = flat_contents(first)
        if entries is None and op == "Cast" and first is not None:
            entries = tuple(_whole_numbers(first, _FLOAT_STEPS).flat)
        if entries is not None and op == "Cast" and node.outputs[0].dtype == BOOL:
            entries = tuple(_not(_equal(entry, 0)) for entry in entries)
        return [] if entries is None else [entries]
    known = [flat_contents(value) for value in operands(node)]
    if all(entries is None for entries in known):
        return []
    if op in _ENTRYWISE or op in _MOVES:
        arrays = [
            _array(value, entries) for value, entries in zip(operands(node), known, strict=True)
        ]
        if op in _MOVES:
            results = _MOVES[op](node, shapes[0], *arrays)
        elif op == "Mod" and attribute(node, "fmod"):
            results = _apply(_truncated_remainder, arrays)
        else:
            results = _apply(_ENTRYWISE[op], arrays)
        parts = results if isinstance(results, list) else [results]
        return [tuple(np.asarray(part, object).ravel().tolist()) for part in parts]
    if all(entries is not None and all(type(n) is int for n in entries) for entries in known):
        return _evaluated(node, opsets)
    return []


def _whole_numbers(value: ir.Value, steps: int) -> Array:
    """The entries of a float tensor that are known to be whole, as a size times 2.0 is."""
    node, stored = value.producer(), small_constant(value)
    op = op_name(node) if node is not None and steps else None
    if value.dtype not in _EXACT_FLOATS:
        return _array(value, flat_contents(value))
    if stored is not None:
        found = _array(
            value, tuple(int(n) if n.is_integer() else None for n in stored.ravel().tolist())
        )
    elif node is not None and op in ("Add", "Sub", "Mul"):
        found = _apply(_ENTRYWISE[op], [_whole_numbers(x, steps - 1) for x in operands(node)])
    elif node is not None and op in ("Cast", "Floor", "Ceil", *_VIEWS):
        found = _whole_numbers(operands(node)[0], steps - 1)
    else:
        return _array(value, None)
    entries = np.asarray(found, object).flat
    return _array(value, tuple(None if type(n) is int and abs(n) > 2**24 else n for n in entries))


def _array(value: ir.Value, entries: Dims | None) -> Array:
    dims = static_dims(value)
    if dims is None or (entries is None and math.prod(dims) > LONGEST):
        raise ValueError("too little is known of the operand")
    array = np.empty(math.prod(dims), object)
    if entries is not None:
        array[:] = entries
    return array.reshape(dims)


def _apply(function: Callable[..., Dim], arrays: list[Array]) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*arrays)


def _evaluated(node: ir.Node, opsets: Mapping[str, int]) -> list[Dims]:
    """Any other op, on numbers alone, by ONNX's reference implementation."""
    if any(element_type(value) not in TRACKED for value in node.outputs):
        return []
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    feeds = {
        name_of(value): _array(value, flat_contents(value)).astype(value.dtype.numpy())
        for value in operands(node)
        if value.dtype is not None
    }
    try:
        evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), opsets=dict(opsets))
        return [tuple(map(int, np.ravel(result))) for result in evaluator.run(None, feeds)]
    except Exception:  # it has no one kind of error, and the entries may as well stay unknown
        return []


def _less(left: Dim, right: Dim) -> Dim:
    return 1 if at_least(right, size.add(left, 1)) else 0 if at_least(left, right) else None


def _equal(left: Dim, right: Dim) -> Dim:
    if left is not None and left == right:
        return 1
    return 0 if 1 in (_less(left, right), _less(right, left)) else None


def _not(entry: Dim) -> Dim:
    return size.subtract(1, entry)


def _truncated(left: Dim, right: Dim) -> Dim:
    """Integer Div rounds toward zero."""
    if isinstance(left, int) and isinstance(right, int) and right:
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    if at_least(left, 0) and at_least(right, 0):
        return size.floor_divide(left, right)
    if (exact := size.quotient(left, right)) is not None or not at_least(right, 1):
        return exact
    above, below = (size.maximum(size.multiply(left, sign), 0) for sign in (1, -1))
    return size.subtract(size.floor_divide(above, right), size.floor_divide(below, right))


def _truncated_remainder(left: Dim, right: Dim) -> Dim:
    return size.subtract(left, size.multiply(_truncated(left, right), right))


def _each(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Dim]:
    return lambda *entries: functools.reduce(function, entries)


_ENTRYWISE: dict[str, Callable[..., Dim]] = {
    "Abs": lambda entry: size.maximum(entry, size.multiply(entry, -1)),
    "Add": size.add,
    "And": size.multiply,
    "Div": _truncated,
    "Equal": _equal,
    "Greater": lambda left, right: _less(right, left),
    "GreaterOrEqual": lambda left, right: _not(_less(left, right)),
    "Less": _less,
    "LessOrEqual": lambda left, right: _not(_less(right, left)),
    "Max": _each(size.maximum),
    "Min": _each(size.minimum),
    "Mod": size.remainder,
    "Mul": size.multiply,
    "Neg": lambda entry: size.multiply(entry, -1),
    "Not": _not,
    "Or": size.maximum,
    "Relu": lambda entry: size.maximum(entry, 0),
    "Sub": size.subtract,
    "Where": lambda test, yes, no: yes if yes == no else {1: yes, 0: no}.get(test),
}


def _numbers(entries: Any) -> list[int]:
    if entries is None or not all(isinstance(entry, int) for entry in entries):
        raise ValueError("the operand is not constant")
    return list(entries)


def _slice(node: ir.Node, _: Any, x: Array, *__: Array) -> Array:
    starts, ends = _numbers(listed(node, 1, "starts")), _numbers(listed(node, 2, "ends"))
    axes = _numbers(listed(node, 3, "axes", tuple(range(len(starts)))))
    steps = _numbers(listed(node, 4, "steps", (1,) * len(starts)))
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(index)]


def _split(node: ir.Node, _: Any, x: Array, *__: Array) -> list[Array]:
    axis = attribute(node, "axis", 0)
    lengths = [(static_dims(value) or ())[axis] for value in node.outputs]
    return np.split(x, np.cumsum(lengths)[:-1], axis)


def _range(_: ir.Node, dims: tuple[int, ...], start: Array, __: Array, step: Array) -> Array:
    entries = [size.add(start.item(), size.multiply(step.item(), n)) for n in range(dims[0])]
    return np.array(entries, object)


def _reduction(function: Callable[[Dim, Dim], Dim]) -> Callable[..., Any]:
    def reduce(node: ir.Node, _: Any, x: Array, *__: Array) -> Any:
        axes = _numbers(listed(node, 1, "axes", ()))
        if not axes and not attribute(node, "noop_with_empty_axes"):
            axes = list(range(x.ndim))
        for axis in axes:
            x = np.frompyfunc(function, 2, 1).reduce(x, axis, keepdims=True)
        return x

    return reduce


def _clip(node: ir.Node, _: Any, x: Array, *__: Array) -> Any:
    for index, function in ((1, size.maximum), (2, size.minimum)):
        if (bound := operand(node, index)) is not None:
            x = _apply(function, [x, _array(bound, flat_contents(bound))])
    return x


_MOVES: dict[str, Callable[..., Any]] = {
    "Clip": _clip,
    "Concat": lambda node, _, *parts: np.concatenate(parts, attribute(node, "axis", 1)),
    "Expand": lambda _, dims, x, __: np.broadcast_to(x, dims),
    "Gather": lambda node, _, x, i: np.take(x, i.astype(np.int64), attribute(node, "axis", 0)),
    "Range": _range,
    "ReduceMax": _reduction(size.maximum),
    "ReduceMin": _reduction(size.minimum),
    "ReduceProd": _reduction(size.multiply),
    "ReduceSum": _reduction(size.add),
    "Slice": _slice,
    "Split": _split,
    "Tile": lambda node, _, x, __: np.tile(x, _numbers(known_ints(node.inputs[1]))),
    "Transpose": lambda node, _, x: np.transpose(x, attribute(node, "perm")),
}
