"""Sizes as the model names them, for matching, and as they are proved, for building.

Exporters take the batch from any input that has it, so the proved sizes around an attention are
formulas in several symbols. Layouts are followed with one symbol for each declared name. No size
is ever computed from those, so a run that breaks the declaration either works or fails in the
fused op's check of its shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import remove_node, replace_value
from ampc.graph.ops import SHAPE_READERS
from ampc.graph.query import attribute, op_name
from ampc.graph.shapes.declared import declared_dims
from ampc.graph.shapes.dims import Dim, Dims, dims_of, product
from ampc.graph.shapes.rules import listed
from ampc.graph.shapes.size import Size, Unknown, rebuilt, substitute
from ampc.graph.tensors import INT64
from ampc.rewrite.match import Scope


class Sizes:
    def __init__(self, model: ir.Model) -> None:
        self._axes: dict[str, tuple[ir.Value, int]] = {}
        self._nominal: dict[Dim, Dim] = {None: None}
        self._same: dict[str, Dim] = {}
        first: dict[object, Dim] = {}
        for value in model.graph.inputs:
            pairs = zip(dims_of(value) or (), declared_dims(value) or (), strict=True)
            for axis, (dim, name) in enumerate(pairs):
                if type(dim) is Size and dim.symbols() == {str(dim)}:
                    self._axes.setdefault(str(dim), (value, axis))
                    if isinstance(name, str):
                        self._same.setdefault(str(dim), first.setdefault(name, dim))

    def nominal(self, dim: Dim) -> Dim:
        if dim not in self._nominal:
            self._nominal[dim] = substitute(dim, self._merged)
        return self._nominal[dim]

    def _merged(self, unknown: Unknown) -> Dim:
        return self._same.get(unknown.text) or rebuilt(unknown, self.nominal)

    def of(self, value: ir.Value | None) -> Dims:
        """The nominal shape. Empty unless the rank and every size are known."""
        dims = tuple(map(self.nominal, dims_of(value) or ()))
        return () if None in dims else dims

    def can_compute(self, *dims: Dim) -> bool:
        """Whether these follow from the sizes of the model's inputs."""
        return all(
            isinstance(dim, int) or (dim is not None and dim.symbols() <= self._axes.keys())
            for dim in dims
        )

    def read(self, b: Builder, dim: Dim, *holders: ir.Value) -> Tensor | None:
        """A size as a vector of one: from the inputs, or else from a value that has it."""
        if self.can_compute(dim):
            return self._computed(b, dim)
        for value in holders:
            if dim is not None and dim in (dims := dims_of(value) or ()):
                return b.size(b.wrap(value), dims.index(dim))
        return None

    def _computed(self, b: Builder, dim: Dim) -> Tensor:
        if not isinstance(dim, Size):
            return b.constant([dim], INT64)
        terms = []
        for unknowns, number in dim.terms.items():
            factors = [self._unknown(b, unknown) for unknown in unknowns]
            if number != 1 or not factors:
                factors.append(b.constant([number], INT64))
            terms.append(functools.reduce(b.Mul, factors))
        return functools.reduce(b.Add, terms)

    def _unknown(self, b: Builder, unknown: Unknown) -> Tensor:
        if not unknown.function:
            value, axis = self._axes[unknown.text]
            return b.size(b.wrap(value), axis)
        parts = [self._computed(b, dim) for dim in unknown.operands]
        if unknown.function == "Broadcast":
            return functools.reduce(lambda x, y: b.Where(b.Equal(x, 1), y, x), parts)
        return b.op(unknown.function, *parts)

    def reshape(self, x: Tensor, dims: Dims, *holders: ir.Value) -> Tensor:
        """``x`` in this shape, of which one size may be beyond reading."""
        b, own, nominal = x.builder, self.of(x.value), tuple(map(self.nominal, dims))
        if own == nominal:
            return x
        parts: list[int | Tensor] = []
        for axis, (dim, named) in enumerate(zip(dims, nominal, strict=True)):
            if isinstance(named, int):
                parts.append(named)
            elif own[axis : axis + 1] == (named,):
                parts.append(0)
            else:
                parts.append(self.read(b, dim, x.value, *holders) or -1)
        made = b.Reshape(x, b.vector(*parts))
        if self.of(made.value) != nominal:
            made.value.shape = ir.Shape(dims)
        return made

    def can_release(self, value: ir.Value) -> bool:
        """Whether those who read its shape can get that from the inputs instead."""
        read = (_sizes_read(node) for node in value.consumers() if is_shape_reader(node))
        return all(self.can_compute(*dims) for dims in read)

    def release(self, model: ir.Model, values: Iterable[ir.Value]) -> None:
        """Have them do so, which lets the values go."""
        for node in [n for value in values for n in value.consumers() if is_shape_reader(n)]:
            if node.graph is not None and self.can_compute(*(dims := _sizes_read(node))):
                b = Builder.replacing(model, node)
                made = b.vector(*(self._computed(b, dim) for dim in dims))
                made = b.Reshape(made, []) if node.op_type == "Size" else made
                replace_value(model, node.outputs[0], made.value)
                remove_node(node)


def sizes_in(scope: Scope) -> Sizes:
    if Sizes not in scope.memo:
        scope.memo[Sizes] = Sizes(scope.model)
    found: Sizes = scope.memo[Sizes]
    return found


def is_shape_reader(node: ir.Node) -> bool:
    return op_name(node) in SHAPE_READERS


def _sizes_read(node: ir.Node) -> Dims:
    if (dims := dims_of(node.inputs[0])) is None:
        return (None,)
    if node.op_type == "Size":
        return (product(dims),)
    return dims[attribute(node, "start", 0) : attribute(node, "end")]


def slices(node: ir.Node) -> Iterator[tuple[int, Dim, Dim]]:
    """Each axis of a Slice, with its start and step as they are given."""
    starts = listed(node, 1, "starts") or (None,)
    axes = listed(node, 3, "axes", tuple(range(len(starts)))) or (None,) * len(starts)
    steps = listed(node, 4, "steps", (1,) * len(starts)) or (None,) * len(starts)
    for axis, start, step in zip(axes, starts, steps, strict=True):
        yield (axis, start, step) if isinstance(axis, int) else (0, None, None)
