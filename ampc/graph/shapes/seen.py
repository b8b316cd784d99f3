"""The sizes that a run gave to dynamic axes. They are for estimates, and prove nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ampc.graph.edit import fresh_name
from ampc.graph.query import name_of, own_values
from ampc.graph.shapes.dims import dims_of
from ampc.graph.shapes.size import Dim, Size, evaluate

_SEEN = "ampc.sizes_seen"
_UNKNOWN_RANK = (2**8, 2**8)


@dataclass(frozen=True)
class Sizes:
    symbols: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Of the witnesses, by name."""
    synthetic: bool = False
    stand_in: int = 32
    """For a size that no run has shown."""
    _formulas: dict[Dim, int] = field(default_factory=dict, repr=False, compare=False)
    _counts: dict[object, int] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def from_shapes(
        cls, model: ir.Model, shapes: Mapping[str, Sequence[int]], synthetic: bool
    ) -> Sizes:
        """``shapes`` are those that the model's ``witnesses`` had in one run."""
        symbols: dict[str, int] = {}
        for value in witnesses(model):
            for dim, size in zip(
                dims_of(value) or (), shapes.get(name_of(value), ()), strict=False
            ):
                if name := _symbol(dim):
                    symbols.setdefault(name, size)
        return cls(symbols, {name: tuple(shape) for name, shape in shapes.items()}, synthetic)

    def dims(self, value: ir.Value | None) -> tuple[int, ...]:
        dims = dims_of(value)
        if value is not None and (dims is None or None in dims) and value.name in self.shapes:
            return self.shapes[name_of(value)]
        if dims is None:
            return _UNKNOWN_RANK
        return tuple([dim if isinstance(dim, int) else self._estimate(dim) for dim in dims])

    def elements(self, value: ir.Value | None) -> int:
        if value is None or (shape := value.shape) is None or value.name in self.shapes:
            return math.prod(self.dims(value))
        # Few shapes differ. A declared name compares equal to a proved size, but is not one.
        key = (dims := shape.dims, *map(type, dims))
        if (count := self._counts.get(key)) is None:
            count = self._counts[key] = math.prod(self.dims(value))
        return count

    def _estimate(self, dim: Dim) -> int:
        if dim not in self._formulas:
            names = dim.symbols() if isinstance(dim, Size) else ()
            size = evaluate(dim, {name: self.symbols.get(name, self.stand_in) for name in names})
            self._formulas[dim] = self.stand_in if size is None else max(size, 1)
        return self._formulas[dim]


def witnesses(model: ir.Model) -> list[ir.Value]:
    """Few tensors of the main graph, from whose shapes those of all the others follow."""
    found, known = [], set[str | None]()
    for value in own_values(model.graph):
        if value.name and isinstance(value.type, ir.TensorType) and value.const_value is None:
            dims = dims_of(value)
            symbols = set(filter(None, map(_symbol, dims or ())))
            if dims is None or None in dims or not symbols <= known:
                found.append(value)
                known |= symbols
    return found


def shape_outputs(copy: ir.Model, wanted: Iterable[ir.Value]) -> dict[str, str]:
    """Have a copy of a model give these tensors' shapes too. Returns each one's new output."""
    names, outputs = set(map(name_of, wanted)), {}
    for value in own_values(copy.graph) if names else ():
        if value.name in names:
            node = ir.node("Shape", [value])
            node.outputs[0].name = outputs[value.name] = fresh_name(copy, f"{value.name}/shape")
            node.outputs[0].type = ir.TensorType(ir.DataType.INT64)
            copy.graph.append(node)
            copy.graph.outputs.append(node.outputs[0])
    return outputs


def volume(shapes: Mapping[str, Sequence[int]]) -> int:
    return sum(math.prod(shape) + 1 for shape in shapes.values())


def sizes_seen(model: ir.Model) -> Sizes:
    """Those that calibration saw, or else a stand-in for each."""
    found: Sizes = model.meta.get(_SEEN) or Sizes()
    return found


def remember_sizes(model: ir.Model, sizes: Sizes) -> None:
    model.meta[_SEEN] = sizes


def _symbol(dim: Dim) -> str | None:
    unknown = dim.unknown if isinstance(dim, Size) else None
    return unknown.text if unknown and not unknown.function else None
