"""The layers that give the query, the key and the value, whether they are apart or packed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ampc.graph.builder import Builder, Tensor
from ampc.graph.edit import fresh_name
from ampc.graph.query import attribute, name_of, op_name, operand, operands, produced_by
from ampc.graph.shapes.dims import Dim, static_dims
from ampc.graph.shapes.size import multiply, quotient
from ampc.graph.tensors import FLOAT, Array, DerivedTensor, is_constant
from ampc.rewrite.attention.find import Operand
from ampc.rewrite.attention.layouts import Layout, View
from ampc.rewrite.pattern import changes_nothing


@dataclass(frozen=True, eq=False)
class Projection:
    """``x @ weight[:, columns] + bias[columns]``, with the columns in the order of the heads."""

    layout: Layout
    x: View
    weight: ir.Value
    is_transposed: bool
    bias: ir.Value | None
    columns: Array
    view: View
    """The operand within the layer's result."""
    nodes: tuple[ir.Node, ...]

    @property
    def is_whole(self) -> bool:
        width = (static_dims(self.weight) or (0, 0))[not self.is_transposed]
        return np.array_equal(self.columns, np.arange(width))

    @property
    def key(self) -> Hashable:
        return self.weight, self.is_transposed, self.columns.tobytes()

    def rows(self, b: Builder) -> Tensor:
        """``x`` as a batch of sequences."""
        return self.layout.arranged(b, self.x, ("b", "s", "d"))

    def read_weight(self) -> Array:
        array = stored(self.weight)
        return (array.T if self.is_transposed else array)[:, self.columns]

    def read_bias(self) -> Array:
        if self.bias is None:
            return np.zeros(len(self.columns), np.float32)
        return stored(self.bias).reshape(-1)[self.columns]


def stored(value: ir.Value) -> Array:
    source = constant_behind(value)
    assert source is not None and source.const_value is not None
    return source.const_value.numpy()


def constant_behind(value: ir.Value | None) -> ir.Value | None:
    """A stored fp32 tensor, which an exporter may have shared through copies."""
    while value is not None and (node := value.producer()) and changes_nothing(node):
        value = node.inputs[0]
    return value if value is not None and is_constant(value) and value.dtype == FLOAT else None


def find_projection(part: Operand, order: str) -> Projection | None:
    """``order`` is that of the columns that are wanted."""
    view, sizes = part.views[-1], part.layout.sizes
    node, bias, nodes = view.value.producer(), None, []
    if node is not None and op_name(node) == "Add":
        product, other = sorted(operands(node), key=lambda v: constant_behind(v) is not None)
        bias, nodes, node = constant_behind(other), [node], produced_by(product, "MatMul")
        if bias is None or sizes.of(product) != sizes.of(view.value):
            return None
    if node is None or op_name(node) not in ("MatMul", "Gemm"):
        return None
    if any(attribute(node, n, d) != d for n, d in (("alpha", 1), ("beta", 1), ("transA", 0))):
        return None
    if operand(node, 2) is not None and (bias := constant_behind(node.inputs[2])) is None:
        return None
    weight, is_transposed = constant_behind(node.inputs[1]), bool(attribute(node, "transB"))
    dims = static_dims(weight) or ()
    if weight is None or len(dims) != 2:
        return None
    depth, width = dims[::-1] if is_transposed else dims
    if bias is not None and [d for d in static_dims(bias) or () if d != 1] != [width]:
        return None
    if bias is not None and (static_dims(bias) or ())[-1] != width:
        return None
    columns = _columns(part.layout, view, order, width)
    strides: dict[str, Dim] = {
        name: multiply(quotient(stride, width), depth)
        for name, stride in view.strides.items()
        if name in "bs"
    }
    layout = Layout(sizes, {"b": part.layout.axes["b"], "s": part.layout.axes["s"], "d": depth})
    if columns is None or None in strides.values():
        return None
    start = View(operands(node)[0], strides | ({"d": 1} if depth > 1 else {}))
    x = layout.best([v for v in layout.sources(start) if v.factor == 1], "bsd")
    if x is None:
        return None
    return Projection(layout, x, weight, is_transposed, bias, columns, view, (node, *nodes))


def _columns(layout: Layout, view: View, order: str, width: int) -> Array | None:
    if not isinstance(view.offset, int):
        return None
    columns = np.array([view.offset])
    for name in order:
        size, stride = layout.nominal[name], view.strides.get(name, 0)
        if not isinstance(size, int) or not isinstance(stride, int) or (size > 1 and not stride):
            return None
        columns = np.add.outer(columns, np.arange(size) * stride).reshape(-1)
    return columns if columns.max() < width else None


def joined_weight(b: Builder, parts: Sequence[Projection]) -> Tensor:
    """Computed when it is read, so that a large weight stays on disk."""
    first = parts[0]
    if len(parts) == 1 and first.is_whole and not first.is_transposed:
        return b.wrap(first.weight)
    dims = [first.layout.axes["d"], sum(len(part.columns) for part in parts)]
    read = functools.partial(_joined, [part.read_weight for part in parts])
    return derived(b, first.weight, dims, read)


def joined_bias(b: Builder, parts: Sequence[Projection]) -> Tensor:
    first = parts[0]
    if len(parts) == 1 and first.is_whole and len(static_dims(first.bias) or ()) == 1:
        assert first.bias is not None
        return b.wrap(first.bias)
    array = _joined([part.read_bias for part in parts])
    return derived(b, first.bias or first.weight, list(array.shape), lambda: array)


def _joined(readers: Sequence[Callable[[], Array]]) -> Array:
    return np.ascontiguousarray(np.concatenate([read() for read in readers], axis=-1))


def derived(b: Builder, source: ir.Value, dims: list[Dim], read: Callable[[], Array]) -> Tensor:
    """A new initializer, named for the one that it is made of."""
    name, shape = fresh_name(b.model, f"{name_of(source)}/fused"), ir.Shape(dims)
    like = ir.LazyTensor(lambda: ir.Tensor(read()), FLOAT, shape, name=name)
    made = ir.val(name, FLOAT, shape, const_value=DerivedTensor(read, like))
    b.model.graph.register_initializer(made)
    return b.wrap(made)
