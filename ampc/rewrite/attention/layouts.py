"""Where an operand's elements lie in the tensors that it was rearranged from.

An operand has logical axes, each named by a letter: b the batch, h the heads, g the heads that
share one key, s the positions and d the features. A view gives each a stride in some tensor. A
Reshape then changes nothing, however an exporter groups the axes, and a Transpose, a Slice or an
Expand changes only strides.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ampc.graph import marks, ops
from ampc.graph.builder import Builder, Tensor
from ampc.graph.query import attribute, op_name, operands
from ampc.graph.shapes.dims import Dim, Dims, dims_of, product, total
from ampc.graph.shapes.size import add, at_least, floor_divide, multiply, quotient, subtract
from ampc.graph.shapes.symbolic import known_ints
from ampc.rewrite.attention.bands import scaling
from ampc.rewrite.attention.sizes import Sizes, slices
from ampc.rewrite.pattern import changes_nothing


@dataclass(frozen=True)
class View:
    value: ir.Value
    strides: Mapping[str, Dim]
    """In elements. Axes of size 1 have none, nor have those along which the value is repeated."""
    offset: Dim = 0
    factor: float = 1.0
    """What the operand's elements are multiplied by, after this."""
    passed: tuple[ir.Node, ...] = ()
    """The nodes between the operand and the value."""


@dataclass
class _Coordinate:
    """An index along one axis of a tensor, as a start and a step for each logical axis."""

    start: Dim
    steps: dict[str, Dim]


class Layout:
    """Logical axes of known sizes."""

    def __init__(self, sizes: Sizes, axes: Mapping[str, Dim]) -> None:
        self.sizes, self.axes = sizes, dict(axes)
        self.nominal = {name: sizes.nominal(dim) for name, dim in axes.items()}

    def view(self, value: ir.Value, order: str) -> View:
        """Of a tensor that holds just these axes, in this order."""
        names = self._present(order)
        strides = _strides(tuple(self.nominal[name] for name in names))
        return View(value, dict(zip(names, strides, strict=True)))

    def dims(self, groups: Sequence[str]) -> Dims:
        return tuple(product(self.axes[name] for name in group) for group in groups)

    def _present(self, order: str) -> str:
        return "".join(name for name in order if self.nominal.get(name, 1) != 1)

    def order(self, view: View) -> str | None:
        """The axes, outermost first, if the view is all of its tensor."""
        found, step = "", product(())
        while name := next((n for n, t in view.strides.items() if t == step), ""):
            found, step = name + found, multiply(step, self.nominal[name])
        is_whole = len(found) == len(view.strides) and step == product(self.sizes.of(view.value))
        return found if is_whole and view.offset == 0 else None

    def is_ordered(self, view: View, order: str) -> bool:
        return self.order(view) == self._present(order)

    def best(self, views: Sequence[View], order: str) -> View | None:
        """The earliest tensor with just these axes; one that needs no Transpose, if there is."""
        wanted = set(self._present(order))
        whole = [v for v in views if v.strides.keys() == wanted and self.order(v) is not None]
        ordered = [view for view in whole if self.is_ordered(view, order)]
        return (ordered or whole)[-1] if whole else None

    def arranged(self, b: Builder, view: View, groups: Sequence[str], *holders: ir.Value) -> Tensor:
        """The view's tensor, with each group of logical axes as one axis."""
        order = self.order(view) or ""
        x = self.transposed(b.wrap(view.value), order, "".join(groups), *holders)
        return self.sizes.reshape(x, self.dims(groups), *holders)

    def transposed(self, x: Tensor, order: str, wanted: str, *holders: ir.Value) -> Tensor:
        order, wanted = self._present(order), self._present(wanted)
        if order == wanted:
            return x
        runs: list[str] = []  # of axes that stay together
        for name in order:
            if runs and runs[-1] + name in wanted:
                runs[-1] += name
            else:
                runs.append(name)
        split = self.sizes.reshape(x, self.dims(runs), *holders)
        perm = sorted(range(len(runs)), key=lambda axis: wanted.index(runs[axis]))
        return x.builder.Transpose(split, perm=perm)

    def sources(self, view: View) -> list[View]:
        """The view, and the same elements in each tensor that they came from in turn."""
        found = [view]
        while (node := view.value.producer()) and (earlier := self._before(node, view)):
            view = replace(earlier, passed=(*view.passed, node))
            found.append(view)
        return found

    def after(self, node: ir.Node, view: View) -> View | None:
        """The same elements in the result of a node that only reshapes or transposes them."""
        source, result = self.sizes.of(view.value), self.sizes.of(node.outputs[0])
        if node.inputs[0] is not view.value or not result or product(source) != product(result):
            return None
        moved = replace(view, value=node.outputs[0], passed=(*view.passed, node))
        if is_view(node):
            return moved
        if op_name(node) == "Transpose" and (index := self._index(view, source)):
            return _placed(moved, [index[axis] for axis in _perm(node, len(source))], result)
        return None

    def _before(self, node: ir.Node, view: View) -> View | None:
        result = self.sizes.of(view.value)
        if scaled := scaling(node):
            value, factor = scaled[0], view.factor * scaled[1]
            is_same = product(self.sizes.of(value)) == product(result) and 0 < factor < math.inf
            return replace(view, value=value, factor=factor) if is_same else None
        if not node.inputs or not (source := self.sizes.of(node.inputs[0])):
            return None
        moved = replace(view, value=operands(node)[0])
        if is_view(node):
            return moved if product(source) == product(result) else None
        if op_name(node) not in _MOVES or not (index := self._index(view, result)):
            return None
        index = _MOVES[op_name(node)](node, index, source, result, view.value)
        return _placed(moved, index, source) if index else None

    def _index(self, view: View, dims: Dims) -> list[_Coordinate] | None:
        """None unless each logical axis is proved to run within one axis of the tensor."""
        index, rest, strides = [], view.offset, dict(view.strides)
        for dim, stride in zip(dims, _strides(dims), strict=True):
            is_plain = isinstance(rest, int) and isinstance(stride, int)
            start = (floor_divide if is_plain else quotient)(rest, stride) or 0
            steps: dict[str, Dim] = {
                name: step for name, own in strides.items() if (step := quotient(own, stride))
            }
            if dim == 1:
                start, steps = 0, {}
            spans = (multiply(step, subtract(self.nominal[n], 1)) for n, step in steps.items())
            if not at_least(subtract(dim, 1), total([start, *spans])):
                return None
            index.append(_Coordinate(start, steps))
            rest = subtract(rest, multiply(start, stride))
            strides = {name: t for name, t in strides.items() if name not in steps}
        return None if strides or rest != 0 else index


def is_view(node: ir.Node) -> bool:
    """Whether the node gives its first operand's elements as they are, and in their order."""
    if marks.STOPS_GRADIENT in node.meta.data:
        return False
    is_idle_dropout = op_name(node) == "Dropout" and not ops.is_random(node)
    return op_name(node) in ops.VIEWS or changes_nothing(node) or is_idle_dropout


def _strides(dims: Dims) -> Dims:
    return tuple(product(dims[axis + 1 :]) for axis in range(len(dims)))


def _placed(view: View, index: Sequence[_Coordinate], dims: Dims) -> View:
    pairs = list(zip(index, _strides(dims), strict=True))
    strides = {n: multiply(step, stride) for at, stride in pairs for n, step in at.steps.items()}
    offset = total(multiply(at.start, stride) for at, stride in pairs)
    return replace(view, strides=strides, offset=offset)


def _perm(node: ir.Node, rank: int) -> list[int]:
    return list(attribute(node, "perm", range(rank)[::-1]))


Index = list[_Coordinate]


def _transpose(node: ir.Node, index: Index, source: Dims, *_: object) -> Index | None:
    perm = _perm(node, len(source))
    return [index[perm.index(axis)] for axis in range(len(source))]


def _repeat(_: ir.Node, index: Index, source: Dims, result: Dims, __: object) -> Index | None:
    axes = list(zip(index[-len(source) :], source, result[-len(source) :], strict=True))
    if any(before not in (1, after) for _, before, after in axes):
        return None
    return [_Coordinate(0, {}) if before == 1 else at for at, before, _ in axes]


def _slice(node: ir.Node, index: Index, source: Dims, *_: object) -> Index | None:
    before, after = dims_of(node.inputs[0]) or (), dims_of(node.outputs[0]) or ()
    for axis, start, step in slices(node):
        size = source[axis]
        if (start, step) == (0, 1) and before[axis] == after[axis]:
            continue
        if not (isinstance(size, int) and isinstance(start, int) and isinstance(step, int)):
            return None
        if step < 1:
            return None
        first, at = slice(start, None).indices(size)[0], index[axis]
        steps = {name: multiply(old, step) for name, old in at.steps.items()}
        index[axis] = _Coordinate(add(first, multiply(at.start, step)), steps)
    return index


def _split(node: ir.Node, index: Index, source: Dims, _: Dims, piece: ir.Value) -> Index | None:
    axis = attribute(node, "axis", 0)
    ahead = total((dims_of(v) or [None] * len(source))[axis] for v in node.outputs[: piece.index()])
    index[axis].start = add(index[axis].start, ahead)
    return index if isinstance(ahead, int) and isinstance(source[axis], int) else None


def _gather(node: ir.Node, index: Index, source: Dims, *_: object) -> Index | None:
    axis, places = attribute(node, "axis", 0) % len(source), known_ints(node.inputs[1])
    size = source[axis]
    if places is None or len(places) != 1 or not isinstance(size, int):
        return None
    rank = len(index) - len(source) + 1
    return [*index[:axis], _Coordinate(places[0] % size, {}), *index[axis + rank :]]


_MOVES: dict[str, Callable[[ir.Node, Index, Dims, Dims, ir.Value], Index | None]] = {
    "Expand": _repeat,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Tile": _repeat,
    "Transpose": _transpose,
}
