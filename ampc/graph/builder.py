"""Writing graph code that reads like its formula: ``velocity = mu * velocity + grad``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ampc.graph import marks
from ampc.graph.edit import fresh_name, replace_value
from ampc.graph.query import name_of
from ampc.graph.schemas import signature
from ampc.graph.shapes.dims import Dims, dims_of
from ampc.graph.shapes.inference import Inference
from ampc.graph.tensors import FLOAT, INT64, convert_array
from ampc.support.errors import AmpcError

_CONSTANTS = "ampc.constants"


class Tensor:
    """A value, with operators that add nodes through its builder."""

    __array_ufunc__ = None  # makes numpy scalars defer to the reflected operators

    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    @property
    def name(self) -> str:
        return name_of(self.value)

    @property
    def dtype(self) -> ir.DataType:
        if self.value.dtype is None:
            raise AmpcError(f"the type of {self.name!r} cannot be inferred")
        return self.value.dtype

    @property
    def shape(self) -> Dims:
        """Numbers and symbols. Equal symbols are equal sizes; None is equal to nothing."""
        dims = dims_of(self.value)
        if dims is None:
            raise AmpcError(f"the rank of {self.name!r} cannot be inferred; declare its shape")
        return dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    def cast(self, dtype: ir.DataType) -> Tensor:
        return self if self.dtype == dtype else self.builder.Cast(self, to=int(dtype))

    def __add__(self, other: Any) -> Tensor:
        return self.builder.Add(self, other)

    def __radd__(self, other: Any) -> Tensor:
        return self.builder.Add(other, self)

    def __sub__(self, other: Any) -> Tensor:
        return self.builder.Sub(self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return self.builder.Sub(other, self)

    def __mul__(self, other: Any) -> Tensor:
        return self if _is_one(other) else self.builder.Mul(self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return self.__mul__(other)

    def __truediv__(self, other: Any) -> Tensor:
        return self if _is_one(other) else self.builder.Div(self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return self.builder.Div(other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return self.builder.MatMul(self, other)

    def __neg__(self) -> Tensor:
        return self.builder.Neg(self)

    def __lt__(self, other: Any) -> Tensor:
        return self.builder.Less(self, other)

    def __le__(self, other: Any) -> Tensor:
        return self.builder.LessOrEqual(self, other)

    def __gt__(self, other: Any) -> Tensor:
        return self.builder.Greater(self, other)

    def __ge__(self, other: Any) -> Tensor:
        return self.builder.GreaterOrEqual(self, other)

    def __and__(self, other: Any) -> Tensor:
        return self.builder.And(self, other)

    def __or__(self, other: Any) -> Tensor:
        return self.builder.Or(self, other)

    def __invert__(self) -> Tensor:
        return self.builder.Not(self)


def _is_one(number: Any) -> bool:
    return isinstance(number, int | float) and number == 1


class Builder:
    """Adds typed nodes to a graph. Any standard op is a method: ``b.Softmax(x, axis=-1)``.

    An operand is a Tensor, an ``ir.Value``, None, or a number, list or array. The last three become
    constants, of the type that the op's schema ties them to.
    """

    def __init__(
        self,
        model: ir.Model,
        graph: ir.Graph | None = None,
        *,
        before: ir.Node | None = None,
        prefix: str = "ampc",
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        scope = graph if before is None else before.graph
        self.graph = model.graph if scope is None else scope
        self.before = before
        self.prefix = prefix
        self.notes = dict(notes or {})
        """Copied into the ``meta`` of each new node."""
        self.built: list[ir.Node] = []
        """The nodes added so far, by this builder and by those that ``noting`` made of it."""
        self._inference = Inference(model.opset_imports)

    @classmethod
    def replacing(cls, model: ir.Model, *replaced: ir.Node) -> Builder:
        """Builds, ahead of the last of ``replaced``, nodes that inherit from all of them."""
        origins = tuple(origin for node in replaced for origin in marks.lineage(node))
        last = replaced[-1]
        notes = {key: n.meta[key] for n in replaced for key in marks.INHERITED if key in n.meta}
        return cls(
            model, before=last, prefix=name_of(last), notes={**notes, marks.ORIGINS: origins}
        )

    def noting(self, notes: Mapping[str, Any]) -> Builder:
        """A builder at the same place, whose nodes carry these notes too."""
        merged = {**self.notes, **notes}
        made = Builder(self.model, self.graph, before=self.before, prefix=self.prefix, notes=merged)
        made.built = self.built
        return made

    def nested(self, name: str) -> Builder:
        """A builder for a new, empty subgraph; pass its ``graph`` as an attribute when done."""
        graph = ir.Graph([], [], nodes=[], name=fresh_name(self.model, f"{self.prefix}/{name}"))
        return Builder(self.model, graph, prefix=self.prefix, notes=self.notes)

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.op, op_type)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        return self.multi(op_type, 1, *inputs, **attributes)[0]

    def multi(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Tensor]:
        """Add a standard op with ``count`` results. Attributes that are None are left out."""
        given = {key: item for key, item in attributes.items() if item is not None}
        node = ir.node(op_type, self._operands(op_type, inputs), given, num_outputs=count)
        complaint = self.add(node)
        if complaint:
            raise AmpcError(f"cannot build {op_type} for {self.prefix!r}: {complaint}")
        return [Tensor(self, value) for value in node.outputs]

    def microsoft(self, op_type: str, count: int, *inputs: Any, **attributes: Any) -> list[Tensor]:
        """Add an op of ``com.microsoft``. Its operands are tensors, values or None."""
        given = {key: item for key, item in attributes.items() if item is not None}
        values = [item.value if isinstance(item, Tensor) else item for item in inputs]
        while values[-1] is None:
            values.pop()
        self.model.opset_imports.setdefault("com.microsoft", 1)
        node = ir.node(op_type, values, given, domain="com.microsoft", num_outputs=count)
        self.add(node)
        return [Tensor(self, value) for value in node.outputs]

    def add(self, node: ir.Node) -> str | None:
        """Name, place and infer a node made elsewhere. Returns ONNX's complaint, if any."""
        node.name = fresh_name(self.model, f"{self.prefix}/{node.op_type}")
        for index, value in enumerate(node.outputs):
            if value.name != "":
                value.name = fresh_name(self.model, f"{node.name}:{index}")
        node.meta.update(self.notes)
        self.built.append(node)
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return self._inference.node(node)

    def wrap(self, value: ir.Value | Tensor) -> Tensor:
        """``value``, with operators that build here."""
        return Tensor(self, value.value if isinstance(value, Tensor) else value)

    def input(self, name: str, dtype: ir.DataType, dims: Sequence[Any] | None) -> Tensor:
        shape = None if dims is None else ir.Shape(dims)
        value = ir.Value(name=fresh_name(self.model, name), type=ir.TensorType(dtype), shape=shape)
        self.graph.inputs.append(value)
        return Tensor(self, value)

    def output(self, tensor: Tensor, name: str | None = None) -> Tensor:
        """Make ``tensor`` an output of this graph, through a copy if it cannot be one itself."""
        value = tensor.value
        if value.producer() is None or value.graph is not self.graph or value.is_graph_output():
            value = self.Identity(value).value
        if name is not None:
            value.name = fresh_name(self.model, name)
        self.graph.outputs.append(value)
        return Tensor(self, value)

    def replace(self, old: ir.Value, new: Tensor) -> None:
        replace_value(self.model, old, new.value)

    def constant(self, data: Any, dtype: ir.DataType | None = None) -> Tensor:
        """Python floats are fp32 and integers int64 unless told. Equal constants are shared."""
        array = np.asarray(data)
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = INT64 if array.size == 0 else FLOAT if array.dtype.kind == "f" else None
        array = np.array(array if dtype is None else convert_array(array, dtype), order="C")
        known = self.model.meta.setdefault(_CONSTANTS, {})
        key = (array.dtype, array.shape, array.tobytes())
        value = known.get(key)
        if value is None or value.graph is not self.model.graph or value.dtype.numpy() != key[0]:
            tensor = ir.Tensor(array)
            name = fresh_name(self.model, "ampc/constant")
            value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
            self.model.graph.register_initializer(value)
            known[key] = value
        return Tensor(self, value)

    def shape(self, tensor: Tensor, start: int = 0, end: int | None = None) -> Tensor:
        """Sizes ``start`` to ``end`` as a vector: a constant, if they are known."""
        dims = dims_of(tensor.value)
        if dims is not None and all(isinstance(dim, int) for dim in dims[start:end]):
            return self.constant(list(dims[start:end]), INT64)
        opset = self.model.opset_imports[""]
        if opset >= 15 or (not start and end is None):
            return self.Shape(tensor, start=start or None, end=end)
        whole, ends = self.Shape(tensor), [2**63 - 1 if end is None else end]
        if opset < 10:
            return self.Slice(whole, starts=[start], ends=ends)
        return self.Slice(whole, [start], ends)

    def size(self, tensor: Tensor, axis: int) -> Tensor:
        """One size, as a vector of one."""
        axis %= tensor.rank
        return self.shape(tensor, axis, axis + 1)

    def vector(self, *parts: int | Sequence[int] | Tensor) -> Tensor:
        """Numbers, lists and int64 vectors joined: a constant, if they all are."""
        pieces = [p if isinstance(p, Tensor) else self.constant(np.ravel(p), INT64) for p in parts]
        stored = [piece.value.const_value for piece in pieces]
        if all(tensor is not None for tensor in stored):
            return self.constant([n for t in stored if t is not None for n in t.numpy()], INT64)
        pieces = [piece for piece in pieces if piece.shape != (0,)]
        return self.wrap(pieces[0]) if len(pieces) == 1 else self.Concat(*pieces, axis=0)

    def _operands(self, op_type: str, inputs: Sequence[Any]) -> list[ir.Value | None]:
        found = signature("", op_type, self.model.opset_imports[""])
        if found is None:
            raise AmpcError(f"there is no {op_type} in opset {self.model.opset_imports['']}")
        items = [item.value if isinstance(item, Tensor) else item for item in inputs]
        while items and items[-1] is None:
            items.pop()
        variables = [found.input_variable(index) for index in range(len(items))]
        tied = {
            variable: item.dtype
            for variable, item in zip(variables, items, strict=True)
            if isinstance(item, ir.Value) and variable not in found.mixed
        }
        return [
            item
            if item is None or isinstance(item, ir.Value)
            else self.constant(item, tied.get(variable)).value
            for variable, item in zip(variables, items, strict=True)
        ]
