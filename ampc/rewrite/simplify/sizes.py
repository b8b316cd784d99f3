"""Replaces shape arithmetic with constants, or with sizes read from where they first appear."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.opset import opset_of
from ampc.graph.query import attribute, operands
from ampc.graph.shapes.dims import Dim, dims_of
from ampc.graph.shapes.size import Size, from_unknowns
from ampc.graph.shapes.symbolic import contents, known_ints
from ampc.graph.tensors import INT64

_SHAPE_TAKES_AXES = 15  # the opset before which one size costs two nodes, and nothing is gained


class Sizes:
    """The first value that has each symbolic size.

    Reading a size there, and not from a later tensor, lets the runtime free or fuse that tensor.
    """

    def __init__(self) -> None:
        self._sources: ChainMap[Dim, tuple[ir.Value, int]] = ChainMap()

    def nested(self) -> Sizes:
        inner = Sizes()
        inner._sources = self._sources.new_child()
        return inner

    def learn(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            if isinstance(value.type, ir.TensorType):
                for axis, dim in enumerate(dims_of(value) or ()):
                    if type(dim) is Size and not self._factors(dim):
                        self._sources[dim] = value, axis

    def fold(self, b: Builder, node: ir.Node) -> Tensor | None:
        """A simpler form of a node whose result holds sizes."""
        result = node.outputs[0]
        entries, dims = contents(result), dims_of(result)
        if node.op_type == "Constant" or len(node.outputs) > 1 or entries is None or dims is None:
            return None
        if (numbers := known_ints(result)) is not None:
            return b.constant(np.reshape(numbers, [-1] * len(dims)), result.dtype)
        if node.op_type != "Shape" or opset_of(b.model) < _SHAPE_TAKES_AXES:
            return None
        if not all(map(self._factors, entries)):
            return None
        first = self._sources.get(entries[0])
        if len(entries) == 1 and first is not None and first[0] is operands(node)[0]:
            is_plain = (attribute(node, "start", 0), attribute(node, "end")) == (
                first[1],
                first[1] + 1,
            )
            if is_plain:
                return None
        return b.vector(*(self._read(b, dim) for dim in entries))

    def _factors(self, dim: Dim) -> list[Dim]:
        """A size as a product of a number and sizes that have a source. Empty if it is none."""
        if isinstance(dim, int) or dim in self._sources:
            return [dim]
        if dim is None or len(dim.terms) > 1:
            return []
        ((unknowns, number),) = dim.terms.items()
        parts = [from_unknowns([unknown]) for unknown in unknowns]
        return [number] * (number != 1) + parts if all(p in self._sources for p in parts) else []

    def _read(self, b: Builder, dim: Dim) -> Tensor:
        total = None
        for part in self._factors(dim):
            if isinstance(part, int):
                factor = b.constant([part], INT64)
            else:
                value, axis = self._sources[part]
                factor = b.Shape(value, start=axis, end=axis + 1)
            total = factor if total is None else total * factor
        assert total is not None
        return total
