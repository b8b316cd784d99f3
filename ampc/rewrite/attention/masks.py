"""What the graph proves of an attention's masks and biases, taken together."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from typing import NamedTuple

import onnx_ir as ir

from ampc.graph import ops
from ampc.graph.query import op_name, operands, produced_by
from ampc.graph.shapes.dims import Dim, dims_of
from ampc.graph.shapes.size import at_least, subtract
from ampc.graph.shapes.symbolic import flat_contents
from ampc.graph.tensors import FLOAT, largest, small_constant
from ampc.rewrite.attention.bands import Band, band_of
from ampc.rewrite.attention.find import Attention
from ampc.rewrite.attention.levels import (
    HIDING,
    LARGEST_INTEGER,
    MODERATE,
    Levels,
    combined,
    exactly,
    levels_of,
)
from ampc.rewrite.attention.scores import Masking

SWALLOWING = -0.99e9  # from here on fp32 keeps no trace of a small score that is added
SELECTED = -1e30  # a fill that replaces the scores, as a term
_DEEPEST_KEY = 8
_REPEATABLE = ops.MOVES | ops.COMPARISONS | ops.named("Add And Cast Mul Not Or Sub")


class Mask(NamedTuple):
    """What is proved of all the steps together."""

    steps: list[Masking]
    """Those that do something."""
    levels: Levels
    causal_shift: Dim
    """If the steps only hide the keys beyond ``row + shift``."""
    may_swallow_rows: bool
    """Whether a row can be hidden whole, by numbers that leave nothing of its scores."""
    deep_masks: int
    """How many of the steps hold such numbers."""

    @property
    def is_tame(self) -> bool:
        moderate = (low >= -MODERATE and high <= MODERATE for low, high in self.levels)
        hiding = (high <= SWALLOWING for _, high in self.levels)
        return all(map(operator.or_, moderate, hiding))

    @property
    def may_hide(self) -> bool:
        return any(low < -MODERATE or high > MODERATE for low, high in self.levels)

    @property
    def may_be_infinite(self) -> bool:
        return any(low < -largest(FLOAT) for low, _ in self.levels)


def analyze(attention: Attention) -> Mask:
    steps, shifts = [], set[Dim]()
    levels = first_key = exactly(0)
    for step in attention.scores.steps:
        band = _as_term(step)
        if band is not None and band.is_uniform and abs(band.lower) <= MODERATE:
            continue
        steps.append(step)
        shift = _causal_shift(attention, step.value, band)
        shifts.add(shift)
        levels = _after(levels, step)
        if shift is None:
            first_key = _first_key(attention, step, first_key)
    may_swallow = any(low <= SWALLOWING for low, _ in first_key)
    deep = sum(map(_is_deep, steps))
    return Mask(steps, levels, shifts.pop() if len(shifts) == 1 else None, may_swallow, deep)


def _is_deep(step: Masking) -> bool:
    """A modest multiple of the position has no bound either, but is no mask."""
    levels = _after(exactly(0), step)
    return any(high <= SWALLOWING or low < HIDING * LARGEST_INTEGER for low, high in levels)


def _as_term(step: Masking) -> Band | None:
    if (band := band_of(step.value)) is None:
        return None
    if step.fill is None:
        return Band(band.lower * step.factor, band.upper * step.factor, band.diagonal)
    lower, upper = (0 if flag == step.keeps else step.fill for flag in band[:2])
    return Band(lower, upper, band.diagonal)


def _causal_shift(attention: Attention, value: ir.Value, band: Band | None) -> Dim:
    """Of a band that ends in the last row's last key, and leaves each row its first."""
    dims, sizes = dims_of(value) or (), attention.layout.sizes
    if band is None or abs(band.lower) > MODERATE or band.upper - band.lower > HIDING:
        return None
    is_whole = sizes.of(value)[-2:] == (attention.query.length, attention.key.length)
    if not is_whole:
        return None
    surplus = subtract(dims[-1], dims[-2])
    # Queries and keys may be as many in name alone. A cache's length is another matter.
    if band.diagonal != surplus and not sizes.nominal(band.diagonal) == sizes.nominal(surplus) != 0:
        return None
    return band.diagonal if at_least(band.diagonal, 0) else None


def _after(levels: Levels, step: Masking, term: ir.Value | None = None) -> Levels:
    if step.fill is not None:
        return levels | exactly(min(step.fill, SELECTED))
    scaled = combined(operator.mul, levels_of(term or step.value), exactly(step.factor))
    return combined(operator.add, levels, scaled)


def _first_key(attention: Attention, step: Masking, levels: Levels) -> Levels:
    """A bias that a causal mask selects from shows in each row's first place."""
    node = produced_by(step.value, "Where") if step.fill is None else None
    band = None if node is None else band_of(operands(node)[0])
    if node is None or band is None or not at_least(band.diagonal, 0):
        return _after(levels, step)
    return _after(levels, step, operands(node)[1 if band.lower else 2])


def key_of(attention: Attention, mask: Mask) -> Hashable:
    """Equal for the layers of a model, even if each cuts its own copy of the mask."""
    sizes = attention.layout.sizes
    steps = [
        (spelling(step.value), tuple(map(sizes.nominal, step.dims)), *step[2:])
        for step in mask.steps
    ]
    # Lengths that have one name may differ, so a mask is stretched anew for other formulas.
    plane = (attention.query.length, attention.key.length)
    is_whole = any(sizes.of(step.value)[-2:] == plane for step in mask.steps)
    lengths = (attention.layout.axes["s"], attention.value.layout.axes["s"])
    return tuple(steps), attention.scores.floor, attention.heads, plane if is_whole else lengths


def spelling(value: ir.Value | None, depth: int = _DEEPEST_KEY) -> Hashable:
    """Equal for values that are computed alike."""
    if (array := small_constant(value)) is not None:
        return array.dtype, array.shape, array.tobytes()
    if value is not None and (entries := flat_contents(value)) and None not in entries:
        return value.dtype, dims_of(value), entries
    node = value.producer() if value is not None and depth else None
    if node is None or op_name(node) not in _REPEATABLE or len(node.outputs) > 1:
        return value
    attributes = sorted((name, repr(item.value)) for name, item in node.attributes.items())
    return node.op_type, *attributes, *(spelling(source, depth - 1) for source in node.inputs)
