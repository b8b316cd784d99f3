"""What each feature of a tensor is, in terms of the features of the tensors behind it.

Only the last axes are followed, which have fixed sizes. So slices, stacks and reshapes are simply
carried out, on arrays of formulas.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ampc.graph.query import attribute, op_name, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.rules import listed
from ampc.graph.shapes.symbolic import known_ints
from ampc.graph.tensors import Array, is_constant
from ampc.rewrite.attention.bands import scaling
from ampc.rewrite.attention.layouts import is_view
from ampc.rewrite.attention.sizes import Sizes, slices

_LONGEST_CHAIN, _WIDEST = 16, 4096


class Feature(NamedTuple):
    value: ir.Value
    place: int
    is_last: bool = True
    """Whether ``place`` counts along the last axis alone."""


class Formula(NamedTuple):
    """A sum of signed products."""

    terms: tuple[tuple[int, tuple[Feature, ...]], ...]

    @property
    def lone(self) -> Feature | None:
        (sign, factors), *others = self.terms
        return factors[0] if sign == len(factors) == 1 and not others else None

    def negated(self) -> Formula:
        return Formula(tuple((-sign, factors) for sign, factors in self.terms))

    def plus(self, other: Formula) -> Formula:
        return Formula(self.terms + other.terms)

    def times(self, other: Formula) -> Formula:
        return Formula(tuple((a * b, x + y) for a, x in self.terms for b, y in other.terms))


class _Level(enum.IntEnum):
    """What may still come, on the way back from a result."""

    MOVES = 0
    PRODUCTS = 1
    SUMS = 2


class Expansion:
    """A tensor's features as sums of products of those that were only moved."""

    def __init__(self, value: ir.Value, sizes: Sizes, only_moves: bool = False) -> None:
        self._sizes = sizes
        self.arithmetic: list[ir.Node] = []
        """The products, and all that lies between them and the result."""
        self.moved: dict[ir.Value, list[Formula]] = {}
        """The tensors that were passed on the way and hold no product."""
        level = _Level.MOVES if only_moves else _Level.SUMS
        found = self._of(value, len(sizes.of(value)) - 1, level, _LONGEST_CHAIN)
        self.formulas: list[Formula] = [] if found is None else list(found)

    def _of(self, value: ir.Value, lead: int, level: _Level, depth: int) -> Array | None:
        """``lead`` counts the axes that are not followed."""
        tail = self._sizes.of(value)[lead:]
        numbers = [dim for dim in tail if isinstance(dim, int)]
        if lead < 0 or not tail or len(numbers) < len(tail) or np.prod(numbers) > _WIDEST:
            return None
        node, count = value.producer(), len(self.arithmetic)
        found = self._through(node, value, lead, level, depth - 1) if node and depth else None
        if found is None or list(found.shape) != numbers:
            del self.arithmetic[count:]
            found = np.empty(numbers, object)
            for place in range(found.size):
                found.flat[place] = Formula(((1, (Feature(value, place, found.ndim == 1),)),))
        elif node is not None and (len(self.arithmetic) > count or node.op_type == "Mul"):
            self.arithmetic.append(node)
            return found
        if len(numbers) == 1:
            self.moved[value] = list(found)
        return found

    def _through(
        self, node: ir.Node, value: ir.Value, lead: int, level: _Level, depth: int
    ) -> Array | None:
        op, dims, inputs = op_name(node), self._sizes.of(value), operands(node)
        tail = [dim for dim in dims[lead:] if isinstance(dim, int)]
        if op in ("Add", "Sub", "Mul"):
            if level < (_Level.PRODUCTS if op == "Mul" else _Level.SUMS):
                return None
            below = _Level.MOVES if op == "Mul" else _Level.PRODUCTS
            left, right = (
                self._of(v, len(self._sizes.of(v)) - len(tail), below, depth) for v in inputs
            )
            if left is None or right is None or left.shape != right.shape:
                return None
            right = _each(Formula.negated, right) if op == "Sub" else right
            return _each(Formula.times if op == "Mul" else Formula.plus, left, right)
        sources = inputs if op == "Concat" else inputs[:1]
        if not sources or any(self._sizes.of(v)[:lead] != dims[:lead] for v in sources):
            return None
        if not (is_view(node) or op in _MOVES):
            return None
        level = level if op in ("Concat", "Neg") or is_view(node) else _Level.MOVES
        arrays = [a for v in sources if (a := self._of(v, lead, level, depth)) is not None]
        if len(arrays) < len(sources):
            return None
        if is_view(node):
            return arrays[0].reshape(tail) if arrays[0].size == np.prod(tail) else None
        return _MOVES[op](node, value, arrays, _Axes(lead, tail))


class _Axes(NamedTuple):
    lead: int
    tail: list[int]
    """Of the result."""

    def within(self, axis: int, array: Array) -> int | None:
        """An axis of the whole operand, as one of its array."""
        place = axis % (self.lead + array.ndim) - self.lead
        return place if place >= 0 else None


def _each(function: Callable[..., Formula], *arrays: Array) -> Array:
    found = np.empty(arrays[0].shape, object)
    for place in range(found.size):
        found.flat[place] = function(*(array.flat[place] for array in arrays))
    return found


def _concat(node: ir.Node, _: ir.Value, arrays: list[Array], axes: _Axes) -> Array | None:
    axis = axes.within(attribute(node, "axis", 1), arrays[0])
    return None if axis is None else np.concatenate(arrays, axis)


def _slice(node: ir.Node, _: ir.Value, arrays: list[Array], axes: _Axes) -> Array | None:
    (array,), ends = arrays, listed(node, 2, "ends") or ()
    for (axis, start, step), end in zip(slices(node), ends, strict=False):
        place = axes.within(axis, array)
        bounds = [number for number in (start, end, step) if isinstance(number, int)]
        if place is None or len(bounds) < 3:
            return None
        array = array.take(range(array.shape[place])[slice(*bounds)], place)
    return array if ends else None


def _split(node: ir.Node, value: ir.Value, arrays: list[Array], axes: _Axes) -> Array | None:
    axis = axes.within(attribute(node, "axis", 0), arrays[0])
    if axis is None:
        return None
    sizes = (dims[axes.lead + axis] for piece in node.outputs if (dims := dims_of(piece)))
    widths = [size for size in sizes if isinstance(size, int)]
    if len(widths) < len(node.outputs):
        return None
    return np.split(arrays[0], np.cumsum(widths)[:-1], axis)[value.index() or 0]


def _gather(node: ir.Node, _: ir.Value, arrays: list[Array], axes: _Axes) -> Array | None:
    axis, places = axes.within(attribute(node, "axis", 0), arrays[0]), known_ints(node.inputs[1])
    if axis is None or places is None:
        return None
    return arrays[0].take(places, axis, mode="wrap").reshape(axes.tail)


def _repeat(_: ir.Node, __: ir.Value, arrays: list[Array], axes: _Axes) -> Array | None:
    (array,) = arrays
    if array.ndim != len(axes.tail) or not array.size:
        return None
    return np.tile(array, [n // own for n, own in zip(axes.tail, array.shape, strict=True)])


_MOVES: dict[str, Callable[[ir.Node, ir.Value, list[Array], _Axes], Array | None]] = {
    "Concat": _concat,
    "Expand": _repeat,
    "Gather": _gather,
    "Neg": lambda _, __, arrays, ___: _each(Formula.negated, arrays[0]),
    "Slice": _slice,
    "Split": _split,
    "Tile": _repeat,
}


def identity(feature: Feature, sizes: Sizes, memo: dict[Hashable, Any]) -> Hashable:
    """Equal for two features of a table only if they are proved to hold the same numbers."""
    value, place, _ = feature
    if (key := (identity, value)) not in memo:
        memo[key] = _identities(value, sizes, _LONGEST_CHAIN)
    return value, memo[key][place]


def _identities(value: ir.Value, sizes: Sizes, depth: int) -> list[Hashable]:
    width, node = sizes.of(value)[-1], value.producer()
    assert isinstance(width, int)
    if is_constant(value) and value.const_value is not None:
        columns = value.const_value.numpy().reshape(-1, width).T
        return [column.tobytes() for column in columns]
    if node is None or not depth:
        return list(range(width))
    source = _same_columns(node, sizes)
    if source is not None and sizes.of(source)[-1:] == (width,):
        return _identities(source, sizes, depth - 1)
    formulas = Expansion(value, sizes, only_moves=True).formulas
    return [formula.lone or place for place, formula in enumerate(formulas)]


def _same_columns(node: ir.Node, sizes: Sizes) -> ir.Value | None:
    """An operand whose equal columns stay equal."""
    op, inputs = op_name(node), operands(node)
    if scaled := scaling(node):
        return scaled[0]
    last = (-1, len(sizes.of(inputs[0])) - 1) if inputs else ()
    is_kept = (
        op in ("Cast", "Cos", "Expand", "Sin")
        or is_view(node)
        or (op == "Gather" and attribute(node, "axis", 0) not in last)
        or (op == "Slice" and all(s is not None and a not in last for a, _, s in slices(node)))
        or (op == "Transpose" and list(attribute(node, "perm", [0]))[-1] in last[1:])
    )
    return inputs[0] if is_kept else None
