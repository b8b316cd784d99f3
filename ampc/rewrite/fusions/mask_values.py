"""What a graph shows of the numbers in a mask, and in the scores that it is added to."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import attribute, element_type, op_name, operands
from ampc.graph.tensors import FLOAT, FLOATS, finite_bounds, is_constant
from ampc.graph.tensors import scalar_constant as scalar

_RESHAPES = ops.REARRANGES | ops.PICKS | {"Trilu"}
_SUMS = {"Add", "Sub", "Sum"}
_KEEP_MAGNITUDES = ops.MOVES | _SUMS | {"Cast", "Div", "Max", "Min", "Mul", "Neg"}
_LONGEST_CHAIN = 16


def swallows(fill: float, scores: ir.Value) -> bool:
    """Whether adding ``fill`` in fp32 leaves no trace of a mask or a bias that the scores hold."""
    return _largest_term(scores) < abs(fill) * 2**-25


def _largest_term(scores: ir.Value) -> float:
    """The largest stored number that is worked into the scores. An added input may be any."""
    largest, level = 0.0, {(scores, False)}
    for _ in range(_LONGEST_CHAIN):
        behind: set[tuple[ir.Value, bool]] = set()
        for value, is_added in level:
            node = value.producer()
            op = "" if node is None else op_name(node)
            if element_type(value) not in FLOATS:
                continue
            stored = attribute(node, "value") if node and op == "ConstantOfShape" else None
            if (stored := value.const_value if is_constant(value) else stored) is not None:
                largest = max(largest, float(np.abs(stored.numpy()).max(initial=0)))
            elif is_added and (node is None or op == "Log"):
                return math.inf
            elif node is not None and op in _KEEP_MAGNITUDES:
                sources = operands(node)[: 1 if op == "Div" else None]
                behind.update((source, is_added or op in _SUMS) for source in sources)
        level = behind
    return largest


def fill_of(value: ir.Value, depth: int = 0) -> float | None:
    """M, if the graph shows that each element is 0 or about M. Zero if all are 0."""
    if element_type(value) != FLOAT or depth > _LONGEST_CHAIN:
        return None
    if is_constant(value) and value.const_value is not None:
        least, greatest = finite_bounds(value)
        array = value.const_value.numpy() if greatest == 0 else None
        return least if array is not None and ((array == 0) | (array == least)).all() else None
    node = value.producer()
    if node is None:
        return None
    op, inputs = op_name(node), operands(node)
    if op in _RESHAPES or op == "Cast":
        return fill_of(inputs[0], depth + 1)
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return 0.0 if fill is None else float(fill.numpy().item())
    if op == "Where":
        fills = {fill_of(branch, depth + 1) for branch in inputs[1:]}
        nonzero = fills - {0.0}
        return None if len(nonzero) > 1 else next(iter(nonzero), 0.0)
    if op == "Mul":
        for flags, factor in (inputs, inputs[::-1]):
            if _is_flags(flags, depth + 1):
                return scalar(factor)
    return None


def _is_flags(value: ir.Value, depth: int) -> bool:
    """Whether it holds 0 and 1. An integer tensor that is used as a mask is taken to."""
    node = value.producer()
    if element_type(value) not in FLOATS:
        return element_type(value) is not None
    if node is None or depth > _LONGEST_CHAIN:
        return False
    op, inputs = op_name(node), operands(node)
    if op == "Sub":
        return scalar(inputs[0]) == 1 and _is_flags(inputs[1], depth + 1)
    if op == "Mul":
        return all(_is_flags(factor, depth + 1) for factor in inputs)
    return (op in _RESHAPES or op == "Cast") and _is_flags(inputs[0], depth + 1)
