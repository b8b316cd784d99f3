"""The shapes that a model declares for its inputs and outputs, kept apart from the proved ones.

Exporters give one name to sizes that differ, so a name proves nothing: each open axis of an input
gets a symbol of its own. The declared shapes are put back when the model is written.
"""

from __future__ import annotations

import contextlib
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ampc.graph.query import name_of, values
from ampc.graph.shapes.dims import RUN_TIME_PREFIX, Dims, dims_of
from ampc.graph.shapes.size import Size, symbol

DECLARED = "ampc.declared"
"""In an input's ``meta``, its declared shape. In ``model.meta``, those of the outputs, by name."""
OWN_SYMBOLS = "ampc.own_symbols"
"""In an input's ``meta``: its shape before any op made its sizes equal to others."""

Declared = tuple[int | str | None, ...]

_UNNAMED = frozenset({"", "?", "-1", "None"})  # how exporters spell a size that equals no other


def declared_dims(value: ir.Value) -> Declared | None:
    """An input's shape as its user knows it: numbers, names, and None where there is neither."""
    shape = _input_shape(value)
    return None if shape is None else tuple(map(_spelled, shape.dims))


def _spelled(dim: Any) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in _UNNAMED else dim.value


def _is_claim(dim: Any) -> bool:
    return dim < 0 if type(dim) is int else type(dim) is not Size


def _input_shape(value: ir.Value) -> ir.Shape | None:
    shape, declared = value.shape, value.meta.get(DECLARED)
    if shape is None or declared is None or len(shape) != len(declared):
        return shape
    pairs = zip(shape.dims, declared.dims, strict=True)
    return _like(declared, [old if type(dim) is Size else dim for dim, old in pairs])


def _like(shape: ir.Shape, dims: list[Any]) -> ir.Shape:
    return ir.Shape(dims, [shape.get_denotation(axis) for axis in range(len(dims))])


def _restore_own_symbols(value: ir.Value) -> None:
    """The ops that once made two symbols one may be gone. An axis that a user changed stays so."""
    own, dims = value.meta.get(OWN_SYMBOLS), () if value.shape is None else value.shape.dims
    if own is not None and len(own) == len(dims):
        axes = zip(dims, value.meta[DECLARED].dims, own, strict=True)
        value.shape = ir.Shape([new if type(d) is Size or d == old else d for d, old, new in axes])


def set_aside(model: ir.Model) -> None:
    """Record what is declared, and give a new symbol to each input's axis that has none yet."""
    graph, outputs = model.graph, dict(model.meta.get(DECLARED, {}))
    for value in graph.outputs:
        dims = () if value.shape is None else value.shape.dims
        is_new = value.name not in outputs and not any(type(dim) is Size for dim in dims)
        if value.shape is not None and (is_new or any(map(_is_claim, dims))):
            outputs[name_of(value)] = value.shape
    model.meta[DECLARED] = outputs
    for value in graph.inputs:
        _restore_own_symbols(value)
    shapes = [_input_shape(value) for value in graph.inputs]
    shapes += [outputs.get(v.name) for v in graph.outputs if v.uses() and not v.is_graph_input()]
    given = Counter(_spelled(d) for shape in shapes if shape for d in shape.dims if _is_claim(d))
    taken = {str(dim) for value in graph.inputs for dim in value.meta.get(OWN_SYMBOLS, ())}

    def new_symbol(label: int | str | None, place: str) -> Size:
        stem = re.sub(r"^(?=\d)|\W", "_", str(label or place), flags=re.ASCII)[:40]
        if keyword.iskeyword(stem) or stem.startswith(RUN_TIME_PREFIX):
            stem = f"_{stem}"
        # ONNX Runtime equates sizes by name, so a name that axes share is given to no symbol.
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(1)))
        name = next(n for n in names if n not in taken and given[n] == (n == label))
        taken.add(name)
        return symbol(name)

    for value in graph.inputs:
        if value.shape is None or not any(map(_is_claim, value.shape.dims)):
            continue
        value.meta[DECLARED] = _input_shape(value)
        if isinstance(value.type, ir.TensorType):  # the tensors of a sequence may differ in shape
            proved = [
                new_symbol(_spelled(dim), f"{value.name}_{axis}") if _is_claim(dim) else dim
                for axis, dim in enumerate(value.shape.dims)
            ]
            value.shape, value.meta[OWN_SYMBOLS] = ir.Shape(proved), proved


@contextlib.contextmanager
def as_declared(model: ir.Model) -> Iterator[None]:
    """For a while, inputs and outputs have the shapes that are written for them."""
    proved = [(value, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]
    try:
        for value, shape in list(interface(model)):
            value.shape = shape
        yield
    finally:
        for value, shape in proved:
            value.shape = shape


@contextlib.contextmanager
def sizes_unnamed(model: ir.Model) -> Iterator[None]:
    """For a while, the open sizes of the main graph's inner values have no names."""
    inner = (value for node in model.graph for value in node.outputs if not value.is_graph_output())
    proved = [(value, shape) for value in inner if (shape := value.shape) is not None]
    try:
        for value, shape in proved:
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in shape.dims])
        yield
    finally:
        for value, shape in proved:
            value.shape = shape


def forget_proofs(model: ir.Model) -> None:
    """Give each value a plain shape of its own, as in a file, for a user's code to edit."""
    derived = {value for value in model.graph.inputs if DECLARED not in value.meta}  # as labels are
    written = {value: shape for value, shape in interface(model) if value not in derived}
    for value in values(model.graph):
        if (shape := written.get(value, value.shape)) is not None:
            names = [str(dim) if type(dim) is Size else dim for dim in shape.dims]
            shape = shape.copy() if value in derived else _like(shape, names)
        value.shape = shape
    model.meta.pop(DECLARED, None)


def interface(model: ir.Model) -> Iterator[tuple[ir.Value, ir.Shape | None]]:
    """The shape to write for each input and output."""
    names: dict[object, int | str] = {
        dim: name
        for value in model.graph.inputs
        if DECLARED in value.meta
        for dim, name in zip(dims_of(value) or (), declared_dims(value) or (), strict=True)
        if type(dim) is Size and name is not None
    }
    for value in model.graph.inputs:
        shape = _input_shape(value)
        if shape is not None and DECLARED not in value.meta:  # made from other sizes, as labels are
            shape = _like(shape, [names.get(dim, dim) for dim in shape.dims])
        yield value, shape
    outputs = model.meta.get(DECLARED, {})
    for value in model.graph.outputs:
        declared, dims = outputs.get(value.name), dims_of(value)
        if declared is not None and not value.is_graph_input() and not _conflict(dims, declared):
            yield value, _without_guesses(declared, dims) if value.uses() else declared


def _conflict(dims: Dims | None, declared: ir.Shape) -> bool:
    return dims is not None and (
        len(dims) != len(declared)
        or any(
            isinstance(proved, int) and isinstance(claim, int) and 0 <= claim != proved
            for proved, claim in zip(dims, declared.dims, strict=True)
        )
    )


def _without_guesses(declared: ir.Shape, dims: Dims | None) -> ir.Shape:
    """ONNX Runtime would build an unproved number into the nodes that read the output."""
    pairs = zip(declared.dims, dims or [None] * len(declared), strict=True)
    return _like(declared, [proved if isinstance(claim, int) else claim for claim, proved in pairs])
