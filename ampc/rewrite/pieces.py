"""Splits and Concats of more pieces than a target takes well, as trees of smaller ones.

Past its limits a kernel fails, or has the host build and upload an index on every run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.opset import opset_of
from ampc.graph.query import attribute, operand, operands
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.symbolic import known_ints
from ampc.rewrite.driver import Driver
from ampc.rewrite.match import Match
from ampc.rewrite.rule import LIMITS, decomposition
from ampc.targets.target import Limits

_LONGEST_CHEAP = "longest axis whose index is cheap"  # in the memo
_LONG_AXIS = 1024
"""Up to this, the index of an axis costs less than one more pass over a tensor of many rows."""
_FIRST_WITH_SIZES_AS_OPERAND = 13


@dataclass(frozen=True)
class _Tree:
    """One piece, or neighbours that one op splits or joins."""

    size: int | None
    pieces: range
    branches: tuple[_Tree, ...] = ()


def limit_pieces(model: ir.Model, limits: Limits, *, on_every_axis: bool = False) -> bool:
    """Keep every Split and Concat within ``limits``. Results keep their names.

    A short axis may still upload its index, unless ``on_every_axis``.
    """
    driver = Driver(model, [split_tree, concat_tree])
    driver.scope.memo[Limits] = limits
    driver.scope.memo[_LONGEST_CHEAP] = 0 if on_every_axis else _LONG_AXIS
    return driver.sweep() > 0


def _plan(sizes: Sequence[int | None], uneven: int, even: int) -> _Tree:
    """A tree of few ops, each of at most ``uneven`` branches, or ``even`` of one size.

    Every level copies its part once more, so the smallest pieces go deepest.
    """
    level = [_Tree(size, range(index, index + 1)) for index, size in enumerate(sizes)]
    while len(level) > (even if _even_run(level, 0, even + 1) == len(level) else uneven):
        needed = len(level) - uneven + 1
        windows = [
            level[start : start + min(max(uneven, _even_run(level, start, even)), needed)]
            for start in range(len(level) - 1)
        ]
        window = min(windows, key=lambda trees: (-len(trees), sum(t.size or 0 for t in trees)))
        start = windows.index(window)
        level[start : start + len(window)] = [_parent(window)]
    return _parent(level)


def _even_run(trees: Sequence[_Tree], start: int, most: int) -> int:
    """How many trees from ``start`` on are known to be of one size."""
    size, end, last = trees[start].size, start + 1, min(start + most, len(trees))
    while end < last and size is not None and trees[end].size == size:
        end += 1
    return end - start


def _parent(trees: Sequence[_Tree]) -> _Tree:
    sizes = [tree.size for tree in trees if tree.size is not None]
    pieces = range(trees[0].pieces.start, trees[-1].pieces.stop)
    return _Tree(sum(sizes) if len(sizes) == len(trees) else None, pieces, tuple(trees))


def _length(value: ir.Value, axis: int) -> int | None:
    dims = dims_of(value)
    return length if dims and isinstance(length := dims[axis], int) else None


def _index_is_costly(m: Match, whole: ir.Value, axis: int) -> bool:
    length, longest = _length(whole, axis), m.scope.memo.get(_LONGEST_CHEAP, 0)
    return length is None or length > longest or len(dims_of(whole) or ()) == 1


@decomposition("concat-tree", "Concat", stage=LIMITS)
def concat_tree(m: Match) -> Tensor | None:
    node, limits = m.root, m.scope.memo[Limits]
    pieces, axis, most = operands(node), attribute(node, "axis"), limits.uneven_concat_pieces
    if most is None or len(pieces) <= most or not _index_is_costly(m, node.outputs[0], axis):
        return None
    b = m.b

    def joined(tree: _Tree) -> Tensor:
        if not tree.branches:
            return b.wrap(pieces[tree.pieces.start])
        return b.Concat(*map(joined, tree.branches), axis=axis)

    return joined(_plan([_length(piece, axis) for piece in pieces], most, most))


@decomposition("split-tree", "Split", stage=LIMITS)
def split_tree(m: Match) -> list[Tensor] | None:
    node, limits = m.root, m.scope.memo[Limits]
    whole, axis, count = operands(node)[0], attribute(node, "axis", 0), len(node.outputs)
    sizes = _piece_sizes(node, axis)
    is_known = None not in sizes
    is_even = len(set(sizes)) == 1 and (is_known or operand(node, 1) is None)
    uneven = even = limits.split_pieces or count
    later: list[int] = []
    if limits.uneven_split_pieces and _index_is_costly(m, whole, axis):
        even = min(even, limits.even_split_pieces or even)
        uneven = min(uneven, limits.uneven_split_pieces)
        # Only a Split of the last axis does without an index, so later axes are merged into it.
        later = _later_dims(whole, axis) if is_known and not is_even else []
    stride = math.prod(later)
    if count <= (even if is_even else uneven) and stride == 1:
        return None
    if not is_known and opset_of(m.scope.model) < _FIRST_WITH_SIZES_AS_OPERAND:
        return None
    b, plan = m.b, _plan(sizes, uneven, even)
    x, lengths = b.wrap(whole), [] if is_known else _lengths_at_run_time(b, node, axis)
    if later:
        axis %= x.rank
        x = b.Reshape(x, [0] * axis + [(plan.size or 0) * stride])

    def split(part: Tensor, tree: _Tree) -> list[Tensor]:
        if not tree.branches:
            return [b.Reshape(part, [0] * axis + [tree.size, *later]) if later else part]
        if is_known:
            parts = _split_by(b, part, [(t.size or 0) * stride for t in tree.branches], axis)
        else:
            terms = (lengths[t.pieces.start : t.pieces.stop] for t in tree.branches)
            totals = b.vector(*(functools.reduce(b.Add, each) for each in terms))
            parts = b.multi("Split", len(tree.branches), part, totals, axis=axis)
        return [leaf for pair in zip(parts, tree.branches, strict=True) for leaf in split(*pair)]

    return split(x, plan)


def _piece_sizes(split: ir.Node, axis: int) -> list[int | None]:
    given = operand(split, 1)
    if given is not None and given.const_value is not None and not given.is_graph_input():
        return list(given.const_value.numpy().tolist())
    stated = attribute(split, "split") or known_ints(given)
    return list(stated or (_length(piece, axis) for piece in split.outputs))


def _later_dims(value: ir.Value, axis: int) -> list[int]:
    """The sizes after ``axis``, if all are known and none is 0."""
    later = (dims_of(value) or ())[axis:][1:]
    known = [dim for dim in later if isinstance(dim, int) and dim]
    return known if len(known) == len(later) else []


def _split_by(b: Builder, x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    if opset_of(b.model) < _FIRST_WITH_SIZES_AS_OPERAND:
        return b.multi("Split", len(sizes), x, split=sizes, axis=axis)
    return b.multi("Split", len(sizes), x, sizes, axis=axis)


def _lengths_at_run_time(b: Builder, node: ir.Node, axis: int) -> list[Tensor]:
    """Each piece's length, as a vector of one."""
    count = len(node.outputs)
    if (given := operand(node, 1)) is not None:
        return [b.Slice(given, [index], [index + 1]) for index in range(count)]
    total = b.Gather(b.Shape(node.inputs[0]), [axis])
    each = (total + (count - 1)) / count
    return [each] * (count - 1) + [total - each * (count - 1)]
