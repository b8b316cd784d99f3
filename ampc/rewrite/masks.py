"""Attention masks in a form that 16 bits can hold.

``scores + mask``, with a mask of 0 and -1e9, needs fp32: the constant overflows, and a fully masked
row turns to NaN. A smaller constant would change such a row, in which fp32 swallows the scores
and attends evenly. ``Where(masked, lowest, scores)`` does the same as fp32, at the cost of the Add.

A milder mask, such as -10000, leaves a fully masked row's scores to fp32, but not to 16 bits.
Taking each row's maximum off the mask keeps them, and a softmax does not notice.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import remove_node, take_over
from ampc.graph.opset import opset_of
from ampc.graph.query import attribute, element_type, find_true_post_op, nodes, op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, FLOATS, finite_bounds, is_constant, largest
from ampc.graph.tensors import scalar_constant as scalar

_SWALLOWS_SCORES = -0.99e9  # from here on fp32's steps are 64 or more
_MILD = (-65504, -100)
_RESHAPES = ops.VIEWS | ops.PICKS | {"Expand", "Tile", "Transpose", "Trilu"}
_LONGEST_CHAIN = 16


def select_masks(model: ir.Model, dtype: ir.DataType) -> int:
    """Returns the number of nodes rewritten."""
    lowest = -largest(dtype)
    made: dict[tuple[ir.Value, ir.Graph | None], Tensor] = {}
    count = 0
    for node in nodes(model.graph):
        if op_name(node) not in ("Add", "Where") or not _feeds_only_softmax(node.outputs[0]):
            continue
        b = Builder.replacing(model, node)
        if node.op_type == "Where":
            for index in (1, 2):
                if -math.inf < (scalar(node.inputs[index]) or 0) <= max(lowest, _SWALLOWS_SCORES):
                    count += _refill(b, node, index, lowest)
            continue
        for mask, scores in (operands(node), operands(node)[::-1]):
            fill = _fill_of(mask, 0)
            if fill is not None and -math.inf < fill <= _SWALLOWS_SCORES and fill < lowest:
                if (mask, node.graph) not in made:
                    made[mask, node.graph] = _kept_positions(b, mask)
                selected = b.noting({marks.FILLS_MASK: True}).Where(
                    made[mask, node.graph], scores, lowest
                )
                take_over(model, node.outputs[0], selected.value)
                remove_node(node)
                count += 1
                break
            is_mild = fill is not None and _MILD[0] <= fill <= _MILD[1] and not is_constant(mask)
            if is_mild and _is_last_axis(model, node):
                if (mask, node.graph) not in made:
                    made[mask, node.graph] = _shifted(b, mask)
                node.replace_input_with(node.inputs.index(mask), made[mask, node.graph].value)
                count += 1
                break
    return count


def _refill(b: Builder, where: ir.Node, index: int, lowest: float) -> bool:
    old = operands(where)[index]
    where.meta[marks.FILLS_MASK] = True
    if (scalar(old) or 0) >= lowest:
        return False
    fill = np.full((1,) * len(dims_of(old) or ()), lowest, np.float32)
    where.replace_input_with(index, b.constant(fill).value)
    return True


def _feeds_only_softmax(value: ir.Value) -> bool:
    if any(use.node.op_type not in ("Softmax", "Cast") for use in value.uses()):
        return False
    readers = find_true_post_op(value)
    is_private = element_type(value) == FLOAT and not value.is_graph_output()
    return is_private and bool(readers) and all(op_name(node) == "Softmax" for node in readers)


def _kept_positions(b: Builder, mask: ir.Value) -> Tensor:
    node = mask.producer()
    is_direct = node is not None and op_name(node) == "Where" and scalar(node.inputs[1]) == 0
    if node and is_direct and dims_of(node.inputs[0]) == dims_of(mask) and scalar(node.inputs[2]):
        return b.wrap(operands(node)[0])
    return b.wrap(mask) > _SWALLOWS_SCORES


def _is_last_axis(model: ir.Model, add: ir.Node) -> bool:
    last = (-1, len(dims_of(add.outputs[0]) or ()) - 1)
    default = -1 if opset_of(model) >= 13 else 1
    softmaxes = find_true_post_op(add.outputs[0])
    has_axes = all(dims_of(value) for value in operands(add))
    return has_axes and all(attribute(node, "axis", default) in last for node in softmaxes)


def _shifted(b: Builder, mask: ir.Value) -> Tensor:
    by_attribute = opset_of(b.model) < 18
    return b.wrap(mask) - (
        b.ReduceMax(mask, axes=[-1]) if by_attribute else b.ReduceMax(mask, [-1])
    )


def _fill_of(value: ir.Value, depth: int) -> float | None:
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
        return _fill_of(inputs[0], depth + 1)
    if op == "ConstantOfShape":
        fill = attribute(node, "value")
        return 0.0 if fill is None else float(fill.numpy().item())
    if op == "Where":
        fills = {_fill_of(branch, depth + 1) for branch in inputs[1:]}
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
