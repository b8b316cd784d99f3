"""Attention masks in a form that the cast pass can lower.

``scores + mask``, with a mask of 0 and -1e9, needs fp32: the constant overflows, and a fully masked
row turns to NaN. A smaller constant would change such a row, in which fp32 swallows the scores
and attends evenly. ``Where(kept, scores, fill)`` can take another fill and still do that. Here the
fill is exactly what the sum gave; it becomes a 16-bit number only if the Where is lowered.

A milder mask, such as -10000, leaves a fully masked row's scores to fp32, but not to 16 bits.
Taking each row's maximum off the mask keeps them, and a softmax does not notice.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.builder import Tensor
from ampc.graph.opset import opset_of
from ampc.graph.query import (
    attribute,
    element_type,
    find_true_post_op,
    find_true_prev_op,
    nodes,
    op_name,
    operands,
    produced_by,
)
from ampc.graph.shapes.dims import dims_of
from ampc.graph.tensors import FLOAT, is_constant, largest
from ampc.graph.tensors import scalar_constant as scalar
from ampc.rewrite.driver import Driver
from ampc.rewrite.fusions.mask_values import fill_of, swallows
from ampc.rewrite.journal import Journal
from ampc.rewrite.match import Match
from ampc.rewrite.pattern import Ops, Pattern
from ampc.rewrite.rule import CLEAN, MASKS, of_stage, rewrite

_SWALLOWS_SMALL_SCORES = -0.99e9  # from here on fp32's steps are 64 or more
_SWALLOWS_ANY_SCORE = -1e30
_MILD = (-65504, -100)
_LOWEST = "lowest"


def select_masks(model: ir.Model, dtype: ir.DataType, journal: Journal | None = None) -> int:
    """Returns the number of nodes rewritten."""
    driver = Driver(model, of_stage(MASKS), journal)
    driver.scope.memo[_LOWEST] = -largest(dtype)
    softmaxes = (node for node in nodes(model.graph) if node.op_type == "Softmax")
    ahead = {find_true_prev_op(operands(node)[0]) for node in softmaxes}
    if not ahead:
        return 0
    return driver.sweep(lambda node: node in ahead and marks.FILLS_MASK not in node.meta)


def _feeds_only_softmax(value: ir.Value) -> bool:
    if any(use.node.op_type not in ("Softmax", "Cast") for use in value.uses()):
        return False
    readers = find_true_post_op(value)
    is_private = element_type(value) == FLOAT and not value.is_graph_output()
    is_shown = any(node.outputs[0].is_graph_output() for node in _casts_of(value))
    is_softmax = bool(readers) and all(op_name(node) == "Softmax" for node in readers)
    return is_private and is_softmax and not is_shown


def _casts_of(value: ir.Value) -> list[ir.Node]:
    casts = [node for node in value.consumers() if node.op_type == "Cast"]
    return [found for cast in casts for found in (cast, *_casts_of(cast.outputs[0]))]


def _added(op: Ops, scores: Pattern, mask: Pattern) -> Pattern:
    return (mask.where(fill_of) + scores).where(_feeds_only_softmax)


def _check_huge(m: Match) -> str | None:
    fill = fill_of(m["mask"]) or 0
    if fill == -math.inf or fill >= m.scope.memo[_LOWEST]:
        return "the 16-bit type holds the mask as it is"
    return None if fill <= _SWALLOWS_SMALL_SCORES else f"a mask of {fill:g} leaves the scores"


@rewrite("select-mask", MASKS, _added, check=_check_huge, opset=9)
def select_mask(m: Match) -> Tensor:
    kept, fill = m.once(m["mask"], lambda: _kept_positions(m)), fill_of(m["mask"]) or 0
    is_added = fill > _SWALLOWS_ANY_SCORE or not swallows(fill, m["scores"])
    b = m.b.noting({marks.FILLS_MASK: marks.MaskFill(2, fill, is_added)})
    return b.Where(kept, m.scores, m.scores + fill if is_added else fill)


def _kept_positions(m: Match) -> Tensor:
    node, dims = produced_by(m["mask"], "Where"), dims_of(m["mask"])
    is_direct = node is not None and scalar(node.inputs[1]) == 0 and scalar(node.inputs[2])
    if node and is_direct and dims is not None and dims_of(node.inputs[0]) == dims:
        return m.b.wrap(operands(node)[0])
    return m.mask > _SWALLOWS_SMALL_SCORES


def _check_mild(m: Match) -> str | None:
    if not _MILD[0] <= (fill_of(m["mask"]) or 0) <= _MILD[1] or is_constant(m["mask"]):
        return "the mask is not a mild one that is computed"
    last = (-1, len(dims_of(m.outputs[0]) or ()) - 1)
    default = -1 if opset_of(m.scope.model) >= 13 else 1
    axes = (attribute(node, "axis", default) for node in find_true_post_op(m.outputs[0]))
    is_last = all(map(dims_of, m.inputs)) and all(axis in last for axis in axes)
    return None if is_last else "the softmax is not over the last axis"


@rewrite("shift-mask", MASKS, _added, check=_check_mild)
def shift_mask(m: Match) -> Tensor:
    def shifted() -> Tensor:
        if opset_of(m.scope.model) < 18:
            return m.mask - m.b.ReduceMax(m.mask, axes=[-1])
        return m.mask - m.b.ReduceMax(m.mask, [-1])

    mask = m.once(m["mask"], shifted)
    return m.amended(*(mask if value is m["mask"] else value for value in m.root.inputs))


def _filled(op: Ops, condition: Pattern, scores: Pattern, fill: Pattern) -> Pattern:
    number = fill.where(scalar)
    either = op.Where(condition, scores, number) | op.Where(condition, number, scores)
    return either.where(_feeds_only_softmax)


def _check_fill(m: Match) -> str | None:
    is_huge = -math.inf < m.number("fill") <= max(m.scope.memo[_LOWEST], _SWALLOWS_SMALL_SCORES)
    return None if is_huge else "the 16-bit type holds the fill as it is"


@rewrite("mark-fill", MASKS, _filled, check=_check_fill)
def mark_fill(m: Match) -> Tensor:
    fill = marks.MaskFill(m.root.inputs.index(m["fill"]), m.number("fill"))
    return m.amended(*m.root.inputs, notes={marks.FILLS_MASK: fill})


def _selected(op: Ops, mask: Pattern, scores: Pattern, fill: Pattern) -> Pattern:
    kept = op.Greater(mask, _SWALLOWS_SMALL_SCORES).shared()
    return op.Where(kept, scores, scores + fill.scalar())


@rewrite("unselect-mask", CLEAN, _selected)
def unselect_mask(m: Match) -> Tensor | None:
    """A selection that stayed fp32 is cheaper as the sum that it was."""
    is_own = marks.FILLS_MASK in m.root.meta and element_type(m["mask"]) == FLOAT
    return m.scores + m.mask if is_own else None
