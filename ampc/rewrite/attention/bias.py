"""An attention's masks and biases as the one term that a fused kernel adds, in 16 bits' range.

A hidden key gets ``MASK_FLOOR``. Where the graph does not prove that each entry is either moderate
or hiding, each row's maximum is taken off first, which a softmax does not notice.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.opset import opset_of
from ampc.graph.query import element_type, op_name, operands, produced_by
from ampc.graph.shapes.dims import dims_of, product
from ampc.graph.tensors import FLOAT, FLOATS, INT64, largest
from ampc.rewrite.attention.bands import scaling, uniform
from ampc.rewrite.attention.find import Attention
from ampc.rewrite.attention.levels import HIDING, MODERATE, levels_of
from ampc.rewrite.attention.masks import SELECTED, SWALLOWING, Mask
from ampc.rewrite.attention.scores import Masking
from ampc.rewrite.pattern import changes_nothing


class Bias(NamedTuple):
    term: ir.Value
    """``[batch or 1, heads or 1, queries, keys]``."""
    shows_scores: ir.Value | None = None
    """For each row, 0 if the mask swallows its scores, and else 1."""
    has_keys: ir.Value | None = None
    """For each row, 0 if it is all minus infinity, and else 1."""


def build_bias(
    b: Builder, attention: Attention, mask: Mask, plane: Tensor, is_exact: bool, op_zeroes: bool
) -> Bias:
    """``plane`` holds the numbers of queries and keys. ``is_exact`` asks for the rows' flags.

    ``op_zeroes`` says that the op gives zeros by itself for a row that is all minus infinity.
    """
    shortcut = _selected if mask.is_tame else _by_integers
    shows_scores = has_keys = None
    if is_exact or (term := shortcut(b, attention, mask)) is None:
        term = _summed(b, attention, mask)
        if is_exact and attention.scores.floor is not None:
            term = b.Max(term, attention.scores.floor)
        if is_exact or not mask.is_tame:
            peak = _row_maximum(term)
            is_finite = any(low <= SWALLOWING and high > -math.inf for low, high in mask.levels)
            if is_exact and (is_finite or attention.scores.floor is not None):
                shows_scores = (peak > SWALLOWING).cast(FLOAT).value
            if is_exact and mask.may_be_infinite and attention.zeroes_empty_rows:
                has_keys = peak > -math.inf
            term -= b.Max(peak, -largest(FLOAT)) if mask.may_be_infinite else peak
        if mask.may_hide:
            term = _bounded(b).Max(term, marks.MASK_FLOOR)
        if has_keys is not None and op_zeroes:
            term, has_keys = _bounded(b).Where(has_keys, term, -math.inf), None
    if attention.layout.sizes.of(term.value)[2:] != (attention.query.length, attention.key.length):
        term = b.Expand(term, plane)
    return Bias(term.value, shows_scores, None if has_keys is None else has_keys.cast(FLOAT).value)


def _bounded(b: Builder) -> Builder:
    return b.noting({marks.FITS_16_BITS: True})


def _row_maximum(term: Tensor, op: str = "ReduceMax") -> Tensor:
    b = term.builder
    return b.op(op, term, axes=[-1]) if opset_of(b.model) < 18 else b.op(op, term, [-1])


def _by_integers(b: Builder, attention: Attention, mask: Mask) -> Tensor | None:
    """With a huge multiple of integers, each row shows the keys that have its best one."""
    step, *others = mask.steps
    value, factor = step.value, step.factor
    while (node := value.producer()) and (scaled := scaling(node) or _offset(node)):
        value, factor = scaled[0], factor * scaled[1]
    source = value
    while (node := source.producer()) and (op_name(node) in ops.REARRANGES | {"Cast"}):
        source = operands(node)[0]
    if others or step.fill is not None or abs(factor) < -HIDING:
        return None
    if source.dtype in FLOATS or not dims_of(value):
        return None
    cast = produced_by(value, "Cast")
    if cast is not None and element_type(cast.inputs[0]) == INT64:  # its ReduceMax would cast
        numbers = b.wrap(operands(cast)[0])
        best = b.multi("TopK", 2, numbers, [1], largest=int(factor > 0))[0]
    else:
        numbers = b.wrap(value)
        best = _row_maximum(numbers, "ReduceMax" if factor > 0 else "ReduceMin")
    shown = _bounded(b).Where(b.Equal(numbers, best), 0.0, marks.MASK_FLOOR)
    return _by_head(shown, attention, step)


def _offset(node: ir.Node) -> tuple[ir.Value, float] | None:
    """The operand and its sign, if the node only adds one number to it, or takes it from one."""
    if op_name(node) not in ("Add", "Sub"):
        return None
    left, right = operands(node)
    if uniform(right) is not None:
        return left, 1
    return None if uniform(left) is None else (right, 1 if node.op_type == "Add" else -1)


def _compact(b: Builder, condition: ir.Value) -> ir.Value:
    """A condition without what only repeats it, which the finished term is for."""
    node = condition.producer()
    if node is not None and (op_name(node) == "Expand" or changes_nothing(node)):
        return _compact(b, operands(node)[0])
    if node is None or op_name(node) != "And":
        return condition
    parts = [_compact(b, part) for part in operands(node) if uniform(part) != 1]
    if not parts or parts == operands(node):
        return condition
    return parts[0] if len(parts) == 1 else b.And(*parts).value


def _selected(b: Builder, attention: Attention, mask: Mask) -> Tensor | None:
    """The usual mask, a selection between a bias or zero and a fill, takes the floor for that."""
    step, *others = mask.steps
    if others or step.factor != 1:
        return None
    if step.fill is not None:
        branches = [0.0, marks.MASK_FLOOR][:: 1 if step.keeps else -1]
        return _by_head(_bounded(b).Where(_compact(b, step.value), *branches), attention, step)
    if (node := produced_by(step.value, "Where")) is None or not mask.may_hide:
        return None
    condition, *given = operands(node)
    chosen: list[float | ir.Value] = []
    for branch in given:
        if (number := uniform(branch)) is not None:
            chosen.append(max(number, marks.MASK_FLOOR))
        elif all(low >= -MODERATE for low, _ in levels_of(branch)):
            chosen.append(branch)
        else:
            return None
    return _by_head(_bounded(b).Where(_compact(b, condition), *chosen), attention, step)


def _summed(b: Builder, attention: Attention, mask: Mask) -> Tensor:
    total: Tensor | None = None
    for step in mask.steps:
        value = _by_head(b.wrap(_compact(b, step.value)), attention, step)
        if step.fill is None:
            total = value * step.factor if total is None else total + value * step.factor
        else:
            branches = [0.0 if total is None else total, min(step.fill, SELECTED)]
            total = b.Where(value, *branches[:: 1 if step.keeps else -1])
    assert total is not None
    return total


def _by_head(x: Tensor, attention: Attention, step: Masking) -> Tensor:
    """With one axis for the batch and one for the heads, however the scores have them."""
    sizes, heads = attention.layout.sizes, attention.heads
    dims = (1,) * (len(step.dims) - x.rank) + x.shape
    lead, own = tuple(map(sizes.nominal, step.dims[:-2])), tuple(map(sizes.nominal, dims[:-2]))
    if lead[1:] == (heads,):
        return sizes.reshape(x, dims) if x.rank == 4 else _with_rank(x)
    if product(own[:-1]) == 1 and own[-1] == lead[-1] == heads:
        return sizes.reshape(x, (1, heads, *dims[-2:]))
    if product(own) == 1:
        return sizes.reshape(x, (1, 1, *dims[-2:]))
    if product(own[1:]) == 1 and product(lead[1:]) == heads:
        return sizes.reshape(x, (dims[0], 1, *dims[-2:]))
    if own != lead:
        read = functools.partial(sizes.read, x.builder)
        x = x.builder.Expand(x, x.builder.vector(*(read(d) or 1 for d in step.dims[:-2]), 1, 1))
    return sizes.reshape(x, (attention.layout.axes["b"], heads, *dims[-2:]))


def _with_rank(x: Tensor) -> Tensor:
    return x.builder.Unsqueeze(x, x.builder.constant(range(4 - x.rank), INT64))


def can_build(attention: Attention, mask: Mask) -> bool:
    """Whether the masks can be brought to a batch and heads."""
    sizes = attention.layout.sizes
    return all(
        dims_of(step.value) is not None
        and None not in (dims_of(step.value) or ())
        and (len(step.dims) == 4 or sizes.can_compute(*step.dims[:-2]))
        for step in mask.steps
    )
