"""The intervals that a bias's entries are proved to lie in, whatever the inputs hold."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, element_type, op_name, operand, operands
from ampc.graph.tensors import BOOL, FLOATS, Array, is_constant
from ampc.rewrite.attention.bands import uniform

Levels = frozenset[tuple[float, float]]

MODERATE = 2.0**12
"""Scores and biases stay within this, and what hides a key is far beyond it."""
HIDING = -9000.0
LARGEST_INTEGER = 2.0**64

_LONGEST_CHAIN, _MOST_LEVELS = 16, 16
_ANY: Levels = frozenset({(-math.inf, math.inf)})
_ANY_INTEGER: Levels = frozenset({(-LARGEST_INTEGER, LARGEST_INTEGER)})
_LIKE_SCORES: Levels = frozenset({(-1.0, 1.0)})
_FUNCTIONS: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Min": min, "Max": max,
}  # fmt: skip


def exactly(*numbers: float) -> Levels:
    return frozenset((number, number) for number in numbers)


def combined(function: Callable[[float, float], float], left: Levels, right: Levels) -> Levels:
    corners = [[function(x, y) for x in one for y in other] for one in left for other in right]
    if any(map(math.isnan, itertools.chain(*corners))):
        return _ANY
    if len(corners) > _MOST_LEVELS:
        corners = [list(itertools.chain(*corners))]
    return frozenset((min(ends), max(ends)) for ends in corners)


def levels_of(value: ir.Value, depth: int = _LONGEST_CHAIN) -> Levels:
    """A product of activations counts as small: like the scores, it is held to its measure."""
    dtype, node = element_type(value), value.producer()
    unknown = _ANY if dtype in FLOATS else _ANY_INTEGER
    if is_constant(value) and value.const_value is not None:
        return _stored(value.const_value.numpy())
    if dtype == BOOL:
        return exactly(0, 1)
    if node is None or not depth:
        return unknown
    op, inputs = op_name(node), operands(node)

    def union(sources: Iterable[ir.Value]) -> Levels:
        return frozenset().union(*(levels_of(source, depth - 1) for source in sources))

    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return exactly(0) if fill is None else _stored(fill.numpy())
    if op in ops.REARRANGES | ops.PICKS | {"Split"} or (op == "Cast" and dtype in FLOATS):
        return union(inputs[:1])
    if op in ("Where", "Concat"):
        return union(inputs[op == "Where" :])
    if op == "Trilu" or (op == "Pad" and operand(node, 2) is None):
        return union(inputs[:1]) | exactly(0, attribute(node, "value", 0))
    if op in _FUNCTIONS and len(inputs) == 2:
        return combined(_FUNCTIONS[op], union(inputs[:1]), union(inputs[1:]))
    if op == "Div" and dtype in FLOATS and (divisor := uniform(inputs[1])):
        return combined(operator.truediv, union(inputs[:1]), exactly(divisor))
    if op in ("Sigmoid", "Tanh") or (op in ops.LAYERS and _is_learned(node)):
        return _LIKE_SCORES
    return unknown


def _is_learned(node: ir.Node, depth: int = _LONGEST_CHAIN) -> bool:
    """Whether it has a layer's result for an operand, and so is no outer product of two masks."""
    if op_name(node) in ops.LAYERS and any(map(is_constant, operands(node))):
        return True
    sources = (v.producer() for v in operands(node) if element_type(v) in FLOATS and depth)
    return any(source is not None and _is_learned(source, depth - 1) for source in sources)


def _stored(array: Array) -> Levels:
    if not array.size or array.dtype.kind not in "bfiu" or np.isnan(array).any():
        return _ANY
    array = array.astype(float)
    parts = (array[array <= HIDING], array[array == 0], array[(array > HIDING) & (array != 0)])
    return frozenset((float(part.min()), float(part.max())) for part in parts if part.size)
